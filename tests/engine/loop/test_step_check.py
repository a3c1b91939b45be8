"""The check of a captured or compiled step: it passes what is right, fails what is not, and leaves
no trace."""

import copy
import functools
import random
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from mmengine.optim import OptimWrapper
from torch import nn

from dfq_mm.core import Batch, Method
from dfq_mm.engine.loop import compiled_blocks, steps
from dfq_mm.engine.loop.compiled_blocks import CompiledBlocks
from dfq_mm.engine.loop.feeds import reseed
from dfq_mm.engine.loop.snapshot import leaving_no_trace
from dfq_mm.engine.loop.step_check import StepCheck
from dfq_mm.engine.run.training import build_runner
from tests.core.toy import ToyRun, toy_batch, toy_network
from tests.engine.loop.replay import ReplayRecorder
from tests.runs import tiny_config, without_validation

CPU = torch.device("cpu")


@pytest.fixture
def said(monkeypatch):
    lines = []
    for module in (steps, compiled_blocks):
        monkeypatch.setattr(module, "print_log", lambda line, **_: lines.append(line))
    return lines


def norm_and_dropout(width):
    return nn.Sequential(nn.BatchNorm2d(width), nn.Dropout(0.2))


class Toy:
    """The loop's parts around a network with dropout, BatchNorm and a gradient that is truly 0."""

    def __init__(self, methods=(), recorder=None, bf16=False):
        torch.manual_seed(0)
        self.run = run = ToyRun(methods, toy_network(norm_and_dropout))
        run.net.example = run.net.example.float()
        trained = [*run.network.float().parameters(), *run.methods.float().parameters()]
        wrapper = OptimWrapper(torch.optim.Adam(trained, 0.01, fused=True))
        self.eager = steps.EagerStep(self.objective, run.network, wrapper, bf16)
        self.check = StepCheck(run.net, run.methods, wrapper.optimizer)
        parts = dict(bf16=bf16, blocks=CompiledBlocks([]), check=self.check)
        self.step = self.eager
        if recorder:
            self.step = steps.CapturedStep(recorder, self.eager, **parts)

    def objective(self, batch):
        return {"loss": sum(self.run.terms(batch).values())}

    def batch(self, number):
        reseed(number)
        batch = toy_batch(number)
        return Batch(batch.inputs.float(), batch.labels, batch.sites)

    def losses(self):
        found = []
        for number in range(6):
            found.append(self.step(self.batch(number))["loss"].item())
            self.run.methods.after_step(number + 1)
        return found


class Spoiled(ReplayRecorder):
    """Its replays' results pass through ``spoil``."""

    def __init__(self, spoil):
        self.spoil = spoil

    def record(self, function):
        replay = super().record(function)
        return lambda: self.spoil(replay)


def other_dropout(replay):
    torch.rand(1)
    return replay()


def one_gradient_times(factor):
    def spoil(replay):
        losses, gradients = replay()
        return losses, [gradients[0] * factor, *gradients[1:]]

    return spoil


def rounded_otherwise(replay):
    losses, gradients = replay()
    return losses, [g.bfloat16().float() * (1 + 2**-9) for g in gradients]


class Ramp(Method):
    def losses(self, net, batch):
        return {"ramp": net.iteration / net.iterations * net.classifier.weight.square().sum()}


class Rebinding(Method):
    level = torch.zeros(())

    def losses(self, net, batch):
        self.level = self.level + 0.2
        return {"level": self.level * net.classifier.weight.square().sum()}


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize("recorder", [ReplayRecorder(), Spoiled(rounded_otherwise)])
def test_a_right_replay_passes(said, recorder, bf16):
    toy = Toy(["MixStyle"], recorder, bf16)
    assert toy.losses() == pytest.approx(Toy(["MixStyle"], bf16=bf16).losses(), rel=1e-2)
    assert (toy.step.captured, said) == (True, [])


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize(
    ("methods", "recorder", "subject"),
    [
        ([], Spoiled(other_dropout), "differs"),
        ([], Spoiled(one_gradient_times(0.5)), "gradient of encoder.0.0.weight differs"),
        ([], Spoiled(one_gradient_times(torch.nan)), "gradient of encoder.0.0.weight differs"),
        ([Ramp], ReplayRecorder(), "the loss differs"),
        ([Rebinding], ReplayRecorder(), "the loss differs"),
    ],
)
def test_a_wrong_replay_is_dropped_with_one_line(said, methods, recorder, subject, bf16):
    toy = Toy(methods, recorder, bf16)
    assert toy.losses() == pytest.approx(Toy(methods, bf16=bf16).losses(), rel=1e-2)
    (line,) = said
    assert line.startswith("The step is not captured, because in a replay")
    assert subject in line
    assert not toy.step.captured


def test_fp32_is_held_to_more_than_bf16(said):
    toys = [Toy([], Spoiled(one_gradient_times(1.03)), bf16) for bf16 in (False, True)]
    for toy in toys:
        toy.losses()
    assert [toy.step.captured for toy in toys] == [False, True]


