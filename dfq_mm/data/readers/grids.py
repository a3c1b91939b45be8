"""Where a volume's voxels lie in the patient, and the one orientation that networks see.

A *stored* array is indexed ``[k, j, i]``, as SimpleITK gives it. A *canonical* array is indexed
``[Z, Y, X]``, running towards the head, the back and the patient's left: axial slices as a
radiologist views them. One becomes the other by swapping and reversing axes, never by
resampling, so the way back is exact.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import permutations
from typing import Any

import numpy as np

from dfq_mm.data.readers.limits import format_size

# How far rounding in a header may move the first voxel, and stretch or turn an edge, in voxels.
_ORIGIN_TOLERANCE = 0.25
_EDGE_TOLERANCE = 0.5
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


def _turned(array: np.ndarray, orientation: np.ndarray) -> np.ndarray:
    """Reorient the last three axes, which nibabel counts from the other end."""
    # nibabel takes a third of a second to import, which pictures need not pay.
    from nibabel.orientations import apply_orientation

    return apply_orientation(array.T, orientation).T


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
    #: A NIfTI file's qform, where ``affine`` is its sform.
    second_affine: np.ndarray | None = None
    #: For a DICOM series, the stored index of each file when the files are taken in name order.
    name_order: tuple[int, ...] | None = None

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
        return _turned(stored, self._canonical)

    def to_stored(self, canonical: np.ndarray) -> np.ndarray:
        from nibabel.orientations import ornt_transform

        return _turned(canonical, ornt_transform(_UNCHANGED, self._canonical))

    def adopt(self, stored: np.ndarray, other: "Grid") -> np.ndarray | None:
        """An array of ``other`` as stored on this grid; None unless their voxels coincide."""
        from nibabel.orientations import inv_ornt_aff

        # Where a NIfTI file's two transforms differ, ITK-SNAP and 3D Slicer may have taken the
        # second, and saved the mask with that one alone.
        for own, its in (
            (self.affine, other.affine),
            (self.second_affine, other.affine),
            (self.affine, other.second_affine),
        ):
            if own is not None and its is not None:
                to_own = np.linalg.solve(own, its)
                orientation = _nearest_orientation(to_own[:3, :3])
                turned = _turned(stored, orientation)
                error = np.abs(to_own @ inv_ornt_aff(orientation, other.size) - np.eye(4))[:3]
                edges = error[:, :3] * (np.array(self.size) - 1)
                close = error[:, 3].max() <= _ORIGIN_TOLERANCE and edges.max() <= _EDGE_TOLERANCE
                if close and turned.shape[::-1] == self.size:
                    return turned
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
class Stored:
    """What a reader gives: ``array`` is ``[k, j, i]``, or ``[k, j, i, channels]``."""

    array: np.ndarray
    grid: Grid
    #: Whether the channels are red, green and blue.
    colour: bool = False
