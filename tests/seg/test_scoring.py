import csv
import json

import numpy as np
import pytest
import torch
from medpy.metric import binary
from PIL import Image

from dfq_mm import Predictor
from dfq_mm.cli.main import main
from dfq_mm.data.layouts import load_cases
from dfq_mm.data.scans import read_mask, read_scan
from dfq_mm.engine.predicting.trained import load_trained
from dfq_mm.engine.run.configs import RunOptions
from dfq_mm.engine.run.testing import score_checkpoint
from dfq_mm.engine.run.training import train
from dfq_mm.inference.predict import predict
from dfq_mm.metrics.results import read_results
from dfq_mm.metrics.scoring import score_folder
from dfq_mm.seg import CaseMetric
from tests.runs import tiny_config

LEARN = (
    "optim_wrapper.optimizer.lr=5e-3",
    "data.preprocessing.size=40",
    "model.backbone.embed_dims=8",
    "model.decode_head.in_channels=[8,16,40,64]",
    "model.decode_head.channels=96",
)


@pytest.fixture(scope="module")
def fundus_run(tiny_sites, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    cfg = tiny_config(tiny_sites("fundus"), folder, *LEARN, iterations=40, target_site="Domain1")
    cfg.custom_hooks = [
        dict(type="FlipAveragingHook"),
        dict(type="EMAHook", momentum=0.3, update_buffers=True),
    ]
    return train(cfg)


@pytest.fixture(scope="module")
def volume_run(tiny_sites, tmp_path_factory):
    data, folder = tiny_sites("ct"), tmp_path_factory.mktemp("run")
    name = "dfq_mit-b0_prostate-128"
    options = (*LEARN, "train_cfg.augmentations=None", "data.empty_slices=False")
    return train(tiny_config(data, folder, *options, name=name, iterations=80, target_site="Site1"))


def close_to(name, score):
    """Other kernels and batch sizes round differently, which can tip a pixel on a contour."""
    return pytest.approx(score, abs=5e-3) if name == "dice" else pytest.approx(score, rel=0.03)


def assert_same_scores(found, expected):
    assert {(r.case, r.structure, n): v for r in found for n, v in r.scores.items()} == {
        (r.case, r.structure, n): close_to(n, v) for r in expected for n, v in r.scores.items()
    }


def test_the_runs_scores_are_medpys_on_the_predicted_files(fundus_run, tiny_sites, tmp_path):
    cases = [c for c in load_cases(tiny_sites("fundus")).of_site("Domain1") if c.split == "test"]
    done = predict(fundus_run.checkpoint, [case.image for case in cases], tmp_path).done
    with (fundus_run.work_dir / "cases.csv").open() as file:
        rows = {(row["case"], row["structure"]): row for row in csv.DictReader(file)}
    assert len(rows) == 2 * len(cases)
    for case, result in zip(cases, done, strict=True):
        for structure, limit in (("disc", 200), ("cup", 50)):
            found, truth = (
                np.array(Image.open(p).convert("L")) <= limit for p in (result.mask, case.mask)
            )
            row = rows[case.name, structure]
            assert float(row["dice"]) == close_to("dice", binary.dc(found, truth))
            assert float(row["asd"]) == close_to("asd", binary.asd(found, truth))
    assert fundus_run.summary["mean"]["dice"] > 0.5


def test_an_array_is_predicted_as_its_file_is(volume_run, tiny_sites, tmp_path):
    scan = read_scan(load_cases(tiny_sites("ct")).cases[0].image)
    (row,) = predict(volume_run.checkpoint, scan.path, tmp_path).done
    result = Predictor.load(volume_run.checkpoint)(scan.array, scan.spacing)
    np.testing.assert_array_equal(result.mask, read_mask(row.mask, scan) > 0)
    assert result.mask.any()


def test_volumes_are_scored_whole_as_score_does(volume_run, tiny_sites, tmp_path):
    predict(volume_run.checkpoint, tiny_sites("ct") / "Site1" / "images", tmp_path)
    labels = load_trained(volume_run.checkpoint).labels
    expected = score_folder(tmp_path, tiny_sites("ct"), labels=labels, sites=["Site1"]).rows
    assert_same_scores(read_results(volume_run.work_dir).rows, expected)
    assert (len(expected), volume_run.summary["distance_unit"]) == (3, "mm")
    assert volume_run.summary["mean"]["dice"] > 0.2


@pytest.mark.parametrize(
    ("run", "batch_size"), [("fundus_run", 1), ("volume_run", 1), ("volume_run", 8)]
)
def test_testing_repeats_the_runs_scores_at_any_batch_size(run, batch_size, request, tmp_path):
    run = request.getfixturevalue(run)
    options = RunOptions(
        work_dir=tmp_path, cfg_options=[f"test_dataloader.batch_size={batch_size}"]
    )
    score_checkpoint(run.work_dir / "config.py", run.checkpoint, options)
    assert_same_scores(read_results(tmp_path).rows, read_results(run.work_dir).rows)


def test_the_test_command_keeps_the_runs_own_results_and_flags_a_seen_site(fundus_run):
    folder = fundus_run.work_dir
    before = (folder / "summary.json").read_bytes()
    arguments = ["test", str(folder / "config.py"), str(fundus_run.checkpoint)]
    assert main([*arguments, "--protocol", "paper", "--target-site", "Domain2"]) == 0
    summary = json.loads((folder / "test_Domain2_paper" / "summary.json").read_text())
    assert (summary["protocol"], summary["target_was_seen"]) == ("paper", True)
    assert (folder / "summary.json").read_bytes() == before


def test_a_checkpoint_of_another_model_is_refused(fundus_run, tmp_path, capsys):
    arguments = [
        "deepall_mit-b0_fundus-128",
        str(fundus_run.checkpoint),
        "--work-dir",
        str(tmp_path),
    ]
    assert main(["test", *arguments]) == 2
    assert "does not fit" in capsys.readouterr().err


def test_flip_averaging_commutes_with_mirroring(fundus_run):
    model = load_trained(fundus_run.checkpoint)
    images = np.random.default_rng(0).random((2, 3, 40, 40), dtype=np.float32)
    mirrored = images[..., ::-1].copy()
    np.testing.assert_allclose(model.logits(mirrored)[..., ::-1], model.logits(images), atol=1e-4)
    assert not np.allclose(model.logits(images, flips=False), model.logits(images), atol=1e-3)


def test_stock_inference_reads_our_checkpoint(fundus_run, tiny_sites):
    from mmseg.apis import inference_model, init_model

    options = {"test_pipeline.1.scale": (48, 48)}
    stock = init_model(
        fundus_run.work_dir / "config.py", str(fundus_run.checkpoint), "cpu", options
    )
    path = load_cases(tiny_sites("fundus")).cases[0].image
    image = np.array(Image.open(path), np.float32).transpose(2, 0, 1)[None] / 255
    logits = load_trained(fundus_run.checkpoint).logits(image, flips=False)[0]
    (disc, cup), clear = logits > 0, (abs(logits) > 1e-3).all(axis=0)
    found = inference_model(stock, str(path)).pred_sem_seg.data[0].numpy()
    assert clear.mean() > 0.99
    np.testing.assert_array_equal(found[clear], np.where(cup, 2, disc)[clear])


def test_a_stock_dataset_is_scored_by_image_without_the_background():
    metric = CaseMetric()
    metric.dataset_meta = {"classes": ["background", "organ"]}
    for name, (found, true) in {"large": (8, 8), "small": (1, 3)}.items():
        prediction, truth = torch.zeros(2, 1, 10, 10)
        prediction[0, 0, :found], truth[0, 0, :true] = 1, 1
        logits = {"data": torch.cat([1 - prediction, prediction])}
        metric.process(
            {}, [{"img_path": name, "seg_logits": logits, "gt_sem_seg": {"data": truth}}]
        )
    assert metric.evaluate(2)["case/dice"] == pytest.approx((1 + 0.5) / 2)


@pytest.mark.parametrize(("absent", "dice"), [(None, 0.5), ("perfect", 0.75)])
def test_validation_leaves_out_what_neither_mask_holds(absent, dice):
    metric = CaseMetric(absent=absent)
    metric.dataset_meta = {"classes": ["background", "organ", "tumour"]}
    logits, truth = torch.ones(3, 4, 4), torch.zeros(1, 4, 4)
    logits[1, 0, 0], truth[0, 0, :3] = 2, 1
    sample = {"img_path": "a", "seg_logits": {"data": logits}, "gt_sem_seg": {"data": truth}}
    metric.process({}, [sample])
    assert metric.evaluate(1)["case/dice"] == dice
