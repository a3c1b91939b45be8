"""The plane in which a volume is cut into slices.

A 2D network should see the sharp slices that the scanner acquired, and not cuts across them.
Axes are only swapped and reversed, so the way back is exact.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import permutations
from typing import Literal, get_args

import numpy as np

from dfq_mm.data.scans import Scan

#: In the order of the axes of a ``Scan`` along which their slices are stacked.
Plane = Literal["axial", "coronal", "sagittal"]
PLANES = get_args(Plane)

# Where each plane's slices, rows and columns run, as a radiologist views them. The coordinates are
# those of a ``Scan``: towards the head, the back and the patient's left.
_DIRECTIONS = {
    "axial": np.eye(3),
    "coronal": np.array([[0, 1, 0], [-1, 0, 0], [0, 0, 1]]),
    "sagittal": np.array([[0, 0, 1], [-1, 0, 0], [0, 1, 0]]),
}

# Slices count as thick from this ratio of their spacing to the pixels'.
_THICK = 1.5
# A volume counts as a slab from this ratio of its rows and columns to its slices.
_SLAB = 3
# Oblique slices stand in for a plane up to 60 degrees away.
_LEAST_COSINE = 0.5


@dataclass(frozen=True)
class Slicing:
    """How one scan's axes become slices, rows and columns. By default they stay as they are.

    Attributes:
        plane: one of ``PLANES``.
        order: the scan's axes along which the slices, rows and columns run.
        reverse: which of those three run backwards.
    """

    plane: str = "axial"
    order: tuple[int, ...] = (0, 1, 2)
    reverse: tuple[int, ...] = ()

    @property
    def turns(self) -> bool:
        return self.order != (0, 1, 2) or bool(self.reverse)

    def apply(self, array: np.ndarray) -> np.ndarray:
        """A view of an array of the scan's shape, with the slices on its first axis."""
        return np.flip(array.transpose(self.order), self.reverse) if self.turns else array

    def undo(self, array: np.ndarray) -> np.ndarray:
        """The inverse of ``apply``."""
        if not self.turns:
            return array
        return np.flip(array, self.reverse).transpose(np.argsort(self.order))

    def scan(self, scan: Scan) -> Scan:
        """The scan with its channels and spacing in this order. It cannot be written back."""
        if not self.turns:
            return scan
        return replace(
            scan,
            array=self.apply(scan.array),
            others=tuple(map(self.apply, scan.others)),
            spacing=scan.spacing and tuple(scan.spacing[axis] for axis in self.order),
            grid=None,
        )


def thick_axis(spacing: Sequence[float] | None) -> int | None:
    """The axis along which a volume's voxels are clearly longest, if there is one."""
    if not spacing:
        return None
    _, second, longest = sorted(spacing)
    # Headers hold single precision, in which 1.2 is not quite 1.5 times 0.8.
    return int(np.argmax(spacing)) if longest / second > _THICK - 1e-3 else None


def acquired_axis(shape: Sequence[int], spacing: Sequence[float] | None) -> int | None:
    """The axis along which a volume's slices were stacked; None if any would do as well."""
    if shape[0] == 1:
        return 0
    if (axis := thick_axis(spacing)) is not None:
        return axis
    fewest, second, _ = sorted(shape)
    return int(np.argmin(shape)) if second >= _SLAB * fewest else None


def _axis_directions(scan: Scan) -> np.ndarray:
    """A unit vector for each of a volume's axes. Unless it is oblique, they are the identity."""
    if scan.grid is None:
        return np.eye(3)
    # The places of a cube's corners, turned as the scan's voxels were.
    stored = np.tensordot(scan.grid.affine[2::-1, 2::-1], np.indices((2, 2, 2)), 1)
    corners = scan.grid.to_canonical(stored).reshape(3, 8).T
    steps = corners[[4, 2, 1]] - corners[0]
    return steps / np.linalg.norm(steps, axis=1, keepdims=True)


def _facing(plane: str, across: int, directions: np.ndarray) -> Slicing:
    """Slices along the axis ``across``, turned to look as much like the plane's as they can."""
    cosines = (directions @ _DIRECTIONS[plane].T).round(4)
    orders = (order for order in permutations(range(3)) if order[0] == across)
    order = max(orders, key=lambda order: np.abs(cosines[order, range(3)]).sum().round(3))
    return Slicing(plane, order, tuple(np.flatnonzero(cosines[order, range(3)] < -1e-4).tolist()))


def slicing_of(scan: Scan, planes: Sequence[str] = PLANES) -> Slicing:
    """As it was acquired if that is in one of ``planes``, and otherwise in the first of them.

    A picture stays as it is, and so does any scan if ``planes`` is empty.
    """
    if not (planes and scan.is_volume):
        return Slicing()
    across = acquired_axis(scan.shape, scan.spacing)
    if across is not None:
        directions = _axis_directions(scan)
        cosines = {plane: abs(directions[across] @ _DIRECTIONS[plane][0]) for plane in planes}
        nearest = max(cosines, key=cosines.__getitem__)
        if cosines[nearest] >= _LEAST_COSINE:
            return _facing(nearest, across, directions)
    if scan.shape[0] == 1:
        return Slicing()
    return _facing(planes[0], PLANES.index(planes[0]), np.eye(3))


def mirrorable(axes: Sequence[int], planes: Sequence[str]) -> tuple[int, ...]:
    """Without -1, left to right, if some slices are sagittal: their columns run front to back."""
    return tuple(axis for axis in axes if axis != -1 or "sagittal" not in planes)


def slicing_in_words(planes: Sequence[str]) -> str:
    """What ``slicing_of`` does with a volume, for those who prepare scans themselves."""
    ends = np.array([["feet", "head"], ["front", "back"], ["patient's right", "patient's left"]])

    def layout(plane: str) -> str:
        ways = (ends[np.abs(way).argmax(), int(way.sum() > 0)] for way in _DIRECTIONS[plane])
        return "{} slices run towards the {}, their rows to the {}, their columns to the {}".format(
            plane, *ways
        )

    first = planes[0] if planes else "axial"
    words = f"Cut a volume into {first} slices, by swapping and reversing its axes"
    if planes:
        words += (
            f". But keep its acquired slices if they lie within 60 degrees of the "
            f"{' or '.join(planes)} plane, and turn them like the nearest. They are stacked along "
            f"the axis whose spacing is at least {_THICK} times the others', or else whose voxels "
            f"are at most 1/{_SLAB} as many. The layout"
        )
    return f"{words}: {'; '.join(map(layout, planes or [first]))}."
