"""A captured run trains as the eager one does, whatever changes the step later."""

import numpy as np
import pytest
import torch
from mmengine.hooks import Hook
from mmengine.logging import MessageHub
from mmengine.optim import OptimWrapper

from dfq_mm.core import Method, WhiteningSettings
from dfq_mm.core.augment import build_augmentations
from dfq_mm.engine.loop import steps
from dfq_mm.engine.run.training import build_runner
from tests.engine.loop.replay import ReplayRecorder
from tests.engine.loop.test_step_check import Toy
from tests.runs import tiny_config, without_validation


@pytest.fixture
def fallbacks(monkeypatch):
    reasons = []
    monkeypatch.setattr(steps, "report_fallback", reasons.append)
    monkeypatch.setattr(steps, "recorder_for", lambda device: ReplayRecorder())
    return reasons


def toy_losses(recorder, change, methods=()):
    """Of eight steps, of which the last three come after ``change``."""
    toy, losses = Toy(methods, recorder), []
    # With its usual epsilon, Adam turns the rounding error of a zero gradient into a full step.
    group(toy.eager.optim_wrapper)["eps"] = 1e-3
    for number in range(8):
        if number == 5:
            change(toy.run.network, toy.eager.optim_wrapper)
        losses.append(toy.step(toy.batch(number))["loss"].item())
    return losses


def group(wrapper):
    return wrapper.optimizer.param_groups[0]


CHANGES = {
    "model.encoder.0.0.weight": lambda net, _: net.encoder[0][0].requires_grad_(False),
    "model.encoder.training": lambda net, _: net.encoder.eval(),
    "model.encoder.0.1.1.p": lambda net, _: setattr(net.encoder[0][1][1], "p", 0.6),
    "model.encoder.1.2": lambda net, _: net.encoder[1].add_module("2", torch.nn.ReLU()),
    "model.head._forward_hooks": lambda net, _: net.head.register_forward_hook(lambda *a: -a[2]),
    "model.head.weight": lambda net, _: net.head.weight.register_hook(torch.neg),
    "optimizer.param_groups.0.weight_decay": lambda _, w: group(w).update(weight_decay=10),
    "optimizer.state": lambda _, wrapper: wrapper.optimizer.state.clear(),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_takes_effect_and_is_named(fallbacks, name):
    expected = toy_losses(None, CHANGES[name])
    assert expected != pytest.approx(toy_losses(None, lambda *_: None), rel=1e-4)
    assert toy_losses(ReplayRecorder(), CHANGES[name]) == pytest.approx(expected, rel=1e-5)
    assert fallbacks == [f"{name} has changed during the run"]


@pytest.mark.parametrize(
    "change",
    [
        lambda net, _: net.head.weight.data.mul_(2),
        lambda net, _: net.eval().train(),
        lambda net, _: setattr(net.encoder[0][1][1], "p", float("0.2")),
        lambda _, wrapper: group(wrapper).update(lr=0.1),
    ],
)
def test_what_a_replay_follows_keeps_the_capture(fallbacks, change):
    assert toy_losses(ReplayRecorder(), change) == pytest.approx(toy_losses(None, change), rel=1e-5)
    assert not fallbacks


class CountsItsCalls(Method):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def losses(self, net, batch):
        self.calls += 1
        return {"late": (self.calls > 6) * net.classifier.weight.square().sum()}


class ReadsTheHub(Method):
    def losses(self, net, batch):
        weight = MessageHub.get_current_instance().get_info("late_weight")
        return {"late": weight * net.classifier.weight.square().sum()}


@pytest.mark.parametrize("method", [CountsItsCalls, ReadsTheHub])
def test_a_step_that_changes_by_itself_later_is_not_recorded(fallbacks, method):
    def losses(recorder):
        hub = MessageHub.get_current_instance()
        hub.update_info("late_weight", 0)
        return toy_losses(recorder, lambda *_: hub.update_info("late_weight", 1), [method])

    assert losses(ReplayRecorder()) == pytest.approx(losses(None), rel=1e-5)
    assert len(fallbacks) == 1


class Later(Hook):
    def __init__(self, change):
        self.change = change

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        if runner.iter == 4:
            self.change(runner)


@pytest.fixture
def build(tiny_sites, tmp_path):
    def runner(*options, validates=False):
        options = ("data.preprocessing.size=32", "train_cfg.augmentations=[Flip]", *options)
        cfg = tiny_config(tiny_sites("fundus"), tmp_path, *options, iterations=6)
        return build_runner(cfg if validates else without_validation(cfg))

    return runner


def losses_of(runner, hook):
    runner.register_hook(hook)
    runner.train()
    return runner.message_hub.get_scalar("train/loss").data[0]


@pytest.mark.parametrize(
    "change",
    [
        lambda runner: setattr(runner.model.decode_head.loss_decode, "dice_weight", 3.0),
        lambda runner: setattr(runner.train_loop.methods["RDWT"], "settings", WhiteningSettings(1)),
        lambda runner: setattr(runner.train_loop, "augment", build_augmentations(["GIN"])),
    ],
    ids=["a loss's weight", "a method's setting", "the augmentations"],
)
def test_a_hooks_change_reaches_a_run_that_asked_for_capture(build, fallbacks, change):
    methods = "train_cfg.methods=[RDWT]"
    expected = losses_of(build(methods, "train_cfg.fast.capture=False"), Later(change))
    found = losses_of(build(methods, "train_cfg.fast.capture=True"), Later(change))
    np.testing.assert_allclose(found, expected, rtol=1e-4)
    assert ["has changed" in reason for reason in fallbacks] == [True]


@pytest.mark.usefixtures("fallbacks")
def test_the_optimiser_that_a_hook_builds_is_the_one_that_steps(build):
    runner, kept = build("train_cfg.fast.capture=True"), []
    weight = runner.model.decode_head.conv_seg.weight

    def stop_learning(runner):
        runner.optim_wrapper = OptimWrapper(torch.optim.SGD(runner.model.parameters(), 0))
        kept.append(weight.clone())

    losses_of(runner, Later(stop_learning))
    assert torch.equal(weight, *kept)


def test_by_default_a_hook_may_even_change_a_closure(build, fallbacks):
    def losses(*options):
        runner, factors = build(*options), [1.0]
        runner.model.decode_head.conv_seg.register_forward_hook(lambda *a: factors[-1] * a[2])
        return losses_of(runner, Later(lambda _: factors.append(-30.0)))

    np.testing.assert_allclose(losses(), losses("train_cfg.fast.capture=False"), rtol=1e-4)
    assert ["Later could change it" in reason for reason in fallbacks] == [True]


@pytest.mark.parametrize("methods", ["[ETTA,RDWT]", "[SWAD]"])
def test_validation_checkpoints_and_our_methods_keep_the_default_capture(build, fallbacks, methods):
    often = "train_cfg.val_interval=2", "default_hooks.checkpoint.interval=2"
    runner = build(f"train_cfg.methods={methods}", *often, validates=True)
    runner.train()
    assert (runner.train_loop.step.captured, fallbacks) == (True, [])
