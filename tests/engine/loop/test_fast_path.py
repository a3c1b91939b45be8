import functools
import random

import numpy as np
import pytest
import torch
from mmengine.hooks import Hook

from dfq_mm.engine.loop import steps
from dfq_mm.engine.loop.feeds import CacheFeed, LoaderFeed
from dfq_mm.engine.loop.sync_probe import SyncProbe
from dfq_mm.engine.run.training import build_runner
from tests.engine.loop.replay import ReplayRecorder
from tests.runs import tiny_config, without_validation

CAPTURE, EAGER = "train_cfg.fast.capture=True", "train_cfg.fast.capture=False"
CLIP = "optim_wrapper.clip_grad.max_norm=0.5"
EPISODIC = ("train_cfg.type=EpisodicTrainLoop", "train_dataloader.sampler.type=MixedTaskSampler")
PRINTED = (*EPISODIC, "train_cfg.form=printed")


@pytest.fixture
def build(tiny_sites, tmp_path):
    def runner(*options, **settings):
        cfg = without_validation(tiny_config(tiny_sites("fundus"), tmp_path, *options, **settings))
        cfg.train_cfg.augmentations = [dict(type="BigAug"), dict(type="AmplitudeMix")]
        return build_runner(cfg)

    return runner


@pytest.fixture
def fallbacks(monkeypatch):
    reasons = []
    monkeypatch.setattr(steps, "report_fallback", reasons.append)
    return reasons


@pytest.fixture
def _replaying(monkeypatch):
    monkeypatch.setattr(steps, "recorder_for", lambda device: ReplayRecorder())


def trained(runner):
    """The loss of every step, and how far each weight moved."""

    def weights():
        return torch.cat([p.detach().flatten() for p in runner.model.parameters()])

    start, hook = [], Hook()
    hook.before_train = lambda _runner: start.append(weights())
    runner.register_hook(hook)
    runner.train()
    return runner.message_hub.get_scalar("train/loss").data[0], weights() - start[0]


def relative_error(found, expected):
    return ((found - expected).norm() / expected.norm()).item()


def test_the_fast_path_follows_the_plain_one_for_50_steps(build):
    # Adam's default ε turns rounding noise in a gradient that is truly zero into full-size steps.
    options = (CLIP, "optim_wrapper.optimizer.eps=1e-4", "model.decode_head.dropout_ratio=0")
    plain = build(*options, "train_cfg.fast=False", iterations=50)
    plain_losses, plain_weights = trained(plain)
    fast = build(*options, iterations=50)
    losses, weights = trained(fast)
    assert (type(plain.train_loop.feed), type(fast.train_loop.feed)) == (LoaderFeed, CacheFeed)
    assert fast.optim_wrapper.optimizer.param_groups[0]["fused"]
    assert len(losses) == 50
    np.testing.assert_allclose(losses, plain_losses, rtol=1e-4)
    assert relative_error(weights, plain_weights) < 0.02


@pytest.mark.usefixtures("_replaying")
@pytest.mark.parametrize(
    ("options", "iterations", "passes"),
    [
        ((), 20, 1),
        (PRINTED, 8, 2),
        ((*EPISODIC, "train_cfg.form=authors"), 6, 2),
        (("train_cfg.methods=[MixStyle,DSU,ETTA]",), 8, 1),
    ],
)
def test_replays_get_new_batches_rates_and_random_numbers(
    build, fallbacks, options, iterations, passes
):
    options = (*options, CLIP, "optim_wrapper.optimizer.eps=1e-4")
    eager_losses, eager_weights = trained(build(*options, EAGER, iterations=iterations))
    captured, calls = build(*options, CAPTURE, iterations=iterations), []
    captured.model.backbone.register_forward_hook(lambda m, *_: calls.append(m.training))
    losses, weights = trained(captured)
    assert captured.train_loop.step.captured
    assert not fallbacks
    # Three to warm up, four for the check, and the recording.
    assert sum(calls) == 8 * passes
    np.testing.assert_allclose(losses, eager_losses, rtol=1e-4)
    assert relative_error(weights, eager_weights) < 0.02
    assert isinstance(captured.optim_wrapper.optimizer.param_groups[0]["lr"], float)


