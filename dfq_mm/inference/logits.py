"""From a network's logits ``[K, ...]`` to probabilities. With ``regions`` they are sigmoids'."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np
from scipy import special


def output_probabilities(logits: np.ndarray, regions: bool) -> np.ndarray:
    """Of each class, or of each region."""
    if not regions:
        return special.softmax(logits, axis=0)
    # SciPy's expit takes four times as long.
    with np.errstate(over="ignore"):
        return 1 / (1 + np.exp(-logits))


def class_probabilities(logits: np.ndarray, regions: bool) -> np.ndarray:
    """Of each class, and first of the background."""
    probabilities = output_probabilities(logits, regions)
    if not regions:
        return probabilities
    # A class is its region without the later ones, which are painted over it.
    # Plane by plane, since NumPy accumulates one pixel at a time.
    with_later = [*accumulate(probabilities[::-1], np.maximum, initial=0), 1]
    return np.stack([outer - inner for inner, outer in pairwise(with_later)][::-1])


def logits_of(probabilities: np.ndarray, regions: bool) -> np.ndarray:
    """Finite logits that give these probabilities."""
    clipped = np.clip(probabilities, 1e-7, 1 - 1e-7)
    return special.logit(clipped) if regions else np.log(clipped)


def mean_logits(views: Sequence[np.ndarray], regions: bool) -> np.ndarray:
    """The logits of the mean probability."""
    if len(views) == 1:
        return views[0]
    total = sum(output_probabilities(logits, regions) for logits in views)
    return logits_of(np.divide(total, len(views)), regions)
