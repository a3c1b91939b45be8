"""Ways in which another site's scans may differ, up to strengths at which a model fails.

Each takes float32 planes ``[N, C, H, W]`` from 0 to 1 at a model's resolution, and a strength from
0 to 1. None moves a structure within its plane, so a scan's mask stays true.
"""

from collections.abc import Callable

import numpy as np
from numpy.random import Generator
from scipy import ndimage

from dfq_mm.data.preprocessing import resize_plane

Shift = Callable[[np.ndarray, float, Generator], np.ndarray]


def _gamma(planes: np.ndarray, strength: float, random: Generator) -> np.ndarray:
    tint = random.normal(0, 0.4, (planes.shape[1], 1, 1)) * (planes.shape[1] > 1)
    return planes ** np.exp(strength * (random.choice([-1.5, 1.5]) + tint), dtype=np.float32)


def _shading(planes: np.ndarray, strength: float, random: Generator) -> np.ndarray:
    return planes * np.exp(resize_plane(random.normal(0, 1.2 * strength, (8, 8)), planes.shape[2:]))


def _blur(planes: np.ndarray, strength: float, random: Generator) -> np.ndarray:
    return ndimage.gaussian_filter(planes, (0, 0, 4 * strength, 4 * strength))


def _noise(planes: np.ndarray, strength: float, random: Generator) -> np.ndarray:
    """Fine as a CT's, or as coarse as speckle."""
    white, grain = random.standard_normal(planes.shape, np.float32), random.uniform(0, 1)
    noise = ndimage.gaussian_filter(white, (0, 0, grain, grain))
    return planes + 1.5 * strength * planes.std() / (noise.std() or 1) * noise


def _smaller(planes: np.ndarray, strength: float, random: Generator) -> np.ndarray:
    shape = [max(round(side * np.exp(-0.8 * strength)), 1) for side in planes.shape[2:]]
    return np.array([[resize_plane(channel, shape) for channel in plane] for plane in planes])


def _ghost(planes: np.ndarray, strength: float, random: Generator) -> np.ndarray:
    """A faint second copy, whose structures are not to be found."""
    copy = np.roll(planes[..., ::-1], (planes.shape[2] // 4, planes.shape[3] // 5), (2, 3))
    return planes + strength / 2 * (copy - planes)


def _several(planes: np.ndarray, strength: float, random: Generator) -> np.ndarray:
    for shift in (_gamma, _shading, _blur, _noise):
        planes = shift(planes, 0.4 * strength, random)
    return planes


SHIFTS: tuple[Shift, ...] = (_gamma, _shading, _blur, _noise, _smaller, _ghost, _several)
