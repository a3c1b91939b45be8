"""What our trainers do by default that stock nnU-Net does not."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from nnunetv2.run.run_training import maybe_load_checkpoint
from nnunetv2.training.dataloading.nnunet_dataset import nnUNetDatasetBlosc2

from dfq_mm.cli.main import main
from nnunet_plugin import trainers
from tests.nnunet_plugin.tiny import DATASET, build, flat, started, write_cases

ONE = {"background": 0, "kidney": 1}
TWO = {"background": 0, "kidney_1": 1, "kidney_2": 2}
NO_SITES = {"site_pattern": None}


def ball(centre, radius):
    offsets = np.indices((16, 16, 16)) - np.reshape(centre, (3, 1, 1, 1))
    return np.linalg.norm(offsets, axis=0) < radius


def write(folders, draw, count=12):
    """Cases with no site. ``draw`` gives an image and its mask."""
    root, rng = folders.preprocessed / DATASET, np.random.default_rng(0)
    (root / "cases").mkdir(parents=True)
    names = [f"case{number}" for number in range(count)]
    for name in names:
        image, mask = (array[None] for array in draw(rng))
        image = (image + rng.normal(0, 0.05, image.shape)).astype(np.float32)
        properties = {"class_locations": {kind: np.argwhere(mask == kind) for kind in (1, 2)}}
        path = str(root / "cases" / name)
        nnUNetDatasetBlosc2.save_case(
            image, mask.astype(np.int8), properties, path, mask.shape, mask.shape
        )
    (root / "splits_final.json").write_text(json.dumps([{"train": names[2:], "val": names[:2]}]))
    (root / "dataset_fingerprint.json").write_text("{}")


def kidneys(left, right):
    first, second = ball((7.5, 7.5, 3), 2.6), ball((7.5, 7.5, 12), 2.6)
    return lambda rng: (1.0 * (first | second), left * first + right * second)


@pytest.mark.parametrize(
    ("values", "labels", "axes", "mirrored"),
    [
        ((1, 2), TWO, 2, (0,)),
        ((1, 2), TWO, 3, (0, 1)),
        ((1, 0), ONE, 2, (0,)),
        ((1, 1), ONE, 2, (0, 1)),
        ((1, 2), {"background": 0, "left kidney": 1, "right kidney": 2}, 2, None),
    ],
)
@pytest.mark.parametrize("name", ["ETTA", "RDWT"])
def test_an_axis_with_sides_is_neither_mirrored_nor_turned_over(
    folders, name, values, labels, axes, mirrored
):
    write(folders, kidneys(*values))
    trainer = started(name, NO_SITES, labels=labels, axes=axes, batch_size=8)
    assert trainer.inference_allowed_mirroring_axes == mirrored
    masks = torch.cat([next(trainer.dataloader_train)["target"][0] for _ in range(12)])
    columns = torch.nonzero(masks == 1)[:, -1]
    assert ((columns > 8).float().mean() < 0.02) == (values != (1, 1))


def test_the_baseline_still_mirrors_sides_and_the_block_may_choose(folders):
    write(folders, kidneys(1, 2))
    assert started("DeepAll", NO_SITES, labels=TWO).inference_allowed_mirroring_axes == (0, 1)
    block = {**NO_SITES, "mirror_axes": [1]}
    assert started("ETTA", block, labels=TWO).inference_allowed_mirroring_axes == (1,)


def test_an_exported_model_keeps_its_sides(folders, tmp_path):
    write(folders, kidneys(1, 2))
    trainer = build("ETTA", {**NO_SITES, "max_iters": 1}, labels=TWO)
    trainer.run_training()
    assert "synthesised from the one source site" in Path(trainer.log_file).read_text()
    assert main(["nnunet", "export", trainer.output_folder_base, f"--out={tmp_path}/out"]) == 0
    exported = torch.load(tmp_path / "out/fold_0/checkpoint_final.pth")
    assert exported["inference_allowed_mirroring_axes"] == (0,)


@pytest.mark.parametrize(("length", "mirrored"), [({"max_iters": 600}, (1,)), ({}, (0, 1))])
def test_only_a_short_run_spares_itself_upside_down_images(folders, length, mirrored):
    organ, depth = ball((7.5, 7.5, 7.5), 3), np.linspace(2, 0, 16)[:, None]
    write(folders, lambda rng: (organ + depth, organ))
    trainer = started("ETTA", {**NO_SITES, **length}, labels=ONE)
    assert trainer.inference_allowed_mirroring_axes == mirrored


@pytest.mark.parametrize(
    ("name", "block", "kind"),
    [
        ("ETTA", {}, "SGD"),
        ("ETTA", {"max_iters": 600}, "AdamW"),
        ("DG", {"num_epochs": 4, "methods": []}, "AdamW"),
        ("RDWT", {"max_iters": 600, "optimizer": "sgd"}, "SGD"),
        ("RDWT", {"optimizer": "adamw"}, "AdamW"),
        ("DeepAll", {"max_iters": 600, "optimizer": "adamw"}, "SGD"),
    ],
)
def test_the_optimiser_suits_the_length(folders, name, block, kind):
    write_cases(folders, sites="AB")
    assert type(started(name, block).optimizer).__name__ == kind


def test_a_subclass_that_shortens_the_run_as_nnunets_do_gets_the_short_schedule(
    folders, monkeypatch
):
    class Short(trainers.nnUNetTrainerETTA):
        def __init__(self, plans, configuration, fold, dataset_json, device):
            super().__init__(plans, configuration, fold, dataset_json, device)
            self.num_epochs, self.num_iterations_per_epoch = 2, 20
            self.num_val_iterations_per_epoch = 1

    write_cases(folders, sites="AB")
    monkeypatch.setattr(trainers, "nnUNetTrainerShort", Short, raising=False)
    trainer, rates = build("Short"), []
    trainer.initialize()
    trainer.optimizer.register_step_pre_hook(lambda o, *_: rates.append(o.param_groups[0]["lr"]))
    trainer.run_training()
    expected = [5e-3 * min((step + 1) / 3, 1) * (1 - step / 40) ** 0.9 for step in range(40)]
    assert rates == pytest.approx(expected)


@pytest.mark.parametrize("regions", [False, True])
def test_the_classifier_starts_at_the_shares_of_the_classes(folders, regions):
    write_cases(folders, sites="AB")
    trainer = build("RDWT", regions=regions, batch_size=16)
    trainer.on_train_start()
    masks = torch.cat([next(trainer.dataloader_train)["target"][0] for _ in range(16)])
    masks = masks if regions else torch.cat([masks == kind for kind in range(3)], 1)
    for head in trainer.network.decoder.seg_layers:
        chances = head.bias.sigmoid() if regions else head.bias.softmax(0)
        torch.testing.assert_close(chances, masks.float().mean((0, 2, 3)), rtol=0.3, atol=0)


@pytest.mark.parametrize(("name", "dtype"), [("ETTA", torch.bfloat16), ("DeepAll", torch.float32)])
def test_a_cpu_with_bf16_trains_in_it(folders, monkeypatch, name, dtype):
    write_cases(folders, sites="AB")
    trainer, seen = started(name, {"episodes": {"alter": 0}}), []
    batch = next(trainer.dataloader_train)
    exact = trainer.terms(batch)["task"]
    monkeypatch.delenv("DFQ_MM_BF16")
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    trainer.net.classifier.register_forward_hook(lambda _, __, logits: seen.append(logits.dtype))
    assert trainer.train_step(batch)["loss"] == pytest.approx(exact.item(), abs=0.02)
    assert seen == [dtype]


@pytest.mark.parametrize(("sizes", "alteration"), [((3, 3.3), "contrast"), ((1, 7), "grey")])
def test_contrast_is_randomised_for_organs_and_kept_for_lesions(folders, sizes, alteration):
    def draw(rng):
        mask = ball((7.5, 7.5, 7.5), math.exp(rng.uniform(*np.log(sizes))))
        return 1.0 * mask, mask

    write(folders, draw)
    described = started("ETTA", NO_SITES, labels=ONE).methods.describe()
    assert f"by the {alteration} alteration" in described


def test_one_site_is_enough_to_find_an_organ_whose_contrast_is_reversed(folders):
    def draw(rng):
        disc = ball((7.5, *rng.uniform(5, 10, 2)), rng.uniform(3, 3.5))[7]
        mask = np.repeat(disc[None], 16, axis=0)
        return mask - 0.15, mask

    write(folders, draw)
    rng = np.random.default_rng(1)
    images, truth = (
        torch.tensor(np.concatenate(a)) for a in zip(*map(draw, [rng] * 4), strict=True)
    )
    images = (torch.tensor(rng.normal(0, 0.05, images.shape)) - images).float()

    def dice(methods):
        block = {**NO_SITES, "methods": methods, "max_iters": 120, "iterations_per_epoch": 120}
        block["validation_iterations_per_epoch"] = 1
        trainer = build("DG", block, labels=ONE, widths=(8, 8, 8))
        trainer.disable_checkpointing = True
        trainer.run_training()
        found = trainer.network(images[:, None])[0].argmax(1)
        return 2 * (found * truth).sum() / (found.sum() + truth.sum())

    assert dice([]) < 0.3
    assert dice(["ETTA"]) > 0.7


@pytest.mark.parametrize("method", ["FedDG", "EpiFCR", "MetaReg"])
def test_methods_copy_the_network_as_it_is_after_pretrained_weights(folders, tmp_path, method):
    write_cases(folders, sites="AB")
    weights = started("DeepAll", {"seed": 5}).network.state_dict()
    torch.save({"network_weights": weights}, tmp_path / "weights.pth")
    trainer = build("DG", {"methods": [method]})
    maybe_load_checkpoint(trainer, False, False, str(tmp_path / "weights.pth"))
    trainer.on_train_start()
    first, parameter = next(trainer.network.named_parameters())
    assert torch.equal(parameter, weights[first])
    trained = {p for group in trainer.optimizer.param_groups for p in group["params"]}
    assert trained == {
        *trainer.network.parameters(),
        *(p for p in trainer.methods.parameters() if p.requires_grad),
    }
    for replica in trainer.methods[method].replicas:
        assert torch.equal(flat(replica), flat(replica.originals))
