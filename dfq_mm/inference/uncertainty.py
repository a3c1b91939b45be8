"""Where in a slice the network is undecided."""

import math

import numpy as np

from dfq_mm.data.preprocessing import nearest
from dfq_mm.inference.logits import class_probabilities

# The most of a slice's logits that are looked at, and the longest side in a volume.
_LOGITS, _VOLUME_SIDE = 1 << 20, 256
# Few levels compress well, and the eye tells no more apart.
_LEVELS = 7


def uncertainty_of(logits: np.ndarray, regions: bool, *, in_volume: bool) -> np.ndarray:
    """uint8, on a grid no finer than that of the logits ``[K, h, w]``.

    It is 0 where one class is certain, and 255 where the likeliest has a probability of a half or
    less.
    """
    longest = math.isqrt(_LOGITS // len(logits))
    longest = min(longest, _VOLUME_SIDE) if in_volume else longest
    if max(logits.shape[1:]) > longest:
        logits = nearest(logits, [min(side, longest) for side in logits.shape[1:]])
    likeliest = class_probabilities(np.ascontiguousarray(logits), regions).max(axis=0)
    levels = np.rint(_LEVELS * (2 - 2 * likeliest).clip(0, 1))
    return (levels * 255 / _LEVELS).astype(np.uint8)
