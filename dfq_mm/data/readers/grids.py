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


def is_usable(affine: np.ndarray) -> bool:
    """Whether an affine gives every voxel a place of its own."""
    return bool(np.isfinite(affine).all() and np.linalg.matrix_rank(affine[:3, :3]) == 3)


@dataclass(frozen=True)
class _Reordering:
    """New axis ``n`` (counted i, j, k) is old axis ``axes[n]``, reversed where ``flips[n]``."""

    axes: tuple[int, ...]
    flips: tuple[bool, ...]

    @classmethod
    def nearest(cls, steps: np.ndarray, last_axis: int | None = None) -> "_Reordering":
        """The reordering that brings the columns of ``steps`` closest to the identity."""
        cosines = steps / np.linalg.norm(steps, axis=0)
        orders = [order for order in permutations(range(3)) if last_axis in (None, order[2])]
        axes = max(orders, key=lambda order: round(np.abs(cosines[range(3), order]).sum(), 4))
        return cls(axes, tuple(bool(cosines[new, old] < -1e-4) for new, old in enumerate(axes)))

    @property
    def _reversed(self) -> tuple[int, ...]:
        return tuple(-1 - new for new, flip in enumerate(self.flips) if flip)

    def apply(self, array: np.ndarray) -> np.ndarray:
        return np.flip(array.transpose([2 - old for old in self.axes[::-1]]), self._reversed)

    def undo(self, array: np.ndarray) -> np.ndarray:
        """The inverse of ``apply``, on the last three axes."""
        places = [-1 - old for old in self.axes[::-1]]
        return np.moveaxis(np.flip(array, self._reversed), (-3, -2, -1), places)

    def old_index(self, size: tuple[int, ...]) -> np.ndarray:
        """The matrix that takes a new index to the old one, for an old size in i, j, k."""
        matrix = np.diag([0.0, 0.0, 0.0, 1.0])
        for new, (old, flip) in enumerate(zip(self.axes, self.flips, strict=True)):
            matrix[old, new] = -1 if flip else 1
            matrix[old, 3] = size[old] - 1 if flip else 0
        return matrix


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
    def _canonical(self) -> _Reordering:
        # A lone slice stays one slice, whichever way it faces.
        across = self.size.index(1) if self.size.count(1) == 1 else None
        return _Reordering.nearest(self.affine[:3, :3], across)

    @property
    def voxel_size(self) -> np.ndarray:
        """Millimetres along i, j and k."""
        return np.linalg.norm(self.affine[:3, :3], axis=0)

    @property
    def spacing(self) -> tuple[float, ...] | None:
        """Millimetres along the canonical array's axes."""
        if not self.measured:
            return None
        return tuple(float(self.voxel_size[old]) for old in self._canonical.axes[::-1])

    def to_canonical(self, stored: np.ndarray) -> np.ndarray:
        return self._canonical.apply(stored)

    def to_stored(self, canonical: np.ndarray) -> np.ndarray:
        return self._canonical.undo(canonical)

    def adopt(self, stored: np.ndarray, other: "Grid") -> np.ndarray | None:
        """An array of ``other`` as stored on this grid; None unless their voxels coincide."""
        # Where a NIfTI file's two transforms differ, ITK-SNAP and 3D Slicer may have taken the
        # second, and saved the mask with that one alone.
        for own, its in (
            (self.affine, other.affine),
            (self.second_affine, other.affine),
            (self.affine, other.second_affine),
        ):
            if own is not None and its is not None:
                reordering = self._matching(np.linalg.solve(own, its), other.size)
                if reordering is not None:
                    return reordering.apply(stored)
        return None

    def _matching(self, to_own: np.ndarray, size: tuple[int, ...]) -> _Reordering | None:
        reordering = _Reordering.nearest(to_own[:3, :3])
        if tuple(size[old] for old in reordering.axes) != self.size:
            return None
        error = np.abs(to_own @ reordering.old_index(size) - np.eye(4))[:3]
        edges = error[:, :3] * (np.array(self.size) - 1)
        if error[:, 3].max() > _ORIGIN_TOLERANCE or edges.max() > _EDGE_TOLERANCE:
            return None
        return reordering

    def __str__(self) -> str:
        def numbers(values: np.ndarray) -> str:
            return "(" + ", ".join(f"{round(value, 3) + 0.0:g}" for value in values) + ")"

        direction = (self.affine[:3, :3] / self.voxel_size).ravel()
        return (
            f"{format_size(self.size)} voxels, spacing {numbers(self.voxel_size)}, "
            f"origin {numbers(self.affine[:3, 3])}, direction {numbers(direction)}"
        )
