"""Cutting a plane into overlapping tiles, and blending what a network makes of them."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

#: A tile's first index on each axis. Negative where the grid is smaller, and lies in its middle.
Origin = tuple[int, ...]


def origins(shape: Sequence[int], size: Sequence[int]) -> list[Origin]:
    """The fewest evenly spread tiles that cover a plane or a volume, and overlap by half."""

    def starts(length: int, side: int) -> list[int]:
        if length <= side:
            return [(length - side) // 2]
        count = math.ceil(2 * (length - side) / side) + 1
        return np.unique(np.linspace(0, length - side, count).round().astype(int)).tolist()

    return list(itertools.product(*map(starts, shape, size)))


def _overlap(shape: Sequence[int], origin: Origin, size: Sequence[int]) -> tuple[Any, Any]:
    """What a tile and its plane share, as indices into the plane and into the tile."""
    spans = [
        (max(start, 0), min(start + side, length), start)
        for length, start, side in zip(shape, origin, size, strict=True)
    ]
    return (
        (..., *(slice(low, high) for low, high, _ in spans)),
        (..., *(slice(low - start, high - start) for low, high, start in spans)),
    )


def cut(
    planes: np.ndarray, origin: Origin, size: Sequence[int], fill: int | None = None
) -> np.ndarray:
    """A tile of the last axes. Beyond them it holds ``fill``, or repeats the edge."""
    in_plane, in_tile = _overlap(planes.shape[-len(size) :], origin, size)
    part = planes[in_plane]
    if part.shape[-len(size) :] == tuple(size):
        return part
    margins = [(0, 0)] * (planes.ndim - len(size))
    margins += [
        (span.start, side - span.stop) for span, side in zip(in_tile[1:], size, strict=True)
    ]
    if fill is None:
        return np.pad(part, margins, "edge")
    return np.pad(part, margins, constant_values=fill)


def blend(tiles: Iterable[np.ndarray], shape: Sequence[int], size: Sequence[int]) -> np.ndarray:
    """``[K, *shape]`` from the ``[K, *size]`` at each of ``origins``.

    A network sees least around a tile's edge, so the weight falls off as a Gaussian.
    """
    places, tiles = origins(shape, size), iter(tiles)
    first = next(tiles)
    if len(places) == 1:
        return first[_overlap(shape, places[0], size)[1]]
    bells = [np.exp(-8 * np.linspace(-1, 1, side, dtype=np.float32) ** 2) for side in size]
    weight = np.outer(*bells)
    total, weights = np.zeros((len(first), *shape), np.float32), np.zeros(shape, np.float32)
    for origin, tile in zip(places, itertools.chain([first], tiles), strict=True):
        in_plane, in_tile = _overlap(shape, origin, size)
        total[in_plane] += (tile * weight)[in_tile]
        weights[in_plane] += weight[in_tile]
    total /= weights
    return total
