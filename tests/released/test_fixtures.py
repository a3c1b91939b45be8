"""What a release left on disk still opens, predicts, resumes and reports. See fixtures.py."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk

from dfq_mm.cli.main import main
from tests.released import fixtures, fixtures_9927954, probabilities

RELEASES = {"0.1.0": fixtures, "9927954": fixtures_9927954}
of_each_release = pytest.mark.parametrize("release", RELEASES)
of_9927954 = pytest.mark.parametrize("release", ["9927954"])


@pytest.fixture
def release():
    return "0.1.0"


@pytest.fixture(autouse=True)
def _in_a_copy(release, tmp_path, monkeypatch):
    monkeypatch.chdir(RELEASES[release].unpack(tmp_path))


def assert_ends_as_released(name, checkpoint):
    expected = Path("expected", name)
    logs = [
        [json.loads(line) for line in (folder / "losses.jsonl").read_text().splitlines()]
        for folder in (checkpoint.parent, expected)
    ]
    for now, then in zip(*logs, strict=True):
        assert {term: now.get(term) for term in then} == pytest.approx(then, rel=1e-3)
    weights = fixtures.weights_in(checkpoint)
    with np.load(expected / "weights.npz") as released:
        assert weights.keys() == set(released)
        for key, values in released.items():
            np.testing.assert_allclose(weights[key], values, rtol=1e-4, atol=1e-4, err_msg=key)


def contents(folder, *patterns):
    found = {path: path.read_bytes() for name in patterns for path in Path(folder).rglob(name)}
    assert found
    return found


def scored_cases(folder):
    """Of validation and of the target site, which show the split."""
    tables = ((folder / name).read_text() for name in ("source_cases.csv", "cases.csv"))
    return [{row["case"] for row in csv.DictReader(table.splitlines())} for table in tables]


def predicted(task, image):
    command = ["predict", fixtures.CHECKPOINTS[task], image, "--out=now", "--probabilities"]
    assert main(command) == 0
    return Path("now"), Path("expected", task)


def test_a_segmentor_predicts_the_same_probabilities():
    folders = predicted("segmentation", "fundus/Domain4/test/ROIs/image/synthetic_4_003.png")
    now, then = (np.load(folder / "probabilities/synthetic_4_003.npy") for folder in folders)
    np.testing.assert_allclose(now, then, atol=1e-4)


def test_a_classifier_predicts_the_same_probabilities():
    folders = predicted("classification", "histology/Site4/stroma/synthetic_4_003.png")
    (now,), (then,) = (
        csv.DictReader((folder / "predictions.csv").read_text().splitlines()) for folder in folders
    )
    assert now["class"] == then["class"]
    for column in ("p_epithelium", "p_stroma"):
        assert float(now[column]) == pytest.approx(float(then[column]), abs=1e-5)


@pytest.mark.parametrize(("release", "model"), probabilities.SCANS)
def test_a_stored_fold_or_checkpoint_predicts_the_same_probabilities(release, model):
    with np.load(probabilities.RECORDED) as recorded:
        expected = recorded[f"{release}:{model}"]
    # nnU-Net adds its tiles up in half precision.
    tolerance = 2e-3 if "nnunet" in model else 1e-4
    assert np.ptp(expected) > 10 * tolerance or len(expected) == 2
    now = probabilities.predicted(Path(), release, model)
    np.testing.assert_allclose(now, expected, atol=tolerance)


def probabilities_in(folder):
    (path,) = Path(folder, "probabilities").iterdir()
    return np.load(path) if path.suffix == ".npy" else sitk.GetArrayFromImage(sitk.ReadImage(path))


@of_9927954
@pytest.mark.parametrize("name", fixtures_9927954.MODELS)
def test_a_planned_or_fine_tuned_model_predicts_the_same_probabilities(name):
    assert main(["predict", *fixtures_9927954.MODELS[name], "--out=now", "--probabilities"]) == 0
    then = probabilities_in(f"expected/predicted-{name}")
    np.testing.assert_allclose(probabilities_in("now"), then, atol=1e-4)


@of_9927954
@pytest.mark.parametrize(("model", "scored"), [("auto-slices", 2), ("finetuned", 1)])
def test_corrections_are_found_and_those_learnt_already_are_not_scored(model, scored):
    checkpoint, _ = fixtures_9927954.MODELS[model]
    where = [f"--data-root={fixtures_9927954.PREDICTIONS}", "--work-dir=now"]
    assert main(["finetune", checkpoint, *where, "--max-iters=1", "--folds=0"]) == 0
    summary = json.loads(Path("now/summary.json").read_text())
    rows = csv.DictReader(Path("now/finetune_cases.csv").read_text().splitlines())
    assert [Path(row["mask"]).name for row in rows] == list(fixtures_9927954.CORRECTED)
    assert (summary["cases"], summary["scored"]) == ([1, 2], [1, 2][-scored:])
    assert summary["mixed_with_sources"]


@of_9927954
def test_predicting_again_loses_no_correction():
    folder, (checkpoint, _) = (
        Path(fixtures_9927954.PREDICTIONS),
        fixtures_9927954.MODELS["finetuned"],
    )
    corrections = {(folder / name).read_bytes() for name in fixtures_9927954.CORRECTED}
    assert main(["predict", checkpoint, "new/images", f"--out={folder}"]) == 0
    assert corrections <= set(contents(folder, "*.png").values())


@of_9927954
@pytest.mark.parametrize("name", ["auto", "auto-slices"])
def test_a_finished_run_is_not_trained_again_and_keeps_its_cases(name):
    folder = Path("finished", name)
    before = contents(folder, "iter_*.pth"), scored_cases(folder)
    assert main([*fixtures_9927954.train_command(name, folder), "--resume"]) == 0
    assert (contents(folder, "iter_*.pth"), scored_cases(folder)) == before


@pytest.mark.parametrize("config", ["as first given", "from the run's folder"])
@pytest.mark.parametrize(
    ("release", "name"),
    [(release, name) for release in RELEASES for name in RELEASES[release].RUNS],
)
def test_a_half_finished_run_ends_where_it_would_have(release, name, config):
    folder = Path("half", name)
    begun = contents(folder, "iter_2.pth")
    if config == "as first given":
        command = RELEASES[release].train_command(name, folder)
    else:
        command = ["train", str(folder / "config.py"), f"--work-dir={folder}"]
    assert main([*command, "--resume"]) == 0
    assert contents(folder, "iter_2.pth") == begun, "it began anew"
    assert_ends_as_released(name, folder / "iter_4.pth")


@of_each_release
def test_a_half_finished_nnunet_run_ends_where_it_would_have(monkeypatch):
    for name, value in fixtures.nnunet_environment("half/nnunet").items():
        monkeypatch.setenv(name, value)
    trainer = fixtures.nnunet_trainer("half/nnunet")
    assert trainer.current_epoch == 1
    trainer.run_training()
    fold = Path("half/nnunet", fixtures.NNUNET_FOLD)
    assert_ends_as_released("nnunet", fold / "checkpoint_final.pth")


@of_each_release
def test_the_same_command_finds_an_nnunet_run_finished(release):
    before = contents("finished/nnunet", "*.pth", "summary.json")
    assert main(RELEASES[release].nnunet_command("finished/nnunet")) == 0
    assert contents("finished/nnunet", "*.pth", "summary.json") == before


def test_the_same_command_finds_a_study_finished(capsys):
    assert main([*fixtures.STUDY, "--dry-run"]) == 0
    plan = capsys.readouterr().out
    assert "Runs: 2, of which finished: 2" in plan, plan
    before = contents("finished/study", "*.pth", "summary.json")
    assert main(fixtures.STUDY) == 0
    assert contents("finished/study", "*.pth", "summary.json") == before


@pytest.mark.parametrize(("folder", "runs"), [("finished/study", 2), ("finished/nnunet", 1)])
def test_a_report_has_the_scores_and_looks_into_the_models(folder, runs):
    assert main(["report", folder, "--data-root=fundus", "--out=report"]) == 0
    table = Path("report/tables/dice_by_structure.md").read_text()
    scores = [
        float(row["dice"])
        for cases in Path(folder).rglob("cases.csv")
        for row in csv.DictReader(cases.read_text().splitlines())
    ]
    assert len(scores) == 2 * runs
    assert [dice for dice in scores if f"{100 * dice:.2f}" not in table] == []
    for kind in ("correlation", "tsne_site"):
        assert len(list(Path("report/figures").glob(f"{kind}_*.pdf"))) == runs