def test_a_trial_leaves_no_trace():
    run = ToyRun([dict(type="ETTA", form="authors")], toy_network(norm_and_dropout))
    adam = torch.optim.Adam(run.network.parameters())
    second = run.methods["ETTA"].meta_adam

    def step():
        sum(run.terms(toy_batch()).values()).backward()
        adam.step()

    def state():
        noted = [second._gradients, second._passes, [p.grad for p in run.network.parameters()]]
        draws = [torch.get_rng_state(), random.getstate()[1], np.random.get_state()[1:3]]
        return copy.deepcopy([run.network.state_dict(), adam.state_dict()["state"], noted, draws])

    step()
    before, addresses = state(), [p.data_ptr() for p in run.network.parameters()]
    with leaving_no_trace(CPU, run.network, run.methods, adam):
        step()
        reseed(1)
        for was, now in zip(before, state(), strict=True):
            with pytest.raises(AssertionError):
                torch.testing.assert_close(now, was, rtol=0, atol=0)
    torch.testing.assert_close(state(), before, rtol=0, atol=0)
    assert addresses == [p.data_ptr() for p in run.network.parameters()]


def test_capture_is_the_default_and_its_check_changes_no_bit_of_a_run(
    tiny_sites, tmp_path, monkeypatch, said
):
    def trained(*options, iterations=5):
        methods = "train_cfg.type=EpisodicTrainLoop", "train_cfg.form=authors", *options
        cfg = tiny_config(tiny_sites("fundus"), tmp_path, *methods, iterations=iterations)
        runner = build_runner(without_validation(cfg))
        runner.train()
        moments = runner.optim_wrapper.state_dict()["state"]
        return runner.train_loop.step, [dict(runner.model.state_dict()), moments]

    assert type(trained(iterations=1)[0]) is steps.EagerStep
    monkeypatch.setattr(steps, "recorder_for", lambda device: ReplayRecorder())
    assert type(trained("train_cfg.fast.capture=False", iterations=1)[0]) is steps.EagerStep
    step, checked = trained()
    assert (step.captured, said) == (True, [])
    torch.testing.assert_close(checked, trained("train_cfg.fast.check=False")[1], rtol=0, atol=0)


class HalfGradient(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x.clone())
    backward = staticmethod(lambda _, gradient: gradient / 2)


def no_compiler(forward):
    def compiled(_x):
        raise RuntimeError("no C++ compiler\nSet TORCH_LOGS for more.")

    return compiled


@pytest.mark.parametrize(
    ("compiler", "reason"),
    [
        (lambda forward: forward, None),
        (lambda forward: lambda x: HalfGradient.apply(forward(x)), "the gradient of"),
        (no_compiler, "compiling failed: no C++ compiler."),
    ],
)
def test_compiled_blocks_stay_only_if_they_match(monkeypatch, said, compiler, reason):
    monkeypatch.setattr(torch, "compile", lambda forward, **_: compiler(forward))
    toy = Toy()
    blocks = CompiledBlocks(list(toy.run.network.encoder))
    with blocks.installed():
        trial = functools.partial(toy.eager.trial, bf16=False)
        blocks.verify(toy.check, trial, toy.batch(0), False)
        assert toy.losses() == Toy().losses()
    assert blocks.active == (reason is None)
    assert [reason in line for line in said] == ([True] if reason else [])


def test_the_loop_checks_compiled_blocks_and_still_probes_them(
    tiny_sites, tmp_path, monkeypatch, said
):
    def train(*options):
        options = ("train_cfg.fast.compile_blocks=True", *options)
        cfg = tiny_config(tiny_sites("fundus"), tmp_path, *options, iterations=2)
        runner = build_runner(without_validation(cfg))
        runner.model.decode_head.queries[0].register_forward_hook(
            lambda *a: a[2].sum().item() and None
        )
        runner.train()
        return said.pop()

    monkeypatch.setattr(torch, "compile", lambda f, **_: lambda *args: f(*args) * 2)
    assert train().startswith("The blocks are not compiled, because the")
    monkeypatch.setattr(torch, "compile", lambda f, **_: f)
    monkeypatch.setattr(steps, "recorder_for", lambda device: ReplayRecorder())
    assert "waits for a tensor's values" in train()
    assert not said


def test_a_failed_recording_frees_the_generator(monkeypatch):
    """As torch has it, entering a graph marks the generator's state, and a failure leaves it so."""
    generator = SimpleNamespace(state={"capturing": False})
    generator.clone_state = lambda: {"capturing": False}
    generator.graphsafe_set_state = functools.partial(setattr, generator, "state")

    @contextmanager
    def graph(*_, **__):
        generator.state["capturing"] = True
        yield
        generator.state["capturing"] = False

    cuda = mock.Mock(graph=graph, default_generators=[generator], current_device=lambda: 0)
    monkeypatch.setattr(steps, "torch", SimpleNamespace(cuda=cuda))
    with pytest.raises(RuntimeError, match="not permitted"):
        steps.CudaGraphRecorder().record(mock.Mock(side_effect=RuntimeError("not permitted")))
    assert generator.state == {"capturing": False}
    cuda.set_stream.assert_called_once_with(cuda.current_stream())
