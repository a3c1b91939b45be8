"""A mask's values: greys and colours as one integer each, and which of them it holds."""

import numpy as np

#: A coloured mask pixel has the value ``COLOUR_BASE + 0xRRGGBB``, so that blue is not grey 255.
COLOUR_BASE = 1 << 24
#: How far, in each channel, JPEG may move the colour of an even area.
JPEG_DRIFT = 24


def is_colour(value: int) -> bool:
    return COLOUR_BASE <= value < 2 * COLOUR_BASE


def from_rgb(rgb: np.ndarray) -> np.ndarray:
    """The value of each pixel of ``[..., 3]``. A grey stays its own number."""
    red, green, blue = np.moveaxis(rgb, -1, 0)
    grey = (red == green) & (green == blue)
    if grey.all():
        return red
    if rgb.dtype.kind == "f":
        raise ValueError("a coloured mask must hold integers")
    if rgb.max() > 255:
        red, green, blue = red >> 8, green >> 8, blue >> 8
    packed = COLOUR_BASE + (red.astype(np.int32) << 16) + (green.astype(np.int32) << 8) + blue
    return np.where(grey, red, packed)


def to_rgb(values: np.ndarray) -> np.ndarray:
    """``[..., 3]`` of int32: the inverse of ``from_rgb``."""
    values = np.asarray(values, np.int32)[..., None]
    return np.where(values >= COLOUR_BASE, values >> np.array([16, 8, 0], np.int32) & 255, values)


def nearest_within_drift(value: int, known: list[int]) -> int:
    """The one of ``known`` that JPEG may have turned into ``value``, or else ``value``."""
    distances = np.abs(to_rgb(np.array(known)) - to_rgb(np.array(value))).max(axis=1)
    return known[distances.argmin()] if distances.min() <= JPEG_DRIFT else value


def runs(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The value and the length of each run. Masks have few, so this is many times less to sort."""
    flat = np.ravel(values)
    starts = np.append(0, np.flatnonzero(flat[1:] != flat[:-1]) + 1)[: flat.size]
    return flat[starts], np.diff(starts, append=flat.size)


def distinct_values(values: np.ndarray) -> list[int]:
    """The sorted values in a mask."""
    return [int(value) for value in np.unique(runs(values)[0])]
