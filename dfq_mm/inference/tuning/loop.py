"""A short further training. It needs no host's runner, and so runs nothing that a model names."""

import copy
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from dfq_mm.data.errors import InputError
from dfq_mm.inference.trained import Draw, TrainedModel

_WARM_UP = 0.1
# Of the learning rate.
_DELICATE_SHARE = 0.05


class DivergedError(InputError):
    """The loss is no longer finite."""


@contextmanager
def seeded(device: torch.device, seed: int) -> Iterator[None]:
    """A context with torch's random numbers fixed, after which they go on as before."""
    # torch.manual_seed would also seed every other device, whose state is not put back.
    on_cpu = device.type == "cpu"
    with torch.random.fork_rng([] if on_cpu else [device], device_type=device.type):
        torch.default_generator.manual_seed(seed)
        if not on_cpu:
            generator = torch.Generator(device).manual_seed(seed)
            torch.get_device_module(device).set_rng_state(generator.get_state(), device)
        yield


def batch_of(
    model: TrainedModel, draws: Sequence[Draw], random: np.random.RandomState
) -> tuple[Tensor, Tensor]:
    """Patches and their targets, which ``draws`` give in equal shares."""
    samples = (draws[place % len(draws)](random) for place in range(model.tuning_batch))
    patches, targets = (torch.from_numpy(np.stack(part)) for part in zip(*samples, strict=True))
    return patches.to(model.device), targets.to(model.device).long()


def tuned(
    model: TrainedModel,
    draws: Sequence[Draw],
    steps: int,
    rate: float,
    *,
    anchor: float = 0.0,
    undone: float = 0.0,
) -> TrainedModel:
    """A copy of ``model`` after ``steps`` batches from ``draws``.

    Each network of an ensemble gets batches of its own. BatchNorm keeps its statistics, which a
    few cases would only skew. With ``anchor``, each step also takes the weights that share of the
    way back to where they began. At the end they go the share ``undone`` of that way.
    """
    random = np.random.RandomState(0)

    def trained(network: nn.Module) -> nn.Module:
        parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
        starts = [parameter.detach().clone() for parameter in parameters]

        @torch.no_grad()
        def go_back(share: float) -> None:
            for parameter, start in zip(parameters, starts, strict=True) if share else ():
                parameter.lerp_(start, share)

        delicate = set(model.delicate_parameters(network))
        groups = [
            {"params": [p for p in parameters if (p in delicate) == slow], "share": share}
            for slow, share in ((False, 1.0), (True, _DELICATE_SHARE))
        ]
        optimizer = torch.optim.Adam(groups, rate)
        for step in range(steps):
            patches, targets = batch_of(model, draws, random)
            patches, masks = model.augment(patches, targets if targets.dim() > 2 else None)
            loss = model.loss(network, patches, targets if masks is None else masks)
            if not loss.isfinite():
                raise DivergedError(
                    f"the loss is {loss.item()} at step {step + 1}: tuning diverged."
                )
            decay = (1 + math.cos(math.pi * step / steps)) / 2
            multiplier = min((step + 1) / (_WARM_UP * steps), decay)
            for group in optimizer.param_groups:
                group["lr"] = rate * multiplier * group["share"]
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            go_back(anchor * multiplier)
        go_back(undone)
        return network

    with seeded(model.device, 0):
        return replace(model, networks=[trained(copy.deepcopy(n).eval()) for n in model.networks])
