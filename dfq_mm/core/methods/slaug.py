"""SLAug (Su et al., AAAI 2023)."""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor
from torch.nn import functional as F

from dfq_mm.core.augment import Stack
from dfq_mm.core.augment.base import Augmentation
from dfq_mm.core.contract.classes import means_within, members
from dfq_mm.core.contract.method import Method, Objective, Terms
from dfq_mm.core.contract.net import Batch, Net
from dfq_mm.core.precision import without_autocast
from dfq_mm.core.settings import Count, checked

_LEVELS = 256
# A normal distribution has a fifth of its mass beyond this many deviations, on each side.
_FIFTH = 0.84


def bezier_table(controls: Tensor) -> Tensor:
    """y at evenly spaced x, on cubic curves from (0, 0) to (1, 1).

    ``controls`` is ``[..., 2, 2]``: the x of both inner control points, then their y.
    """
    t = torch.linspace(0, 1, _LEVELS, device=controls.device, dtype=controls.dtype)
    first, second = controls.unsqueeze(-1).unbind(-2)
    x, y = (3 * (1 - t) * t * ((1 - t) * first + t * second) + t**3).unbind(-2)
    wanted = t.expand_as(x).contiguous()
    above = torch.searchsorted(x.contiguous(), wanted).clamp(1, _LEVELS - 1)
    x0, x1, y0, y1 = (axis.gather(-1, above - back) for axis in (x, y) for back in (1, 0))
    return torch.lerp(y0, y1, ((wanted - x0) / (x1 - x0).clamp(min=1e-9)).clamp(0, 1))


@dataclass(frozen=True)
class Remap(Augmentation):
    """A random curve, scale and shift for each sample, or for each of its ``classes``.

    Among classes, the background's curve is always inverted, and the others' half the time.
    """

    classes: Tensor | None = field(default=None, compare=False)

    def change(self, images: Tensor, sites: Tensor | None) -> Tensor:
        classes = self.classes
        if classes is None:
            classes = torch.ones_like(images[:, :1], dtype=torch.bool)
        count, parts = classes.shape[:2]
        tables = bezier_table(images.new_empty(count, parts, 2, 2).uniform_())
        numbers = torch.arange(parts, device=images.device)
        if self.classes is not None:
            inverted = (images.new_empty(count, parts).uniform_() < 0.5) | (numbers == 0)
            tables = torch.where(inverted.unsqueeze(2), 1 - tables, tables)
        tables = tables * images.new_empty(count, parts, 1).normal_(1, 0.1).clamp(0.9, 1.1)
        # Of nested regions, the innermost decides.
        part = (classes.flatten(2) * numbers.unsqueeze(1)).amax(1, keepdim=True)
        level = images.flatten(2).clamp(0, 1) * (_LEVELS - 1)
        below = level.long().clamp(max=_LEVELS - 2)
        places = (part * _LEVELS + below).flatten(1)
        low, high = (tables.flatten(1).gather(1, places + up).view_as(level) for up in (0, 1))
        mapped = torch.lerp(low, high, level - below)

        moments = torch.stack([mapped.mean(1), mapped.square().mean(1)], 1)
        mean, square = means_within(classes, moments)[0].unbind(2)
        spread = _FIFTH * (square - mean.square()).clamp(min=0).sqrt()
        shift = torch.randn_like(mean).mul(0.5).clamp(spread - mean, 1 - mean - spread)
        return (mapped + shift.unsqueeze(1).gather(2, part)).clamp(0, 1).view(images.shape)


def saliency(gradient: Tensor, cells: int) -> Tensor:
    """The gradient's magnitude, pooled to ``cells`` along each axis, smooth, and in 0..1."""
    grid = gradient.shape[2:]
    magnitude = torch.linalg.vector_norm(gradient, dim=1, keepdim=True)
    pooled = F.interpolate(magnitude, [min(cells, side) for side in grid], mode="area")
    mode = "bicubic" if len(grid) == 2 else "trilinear"
    smooth = F.interpolate(pooled, grid, mode=mode).flatten(1)
    low, high = smooth.aminmax(dim=1, keepdim=True)
    return ((smooth - low) / (high - low).clamp(min=1e-30)).view(magnitude.shape)


class SLAug(Method):
    """Trains on a remapped image, and on its blend with one whose classes are remapped apart.

    The blend keeps the first where the loss is most sensitive to it.

    Args:
        cells: the saliency map's resolution, along each axis.
    """

    tasks = ("segmentation",)

    @checked
    def __init__(self, cells: Count = 3) -> None:
        super().__init__()
        self.cells = cells

    def passes(self, net: Net, batch: Batch, objective: Objective) -> Terms:
        whole, by_class = (
            net.augmented(batch, Stack((Remap(1.0, classes),))).inputs
            for classes in (None, members(net, batch.labels, batch.inputs.shape[2:]))
        )
        terms = objective(replace(batch, inputs=whole.requires_grad_()))
        loss = terms["task"] if net.loss_scale is None else terms["task"] * net.loss_scale
        with without_autocast(whole):
            (gradient,) = torch.autograd.grad(loss, whole, retain_graph=True)
            blend = torch.lerp(
                by_class, whole.detach(), saliency(gradient, self.cells).nan_to_num()
            )
        return {**terms, "task_blend": net.task_loss(blend, batch.labels, batch.samples)}
