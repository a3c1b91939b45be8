"""Keeping each structure's largest part and filling its holes, at a cost that follows its size."""

from collections.abc import Iterable, Sequence

import numpy as np
from scipy import ndimage

Group = frozenset[int]


def clean(
    classes: np.ndarray, structures: Iterable[Sequence[int]], *, largest: bool, fill: bool
) -> np.ndarray:
    """A cleaned copy of class indices. Outer structures go first, so that nesting is kept."""
    canvas = Canvas(classes)
    groups = sorted(map(frozenset, structures), key=len, reverse=True)
    for group in groups:
        planes = canvas.planes(group)
        if not len(planes[0]):
            continue
        outer = [other for other in groups if other > group]
        part = canvas.cut(planes)
        mask = among(part, group)
        if largest:
            main_part = _largest_component(mask)
            canvas.paint(planes, mask ^ main_part, surrounding_class(group, groups))
            mask = main_part
        if fill:
            surroundings = frozenset({0}).union(*outer) - group
            holes = _holes(mask) & among(canvas.cut(planes), surroundings)
            canvas.paint(planes, holes, _exclusive_class(group, groups))
    return canvas.classes


class Canvas:
    """Class indices, and along each axis the planes in which each class occurs.

    A bounding box would not do: one stray voxel stretches it across the volume.
    """

    def __init__(self, classes: np.ndarray) -> None:
        self.classes = np.array(classes, order="C")
        flat, width = self.classes.ravel(), classes.shape[-1]
        begins = np.ones(flat.size, bool)
        np.not_equal(flat[1:], flat[:-1], out=begins[1:])
        begins[::width] = True
        starts = np.flatnonzero(begins)
        values = flat[starts].astype(np.intp)
        self._occurs = [np.zeros((max(256, values.max() + 1), n), bool) for n in classes.shape]
        where = np.unravel_index(starts, classes.shape)
        self._note(where, values)
        # A run of one class also covers the columns between its ends.
        steps = np.zeros((len(self._occurs[-1]), width + 1), np.intp)
        np.add.at(steps, (values, where[-1]), 1)
        np.add.at(steps, (values, where[-1] + np.diff(starts, append=flat.size)), -1)
        self._occurs[-1] = steps.cumsum(axis=1)[:, :-1] > 0

    def _note(self, where: Sequence[np.ndarray], values: np.ndarray | int) -> None:
        for occurs, places in zip(self._occurs, where, strict=True):
            occurs[values, places] = True

    def planes(self, group: Group) -> list[np.ndarray]:
        """Those that hold the group, and one of each gap, which keeps its parts apart."""
        held = (np.asarray(occurs[sorted(group)].any(axis=0)) for occurs in self._occurs)
        return [np.flatnonzero(holds | np.append(False, holds[:-1])) for holds in held]

    def cut(self, planes: Sequence[np.ndarray]) -> np.ndarray:
        part = self.classes[tuple(slice(chosen[0], chosen[-1] + 1) for chosen in planes)]
        for axis, chosen in enumerate(planes):
            if len(chosen) < part.shape[axis]:
                part = part[(slice(None),) * axis + (chosen - chosen[0],)]
        return np.ascontiguousarray(part)

    @staticmethod
    def places(planes: Sequence[np.ndarray], mask: np.ndarray) -> tuple[np.ndarray, ...]:
        """Where the pixels of a mask of ``cut(planes)`` lie in the whole."""
        in_cut = np.unravel_index(np.flatnonzero(mask), mask.shape)
        return tuple(chosen[places] for chosen, places in zip(planes, in_cut, strict=True))

    def paint(self, planes: Sequence[np.ndarray], mask: np.ndarray, value: int) -> None:
        where = self.places(planes, mask)
        self.classes[where] = value
        self._note(where, value)


def among(classes: np.ndarray, members: Iterable[int]) -> np.ndarray:
    """As ``np.isin``, which is slower for a few members."""
    mask = np.zeros(classes.shape, dtype=bool)
    for member in members:
        mask |= classes == member
    return mask


def _exclusive_class(group: Group, groups: Sequence[Group]) -> int:
    """A class of the group that, if possible, belongs to no structure nested in it."""
    nested = frozenset().union(*(other for other in groups if other < group))
    return min(group - nested or group)


def surrounding_class(group: Group, groups: Sequence[Group]) -> int:
    """What a removed piece becomes: the structure around it, or 0. ``groups`` run outer first."""
    outer = [other for other in groups if other > group]
    return _exclusive_class(outer[-1] - group, groups) if outer else 0


def connected_pieces(mask: np.ndarray) -> tuple[np.ndarray, int]:
    """Numbered from 1, and their count. Pixels that share a corner within a plane are connected."""
    return ndimage.label(mask, ndimage.generate_binary_structure(mask.ndim, 2))


def _largest_component(mask: np.ndarray) -> np.ndarray:
    parts, count = connected_pieces(mask)
    return mask if count < 2 else parts == np.bincount(parts[mask]).argmax()


def _holes(mask: np.ndarray) -> np.ndarray:
    # One labelling, where ndimage.binary_fill_holes dilates until nothing changes.
    parts, _ = ndimage.label(np.pad(~mask, 1, constant_values=True))
    return parts[(slice(1, -1),) * mask.ndim] > 1
