"""The parts in stock configs, under the hosts' own train.py."""

import importlib.util
import json
import os
import runpy
import shutil
import uuid
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image

import dfq_mm.engine  # noqa: F401
from tests.processes import run_here
from tests.runs import assert_same_weights, python, weights

SEGFORMER = "mmseg::segformer/segformer_mit-b0_8xb2-160k_ade20k-512x512.py"
SEG_DATA = """
def _site(name):
    return dict(
        type="BaseSegDataset", data_root={root!r} + "/" + name, img_suffix=".png",
        data_prefix=dict(img_path="images", seg_map_path="masks"),
        metainfo=dict(classes=["a", "b", "c"]),
        pipeline=[dict(type=t) for t in ("LoadImageFromFile", "LoadAnnotations", "PackSegInputs")],
    )
"""
# Only what makes the test small: a CPU, no download, tiny images and no validation set.
SEG_SMALL = (
    "model.backbone.init_cfg=None",
    "model.data_preprocessor.size=(48,48)",
    "model.decode_head.num_classes=3",
    "train_dataloader.num_workers=1",
    "default_hooks.logger.interval=1",
    "default_hooks.checkpoint.interval=2",
    *(f"val_{section}=None" for section in ("cfg", "dataloader", "evaluator")),
)


def command(host, config, work_dir, *options, resume=False):
    tool = Path(importlib.util.find_spec(host).origin).parent / ".mim" / "tools" / "train.py"
    flags = ["--resume"] if resume else []
    return [*map(str, (tool, config, "--work-dir", work_dir)), *flags, "--cfg-options", *options]


def train_here(*words):
    """Importing a host takes seconds, so only each host's first run gets a process of its own."""
    # Runners in one process would share the visualiser of one name, and its folder.
    argv = [*words, f"visualizer.name=run-{uuid.uuid4()}"]
    with mock.patch.dict(os.environ):
        assert run_here(argv, lambda: runpy.run_path(argv[0], run_name="__main__")) == 0


def logged(work_dir):
    lines = sorted(work_dir.glob("*/vis_data/scalars.json"))[-1].read_text().splitlines()
    return [json.loads(line) for line in lines]


@pytest.fixture(scope="module")
def stock_sites(tiny_sites, tmp_path_factory):
    root = tmp_path_factory.mktemp("stock")
    for site in ("Domain1", "Domain2", "Domain3"):
        source = tiny_sites("fundus") / site / "train" / "ROIs"
        shutil.copytree(source / "image", root / site / "images")
        (root / site / "masks").mkdir()
        for path in (source / "mask").iterdir():
            grey = np.array(Image.open(path).convert("L"))
            classes = (grey <= 200).astype(np.uint8) + (grey <= 50)
            Image.fromarray(classes).save(root / site / "masks" / path.name)
    return str(root)


def test_dfq_head_and_the_hook_train_and_resume_in_a_stock_config(stock_sites, tmp_path):
    config = tmp_path / "mine.py"
    config.write_text(f"""
_base_ = [{SEGFORMER!r}]
custom_imports = dict(imports=["dfq_mm.seg"])
model = dict(decode_head=dict(type="DFQHead"))
custom_hooks = [dict(type="RDWTLossHook")]
{SEG_DATA.format(root=stock_sites)}
train_dataloader = dict(dataset=dict(_delete_=True, **_site("Domain1")))
del _site
""")
    # With nothing random in the step, equal losses mean that the resumed run found its batches.
    rates = ("backbone.drop_path_rate", "decode_head.drop_path_rate", "decode_head.dropout_ratio")
    options = (
        *SEG_SMALL,
        "train_cfg.max_iters=4",
        "randomness.seed=0",
        *(f"model.{r}=0" for r in rates),
    )
    python(*command("mmseg", config, tmp_path, *options))
    first, unbroken = logged(tmp_path)[0], weights(tmp_path / "iter_4.pth")
    assert first["loss"] == pytest.approx(first["decode.loss_ce"] + first["loss_rdwt"])

    (tmp_path / "iter_4.pth").unlink()
    (tmp_path / "last_checkpoint").write_text(str(tmp_path / "iter_2.pth"))
    next(tmp_path.glob("*/vis_data/scalars.json")).unlink()
    train_here(*command("mmseg", config, tmp_path, *options, resume=True))
    assert [line["iter"] for line in logged(tmp_path)] == [3, 4]
    assert_same_weights(weights(tmp_path / "iter_4.pth"), unbroken)


def test_a_stock_mmsegmentation_config_trains_episodically(stock_sites, tmp_path):
    config = tmp_path / "episodic.py"
    config.write_text(f"""
_base_ = [{SEGFORMER!r}]
custom_imports = dict(imports=["dfq_mm.seg"])
{SEG_DATA.format(root=stock_sites)}
_sites = [_site("Domain1"), _site("Domain2"), _site("Domain3")]
train_dataloader = dict(
    sampler=dict(type="MixedTaskSampler"),
    dataset=dict(_delete_=True, type="ConcatDataset", datasets=_sites),
)
train_cfg = dict(type="EpisodicTrainLoop", max_iters=2)
del _site
""")
    train_here(*command("mmseg", config, tmp_path, *SEG_SMALL))
    assert "each of 2 meta-train sites" in next(tmp_path.glob("*/*.log")).read_text()
    last = logged(tmp_path)[-1]
    terms = ("decode.loss_ce", "loss_sample_alignment", "loss_prototype_alignment")
    assert last["loss"] == pytest.approx(sum(last[term] for term in terms))
    assert (tmp_path / "iter_2.pth").exists()


def test_a_stock_mmpretrain_config_trains_episodically_by_its_own_epochs(tiny_sites, tmp_path):
    config = tmp_path / "mine.py"
    config.write_text(f"""
_base_ = ["mmpretrain::resnet/resnet18_8xb32_in1k.py"]
custom_imports = dict(imports=["dfq_mm.cls"])
_steps = [dict(type="LoadImageFromFile"), dict(type="RandomResizedCrop", scale=48)]
_steps += [dict(type="PackInputs")]
_root = {str(tiny_sites("histology"))!r}
_sites = [
    dict(type="CustomDataset", data_root=_root + "/Site" + n, pipeline=_steps)
    for n in "12"
]
train_dataloader = dict(
    sampler=dict(type="MixedTaskSampler"),
    dataset=dict(_delete_=True, type="ConcatDataset", datasets=_sites),
)
train_cfg = dict(_delete_=True, type="EpisodicTrainLoop", max_epochs=2)
custom_hooks = [dict(type="RDWTLossHook")]
""")
    small = (
        "model.backbone.base_channels=8",
        "model.head.in_channels=64",
        "model.head.num_classes=2",
        "train_dataloader.batch_size=12",
    )
    small += ("train_dataloader.num_workers=1", "param_scheduler.milestones=[1]")
    python(*command("mmpretrain", config, tmp_path, *small, *SEG_SMALL[-3:]))
    lines = logged(tmp_path)
    assert [(line["epoch"], line["iter"]) for line in lines] == [(1, 2), (2, 4)]
    assert [line["lr"] for line in lines] == pytest.approx([0.1, 0.01])
    assert min(lines[0]["loss_prototype_alignment"], lines[0]["loss_rdwt"]) > 0
    assert torch.load(tmp_path / "epoch_2.pth")["meta"]["iter"] == 4
