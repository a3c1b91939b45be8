"""Whether each method learns under nnU-Net, scored on an unseen site."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from nnunetv2.training.dataloading.nnunet_dataset import nnUNetDatasetBlosc2

from dfq_mm.core import Method
from nnunet_plugin.folders import Folders
from tests.nnunet_plugin.tiny import DATASET, build, flat
from tests.outcomes import MARGIN, METHODS, PRINTED, SIDE, SITES, Outcome, spot


def volume(site, rng):
    images, masks = map(np.stack, zip(*(spot(site, rng) for _ in range(12)), strict=True))
    return ((images - images.mean()) / images.std()).astype(np.float32), (masks > 0).astype(np.int8)


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    folders, rng = Folders.under(tmp_path_factory.mktemp("spots")), np.random.default_rng(0)
    root = folders.preprocessed / DATASET
    (root / "cases").mkdir(parents=True)
    fold = {part: [f"{site}_{part}" for site in SITES[:3]] for part in ("train", "val")}
    for name in fold["train"] + fold["val"]:
        image, mask = (array[None] for array in volume(name[0], rng))
        properties = {"class_locations": {1: np.argwhere(mask)}}
        path = str(root / "cases" / name)
        nnUNetDatasetBlosc2.save_case(image, mask, properties, path, mask.shape, mask.shape)
    (root / "splits_final.json").write_text(json.dumps([fold]))
    (root / "dataset_fingerprint.json").write_text("{}")
    images, truth = map(torch.from_numpy, volume("D", rng))

    def run(*methods):
        block = {"methods": list(methods), "max_iters": 80, "iterations_per_epoch": 20}
        block["validation_iterations_per_epoch"] = 1
        plan = dict(batch_size=3, side=SIDE, widths=(8, 8, 8), labels={"background": 0, "spot": 1})
        trainer = build("DG", block, **plan)
        trainer.disable_checkpointing = True
        trainer.run_training()
        found = trainer.network(images[:, None])[0].argmax(1)
        dice = 2 * (found * truth).sum() / (found.sum() + truth.sum())
        return Outcome(
            dice.item(), flat(trainer.network.parameters()), Path(trainer.log_file).read_text()
        )

    with pytest.MonkeyPatch.context() as patch:
        for name, value in {**folders.environment(), "nnUNet_n_proc_DA": "0"}.items():
            patch.setenv(name, value)
        run.plain = run()
        yield run


@pytest.mark.parametrize("name", METHODS)
def test_each_method_acts_and_learns_about_as_well_as_plain_training(outcome, name):
    assert outcome.plain.score > 0.8
    trained = outcome(METHODS[name])
    assert trained.score > outcome.plain.score - MARGIN
    assert trained.shows_work_of(name, outcome.plain)


def test_a_method_that_does_nothing_fails_that_test(outcome):
    assert not outcome("Idle").shows_work_of("Idle", outcome.plain)


def test_a_run_warns_of_an_overpowering_term_and_of_empty_masks(outcome):
    class Blinds(Method):
        def after_step(self, net):
            net.classifier.bias.data[0] = 1e3

    log = outcome(dict(PRINTED, sample_weight=1e4), "Blinds").log
    assert "WARNING: loss_sample_alignment has outweighed" in log
    assert "background only" in log
