"""The contours of an RT structure set as voxels: those whose centres are inside or on the line."""

from collections import defaultdict
from itertools import product
from pathlib import Path

import numpy as np
import pydicom

from dfq_mm.data.errors import InputError
from dfq_mm.data.readers.grids import Grid
from dfq_mm.data.readers.segments import Canvas

# In voxels: how far a contour may lie from its slice, and a centre from a line that it is on.
_OFF_PLANE, _ON_THE_LINE = 0.25, 0.02


def _odd_crossings(starts: np.ndarray, ends: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """The pixels with an odd number of these (row, column) edges to their left.

    Libraries fill one polygon at a time, or test every pixel against every edge.
    """
    first, last = np.ceil(np.sort([starts[:, 0], ends[:, 0]], axis=0)).clip(0, shape[0]).astype(int)
    counts = last - first
    edges = np.repeat(np.arange(len(starts)), counts)
    rows = np.arange(len(edges)) - (counts.cumsum() - counts - first)[edges]
    down, across = (ends - starts)[edges].T
    columns = starts[edges, 1] + (rows - starts[edges, 0]) * across / down
    crossings = np.zeros((shape[0], shape[1] + 1), bool)
    np.logical_xor.at(crossings, (rows, np.ceil(columns).clip(0, shape[1]).astype(int)), True)
    return np.logical_xor.accumulate(crossings, axis=1)[:, :-1]


def fill(polygons: list[np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
    """Fill polygons of (row, column) corners. One inside another is a hole."""
    starts = np.concatenate(polygons)
    ends = np.concatenate([np.roll(polygon, 1, axis=0) for polygon in polygons])
    inside = np.zeros(shape, bool)
    corner = np.floor(starts.min(axis=0)).clip(0, shape).astype(int)
    box = inside[tuple(map(slice, corner, np.ceil(starts.max(axis=0) + 1).clip(0).astype(int)))]
    # Tools that trace a mask put the line through the centres of its outermost pixels.
    for nudge in product((-_ON_THE_LINE, _ON_THE_LINE), repeat=2):
        box |= _odd_crossings(starts - corner + nudge, ends - corner + nudge, box.shape)
    nearest = np.rint(starts).astype(int)
    hit = ((np.abs(starts - nearest) < _ON_THE_LINE) & (nearest >= 0) & (nearest < shape)).all(1)
    inside[tuple(nearest[hit].T)] = True
    return inside


def paint_structures(
    canvas: Canvas, dataset: pydicom.Dataset, file: Path, grid: Grid, image: Path
) -> list[str]:
    """Paint each closed structure. Returns notes on the file."""
    if "RTROIObservationsSequence" not in dataset and not dataset.get("ROIContourSequence"):
        raise EOFError("the file ends before its contours do")
    names = {int(item.ROINumber): item.get("ROIName") for item in dataset.StructureSetROISequence}
    to_index, shape, notes = np.linalg.inv(grid.affine), grid.size[::-1], []
    for structure in dataset.get("ROIContourSequence", ()):
        number = int(structure.ReferencedROINumber)
        name = str(names.get(number) or f"Segment_{number}")
        planes = defaultdict(list)
        for contour in structure.get("ContourSequence", ()):
            if not contour.ContourGeometricType.startswith("CLOSED"):
                notes.append(f"have points or open lines in {name}, which were passed over")
                continue
            points = np.reshape(contour.ContourData, (-1, 3)).astype(float)
            if len(points) < int(contour.get("NumberOfContourPoints") or 0):
                raise EOFError("a contour ends before its points do")
            points = (points @ to_index[:3, :3].T + to_index[:3, 3])[:, ::-1]
            level = np.rint(points.mean(axis=0))
            flat = np.abs(points - level).max(axis=0) <= _OFF_PLANE
            if not flat.any():
                raise InputError(
                    f"The contours of {name} in {file} do not lie on the slices of {image} "
                    f"({grid}). Pair it with the series that it was drawn on."
                )
            axis = int(flat.argmax())
            planes[axis, int(level[axis])].append(np.delete(points, axis, axis=1))
        reached = [(axis, level) for axis, level in planes if 0 <= level < shape[axis]]
        for axis, level in reached:
            inside = fill(planes[axis, level], shape[:axis] + shape[axis + 1 :])
            region = (*[slice(None)] * axis, slice(level, level + 1))
            canvas.paint(name, number, np.expand_dims(inside, axis), region)
        if len(reached) < len(planes):
            notes.append(f"have contours of {name} beyond their image, which were passed over")
        if len(reached) > 2 and np.diff(sorted(level for _, level in reached)).min() > 1:
            notes.append(f"outline {name} on no two neighbouring slices; the rest were left empty")
    return list(dict.fromkeys(notes))
