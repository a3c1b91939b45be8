"""A short further training of a model that came from a checkpoint, which may name no code."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from dfq_mm.core.augment import build_augmentations
from dfq_mm.data.errors import InputError, as_input_error
from dfq_mm.engine.host.tasks import Task

#: Gives a random input ``[C, H, W]`` in 0..1, and its mask or class.
Draw = Callable[[np.random.RandomState], tuple[np.ndarray, np.ndarray]]

#: A ``TrainedModel``, which imports this module.
Trained = Any

_BATCH = 12


def tuned(
    model: Trained, draws: Sequence[Draw], steps: int, rate: float, *, anchor: float = 0.0
) -> Trained:
    """A copy of ``model`` after ``steps`` batches, which ``draws`` fill in equal shares.

    BatchNorm keeps its statistics, which a few cases would only skew. With ``anchor``, each step
    also takes the weights that share of the way back to where they began.
    """
    network = copy.deepcopy(model.model).eval()
    host, device = Task.of(network), next(network.parameters()).device
    with as_input_error("in the checkpoint's config: "):
        augment = build_augmentations(model.augmentations or ["BigAug"])
    trained = [parameter for parameter in network.parameters() if parameter.requires_grad]
    first = [parameter.detach().clone() for parameter in trained]
    optimizer = torch.optim.Adam(trained, rate)
    random = np.random.RandomState(0)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        for step in range(steps):
            pace = min((step + 1) / (0.1 * steps), (1 + math.cos(math.pi * step / steps)) / 2, 1)
            samples = (draws[place % len(draws)](random) for place in range(_BATCH))
            images, labels = (
                torch.from_numpy(np.stack(part)).to(device) for part in zip(*samples, strict=True)
            )
            images, masks = augment(images, labels.long() if labels.dim() > 1 else None)
            targets = host.samples(labels.long() if masks is None else masks)
            loss = host.total_loss(network.loss(host.normalize(images), targets))["loss"]
            if not loss.isfinite():
                raise InputError(f"the loss is {loss.item()} at step {step + 1}: tuning diverged.")
            optimizer.param_groups[0]["lr"] = rate * pace
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            with torch.no_grad():
                for parameter, start in zip(trained, first, strict=True):
                    parameter.lerp_(start, anchor * pace)
    return replace(model, model=network)
