"""bf16 on a CPU. Any CPU can emulate it, so these tests say that it is native."""

import json

import numpy as np
import pytest
import torch

from dfq_mm.engine.predicting.trained import load_trained
from dfq_mm.engine.run.runner import build_runner
from dfq_mm.engine.run.training import train
from tests.runs import tiny_config


@pytest.fixture
def native(monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True, raising=False)
    monkeypatch.delenv("DFQ_MM_BF16")
    return monkeypatch


def predicted(checkpoint):
    """The logits of some images, and the precision that the classifier predicts and tunes in."""
    model, seen = load_trained(checkpoint, "cpu"), []
    model.network.decode_head.conv_seg.register_forward_hook(
        lambda *call: seen.append(call[2].dtype)
    )
    images = np.random.default_rng(0).random((2, 3, 48, 48), np.float32)
    model.loss(model.network, torch.from_numpy(images), torch.zeros(2, 48, 48).long()).backward()
    logits = model.logits(images)
    (precision,) = set(seen)
    return logits, precision


def test_what_was_trained_in_bf16_predicts_in_it_unless_that_is_off(native, tiny_sites, tmp_path):
    run = train(tiny_config(tiny_sites("fundus"), tmp_path, iterations=1))
    assert json.loads((run.work_dir / "summary.json").read_text())["precision"] == "bf16"
    halved, precision = predicted(run.checkpoint)
    assert (halved.dtype, precision) == (np.float32, torch.bfloat16)
    native.setenv("DFQ_MM_BF16", "0")
    full, precision = predicted(run.checkpoint)
    assert precision == torch.float32
    np.testing.assert_allclose(halved, full, atol=0.05 * np.abs(full).max())


def test_what_was_trained_in_fp32_predicts_in_fp32(native, tiny_sites, tmp_path):
    options = ("train_cfg.fast.bf16=False",)
    run = train(tiny_config(tiny_sites("fundus"), tmp_path, *options, iterations=1))
    assert predicted(run.checkpoint)[1] == torch.float32


def test_validation_has_the_precision_of_training(native, tiny_sites, tmp_path):
    runner, seen = build_runner(tiny_config(tiny_sites("fundus"), tmp_path, iterations=1)), set()
    runner.model.decode_head.conv_seg.register_forward_hook(
        lambda *call: seen.add(call[2].dtype) if runner.iter else None
    )
    runner.train()
    assert seen == {torch.bfloat16}
