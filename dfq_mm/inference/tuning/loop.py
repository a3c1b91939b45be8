"""A short further training. It needs no host's runner, and so runs nothing that a model names."""

import copy
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import nn

from dfq_mm.data.errors import InputError
from dfq_mm.inference.trained import Draw, TrainedModel

_WARM_UP = 0.1
# Of the learning rate.
_DELICATE_SHARE = 0.05


def tuned(
    model: TrainedModel, draws: Sequence[Draw], steps: int, rate: float, *, anchor: float = 0.0
) -> TrainedModel:
    """A copy of ``model`` after ``steps`` batches, which ``draws`` fill in equal shares.

    Each network of an ensemble gets batches of its own. BatchNorm keeps its statistics, which a
    few cases would only skew. With ``anchor``, each step also takes the weights that share of the
    way back to where they began.
    """
    random = np.random.RandomState(0)

    def trained(network: nn.Module) -> nn.Module:
        parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
        starts = [parameter.detach().clone() for parameter in parameters]
        delicate = set(model.delicate_parameters(network))
        groups = [
            {"params": [p for p in parameters if (p in delicate) == slow], "share": share}
            for slow, share in ((False, 1.0), (True, _DELICATE_SHARE))
        ]
        optimizer = torch.optim.Adam(groups, rate)
        for step in range(steps):
            samples = (draws[place % len(draws)](random) for place in range(model.tuning_batch))
            patches, targets = (
                torch.from_numpy(np.stack(part)).to(model.device)
                for part in zip(*samples, strict=True)
            )
            patches, masks = model.augment(patches, targets.long() if targets.dim() > 2 else None)
            loss = model.loss(network, patches, targets.long() if masks is None else masks)
            if not loss.isfinite():
                raise InputError(f"the loss is {loss.item()} at step {step + 1}: tuning diverged.")
            decay = (1 + math.cos(math.pi * step / steps)) / 2
            multiplier = min((step + 1) / (_WARM_UP * steps), decay)
            for group in optimizer.param_groups:
                group["lr"] = rate * multiplier * group["share"]
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            with torch.no_grad():
                for parameter, start in zip(parameters, starts, strict=True):
                    parameter.lerp_(start, anchor * multiplier)
        return network

    # torch.manual_seed would also seed every other device, whose state is not put back.
    device, on_cpu = model.device, model.device.type == "cpu"
    with torch.random.fork_rng([] if on_cpu else [device], device_type=device.type):
        torch.default_generator.manual_seed(0)
        if not on_cpu:
            seeded = torch.Generator(device).manual_seed(0)
            torch.get_device_module(device).set_rng_state(seeded.get_state(), device)
        return replace(model, networks=[trained(copy.deepcopy(n).eval()) for n in model.networks])
