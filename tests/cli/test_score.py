import json

import pytest

from dfq_mm.cli.main import main
from dfq_mm.metrics.results import read_results
from tests.data.site_files import picture_sites, save, square


@pytest.fixture
def command(tmp_path):
    picture_sites(tmp_path / "data")
    save(tmp_path / "masks/A/1.png", square(shift=2))
    return ["score", str(tmp_path / "masks"), str(tmp_path / "data"), "--site", "A"]


def test_scores_are_printed_and_saved_as_a_run(command, tmp_path, capsys):
    assert main(command) == 2
    command += ["--missing", "empty", "--out", str(tmp_path / "scores")]
    assert main(command) == 0
    printed = capsys.readouterr()
    assert "37.50" in printed.out
    assert "scored as empty: A/2" in printed.err
    results = read_results(tmp_path / "scores")
    assert [row.scores["dice"] for row in results.rows] == [0.75, 0]
    assert results.summary["missing"] == {"treated_as": "empty", "cases": ["A/2"]}

    assert main([*command, "--protocol", "paper", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["mean"]["hd95"] == (2 + 100) / 2


@pytest.mark.parametrize("folder", ["data", "other"])
def test_out_never_replaces_a_case_table(command, tmp_path, capsys, folder):
    (tmp_path / "other").mkdir()
    (tmp_path / "other/cases.csv").write_text("mine")
    assert main([*command, "--missing", "skip", "--out", str(tmp_path / folder)]) == 2
    assert "--out" in capsys.readouterr().err
    assert [path.read_text() for path in tmp_path.rglob("cases.csv")] == ["mine"]


def test_blank_predictions_earn_nothing_from_absent_organs(tmp_path, capsys):
    for organ in (1, 2, 3):
        save(tmp_path / f"data/A/images/{organ}.png", square(shift=organ))
        save(tmp_path / f"data/A/masks/{organ}.png", square().clip(0, 1) * organ)
        save(tmp_path / f"masks/A/{organ}.png", 0 * square())

    def scored(*options):
        folders = (str(tmp_path / "masks"), str(tmp_path / "data"))
        assert main(["score", *folders, "--json", *options]) == 0
        summary = json.loads(capsys.readouterr().out)
        counts = [summary[key] for key in ("absent", "absent_from_both", "false_alarms", "missed")]
        return [round(summary["mean"]["dice"], 3), summary["mean"]["asd"], *counts]

    assert scored() == [0, None, "skip", 6, 0, 3]
    assert scored("--absent", "perfect") == [0.667, 0, "perfect", 6, 0, 3]
    save(tmp_path / "masks/A/1.png", square().clip(0, 1))
    save(tmp_path / "masks/A/2.png", square().clip(0, 1))
    assert scored() == [round(0.5 / 3, 3), 0, "skip", 5, 1, 2]


def test_scoring_that_fails_leaves_no_earlier_summary_looking_current(command, tmp_path):
    command += ["--out", str(tmp_path / "scores")]
    assert main([*command, "--missing", "skip"]) == 0
    assert main(command) == 2
    assert not (tmp_path / "scores/summary.json").exists()
    assert main([*command, "--missing", "empty"]) == 0
    written = {"cases.csv", "summary.json", "summary.local.json"}
    assert {path.name for path in (tmp_path / "scores").iterdir()} == written


def test_the_scoring_benchmark_scores_its_phantom(capsys):
    assert main(["benchmark", "--scoring", "--quick", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["organs"], len(result["times"])) == (104, 3)
    assert 0.5 < result["mean"]["dice"] < 1


def test_notes_and_the_scores_of_other_predictions_are_kept(command, tmp_path):
    command += ["--missing", "skip", "--out", str(tmp_path / "scores")]
    assert main(command) == 0
    table = tmp_path / "scores/cases.csv"
    first = table.read_text()
    table.write_text(f"{first}ask Ana\n")
    assert main(command) == 0
    save(tmp_path / "other/A/1.png", square())
    assert main(["score", str(tmp_path / "other"), *command[2:]]) == 0
    kept = {path.read_text() for path in tmp_path.glob("scores/previous/*/cases.csv")}
    assert kept == {first, f"{first}ask Ana\n"}
