"""Bringing a further channel on to the grid of the first."""

import numpy as np

from dfq_mm.data.readers.grids import Grid

# Of the smaller field of view. Less is two scans that merely touch.
_LEAST_OVERLAP = 0.1


def resample(stored: np.ndarray, grid: Grid, onto: Grid) -> np.ndarray | None:
    """``stored`` interpolated linearly at the voxels of ``onto``; None if they barely overlap.

    Where it does not reach, it has its lowest value.
    """
    from scipy.ndimage import affine_transform

    if (adopted := onto.adopt(stored, grid)) is not None:
        return adopted
    if not (grid.measured and onto.measured):
        return stored if grid.size == onto.size else None
    to_source = np.linalg.solve(grid.affine, onto.affine)
    # Each voxel reaches half a step beyond its centre.
    reached = np.ones(stored.T.shape, np.uint8)
    inside = affine_transform(reached, to_source, 0, onto.size, order=0, mode="grid-constant")
    whole = min(inside.size, stored.size / abs(np.linalg.det(to_source)))
    if np.count_nonzero(inside) < _LEAST_OVERLAP * whole:
        return None
    values = affine_transform(stored.T, to_source, 0, onto.size, np.float32, 1, "nearest")
    values[inside == 0] = stored.min()
    return values.T
