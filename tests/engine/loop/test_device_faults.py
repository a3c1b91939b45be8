"""What goes wrong on a GPU, as far as a CPU can show it."""

from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional as F

from dfq_mm.data.errors import InputError
from dfq_mm.engine.host.tasks import Task
from dfq_mm.engine.loop import dry_run
from dfq_mm.engine.loop.fast import FastSettings, sped_up
from dfq_mm.engine.run.runner import training_precision
from dfq_mm.engine.run.training import build_runner, train
from dfq_mm.inference.networks import chosen_device
from tests.runs import tiny_config


@pytest.fixture(scope="module")
def runner(tiny_sites, tmp_path_factory):
    return build_runner(tiny_config(tiny_sites("fundus"), tmp_path_factory.mktemp("run")))


def after_dry_run(runner, before_backbone):
    with runner.model.backbone.register_forward_pre_hook(lambda _, x: before_backbone(*x)):
        loader = runner.train_loop.batches.loader
        return dry_run.dry_run(Task.of(runner.model), loader, FastSettings(), False)


@pytest.mark.parametrize(
    ("faulty", "pool", "channels_last"),
    [
        ("cpu", torch.nn.AvgPool2d(3, 1, 1), False),
        ("cpu", lambda x: F.avg_pool2d(x, (1, 3), 1, padding=(0, 1)), False),
        ("cpu", torch.nn.AvgPool2d(1, ceil_mode=True), True),
        ("cuda", torch.nn.AvgPool2d(3, 1, 1), True),
    ],
)
def test_padded_pooling_keeps_its_layout(runner, monkeypatch, faulty, pool, channels_last):
    monkeypatch.setattr(dry_run, "_WRONG_PADDED_POOLING", (faulty,))
    assert after_dry_run(runner, pool).channels_last == channels_last
    assert runner.model.backbone.layers[0][0].projection.weight.is_contiguous() != channels_last


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (torch.cuda.OutOfMemoryError("CUDA out of memory. Tried"), "^memory ran out"),
        (RuntimeError("CUDA error: no kernel image is available"), "on the GPU: CUDA error: no"),
        (RuntimeError("cuDNN error: CUDNN_STATUS_NOT_INITIALIZED"), "on the GPU: cuDNN"),
        (RuntimeError("Sizes of tensors must match"), "cannot take the 3×48×48 images"),
    ],
)
def test_a_failed_first_pass_names_its_cause(runner, error, message):
    def fail(_images):
        raise error

    with pytest.raises(InputError, match=message):
        after_dry_run(runner, fail)


def test_a_scaler_leaves_an_overflow_to_the_fused_kernel(runner):
    weight = torch.nn.Parameter(torch.ones(2))
    adam, scaler, calls = torch.optim.Adam([weight], 0.5), torch.GradScaler("cpu"), []
    adam.register_step_pre_hook(lambda *_: calls.append(None))
    with sped_up(Task.of(runner.model), SimpleNamespace(optimizer=adam), FastSettings()):
        for factor in (torch.inf, 1):
            adam.zero_grad()
            scaler.scale(weight.sum() * factor).backward()
            scaler.step(adam)
            scaler.update()
    # A scaler that had read the overflow on the host would have skipped the first call.
    assert len(calls) == 2
    assert weight.tolist() == pytest.approx([0.5, 0.5])


@pytest.mark.skipif(torch.cuda.is_available(), reason="the GPU works")
def test_an_assigned_gpu_that_cannot_be_used_is_refused(tiny_sites, tmp_path, monkeypatch):
    for hidden in ("", "-1", "NoDevFiles"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", hidden)
        assert chosen_device(None).type == "cpu"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-aa,3")
    assert chosen_device("cpu").type == "cpu"
    with pytest.raises(InputError, match=r"(?s)assigns GPU GPU-aa, 3.*CUDA_VISIBLE_DEVICES=-1"):
        train(tiny_config(tiny_sites("fundus"), tmp_path))


@pytest.mark.skipif(torch.cuda.is_available(), reason="it expects the CPU")
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_summary_records_device_and_precision(tiny_sites, tmp_path, precision):
    option = f"train_cfg.fast.bf16={precision == 'bf16'}"
    summary = train(tiny_config(tiny_sites("fundus"), tmp_path, option, iterations=1)).summary
    assert (summary["device"], summary["gpu"], summary["precision"]) == ("cpu", None, precision)


@pytest.mark.parametrize(("dtype", "name"), [(None, "fp16"), (torch.bfloat16, "bf16")])
def test_amp_has_its_own_precision(dtype, name):
    wrapper = SimpleNamespace(loss_scaler=object(), cast_dtype=dtype)
    assert training_precision(SimpleNamespace(optim_wrapper=wrapper)) == name
