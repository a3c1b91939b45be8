"""Augmentations that move pixels. In 3D they act in the plane of the last two axes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional as F

from dfq_mm.core.augment.base import Augmentation, Augmented, smooth_field, uniform


def _positions(images: Tensor) -> tuple[Tensor, Tensor]:
    """Pixel centres in -1..1: x as ``[W]``, y as ``[H, 1]``."""
    y, x = (
        (2 * torch.arange(size, device=images.device, dtype=images.dtype) + 1) / size - 1
        for size in images.shape[-2:]
    )
    return x, y.unsqueeze(1)


def _resample(images: Tensor, masks: Tensor | None, x: Tensor, y: Tensor) -> Augmented:
    """Read each plane at ``x``, ``y``, which broadcast to ``[B, 1, H, W]``."""
    grid = torch.stack(torch.broadcast_tensors(x, y), -1).squeeze(1)

    def read(source: Tensor, mode: str) -> Tensor:
        planes = source.reshape(len(source), -1, *source.shape[-2:]).to(grid.dtype)
        moved = F.grid_sample(planes, grid, mode, "border", align_corners=False)
        return moved.view(source.shape).to(source.dtype)

    return read(images, "bilinear"), None if masks is None else read(masks, "nearest")


def _one_plane(images: Tensor) -> Tensor:
    return images if images.dim() == 4 else images[:, :, 0]


@dataclass(frozen=True)
class Flip(Augmentation):
    """Mirrors along each of ``axes`` independently: -1 is left to right, -2 top to bottom.

    -3 is the depth of a 3D batch, and does nothing to a 2D one.
    """

    axes: Sequence[int] = (-1,)
    moves_pixels: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if not set(self.axes) <= {-1, -2, -3}:
            raise ValueError(f"axes are counted from the end (-1, -2, -3), not {self.axes}")

    def __call__(
        self, images: Tensor, masks: Tensor | None = None, sites: Tensor | None = None
    ) -> Augmented:
        # In a 2D batch, axis -3 would be the images' channels but the masks' samples.
        for axis in (axis for axis in self.axes if -axis <= images.dim() - 2):
            chosen = self.chosen(images)
            images = torch.where(chosen, images.flip(axis), images)
            if masks is not None:
                masks = torch.where(chosen.squeeze(1), masks.flip(axis), masks)
        return images, masks


@dataclass(frozen=True)
class EnlargeAndCrop(Augmentation):
    """DFQ's fundus augmentation: enlarge by up to ``max_scale``, and crop anywhere inside."""

    max_scale: float = 1.5
    moves_pixels: ClassVar[bool] = True

    def __call__(
        self, images: Tensor, masks: Tensor | None = None, sites: Tensor | None = None
    ) -> Augmented:
        plane = _one_plane(images)
        window = 1 / (1 + uniform(plane, 0, self.max_scale - 1) * self.chosen(plane))
        x, y = (axis * window + (1 - window) * uniform(plane, -1, 1) for axis in _positions(plane))
        return _resample(images, masks, x, y)


@dataclass(frozen=True)
class Warp(Augmentation):
    """Rotation, scaling, shift and elastic deformation, each with ``prob``, resampled once.

    Attributes:
        degrees: the largest rotation.
        scale: the size changes by a factor between 1/``scale`` and ``scale``.
        shift: the largest shift, as a share of the side.
        elastic: the largest local displacement, as a share of the side.
    """

    degrees: float = 20.0
    scale: float = 1.25
    shift: float = 0.05
    elastic: float = 0.03
    moves_pixels: ClassVar[bool] = True

    def __call__(
        self, images: Tensor, masks: Tensor | None = None, sites: Tensor | None = None
    ) -> Augmented:
        plane = _one_plane(images)
        x, y = _positions(plane)
        angle = self.amount(plane, math.radians(self.degrees))
        zoom = self.amount(plane, math.log(self.scale)).exp()
        cos, sin = zoom * angle.cos(), zoom * angle.sin()
        offset = self.amount(plane, 2 * self.shift, channels=2)
        if self.elastic:
            offset = offset + smooth_field(plane, 2, 5) * (2 * self.elastic * self.chosen(plane))
        aspect = plane.shape[-2] / plane.shape[-1]
        x, y = cos * x - sin * aspect * y, sin / aspect * x + cos * y
        return _resample(images, masks, x + offset[:, :1], y + offset[:, 1:])
