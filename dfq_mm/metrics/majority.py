"""A mask that never looks at the image: what most training masks hold at each relative place."""

from collections.abc import Iterable, Sequence

import numpy as np

from dfq_mm.data.preprocessing import nearest
from dfq_mm.metrics.protocols import Structures

_SLICES, _SIDE = 48, 128


def stretched(classes: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """A picture's or a volume's classes at the same relative places of another ``shape``."""
    planes = nearest(classes, shape[-2:])
    if len(shape) == 2:
        return planes
    return planes[(2 * np.arange(shape[0]) + 1) * len(planes) // (2 * shape[0])]


def count_votes(masks: Iterable[np.ndarray], classes: int) -> np.ndarray:
    """``[classes, *grid]``: how many masks hold each class there. Ignored pixels do not vote."""
    votes = None
    for mask in masks:
        small = stretched(mask, (_SLICES, _SIDE, _SIDE)[-mask.ndim :])
        if votes is None:
            votes = np.zeros((classes, *small.shape), np.uint32)
        for index, of_class in enumerate(votes):
            of_class += small == index
    if votes is None:
        raise ValueError("A majority needs at least one mask.")
    return votes


def majority_mask(votes: np.ndarray, structures: Structures) -> np.ndarray:
    """Class indices with each structure wherever over half of the votes are for it.

    The most common class would not do: where rim and cup split a majority, it loses the disc.
    """
    mask, total = np.zeros(votes.shape[1:], np.uint8), votes.sum(axis=0)
    groups = sorted(map(set, structures.values()), key=len, reverse=True)
    for members in groups:
        inner = (other for other in groups if other < members)
        exclusive = np.array(sorted(members.difference(*inner) or members), np.uint8)
        won = 2 * votes[list(members)].sum(axis=0) > total
        mask[won] = exclusive[votes[exclusive].argmax(axis=0)][won]
    return mask
