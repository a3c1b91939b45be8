"""The Dice that a network's own probabilities lead one to expect, before calibration."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from dfq_mm.data.preprocessing import nearest
from dfq_mm.inference.calibration import WHOLE_CASE
from dfq_mm.inference.logits import class_probabilities
from dfq_mm.inference.reference import Reference
from dfq_mm.metrics.cleaning import among

# The most of a slice's logits that are looked at.
_LOGITS = 1 << 20


def sampled_probabilities(logits: np.ndarray, regions: bool) -> np.ndarray:
    """Of each class, on a grid no finer than that of a slice's logits ``[K, h, w]``."""
    longest = math.isqrt(_LOGITS // len(logits))
    if max(logits.shape[1:]) > longest:
        logits = nearest(logits, [min(side, longest) for side in logits.shape[1:]])
    return class_probabilities(np.ascontiguousarray(logits), regions)


class ExpectedDice:
    """Takes a scan's probabilities a slice at a time, and then the mask that was made of them.

    Where mirrored views or an ensemble's models disagree, their mean probability is near a half.
    That lowers the expected Dice, as does probability that cleaning has left outside the mask.
    """

    def __init__(self, structures: Mapping[str, Sequence[int]], reference: Reference) -> None:
        self._members = {name: list(members) for name, members in structures.items()}
        self._reference, self._peak = reference, 0.0
        self._class_totals: list[np.ndarray] = []
        # For each slice and structure, only its predicted pixels: memory is not slices × classes.
        self._slices: list[list[tuple[str, np.ndarray, np.ndarray]]] = []
        self._grid: Sequence[int] = ()

    def add(self, probabilities: np.ndarray, classes: np.ndarray) -> None:
        """A slice's ``sampled_probabilities``, and its classes before cleaning."""
        self._grid, pixels = probabilities.shape[1:], probabilities.reshape(len(probabilities), -1)
        self._class_totals.append(pixels.sum(axis=1))
        self._peak = max(self._peak, 1 - float(pixels[0].min()))
        sampled, predicted = nearest(classes, self._grid).ravel(), []
        present = set(np.flatnonzero(np.bincount(sampled)).tolist())
        for name, members in self._members.items():
            if present.intersection(members):
                places = np.flatnonzero(among(sampled, members)).astype(np.uint32)
                there = sum(pixels[member, places] for member in members)
                predicted.append((name, places, np.asarray(there, np.float16)))
        self._slices.append(predicted)

    def of(self, mask: np.ndarray) -> dict[str, float]:
        """From 0 to 1, for each structure that is found or that every training case has. Where
        there is none, the ``WHOLE_CASE`` has the chance that the scan is really empty."""
        overlap, size = dict.fromkeys(self._members, 0.0), dict.fromkeys(self._members, 0)
        for predicted, plane in zip(self._slices, mask.reshape(-1, *mask.shape[-2:]), strict=True):
            sampled = nearest(plane, self._grid).ravel()
            for name, places, probabilities in predicted:
                in_mask = probabilities[among(sampled[places], self._members[name])]
                overlap[name] += in_mask.sum(dtype=float)
                size[name] += len(in_mask)
        totals = np.sum(self._class_totals, axis=0, dtype=float)
        expected = {
            name: min(float(2 * overlap[name] / (totals[members].sum() + size[name] + 1e-9)), 1.0)
            for name, members in self._members.items()
            if size[name] or self._reference.always_has(name)
        }
        return expected or {WHOLE_CASE: max(1 - self._peak, 0.0) * self._reference.may_be_empty}
