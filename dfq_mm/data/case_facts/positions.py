"""Where a structure lies in its scan."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

_SAMPLED = 1 << 17
# A mask with more values than this has no classes to place.
_MOST_VALUES = 256


@dataclass(frozen=True)
class Position:
    """Of one class in one case, along each axis, in lengths of the scan's side.

    Attributes:
        centre: the mean of its voxels, from -0.5 to 0.5.
        spread: their standard deviation.
    """

    centre: tuple[float, ...]
    spread: tuple[float, ...]

    @classmethod
    def of_voxels(cls, indices: np.ndarray, shape: Sequence[int]) -> "Position":
        """From all or a sample of its voxels' indices, ``[N, axes]``, in a scan of ``shape``."""
        places = (np.asarray(indices) + 0.5) / shape - 0.5
        # A voxel has a width of its own.
        spread = np.sqrt(places.var(axis=0) + 1 / (12 * np.square(shape)))
        return cls(tuple(places.mean(axis=0).tolist()), tuple(spread.tolist()))


def value_positions(stored: np.ndarray) -> dict[str, list[list[float]]]:
    """The centre and the spread of each value in a mask, as plain data, from a sample of it."""
    side = round(_SAMPLED ** (1 / stored.ndim))
    sample = stored[tuple(slice(n // side // 2, None, n // side + 1) for n in stored.shape)]
    order = np.argsort(sample, axis=None, kind="stable")
    values, starts = np.unique(sample.ravel()[order], return_index=True)
    if len(values) > _MOST_VALUES:
        return {}
    voxels = np.split(np.transpose(np.unravel_index(order, sample.shape)), starts[1:])
    places = (Position.of_voxels(indices, sample.shape) for indices in voxels)
    return {
        str(value): np.round([place.centre, place.spread], 4).tolist()
        for value, place in zip(values.tolist(), places, strict=True)
    }


def stack_positions(
    cases: Sequence[Mapping[int, Position]],
) -> tuple[list[int], np.ndarray, np.ndarray]:
    """The classes, and their centres and spreads as ``[cases, classes, axes]``; NaN if absent."""
    classes = sorted({kind for case in cases for kind in case})
    axes = next((len(place.centre) for case in cases for place in case.values()), 0)
    absent = Position((np.nan,) * axes, (np.nan,) * axes)
    places = [case.get(kind, absent) for case in cases for kind in classes]
    shape = (len(cases), len(classes), axes)
    centres, spreads = [place.centre for place in places], [place.spread for place in places]
    return classes, np.reshape(centres, shape), np.reshape(spreads, shape)
