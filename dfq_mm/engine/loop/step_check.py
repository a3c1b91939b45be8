"""Whether a faster way to take a step gives the eager step's loss and gradients."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from dfq_mm.core import Batch
from dfq_mm.engine.loop.feeds import reseed
from dfq_mm.engine.loop.snapshot import leaving_no_trace

Outcome = tuple[dict[str, Tensor], list[Tensor | None]]
"""A step's values to log, and the gradient of each of the optimiser's parameters."""
Trial = Callable[[Batch], Outcome]


def gradients_of(optimizer: Any) -> list[Tensor | None]:
    return [p.grad for group in optimizer.param_groups for p in group["params"]]


def _jittered(batch: Batch, size: float) -> Batch:
    noise = torch.randn(batch.inputs.shape, generator=torch.Generator().manual_seed(0))
    return replace(batch, inputs=batch.inputs * (1 + size * noise.to(batch.inputs)))


def _distance(first: Tensor, second: Tensor) -> float:
    return (first - second).norm().item()


def _allowance(jittered: Tensor, expected: Tensor) -> float:
    """Twice the rounding error. Small tensors get more, since one sample can understate it."""
    return (2 + 4 / math.sqrt(expected.numel() or 1)) * _distance(jittered, expected)


class StepCheck:
    """Tries steps of a run, each from the run's present state and with the same random numbers.

    Args:
        net: the run's ``Net``.
        methods, optimizer: the run's.
    """

    def __init__(self, net: Any, methods: torch.nn.Module, optimizer: Any) -> None:
        self.net, self.methods, self.device = net, methods, net.example.device
        self._owners = net.module, methods, optimizer
        names = {p: name for owner in self._owners[:2] for name, p in owner.named_parameters()}
        self._trained = [p for group in optimizer.param_groups for p in group["params"]]
        self._names = [names.get(parameter, "a parameter") for parameter in self._trained]

    @contextmanager
    def at_another_step(self) -> Iterator[None]:
        """A context that leaves no trace, with the last iteration's number and other randomness.

        What a recording made here freezes of those will show when its replay is compared.
        """
        last_iteration = mock.patch.object(self.net, "iteration", self.net.iterations - 1)
        with last_iteration, leaving_no_trace(self.device, *self._owners):
            reseed(self.net.iterations)
            yield

    def _tried(self, trial: Trial, batch: Batch) -> list[Tensor]:
        """The loss and then the gradients, off the device."""
        with leaving_no_trace(self.device, *self._owners):
            # A step may change its batch in place.
            copy = Batch(batch.inputs.clone(), batch.labels.clone(), batch.sites, batch.samples)
            losses, gradients = trial(copy)
            filled = [torch.zeros(()) if g is None else g for g in gradients]
            return [
                t.detach().to("cpu", torch.float32, copy=True) for t in (losses["loss"], *filled)
            ]

    def against(self, eager: Trial, batch: Batch, bf16: bool) -> Callable[[Trial], str | None]:
        """Try ``eager`` now. The result tries a fast step, and says how it differs, if it does.

        How much rounding matters depends on the network, and on each tensor: a gradient that is
        truly zero is all noise. So it is measured, on inputs that are off by one rounding.
        """
        # A GPU convolves in TF32 or fp16, which both keep 11 bits.
        rounding = 2**-8 if bf16 else 2**-11 if self.device.type == "cuda" else 2**-20
        # The relative errors that always pass.
        loss_error, gradient_error = (1e-2, 5e-2) if bf16 else (1e-3, 1e-2)
        expected = self._tried(eager, batch)
        jittered = self._tried(eager, _jittered(batch, rounding))
        noises = list(map(_allowance, jittered, expected))
        sizes = [tensor.norm().item() for tensor in expected]
        # An error under a thousandth of the whole gradient does not matter to training.
        least = 1e-3 * math.hypot(*sizes[1:])
        floors = [loss_error * sizes[0], *(gradient_error * (s + least) for s in sizes[1:])]
        subjects = ["the loss", *(f"the gradient of {name}" for name in self._names)]

        def difference(fast: Trial) -> str | None:
            errors = map(_distance, self._tried(fast, batch), expected)
            for subject, error, size, noise, floor in zip(
                subjects, errors, sizes, noises, floors, strict=True
            ):
                if not error <= floor + noise:
                    share = error / (size or least or 1)
                    return f"{subject} differs from the eager step's by {share:.1%}"
            return None

        return difference
