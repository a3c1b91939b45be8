"""From a checkpoint alone, prediction gives the very results that its training run scored."""

import shutil

import pytest
from scipy import special

from dfq_mm.cli.main import main
from dfq_mm.data.layouts import load_cases
from dfq_mm.data.scans import read_mask, read_scan
from dfq_mm.data.storage.tables import read_own_csv
from dfq_mm.data.synthetic import make_sites
from dfq_mm.engine.predicting.trained import load_trained
from dfq_mm.inference.export import export
from dfq_mm.inference.predict import predict
from dfq_mm.inference.predictor import Predictor
from tests.exported import assert_same_results

TINY_UNET = (
    *("model.backbone.base_channels=4", "model.decode_head.in_channels=4"),
    "model.decode_head.channels=4",
)


def train(tmp_path, config, kind, *options):
    """Return the lone checkpoint, the target site's cases, and the run's scores by case."""
    data = make_sites(kind, tmp_path / "data", cases_per_site=4, size=32)
    arguments = ["--data-root", data, "--target-site", "Site1", "--work-dir", tmp_path / "run"]
    arguments += ["--pretrained", "none", "--max-iters", 3, "--selection", "last", "--cfg-options"]
    arguments += ["data.preprocessing.size=48", "train_dataloader.batch_size=3", *options]
    assert main(["train", config, *map(str, arguments)]) == 0
    scores = {row["case"]: row for row in read_own_csv(tmp_path / "run" / "cases.csv")}
    checkpoint = (tmp_path / "run" / "last.pth").rename(tmp_path / "model.pth")
    shutil.rmtree(tmp_path / "run")
    cases = [case for case in load_cases(data).of_site("Site1") if case.name in scores]
    assert len(cases) == len(scores) > 0
    return checkpoint, cases, scores


def test_masks_of_volumes(tmp_path):
    options = *TINY_UNET, "data.preprocessing.slices=3"
    checkpoint, cases, scores = train(tmp_path, "deepall_unet_liver", "ct", *options)
    result = predict(checkpoint, [case.image for case in cases], tmp_path / "out", batch_size=7)
    for case, row in zip(cases, result.done, strict=True):
        scan = read_scan(case.image)
        prediction, truth = (read_mask(path, scan) > 0 for path in (row.mask, case.mask))
        assert 0 < prediction.mean() < 1
        dice = 2 * (prediction & truth).sum() / (prediction.sum() + truth.sum())
        assert dice == pytest.approx(float(scores[case.name]["dice"]), abs=1e-3)


def test_classes_of_tiles(tmp_path):
    checkpoint, cases, scores = train(tmp_path, "deepall_resnet18_histology", "histology")
    result = predict(checkpoint, [case.image for case in cases], tmp_path / "out", batch_size=1)
    temperature = load_trained(checkpoint).reference.temperature
    for case, row in zip(cases, read_own_csv(result.table), strict=True):
        expected = special.expit(special.logit(float(scores[case.name]["p_stroma"])) / temperature)
        assert float(row["p_stroma"]) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("config", "kind"), [("deepall_resnet18_histology", "histology"), ("deepall_unet_liver", "ct")]
)
def test_the_features_of_a_review_cost_no_pass_of_their_own(config, kind, tmp_path):
    checkpoint, cases, _ = train(tmp_path, config, kind, *(TINY_UNET if kind == "ct" else ()))
    model, scan, passed = load_trained(checkpoint), read_scan(cases[0].image), []
    expected = model.pooled_features(model.prepare(scan).typical_patches()).mean(axis=0)
    model.network.backbone.register_forward_pre_hook(lambda _, inputs: passed.extend(inputs[0]))
    result = Predictor(model, flips=True, batch_size=3)(scan)
    assert result.features == pytest.approx(expected, rel=1e-3, abs=1e-5)
    assert len(passed) == 2 * len(model.prepare(scan).origins)


def test_a_model_that_slides_a_window_exports_with_the_same_results(tmp_path):
    options = *TINY_UNET, "model.test_cfg.mode=slide"
    options += "model.test_cfg.crop_size=[48,32]", "model.test_cfg.stride=[48,20]"
    checkpoint, cases, _ = train(tmp_path, "deepall_unet_liver", "ct", *options)
    export(checkpoint, exported := tmp_path / "model.onnx")
    assert_same_results(checkpoint, exported, [cases[0].image])
