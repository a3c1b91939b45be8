"""Whole runs on sagittal scans with one lesion each, and a new site where there are two."""

import shutil

import numpy as np
import pytest
import torch

from dfq_mm import Predictor
from dfq_mm.data.layouts import load_cases
from dfq_mm.data.scans import read_case, read_mask, scan_from_array, write_mask, write_volume
from dfq_mm.engine.checkpoints.files import read_checkpoint
from dfq_mm.engine.run.configs import RunOptions, load_config
from dfq_mm.engine.run.runner import build_runner
from dfq_mm.engine.run.testing import score_checkpoint
from dfq_mm.engine.run.training import train
from dfq_mm.metrics.results import read_results
from tests.runs import QUIET, assert_same_weights, tiny_config, weights

SMALL = (
    "model.backbone.base_channels=4",
    "model.decode_head.in_channels=4",
    "model.decode_head.channels=4",
    "data.preprocessing.size=32",
    "data.test_fraction=0",
    "data.labels.site_label_maps=None",
    "train_dataloader.batch_size=4",
)


def write_sites(root, *, specks=False):
    """Four sagittal slices a case. A speck is as bright as a lesion, and is not labelled."""
    rng = np.random.default_rng(0)
    for site in "ABC":
        for case in range(5):
            mask, (top, front) = np.zeros((32, 32, 4), np.uint8), rng.integers(2, 6, 2)
            mask[top : top + 10, front : front + 10, 1:] = 1
            mask[20:29, 20:29, 1:] = site == "C"
            image = rng.normal(0, 5, mask.shape) + 200 * mask
            image[24:27, 4:7, 2] += 200 * specks
            like = scan_from_array(mask, (1, 1, 4))
            for kind in ("images", "masks"):
                (root / site / kind).mkdir(parents=True, exist_ok=True)
            write_volume(root / site / f"images/{site}{case}.nii", image.astype(np.float32), like)
            write_mask(root / site / f"masks/{site}{case}.nii", mask, like)
    return root


@pytest.fixture(scope="module")
def sites(tmp_path_factory):
    return write_sites(tmp_path_factory.mktemp("sites"))


@pytest.fixture(scope="module")
def auto_run(sites, tmp_path_factory):
    folder, options = tmp_path_factory.mktemp("run"), (*QUIET, "train_dataloader.batch_size=4")
    given = RunOptions(sites, "C", "none", 60, work_dir=folder, cfg_options=options)
    return train(load_config("auto", given))


def test_auto_keeps_a_second_lesion(auto_run):
    assert auto_run.summary["mean"]["dice"] > 0.9
    assert auto_run.summary["remove_strays"] == []


def test_auto_sees_the_four_acquired_slices_and_mirrors_none(auto_run, sites):
    model = Predictor.load(auto_run.checkpoint).model
    assert len(model.preprocessing.planes(read_case(load_cases(sites).cases[0]))) == 4
    assert model.flip_axes == ()


def test_a_checkpoint_that_stored_the_largest_piece_keeps_a_second_lesion(
    auto_run, sites, tmp_path
):
    folder = shutil.copytree(auto_run.work_dir, tmp_path / "run")
    content = read_checkpoint(folder / "best.pth")
    content["meta"].pop("remove_strays", None)
    content["meta"]["largest_component"] = True
    torch.save(content, folder / "best.pth")
    case = load_cases(sites).of_site("C")[0]
    scan, predictor = read_case(case), Predictor.load(folder / "best.pth")
    assert predictor(scan).mask[read_mask(case.mask, scan) > 0].mean() > 0.85
    summary = score_checkpoint(folder / "config.py", folder / "best.pth").summary
    assert summary["mean"]["dice"] > 0.9
    assert summary["remove_strays"] == list(predictor.cleaned) == list(predictor.labels.structures)
    paper = score_checkpoint(folder / "config.py", folder / "best.pth", protocol="paper").summary
    assert paper["largest_component"] is True


def test_specks_are_removed_where_validation_gains(auto_run, tmp_path):
    data = write_sites(tmp_path / "data", specks=True)
    options = (f"load_from={auto_run.checkpoint}", "optim_wrapper.optimizer.lr=0")
    given = RunOptions(data, "C", None, 1, work_dir=tmp_path / "run", cfg_options=options)
    run = train(load_config(auto_run.work_dir / "config.py", given))
    assert len(run.summary["remove_strays"]) == 1
    scored = {row.case: row.scores["dice"] for row in read_results(run.work_dir).rows}
    case = load_cases(data).of_site("C")[0]
    scan = read_case(case)
    found, truth = Predictor.load(run.checkpoint)(scan).mask, read_mask(case.mask, scan)
    assert not found[24:27, 4:7].any()
    dice = 2 * (found * truth).sum() / (found.sum() + truth.sum())
    assert dice == pytest.approx(scored[case.name], abs=0.005)
    assert dice > 0.9


def test_a_written_config_follows_the_sources_and_leaves_out_its_flips(sites, tmp_path):
    def run(name, *options):
        settings = dict(name="deepall_unet_liver", iterations=2, target_site="C")
        cfg = tiny_config(sites, tmp_path / name, *SMALL, *options, **settings)
        cfg.custom_hooks = [dict(type="FlipAveragingHook")] * (name == "flips")
        return train(cfg)

    flips = run("flips", "train_cfg.augmentations=[Flip]")
    plain = run("plain", "train_cfg.augmentations=None")
    assert_same_weights(weights(flips.checkpoint), weights(plain.checkpoint))
    assert flips.summary["mean"] == plain.summary["mean"]
    scan = read_case(load_cases(sites).cases[0])
    predictor = Predictor.load(flips.checkpoint, flips=True)
    assert len(predictor.model.preprocessing.planes(scan)) == 4
    expected = Predictor.load(plain.checkpoint)(scan).probabilities
    np.testing.assert_array_equal(predictor(scan).probabilities, expected)


def test_the_hosts_test_cuts_as_the_checkpoint_was_trained(sites, tmp_path):
    settings = dict(name="deepall_unet_liver", iterations=1, target_site="C")
    axial = "data.preprocessing.slice_planes=[]"
    run = train(tiny_config(sites, tmp_path / "run", *SMALL, axial, **settings))
    cfg = tiny_config(sites, tmp_path / "test", *SMALL, f"load_from={run.checkpoint}", **settings)
    runner = build_runner(cfg)
    assert runner.test()["case/dice"] == pytest.approx(run.summary["mean"]["dice"], abs=1e-3)
    assert len(runner.test_dataloader.dataset) == 5 * 32
