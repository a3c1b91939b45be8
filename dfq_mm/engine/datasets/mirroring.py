"""Keeping a config's left-to-right flips out of slices that have no left and right."""

from collections.abc import Mapping, Sequence
from typing import Any

from dfq_mm.core.augment import Flip
from dfq_mm.data.slicing import mirrorable


def dataset_planes(dataset: Any) -> Sequence[str]:
    """The planes in which a dataset cuts volumes; none for a stock dataset."""
    block = getattr(dataset, "metainfo", {}).get("dfq_mm", {})
    return block.get("preprocessing", {}).get("slice_planes", ())


def augmentations_in(planes: Sequence[str], steps: Any) -> list[Any]:
    """A config's ``augmentations``, with each ``Flip`` held to the axes that these planes allow."""

    def fitted(step: Any) -> Any:
        options = step if isinstance(step, Mapping) else {"type": step}
        if options.get("type") != "Flip":
            return step
        return {**options, "axes": mirrorable(options.get("axes", Flip.axes), planes)}

    return [fitted(step) for step in ([steps] if isinstance(steps, str) else steps or ())]
