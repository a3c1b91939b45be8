"""The structures that training would seldom see, unless it sampled for them."""

from dataclasses import dataclass

import numpy as np

from dfq_mm.data.names import examples
from dfq_mm.data.planning.fingerprint import Fingerprint, MeasuredCase
from dfq_mm.data.planning.shapes import Shape

# A structure is rare in fewer than these shares of the cases, or of all the slices.
_CASE_SHARE, _SLICE_SHARE = 0.5, 0.2
# It is tiny below this share of the pixels of the slices that have it.
_PIXEL_SHARE = 0.002
# The share of the inputs for one rare class, and for several. The rest are drawn as ever, so that
# healthy cases still teach what is no lesion.
_INPUT_SHARES = (0.33, 0.5)


@dataclass(frozen=True)
class Oversampling:
    """``share`` of the training inputs are to show one of ``classes``.

    ``recall_weight`` is that of a loss on each class's own pixels, without which a short run ends
    before it has begun to predict a tiny class.
    """

    classes: list[str]
    share: float
    reason: str
    recall_weight: float = 0.03


def _rarity(holders: list[tuple[MeasuredCase, Shape]], sources: Fingerprint) -> str | None:
    """In words, what makes a class rare, if anything does."""
    if (cases := len(holders) / len(sources.cases)) < _CASE_SHARE:
        return f"in {max(cases, 0.01):.0%} of the cases"
    slices = sum(shape.slices for _, shape in holders) / sum(case.slices for case in sources.cases)
    if slices < _SLICE_SHARE:
        return f"on {max(slices, 0.01):.0%} of the slices"
    pixels = np.median([shape.share * case.slices / shape.slices for case, shape in holders])
    return "tiny" if pixels < _PIXEL_SHARE else None


def plan_oversampling(sources: Fingerprint) -> Oversampling | None:
    """None if no class is rare. One of only one or two cases may be a stray value, and is left."""
    rare = {
        sources.labels.classes[kind]: rarity
        for kind, holders in sorted(sources.established_shapes().items())
        if (rarity := _rarity(holders, sources))
    }
    if not rare:
        return None
    share = _INPUT_SHARES[len(rare) > 1]
    named = examples([f"{name} ({rarity})" for name, rarity in rare.items()])
    reason = (
        f"Training samples for {named}, until about {share:.0%} of a site's inputs show "
        f"{'one of them' if len(rare) > 1 else 'it'}. The rest come from all cases. "
        "The loss gives each class's own pixels a little more weight."
    )
    return Oversampling(list(rare), share, reason)
