"""Contours whose planes cross the image's slices, as when drawn on an axial CT and read on MRI."""

import numpy as np

from dfq_mm.data.readers.dicom.polygons import fill
from dfq_mm.data.readers.grids import Grid

_SAMPLES_A_VOXEL, _MOST_SAMPLES = 4, 768


def oblique_voxels(
    contours: list[np.ndarray], grid: Grid, same_plane_mm: float, thickest_mm: float
) -> tuple[np.ndarray, tuple[slice, ...]] | None:
    """The voxels whose centres lie in the contours' slabs, and the region that these fill.

    ``contours`` are ``[corners, 3]`` as (k, j, i). They are filled in their own planes, and each
    voxel takes the nearest. Returns None unless the planes are parallel and evenly spaced.
    """
    from scipy.ndimage import affine_transform

    to_patient = grid.affine[:3, 2::-1]
    offsets = np.concatenate([points - points.mean(axis=0) for points in contours]) @ to_patient.T
    # The contours' normal, and then two directions in their planes.
    to_planes = np.linalg.eigh(offsets.T @ offsets)[1].T @ to_patient
    outlines = [points @ to_planes.T for points in contours]
    heights = np.array([outline[:, 0].mean() for outline in outlines])
    gaps = np.diff(np.sort(heights))
    gaps = gaps[(gaps > same_plane_mm) & (gaps <= thickest_mm)]
    pitch = gaps.min() if gaps.size else grid.voxel_size.max()
    levels = (heights - heights.min()) / pitch
    planes = np.rint(levels).astype(int)
    bent = max(np.ptp(outline[:, 0]) for outline in outlines) > 2 * same_plane_mm
    if bent or (gaps.size and np.abs(levels - planes).max() > 0.25):
        return None

    corners = np.concatenate(outlines)
    extent = np.ptp(corners, axis=0)[1:]
    pixel = max(grid.voxel_size.min() / _SAMPLES_A_VOXEL, extent.max() / _MOST_SAMPLES)
    origin = np.r_[heights.min(), corners.min(axis=0)[1:] + pixel / 2]
    steps = np.array([pitch, pixel, pixel])
    stack = np.zeros((planes.max() + 1, *np.ceil(extent / pixel).astype(int) + 1), np.uint8)
    for plane in np.unique(planes):
        polygons = [
            ((outlines[n] - origin) / steps)[:, 1:] for n in np.flatnonzero(planes == plane)
        ]
        stack[plane] = fill(polygons, stack.shape[1:])

    indices, margin = np.concatenate(contours), pitch / grid.voxel_size[::-1]
    ends = [np.floor(indices.min(axis=0) - margin), np.ceil(indices.max(axis=0) + margin) + 1]
    start, stop = np.clip(ends, 0, grid.size[::-1]).astype(int)
    matrix, shift = to_planes / steps[:, None], (to_planes @ start - origin) / steps
    inside = affine_transform(stack, matrix, shift, stop - start, order=0, mode="grid-constant")
    return inside.astype(bool), tuple(map(slice, start.tolist(), stop.tolist()))
