"""A slice's logits on the scan's grid, as ``resize_plane`` gives them, but only where they matter.

A cell is the square between four neighbouring logits. Each pixel of a finer grid is a weighted mean
of its cell's corners, so the corners alone settle most cells, and leave a few rivals in the others.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from dfq_mm.data.preprocessing import resize_plane
from dfq_mm.metrics.protocols import Protocol, classes_from_logits

# A rival in a cell costs about this many times as much as its share of resizing a whole plane.
_COST_OF_A_RIVAL = 10


class _Axis(NamedTuple):
    """For each new pixel: its cell, its place in that cell, and the two corners' weights."""

    cell: np.ndarray
    place: np.ndarray
    weights: np.ndarray

    @classmethod
    def between(cls, old: int, new: int) -> "_Axis":
        centres = (np.arange(new) + 0.5) * (old / new)
        cell = np.minimum((centres - 0.5).astype(int), old - 2)
        weights = np.maximum(1 - np.abs([cell, cell + 1] - centres + 0.5), 0)
        return cls(cell, np.arange(new) - np.searchsorted(cell, cell), weights / weights.sum(0))

    def weights_in(self, cells: np.ndarray) -> np.ndarray:
        """``[2, places, cells]``"""
        table = np.zeros((2, self.place.max() + 1, self.cell.max() + 1))
        table[:, self.place, self.cell] = self.weights
        return table.take(cells, axis=-1)


def _interpolated(
    planes: np.ndarray, corner: np.ndarray, down: np.ndarray, across: np.ndarray
) -> np.ndarray:
    """In the cells whose first ``corner`` has this flat index. It rounds as Pillow does."""

    def mixed(near: np.ndarray, far: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return (near * weights[0] + far * weights[1]).astype(np.float32)

    flat, below = planes.ravel(), corner + planes.shape[-1]
    upper, lower = (mixed(flat[at], flat[at + 1], across) for at in (corner, below))
    return mixed(upper, lower, down)


def _over_corners(combine: np.ufunc, planes: np.ndarray) -> np.ndarray:
    rows = combine(planes[:, :-1], planes[:, 1:])
    return combine(rows[..., :-1], rows[..., 1:])


def _rivals(logits: np.ndarray, protocol: Protocol, regions: bool) -> tuple[np.ndarray, np.ndarray]:
    """The outputs that may decide a pixel of each cell, and the cells where that is open."""
    if regions:
        is_on = logits > protocol.threshold_logit
        rivals = _over_corners(np.logical_or, is_on)
        return rivals, (rivals > _over_corners(np.logical_and, is_on)).max(axis=0)
    # A class cannot win where it is never as close to the lead as another one always is.
    gaps = logits - logits.max(axis=0)
    to_reach = _over_corners(np.minimum, gaps).max(axis=0)
    rivals = _over_corners(np.maximum, gaps) >= to_reach
    return rivals, rivals.sum(axis=0, dtype=np.uint8) > 1


class Resizing:
    """From planes of the shape ``old`` to the shape ``new``."""

    def __init__(self, old: Sequence[int], new: Sequence[int]) -> None:
        self._shape, self._is_same = new, tuple(old) == tuple(new)
        # Where a side shrinks, a pixel is the mean of more than four values.
        self._has_cells = not self._is_same and min(old) > 1 and min(np.subtract(new, old)) >= 0
        if self._has_cells:
            self._rows, self._columns = map(_Axis.between, old, new)

    def _whole(self, plane: np.ndarray) -> np.ndarray:
        return plane if self._is_same else resize_plane(plane, self._shape)

    def values(self, plane: np.ndarray, pixels: np.ndarray) -> np.ndarray:
        """Of the resized ``plane``, at these flat indices."""
        if not self._has_cells:
            return self._whole(plane).ravel()[pixels]
        rows, columns = np.divmod(pixels, self._shape[1])
        corner = self._rows.cell[rows] * plane.shape[1] + self._columns.cell[columns]
        down, across = self._rows.weights[:, rows], self._columns.weights[:, columns]
        return _interpolated(plane, corner, down, across)

    def classes(self, logits: np.ndarray, protocol: Protocol, *, regions: bool) -> np.ndarray:
        """``classes_from_logits`` of the resized ``logits`` ``[K, h, w]``."""
        decide = partial(classes_from_logits, protocol=protocol, regions=regions)
        logits = np.ascontiguousarray(logits, np.float32)
        if not self._has_cells:
            return decide(map(self._whole, logits))
        rivals, is_open = _rivals(logits, protocol, regions)
        if _COST_OF_A_RIVAL * np.count_nonzero(rivals & is_open) > rivals.size:
            return decide(map(self._whole, logits))
        places = (self._rows.place.max() + 1, self._columns.place.max() + 1)
        by_place = np.tile(decide(logits)[:-1, :-1], (*places, 1, 1))
        rows, columns = np.nonzero(is_open)
        rivals = np.ascontiguousarray(rivals[:, rows, columns].T)
        counts = rivals.sum(axis=1)
        for count in np.unique(counts):
            row, column = rows[group := counts == count], columns[group]
            outputs = (np.flatnonzero(rivals[group]) % len(logits)).reshape(-1, count).T
            corners = np.ravel_multi_index((outputs, row, column), logits.shape)
            down, across = self._rows.weights_in(row)[:, :, None], self._columns.weights_in(column)
            winners = decide(_interpolated(logits, corners[:, None, None], down, across))
            # Regions are numbered from 1, and 0 stands for none of them.
            classes = np.pad(outputs + 1, [(1, 0), (0, 0)]) if regions else outputs
            by_place[..., row, column] = classes[winners, np.arange(len(row))]
        lines = by_place[self._rows.place, :, self._rows.cell]
        return np.ascontiguousarray(lines[:, self._columns.place, self._columns.cell])
