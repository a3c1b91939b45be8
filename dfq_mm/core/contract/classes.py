"""Labels as class membership, for softmax classes and sigmoid regions alike, and class means."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from dfq_mm.core.contract.net import Net
from dfq_mm.core.episodes.alignment import means_within
from dfq_mm.core.episodes.embeddings import at_centres

__all__ = ["as_points", "class_count", "edge_and_ring", "means_within", "members"]


def class_count(net: Net) -> int:
    """With the background, which among sigmoid outputs has none of its own."""
    return len(net.classifier.weight) + net.sigmoid  # type: ignore[arg-type]


def members(net: Net, labels: Tensor, grid: Sequence[int]) -> Tensor:
    """Whether each position of ``grid`` is in each class, as booleans ``[B, classes, *grid]``.

    Class 0 is the background. Regions may overlap, and an ignored position is in none.
    """
    targets = net.targets(labels)
    targets = at_centres(targets if net.sigmoid else targets.unsqueeze(1), torch.Size(grid))
    if net.sigmoid:
        return torch.cat([(targets == 0).all(1, keepdim=True), targets == 1], 1)
    classes = torch.arange(class_count(net), device=labels.device)
    return targets == classes.view(-1, *[1] * len(grid))


def as_points(means: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor]:
    """``means_within``'s as ``[B × M, D]``, each labelled with its mask, or -1 if that is empty."""
    labels = torch.arange(sizes.shape[1], device=sizes.device)
    return means.flatten(0, 1), torch.where(sizes > 0, labels, -1).flatten()


def _dilated(masks: Tensor, pixels: int) -> Tensor:
    planes = masks.flatten(1, -3).float()
    for window in ((2 * pixels + 1, 1), (1, 2 * pixels + 1)):
        planes = F.max_pool2d(planes, window, 1, [side // 2 for side in window])
    return planes.view(masks.shape) > 0


def edge_and_ring(net: Net, labels: Tensor, features: Tensor, ring: int) -> tuple[Tensor, Tensor]:
    """``as_points`` for each structure's inner edge, a pixel wide, and the ``ring`` around it.

    Both lie in the plane of the last two axes, on the grid of ``features``.
    """
    classes = members(net, labels, features.shape[2:])
    inside = classes[:, 1:]
    outside = classes.any(1, keepdim=True) & ~inside
    bands = [inside & _dilated(outside, 1), outside & _dilated(inside, ring)]
    return as_points(*means_within(torch.cat(bands, 1), features))
