"""Several augmentations in a row, and building them from a config."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor

from dfq_mm.core.augment.appearance import Intensity, Noise, Sharpness
from dfq_mm.core.augment.base import Augmentation, Augmented
from dfq_mm.core.augment.geometric import Warp
from dfq_mm.core.precision import without_autocast


@dataclass(frozen=True)
class Stack:
    """Applies its steps in order, outside any autocast."""

    steps: tuple[Augmentation, ...] = ()

    @property
    def moves_pixels(self) -> bool:
        return any(step.moves_pixels for step in self.steps)

    def __len__(self) -> int:
        return len(self.steps)

    def __call__(
        self, images: Tensor, masks: Tensor | None = None, sites: Tensor | None = None
    ) -> Augmented:
        with without_autocast(images):
            for step in self.steps:
                images, masks = step(images, masks, sites)
        return images, masks

    def within(
        self, low: Tensor, high: Tensor, images: Tensor, masks: Tensor | None, sites: Tensor | None
    ) -> Augmented:
        """The same, for images that run from ``low`` to ``high`` instead of from 0 to 1."""
        span = (high - low).clamp(min=1e-6)
        changed, masks = self((images - low) / span, masks, sites)
        return changed * span + low, masks


@dataclass(frozen=True)
class BigAug(Augmentation):
    """Stacked shape, appearance and quality changes, after Zhang et al. 2020.

    It is ``Warp``, ``Intensity``, ``Sharpness`` and ``Noise`` at their defaults. Switch ``colour``
    off when the channels are neighbouring slices.
    """

    colour: bool = True
    moves_pixels: ClassVar[bool] = True

    def __call__(
        self, images: Tensor, masks: Tensor | None = None, sites: Tensor | None = None
    ) -> Augmented:
        intensity = Intensity(self.prob) if self.colour else Intensity(self.prob, colour=1)
        steps = Warp(self.prob), intensity, Sharpness(self.prob), Noise(self.prob)
        return Stack(steps)(images, masks, sites)


def build_augmentations(steps: Sequence[str | Mapping[str, Any]] | str | None) -> Stack:
    """Build ``["BigAug", dict(type="Flip", axes=[-1]), ...]``; a bare name takes the defaults."""
    shipped = (k for k in Augmentation.__subclasses__() if k.__module__.startswith(__package__))
    kinds = {kind.__name__: kind for kind in shipped}
    built = []
    for step in [steps] if isinstance(steps, str) else steps or ():
        options = dict(step) if isinstance(step, Mapping) else {"type": step}
        kind = kinds.get(str(options.pop("type", None)))
        if kind is None:
            raise ValueError(f"{step!r} is no augmentation. There are: {', '.join(sorted(kinds))}")
        try:
            built.append(kind(**options))
        except TypeError as error:
            raise ValueError(f"augmentation {step}: {error}") from error
    return Stack(tuple(built))
