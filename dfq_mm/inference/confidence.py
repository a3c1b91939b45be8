"""How far to trust a mask: the Dice that the network's own probabilities lead one to expect."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from dfq_mm.data.preprocessing import nearest
from dfq_mm.inference.logits import class_probabilities
from dfq_mm.inference.reference import Reference
from dfq_mm.metrics.cleaning import among

# The most of a slice's logits that are looked at.
_LOGITS = 1 << 20


class ExpectedDice:
    """Takes a scan's logits a slice at a time, and then the mask that was made of them.

    Where mirrored views or an ensemble's models disagree, their mean probability is near a half.
    That lowers the expected Dice, as does probability that cleaning has left outside the mask.
    """

    def __init__(
        self, structures: Mapping[str, Sequence[int]], regions: bool, reference: Reference
    ) -> None:
        self._members, self.regions = list(map(list, structures.values())), regions
        self._always_present = np.array([reference.always_has(name) for name in structures])
        self._may_be_empty, self._peak = reference.may_be_empty, 0.0
        self._total = np.zeros(len(structures))
        # For each slice and structure, only its predicted pixels: memory is not slices × classes.
        self._slices: list[list[tuple[int, np.ndarray, np.ndarray]]] = []
        self._grid: Sequence[int] = ()

    def add(self, logits: np.ndarray, classes: np.ndarray) -> None:
        """A slice's logits, and its classes before cleaning."""
        self._grid = [min(side, math.isqrt(_LOGITS // len(logits))) for side in logits.shape[1:]]
        pixels = nearest(logits, self._grid).reshape(len(logits), -1)
        probabilities = class_probabilities(pixels, self.regions)
        sampled, predicted = nearest(classes, self._grid).ravel(), []
        for number, members in enumerate(self._members):
            of_structure = probabilities[members].sum(axis=0)
            self._total[number] += of_structure.sum()
            self._peak = max(self._peak, float(of_structure.max()))
            if len(places := np.flatnonzero(among(sampled, members))):
                predicted.append(
                    (number, places.astype(np.uint32), of_structure[places].astype(np.float16))
                )
        self._slices.append(predicted)

    def of(self, mask: np.ndarray) -> float:
        """From 0 to 1, as the mean over the structures that are found or that every case has."""
        overlap, size = np.zeros((2, len(self._members)))
        for predicted, plane in zip(self._slices, mask.reshape(-1, *mask.shape[-2:]), strict=True):
            sampled = nearest(plane, self._grid).ravel()
            for number, places, probabilities in predicted:
                in_mask = probabilities[among(sampled[places], self._members[number])]
                overlap[number] += in_mask.sum(dtype=float)
                size[number] += len(in_mask)
        counted = (size > 0) | self._always_present
        if not counted.any():
            return max(1 - self._peak, 0) if self._may_be_empty else 0.0
        return float(
            np.mean(2 * overlap[counted] / (self._total + size + 1e-9)[counted]).clip(0, 1)
        )
