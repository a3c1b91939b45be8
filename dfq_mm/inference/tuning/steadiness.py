"""How alike a network's outputs are for two views of the same patches. It needs no labels."""

from statistics import fmean

import numpy as np
import torch
from torch import Tensor

from dfq_mm.core.augment import Warp
from dfq_mm.inference.trained import Draw, TrainedModel
from dfq_mm.inference.tuning.loop import batch_of, seeded

_WARP = Warp(prob=1.0, degrees=10, scale=1.15, elastic=0)
_BATCHES = 8


def _outputs(model: TrainedModel, patches: Tensor) -> Tensor:
    """The probabilities of the classes or findings, without a mask's background."""
    logits = model.training_logits(model.network, patches)
    if model.regions:
        return logits.sigmoid()
    return logits.softmax(1)[:, int(model.task == "segmentation") :]


def _soft_dice(model: TrainedModel, patches: Tensor) -> float:
    first, channels = _outputs(model, patches), patches.shape[1]
    if model.task == "segmentation":
        moved, _ = _WARP(torch.cat([patches, first], 1))
        view, first = moved[:, :channels], moved[:, channels:]
    else:
        view, _ = _WARP(patches)
    second, axes = _outputs(model, view), (0, *range(2, first.dim()))
    dice = (2 * (first * second).sum(axes) + 1) / ((first**2 + second**2).sum(axes) + 1)
    return dice.mean().item()


@torch.no_grad()
def steadiness(model: TrainedModel, draw: Draw) -> float:
    """From 0 to 1, of its first network. Every model gets the same views, and none trained on."""
    random = np.random.RandomState(1)
    with seeded(model.device, 1):
        return fmean(_soft_dice(model, batch_of(model, [draw], random)[0]) for _ in range(_BATCHES))
