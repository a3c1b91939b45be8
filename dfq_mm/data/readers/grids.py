"""Where a volume's voxels lie in the patient, and the one orientation that networks see.

A *stored* array is indexed ``[k, j, i]``, as SimpleITK gives it. A *canonical* array is indexed
``[Z, Y, X]``, running towards the head, the back and the patient's left: axial slices as a
radiologist views them. One becomes the other by swapping and reversing axes, never by
resampling, so the way back is exact.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import permutations, product
from pathlib import Path
from typing import Any

import numpy as np

from dfq_mm.data.readers.limits import format_size

# How far rounding in a header may move the first voxel, and stretch or turn an edge, in voxels.
_ORIGIN_TOLERANCE = 0.25
_EDGE_TOLERANCE = 0.5
# Direction cosines that were rounded to three places are this far from square.
_LEAST_SHEAR = 3e-3
_UNCHANGED = np.array([[0, 1], [1, 1], [2, 1]])


def is_usable(affine: np.ndarray) -> bool:
    """Whether an affine gives every voxel a place of its own."""
    return bool(np.isfinite(affine).all() and np.linalg.matrix_rank(affine[:3, :3]) == 3)


def _nearest_orientation(steps: np.ndarray, last_axis: int | None = None) -> np.ndarray:
    """The nibabel orientation that brings the columns of ``steps`` closest to the identity.

    ``nibabel.io_orientation`` chooses an axis at a time, and can be held to no ``last_axis``.
    """
    cosines = steps / np.linalg.norm(steps, axis=0)
    orders = [order for order in permutations(range(3)) if last_axis in (None, order[2])]
    order = max(orders, key=lambda order: round(np.abs(cosines[range(3), order]).sum(), 4))
    axes = np.argsort(order)
    return np.column_stack([axes, np.where(cosines[axes, range(3)] < -1e-4, -1, 1)])


def _reoriented(array: np.ndarray, orientation: np.ndarray) -> np.ndarray:
    """Reorient the last three axes, which nibabel counts from the other end."""
    # nibabel takes a third of a second to import, which pictures need not pay.
    from nibabel.orientations import apply_orientation

    return apply_orientation(array.T, orientation).T


def _unsheared(affine: np.ndarray, size: tuple[int, ...]) -> list[np.ndarray]:
    """The grids that tools with no notion of shear make of a sheared one; the truest first."""
    steps = affine[:3, :3]
    lengths = np.linalg.norm(steps, axis=0)
    cosines = np.abs((steps / lengths).T @ (steps / lengths) - np.eye(3))
    if cosines.max() < _LEAST_SHEAR:
        return []
    affines = []
    for axis in (2, 1, 0):
        if cosines[axis - 1, axis - 2] < _LEAST_SHEAR:
            normal = np.cross(steps[:, axis - 1], steps[:, axis - 2])
            normal /= np.linalg.norm(normal)
            height = normal @ steps[:, axis]
            # Slices are stacked squarely on the first or the last, a height or a step apart.
            for end, length in product(
                (0, size[axis] - 1), (height, np.sign(height) * lengths[axis])
            ):
                affines.append(square := affine.copy())
                square[:3, axis] = normal * length
                square[:3, 3] += end * (steps[:, axis] - square[:3, axis])
    # NIfTI's qform holds the nearest rotation.
    left, _, right = np.linalg.svd(steps / lengths)
    affines.append(turned := affine.copy())
    turned[:3, :3] = left @ right * lengths
    return affines


@dataclass(frozen=True, eq=False)
class Place:
    """Where the voxels of one grid lie on the lattice of another. Axes run k, j, i."""

    orientation: np.ndarray
    start: np.ndarray
    shape: np.ndarray
    #: The shape of the grid that it lies on.
    within: np.ndarray

    @property
    def region(self) -> tuple[slice, ...]:
        ends = np.clip([self.start, self.start + self.shape], 0, self.within)
        return tuple(map(slice, *ends.tolist()))

    @property
    def nested(self) -> bool:
        """Whether either grid holds all of the other."""
        margins = np.array([self.start, self.within - self.start - self.shape])
        return bool((margins >= 0).all() or (margins <= 0).all())

    def cut(self, stored: np.ndarray) -> np.ndarray | None:
        """The part of an array that falls in ``region``; None if the rest is not all zero."""
        ends = np.clip([-self.start, self.within - self.start], 0, self.shape)
        piece = _reoriented(stored, self.orientation)[tuple(map(slice, *ends.tolist()))]
        whole = piece.size == stored.size or np.count_nonzero(piece) == np.count_nonzero(stored)
        return piece if piece.size and whole else None


@dataclass(frozen=True, eq=False)
class Grid:
    """A file's own grid. ``affine`` takes a stored index (i, j, k, 1) to LPS millimetres."""

    size: tuple[int, ...]
    affine: np.ndarray
    #: False when the file gives no voxel size, and ``affine`` only stands in for one.
    measured: bool = True
    #: Whether the file has two dimensions, and not three with one slice.
    flat: bool = False
    #: A NIfTI file's header, so that masks repeat its qform and sform to the bit.
    nifti_header: Any = None
    #: What other tools may take the header to say: its other transform, or this one without units.
    other_affines: tuple[np.ndarray, ...] = ()
    #: The header's units, where they are not millimetres. ``other_affines[0]`` is in these.
    units: tuple[str, ...] = ()
    #: For a DICOM series, each stored slice's ``Frame``.
    frames: tuple[Any, ...] = ()

    @cached_property
    def _canonical(self) -> np.ndarray:
        # A lone slice stays one slice, whichever way it faces.
        across = self.size.index(1) if self.size.count(1) == 1 else None
        return _nearest_orientation(self.affine[:3, :3], across)

    @property
    def voxel_size(self) -> np.ndarray:
        """Millimetres along i, j and k."""
        return np.linalg.norm(self.affine[:3, :3], axis=0)

    @property
    def spacing(self) -> tuple[float, ...] | None:
        """Millimetres along the canonical array's axes."""
        if not self.measured:
            return None
        return tuple(self.voxel_size[np.argsort(self._canonical[:, 0])][::-1].tolist())

    def to_canonical(self, stored: np.ndarray) -> np.ndarray:
        return _reoriented(stored, self._canonical)

    def to_stored(self, canonical: np.ndarray) -> np.ndarray:
        from nibabel.orientations import ornt_transform

        return _reoriented(canonical, ornt_transform(_UNCHANGED, self._canonical))

    @cached_property
    def _possible_affines(self) -> list[np.ndarray]:
        return [self.affine, *self.other_affines, *_unsheared(self.affine, self.size)]

    @property
    def tilt(self) -> float:
        """By how many degrees the grid is sheared, as under a tilted gantry."""
        cosines = self.affine[:3, :3] / self.voxel_size
        shear = np.abs(cosines.T @ cosines - np.eye(3)).max()
        return float(np.degrees(np.arcsin(shear))) if shear >= _LEAST_SHEAR else 0.0

    def straightened(self) -> "Grid":
        """This grid with its slices stacked squarely, for tools that cannot hold a shear."""
        return replace(self, affine=[*_unsheared(self.affine, self.size), self.affine][0])

    def locate(self, other: "Grid") -> Iterator[Place]:
        """Each way in which the voxels of ``other`` fall on this grid's lattice.

        The tool that saved one of the two may have taken another reading of the other's header.
        """
        from nibabel.orientations import inv_ornt_aff

        pairs = [(affine, other.affine) for affine in self._possible_affines]
        for affine, other_affine in (
            *pairs,
            *((self.affine, other_affine) for other_affine in other._possible_affines[1:]),
        ):
            to_index = np.linalg.solve(affine, other_affine)
            orientation = _nearest_orientation(to_index[:3, :3])
            size = np.array(other.size)[np.argsort(orientation[:, 0])]
            error = (to_index @ inv_ornt_aff(orientation, other.size) - np.eye(4))[:3]
            start = np.rint(error[:, 3])
            near = np.abs(error[:, 3] - start).max() <= _ORIGIN_TOLERANCE
            if near and np.abs(error[:, :3] * (size - 1)).max() <= _EDGE_TOLERANCE:
                yield Place(orientation, start[::-1].astype(int), size[::-1], np.flip(self.size))

    def adopt(self, stored: np.ndarray, other: "Grid") -> np.ndarray | None:
        """An array of ``other`` as stored on this grid; None unless their voxels coincide."""
        for place in self.locate(other):
            if not place.start.any() and (place.shape == place.within).all():
                return _reoriented(stored, place.orientation)
        return None

    def __str__(self) -> str:
        def numbers(values: np.ndarray) -> str:
            return "(" + ", ".join(f"{round(value, 3) + 0.0:g}" for value in values) + ")"

        direction = (self.affine[:3, :3] / self.voxel_size).ravel()
        return (
            f"{format_size(self.size)} voxels, spacing {numbers(self.voxel_size)}, "
            f"origin {numbers(self.affine[:3, 3])}, direction {numbers(direction)}"
        )


@dataclass(frozen=True, eq=False)
class StoredVolume:
    """What a reader gives: ``array`` is ``[k, j, i]``, or ``[k, j, i, channels]``."""

    array: np.ndarray
    grid: Grid
    #: Whether the channels are red, green and blue.
    colour: bool = False
    #: For the user: each a file, and a remark on it.
    notes: tuple[tuple[Path, str], ...] = ()
    #: The distance between neighbouring values, if they were stored as scaled integers.
    step: float = 0
    #: In a 3D Slicer segmentation, each segment's name, its layer, and its value there.
    segments: tuple[tuple[str, int, int], ...] = ()
