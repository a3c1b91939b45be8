"""The contract of a batch augmentation, and the random draws that they share."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional as F

Augmented = tuple[Tensor, Tensor | None]


@dataclass(frozen=True)
class Augmentation:
    """Changes each sample of a batch with probability ``prob``, by its own random amount.

    Images are ``[B, C, *spatial]`` in 0..1, with two or three spatial axes. Masks are
    ``[B, *spatial]`` or ``None``; ``sites`` is ``[B]``. Every number is drawn on the images' device
    and no branch depends on one, so an augmentation can be part of a captured step.
    """

    prob: float = 0.5
    moves_pixels: ClassVar[bool] = False

    def __post_init__(self) -> None:
        if not 0 <= self.prob <= 1:
            raise ValueError(f"prob must be from 0 to 1, not {self.prob}")

    def __call__(
        self, images: Tensor, masks: Tensor | None = None, sites: Tensor | None = None
    ) -> Augmented:
        return torch.where(self.chosen(images), self.change(images, sites), images), masks

    def change(self, images: Tensor, sites: Tensor | None) -> Tensor:
        """Every sample, changed."""
        raise NotImplementedError

    def chosen(self, images: Tensor) -> Tensor:
        """Which samples to change, shaped to broadcast over ``images``."""
        return uniform(images, 0, 1) < self.prob

    def amount(self, images: Tensor, limit: float, channels: int = 1) -> Tensor:
        """Uniform in ±``limit`` for the chosen samples, and 0 for the others."""
        return uniform(images, -limit, limit, channels) * self.chosen(images)


def uniform(images: Tensor, low: float, high: float, channels: int = 1) -> Tensor:
    """One draw for each sample, or for each of its channels, shaped to broadcast."""
    return images.new_empty((len(images), channels, *[1] * (images.dim() - 2))).uniform_(low, high)


def smooth_field(images: Tensor, channels: int, knots: int) -> Tensor:
    """A field in ±1 over the images' grid, interpolated between ``knots`` draws on each axis."""
    axes = images.dim() - 2
    coarse = images.new_empty((len(images), channels, *[knots] * axes)).uniform_(-1, 1)
    mode = "bilinear" if axes == 2 else "trilinear"
    return F.interpolate(coarse, images.shape[2:], mode=mode, align_corners=True)


def convolve(images: Tensor, kernels: Tensor, groups: int) -> Tensor:
    """A convolution that keeps the size, repeating the edge."""
    padding = [size // 2 for size in reversed(kernels.shape[2:]) for _ in range(2)]
    convolution = F.conv2d if images.dim() == 4 else F.conv3d
    return convolution(F.pad(images, padding, mode="replicate"), kernels, groups=groups)
