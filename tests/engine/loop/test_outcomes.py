"""Whether each method learns, in mmsegmentation and in mmpretrain, scored on an unseen site."""

import functools

import numpy as np
import pytest
import torch
from PIL import Image

from dfq_mm.engine.run.training import train
from tests.outcomes import (
    CLASSIFYING_RIVALS,
    HEADS,
    MARGIN,
    METHODS,
    PRINTED,
    RIVALS,
    SIDE,
    SITES,
    Outcome,
    spot,
)
from tests.runs import tiny_config, weights

STAGES = dict(strides=(1, 1, 1), enc_num_convs=(1, 1, 1), enc_dilations=(1, 1, 1))
DECODER = dict(dec_num_convs=(1, 1), downsamples=(True, True), dec_dilations=(1, 1))


def write_sites(root, task, brighter):
    """The unseen site's pictures are ``brighter`` by that much."""
    rng = np.random.default_rng(0)
    for site in SITES:
        for number in range(20):
            dark = task == "classification" and number % 2
            image, mask = spot(site, rng, -1 if dark else 1)
            image = (image + brighter * (site == "D")).clip(0, 1)
            parts = {"images": image, "masks": mask / 255}
            if task == "classification":
                parts = {"dark" if dark else "bright": image}
            for folder, array in parts.items():
                (root / site / folder).mkdir(parents=True, exist_ok=True)
                picture = Image.fromarray((array * 255).round().astype(np.uint8))
                picture.save(root / site / folder / f"{site}{number}.png")
    return root


def config(task, data, folder):
    options = (f"data.preprocessing.size={SIDE}", "data.test_fraction=0")
    name = "deepall_unet_liver" if task == "segmentation" else "deepall_resnet18_histology"
    cfg = tiny_config(data, folder, *options, name=name, target_site="D", iterations=80)
    cfg.train_dataloader.batch_size, cfg.optim_wrapper.optimizer.lr = 9, 1e-2
    cfg.param_scheduler = [dict(type="PolyLR", by_epoch=False)]
    if task == "segmentation":
        cfg.data.preprocessing, cfg.optim_wrapper.optimizer.lr = dict(size=SIDE), 2e-2
        cfg.data.labels = dict(
            classes=["background", "rim", "core"], structures=dict(disc=[1, 2], core=[2])
        )
        cfg.model.data_preprocessor.update(mean=[116.0] * 3, std=[58.0] * 3)
        cfg.model.backbone.update(base_channels=8, num_stages=3, **STAGES, **DECODER)
        # As in most stock heads, the classifier reads a ReLU's output.
        cfg.model.decode_head = dict(
            type="FusionHead",
            in_channels=[8],
            in_index=[-1],
            channels=16,
            num_classes=3,
            regions=[[1, 2], [2]],
            # Without a start near the structures' share, a run this short may end before they show.
            init_cfg=dict(type="Normal", std=0.01, bias=-4.0, override=dict(name="conv_seg")),
        )
    else:
        cfg.data.labels = dict(classes=["bright", "dark"])
        sizes = dict(stem_channels=16, base_channels=16, num_stages=1, out_indices=(0,))
        cfg.model.backbone = dict(
            type="ResNet_CIFAR", depth=18, strides=(2,), dilations=(1,), **sizes
        )
        cfg.model.neck = dict(type="GeneralizedMeanPooling", p=4.0, p_trainable=False)
        cfg.model.head.update(in_channels=16, width=16)
    return cfg


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    @functools.cache
    def data(task, brighter):
        return write_sites(tmp_path_factory.mktemp(task), task, brighter)

    def run(task, *methods, brighter=0.0):
        cfg = config(task, data(task, brighter), tmp_path_factory.mktemp("run"))
        cfg.train_cfg.methods, cfg.log_level = list(methods), "INFO"
        for head in (HEADS[name] for name in HEADS if name in methods):
            cfg.model.decode_head.update(type=head, decoder="linear")
        finished = train(cfg)
        (log,) = finished.work_dir.glob("*/*.log")
        trained = torch.cat([tensor.flatten() for tensor in weights(finished.checkpoint).values()])
        return Outcome(next(iter(finished.summary["mean"].values())), trained, log.read_text())

    run.once = functools.cache(run)
    return run


@pytest.mark.parametrize(
    ("name", "task"),
    # Like the printed form, the authors' is for a trained network, and loses small structures.
    [(name, "classification") for name in (*METHODS, *CLASSIFYING_RIVALS)]
    + [(name, "segmentation") for name in (*METHODS, *RIVALS, *HEADS) if name != "authors"],
)
def test_each_method_acts_and_learns_about_as_well_as_plain_training(outcome, name, task):
    plain, method = outcome.once(task), METHODS.get(name, name)
    assert plain.score > 0.85
    if (name, task) == ("MASF", "segmentation"):
        # At its authors' weight, the triplet loss slows the learning of the smallest structure.
        method = dict(type=name, local_weight=2e-4)
    trained = (outcome.once if isinstance(method, str) else outcome)(task, method)
    assert trained.score > plain.score - MARGIN
    assert trained.shows_work_of(name, plain)


@pytest.mark.parametrize("task", ["classification", "segmentation"])
def test_a_method_that_does_nothing_fails_that_test(outcome, task):
    assert not outcome(task, "Idle").shows_work_of("Idle", outcome.once(task))


def test_the_printed_form_fails_that_test(outcome):
    assert outcome("segmentation", PRINTED).score < outcome.once("segmentation").score - MARGIN


def test_etta_holds_at_a_brighter_site_where_plain_training_does_not(outcome):
    etta, plain = (outcome("segmentation", *methods, brighter=0.17) for methods in (["ETTA"], []))
    assert etta.score > plain.score + MARGIN


def test_a_run_warns_of_an_overpowering_term_and_of_empty_masks_and_the_default_does_not(outcome):
    warnings = ("loss_sample_alignment has outweighed", "background only")
    overpowered = outcome("segmentation", dict(PRINTED, sample_weight=100))
    assert overpowered.score == 0
    assert all(warning in overpowered.log for warning in warnings)
    assert not any(warning in outcome.once("segmentation", "ETTA").log for warning in warnings)