@pytest.mark.usefixtures("_replaying")
def test_every_augmentation_and_weight_averaging_join_a_captured_dfq_episode(
    tiny_sites, tmp_path, fallbacks
):
    def run(*options):
        cfg = tiny_config(tiny_sites("fundus"), tmp_path, *EPISODIC, *options, iterations=7)
        cfg.custom_hooks = [dict(type="EMAHook", momentum=0.5)]
        runner = build_runner(without_validation(cfg))
        losses = trained(runner)[0]
        (average,) = (hook.ema_model for hook in runner.hooks if hasattr(hook, "ema_model"))
        return losses, average.module.decode_head.conv_seg.weight

    every = "train_cfg.augmentations=[Flip,EnlargeAndCrop,BigAug,AmplitudeMix,GIN,BiasField]"
    eager_losses, eager_average = run(every, EAGER)
    losses, average = run(every, CAPTURE)
    assert not fallbacks
    np.testing.assert_allclose(losses, eager_losses, rtol=1e-4)
    assert relative_error(average, eager_average) < 1e-3
    assert losses[0] != run("train_cfg.augmentations=None")[0][0]


@pytest.mark.usefixtures("_replaying")
def test_a_step_that_reads_a_value_falls_back_and_trains_the_same(build, fallbacks):
    expected = trained(build(EAGER, iterations=6))[0]
    runner, sums = build(CAPTURE, iterations=6), []
    runner.model.backbone.register_forward_hook(
        lambda _m, _i, out: sums.append(out[0].sum().item())
    )
    np.testing.assert_allclose(trained(runner)[0], expected, rtol=1e-4)
    assert len(fallbacks) == 1
    assert "_local_scalar_dense" in fallbacks[0]


@pytest.mark.parametrize(
    ("option", "reason"),
    [
        ("randomness.seed=0", "no CUDA device"),
        ("optim_wrapper.accumulative_counts=2", "accumulated"),
        ("optim_wrapper.optimizer.type=RAdam", "fused Adam"),
        ("param_scheduler.0.type=PolyMomentum", "scheduler"),
    ],
)
def test_what_cannot_be_captured_says_why_once(build, fallbacks, monkeypatch, option, reason):
    recorder = None if "CUDA" in reason else ReplayRecorder()
    monkeypatch.setattr(steps, "recorder_for", lambda device: recorder)
    assert len(trained(build(CAPTURE, option, iterations=2))[0]) == 2
    assert len(fallbacks) == 1
    assert reason in fallbacks[0]


@pytest.mark.usefixtures("_replaying")
def test_a_stock_head_with_its_loader_can_be_captured(tiny_sites, tmp_path, fallbacks):
    cfg = without_validation(tiny_config(tiny_sites("fundus"), tmp_path, CAPTURE, iterations=6))
    cfg.model.decode_head.update(type="SegformerHead", in_index=[0, 1, 2, 3])
    del cfg.model.decode_head.regions
    steps_ = [dict(type="RandomFlip", prob=0.5), dict(type="PackSegInputs")]
    cfg.train_dataloader.dataset.pipeline = steps_
    cfg.custom_hooks = [dict(type="RDWTLossHook")]
    runner = build_runner(cfg)
    assert len(set(trained(runner)[0])) == 6
    assert runner.train_loop.step.captured
    assert not fallbacks


@pytest.mark.parametrize(
    "code",
    [
        lambda x: x.sum().item(),
        lambda x: x[x > 0],
        lambda x: x.nonzero(),
        lambda x: x.new_tensor([1.0, 2.0]),
        lambda x: x.unique(),
        lambda x: bool(x.any()),
        lambda x: x * random.random(),
        lambda x: x * np.random.rand(),
    ],
)
def test_the_probe_finds_what_a_replay_would_freeze(code):
    with SyncProbe(torch.device("cpu")) as probe:
        code(torch.ones(3))
    assert probe.obstacle


def test_losses_are_read_back_only_when_logged_but_none_is_lost(build):
    class Watcher(Hook):
        read, asked = [], []

        def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
            self.read.append(bool(outputs))
            self.asked.append(float(outputs["loss"]))

    runner = build("default_hooks.logger.interval=4", "train_dataloader.batch_size=2", iterations=6)
    runner.register_hook(Watcher())
    assert list(trained(runner)[0]) == Watcher.asked
    assert Watcher.read == [False, False, False, True, False, True]


def test_a_resident_cache_gives_the_memory_maps_batches(build):
    runner = build(iterations=1)
    runner.train()
    loop = runner.train_loop
    resident, mapped = (CacheFeed(loop.batches, loop.task, 5, mode) for mode in (True, False))
    torch.testing.assert_close(vars(next(resident)), vars(next(mapped)), atol=0, rtol=0)


def test_compiled_blocks_follow_the_eager_ones_through_fast_weights(build, monkeypatch):
    graphs = []

    def backend(graph, _inputs):
        graphs.append(graph)
        return graph.forward

    options = (*PRINTED, "train_cfg.inner_lr=0.5")
    expected = trained(build(*options, iterations=2))[0]
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=backend))
    found = trained(build(*options, "train_cfg.fast.compile_blocks=True", iterations=2))[0]
    np.testing.assert_allclose(found, expected, rtol=1e-5)
    assert len(graphs) >= 7
