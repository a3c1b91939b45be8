"""Images as another site might have made them, for a meta-test that no source site offers."""

from dataclasses import dataclass, field
from typing import Literal

from torch import Tensor

from dfq_mm.core.augment import (
    GIN,
    Augmentation,
    BiasField,
    Intensity,
    LabelContrast,
    Noise,
    Sharpness,
    Stack,
)
from dfq_mm.core.augment.base import Augmented

Alteration = Literal["colour", "grey", "contrast"]


@dataclass(frozen=True)
class EachSequence(Augmentation):
    """Applies ``steps`` to each of a scan's ``sequences`` as to a sample of its own.

    The channels run sequence by sequence. Those of one sequence are neighbouring slices, and change
    alike.
    """

    steps: Stack = field(default_factory=Stack)
    sequences: int = 1

    def __call__(
        self, images: Tensor, masks: Tensor | None = None, sites: Tensor | None = None
    ) -> Augmented:
        apart = images.unflatten(1, (self.sequences, -1)).flatten(0, 1)
        repeated = None
        if masks is not None:
            repeated = masks.unsqueeze(1).expand(-1, self.sequences, *masks.shape[1:]).flatten(0, 1)
        return self.steps(apart, repeated)[0].reshape(images.shape), masks


def _same_order_of_tissues(strength: float, colour: float) -> Stack:
    """Bias field, gamma, colour, contrast, brightness, sharpness and noise."""
    return Stack(
        (
            BiasField(1.0, 0.5 * strength),
            Intensity(1.0, 2**strength, 1.6**strength, colour**strength, 0.1 * strength),
            Sharpness(0.5),
            Noise(0.5, 0.05 * strength),
        )
    )


def _any_order_of_tissues(strength: float) -> Stack:
    """A contrast of its own for each class, and a random map of all intensities."""
    return Stack((LabelContrast(1.0, strength), GIN(min(1.4 * strength, 1.0), mix_channels=False)))


def synthetic_site(alteration: Alteration, strength: float, sequences: int) -> Stack:
    """The steps that give each sample the look of a site of its own.

    ``"colour"`` and ``"grey"`` keep the tissues' order of brightness, which may be all that shows a
    lesion. ``"contrast"`` changes it, as another MR sequence or modality would.
    """
    if alteration == "colour":
        return _same_order_of_tissues(strength, colour=1.4)
    grey = alteration == "grey"
    steps = _same_order_of_tissues(strength, colour=1) if grey else _any_order_of_tissues(strength)
    return Stack((EachSequence(1.0, steps, sequences),))
