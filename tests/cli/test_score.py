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
