"""Where in a slice the network is undecided."""

import numpy as np

from dfq_mm.data.preprocessing import nearest

# The longest side in a volume.
_VOLUME_SIDE = 256
# Few levels compress well, and the eye tells no more apart.
_LEVELS = 7


def uncertainty_of(probabilities: np.ndarray, *, in_volume: bool) -> np.ndarray:
    """uint8, on a grid no finer than that of the classes' probabilities ``[K, h, w]``.

    It is 0 where one class is certain, and 255 where the likeliest has a probability of a half or
    less.
    """
    likeliest = probabilities.max(axis=0)
    if in_volume and max(likeliest.shape) > _VOLUME_SIDE:
        likeliest = nearest(likeliest, [min(side, _VOLUME_SIDE) for side in likeliest.shape])
    levels = np.rint(_LEVELS * (2 - 2 * likeliest).clip(0, 1))
    return (levels * 255 / _LEVELS).astype(np.uint8)
