"""How far to trust a mask: the Dice that the network's own probabilities lead one to expect."""

from collections.abc import Mapping, Sequence

import numpy as np

from dfq_mm.data.preprocessing import nearest
from dfq_mm.inference.models import probabilities

_SIDE = 128


class ExpectedDice:
    """Takes a scan's logits a slice at a time, and then the mask that was made of them.

    Where mirrored views or an ensemble's models disagree, their mean probability is near a half.
    That lowers the expected Dice, as does probability that cleaning has left outside the mask.
    """

    def __init__(self, structures: Mapping[str, Sequence[int]], regions: bool) -> None:
        self.structures, self.regions = structures, regions
        self._chances: list[np.ndarray] = []

    def add(self, logits: np.ndarray) -> None:
        step = -(-max(logits.shape[1:]) // _SIDE)
        chances = probabilities(logits[:, step // 2 :: step, step // 2 :: step], self.regions)
        if self.regions:
            # A class is its region without the later ones, which are painted over it.
            later = np.maximum.accumulate(chances[::-1])[::-1]
            chances = -np.diff(later, axis=0, prepend=1, append=0)
        own = [chances[list(members)].sum(axis=0) for members in self.structures.values()]
        self._chances.append(np.rint(np.clip(own, 0, 1) * 255).astype(np.uint8))

    def of(self, mask: np.ndarray) -> float:
        """From 0 to 1, as the mean over the structures that are found; 0 if none is."""
        overlap, total, found = np.zeros((3, len(self.structures)))
        for chances, plane in zip(self._chances, mask.reshape(-1, *mask.shape[-2:]), strict=True):
            small = nearest(plane, chances.shape[1:])
            inside = np.array([np.isin(small, members) for members in self.structures.values()])
            overlap += (chances * inside).sum(axis=(1, 2)) / 255
            total += chances.sum(axis=(1, 2)) / 255
            found += inside.sum(axis=(1, 2))
        present = found > 0
        return (
            float(np.mean(2 * overlap[present] / (total + found)[present])) if any(present) else 0.0
        )
