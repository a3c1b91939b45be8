"""The contours of an RT structure set as voxels.

The planes of the contours need not be the image's slices: a structure set is often read on another
reconstruction than it was drawn on. Each slice takes the nearest plane of a structure.
"""

from collections import defaultdict
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np
import pydicom

from dfq_mm.data.errors import InputError
from dfq_mm.data.readers.dicom.frames import frames_of_reference
from dfq_mm.data.readers.dicom.oblique import oblique_voxels
from dfq_mm.data.readers.dicom.polygons import fill
from dfq_mm.data.readers.grids import Grid
from dfq_mm.data.readers.segments import Canvas

_OFF_PLANE = 0.25  # slices by which a contour may miss the slice that it is on
_ROUNDING = 0.05  # slices by which two equal distances may differ
_SAME_PLANE_MM = 0.2  # contours nearer than this share a plane
_THICKEST_SLICE_MM = 10.5  # planes further apart than this are not neighbouring slices


@dataclass(frozen=True, eq=False)
class _Structure:
    """A region of interest, with its closed contours as (k, j, i)."""

    name: str
    number: int
    contours: list[np.ndarray]
    #: The geometric types of all its contours.
    kinds: set[str]
    #: Whether the slices that its contours name are this very image's; None if they name none.
    drawn_here: bool | None


@dataclass(frozen=True, eq=False)
class _Stack:
    """A structure's parallel planes: their rising ``levels`` along ``axis``, in slices."""

    structure: _Structure
    axis: int
    levels: np.ndarray
    polygons: list[list[np.ndarray]]
    slice_mm: float

    @property
    def on_slices(self) -> bool:
        return bool(np.abs(self.levels - np.rint(self.levels)).max() <= _OFF_PLANE)

    @property
    def gaps(self) -> np.ndarray:
        return np.diff(self.levels)

    def narrow_gaps(self) -> np.ndarray:
        """Which gaps could be a slice distance, with one outline over another."""
        corners = [np.concatenate(polygons) for polygons in self.polygons]
        overlap = [
            (np.maximum(a.min(0), b.min(0)) <= np.minimum(a.max(0), b.max(0))).all()
            for a, b in pairwise(corners)
        ]
        return np.array(overlap, bool) & (self.gaps * self.slice_mm <= _THICKEST_SLICE_MM)

    def regular_gaps(self) -> np.ndarray:
        """Which of the narrow gaps are repeated."""
        same = np.isclose(self.gaps[1:], self.gaps[:-1], rtol=0.1)
        return self.narrow_gaps() & (np.r_[same, False] | np.r_[False, same])

    def pitch(self) -> float | None:
        """The slice distance of the series that it was drawn on, if its planes show that."""
        gaps = self.gaps
        if gaps.size and (gaps.min() <= 1 + _OFF_PLANE or self.regular_gaps()[gaps.argmin()]):
            return float(gaps.min())
        return None


def _heights(contours: list[np.ndarray], axis: int, tolerance: float) -> np.ndarray:
    """Each contour's level. Where they are slightly tilted, that of its plane at their centre."""
    centres = np.array([points.mean(axis=0) for points in contours])
    offsets = np.concatenate([points - points.mean(axis=0) for points in contours])
    if np.ptp(offsets[:, axis]) <= tolerance:
        return centres[:, axis]
    slopes = np.linalg.lstsq(np.delete(offsets, axis, axis=1), offsets[:, axis], rcond=1e-3)[0]
    return centres[:, axis] - np.delete(centres - centres.mean(axis=0), axis, axis=1) @ slopes


def _stacks(structure: _Structure, grid: Grid) -> list[_Stack] | None:
    """The contours by axis and plane; None if one lies across the slices of every axis."""
    sizes, by_axis = grid.voxel_size[::-1], defaultdict(list)
    for points in structure.contours:
        depths = np.ptp(points, axis=0) * sizes
        axis = int(np.argmax(depths <= max(depths.min(), _SAME_PLANE_MM)))
        if np.ptp(points[:, axis]) > 2 * _OFF_PLANE:
            return None
        by_axis[axis].append(points)
    stacks = []
    for axis, parallel in by_axis.items():
        tolerance = min(_SAME_PLANE_MM / sizes[axis], _OFF_PLANE)
        heights = _heights(parallel, axis, tolerance)
        order = np.argsort(heights)
        planes = np.split(order, np.flatnonzero(np.diff(heights[order]) > tolerance) + 1)
        levels = np.array([heights[plane].mean() for plane in planes])
        polygons = [[np.delete(parallel[n], axis, axis=1) for n in plane] for plane in planes]
        stacks.append(_Stack(structure, axis, levels, polygons, sizes[axis]))
    return stacks


def _planes_of_slices(stack: _Stack, pitch: float, depth: int) -> dict[int, list[int]]:
    """For each slice whose centre is in the structure, the nearest plane; both if two are as near.

    A plane stands for a slab of ``pitch``. A piece too thin to reach a centre takes the nearest.
    """
    joined = stack.gaps < max(1.5 * pitch, 1 + _OFF_PLANE)
    if not (stack.on_slices and pitch <= 1 + _OFF_PLANE):
        joined |= stack.regular_gaps()  # Some series are thicker in one part than in another.
    # Whoever outlines only some slices of a series still outlines the first and the last.
    reach = _OFF_PLANE if stack.structure.drawn_here else max(pitch / 2 - _ROUNDING, _OFF_PLANE)
    chosen: dict[int, list[int]] = defaultdict(list)
    for piece in np.split(np.arange(len(stack.levels)), np.flatnonzero(~joined) + 1):
        levels = stack.levels[piece]
        first, last = int(np.ceil(levels[0] - reach)), int(np.floor(levels[-1] + reach))
        if first > last:
            first = last = round(levels.mean())
        for level in range(max(first, 0), min(last + 1, depth)):
            distances = np.abs(levels - level)
            chosen[level] += piece[distances <= distances.min() + _ROUNDING].tolist()
    return chosen


def _paint_stack(canvas: Canvas, stack: _Stack, pitch: float, shape: tuple[int, ...]) -> list[str]:
    structure, axis, notes = stack.structure, stack.axis, []
    xor = "CLOSEDPLANAR_XOR" in structure.kinds
    plane_shape = shape[:axis] + shape[axis + 1 :]
    for level, planes in _planes_of_slices(stack, pitch, shape[axis]).items():
        filled = [fill(stack.polygons[plane], plane_shape, xor=xor) for plane in planes]
        region = (*[slice(None)] * axis, slice(level, level + 1))
        canvas.paint(
            structure.name, structure.number, np.expand_dims(np.any(filled, 0), axis), region
        )
    aside = any(
        (polygon.max(axis=0) < -0.5).any() or (polygon.min(axis=0) + 0.5 > plane_shape).any()
        for polygons in stack.polygons
        for polygon in polygons
    )
    ends = stack.levels[0] + _ROUNDING, stack.levels[-1] - _ROUNDING
    if aside or ends[0] < -0.5 or ends[1] > shape[axis] - 0.5:
        notes.append(
            f"have contours of {structure.name} beyond their image, which were passed over"
        )
    if pitch > 1 + _OFF_PLANE:
        notes.append(
            "have contours further apart than their image's slices, each of which took the nearest"
        )
    elif stack.pitch() is None and stack.narrow_gaps().any():
        notes.append(
            f"outline {structure.name} on no two neighbouring slices; the rest were left empty"
        )
    return notes


def _read_structure(item: pydicom.Dataset, names: dict[int, str], grid: Grid) -> _Structure:
    to_index, contours, kinds = np.linalg.inv(grid.affine), [], set()
    images: set[str] = set()
    for contour in item.get("ContourSequence", ()):
        kinds.add(contour.ContourGeometricType)
        sources = contour.get("ContourImageSequence", ())
        images.update(source.get("ReferencedSOPInstanceUID") for source in sources)
        if contour.ContourGeometricType.startswith("CLOSED"):
            numbers = contour.get("ContourData") or ()
            # Explicit VR cannot hold over 64 kB of decimals, so a long contour is stored as bytes.
            numbers = numbers.strip(b"\0 ").split(b"\\") if isinstance(numbers, bytes) else numbers
            points = np.reshape(numbers, (-1, 3)).astype(float)
            if len(points) < int(contour.get("NumberOfContourPoints") or 0):
                raise EOFError("a contour ends before its points do")
            if len(points):
                contours.append((points @ to_index[:3, :3].T + to_index[:3, 3])[:, ::-1])
    number = int(item.ReferencedROINumber)
    drawn_here = any(frame.uid in images for frame in grid.frames) if images else None
    name = str(names.get(number) or f"Segment_{number}")
    return _Structure(name, number, contours, kinds, drawn_here)


def paint_structures(
    canvas: Canvas, dataset: pydicom.Dataset, file: Path, grid: Grid, image: Path
) -> list[str]:
    """Paint each closed structure. Returns notes on the file."""

    def misplaced(name: str) -> InputError:
        return InputError(
            f"The contours of {name} in {file} do not lie on the slices of {image} ({grid}). "
            "Pair it with the series that it was drawn on."
        )

    if "RTROIObservationsSequence" not in dataset and not dataset.get("ROIContourSequence"):
        raise EOFError("the file ends before its contours do")
    names = {int(item.ROINumber): item.get("ROIName") for item in dataset.StructureSetROISequence}
    stacks, notes = [], []
    for item in dataset.get("ROIContourSequence", ()):
        structure = _read_structure(item, names, grid)
        if not all(kind.startswith("CLOSED") for kind in structure.kinds):
            notes.append(f"have points or open lines in {structure.name}, which were passed over")
        if (parallel := _stacks(structure, grid)) is not None:
            stacks += parallel
            continue
        # Without a shared frame of reference, a tilt may as well be geometry that was lost.
        spaces = {frame.identity["FrameOfReferenceUID"] for frame in grid.frames}
        voxels = oblique_voxels(structure.contours, grid, _SAME_PLANE_MM, _THICKEST_SLICE_MM)
        if voxels is None or structure.drawn_here or not spaces & frames_of_reference(dataset):
            raise misplaced(structure.name)
        canvas.paint(structure.name, structure.number, *voxels)
        notes.append("have contours that cross their image's slices, and were resampled on to it")
    pitches = {stack: pitch for stack in stacks if (pitch := stack.pitch())}
    for stack in stacks:
        # A structure of one or two planes was drawn on the same series as the others. If it is
        # alone and names another series, its two planes are neighbours there.
        others = (pitch for other, pitch in pitches.items() if other.axis == stack.axis)
        narrow = stack.gaps[stack.narrow_gaps()] if stack.structure.drawn_here is False else ()
        pitch = pitches.get(stack) or min(others, default=min(narrow, default=1.0))
        # Planes as far apart as the slices, and between them, betray a shifted image.
        if abs(pitch - 1) <= _ROUNDING and not stack.on_slices:
            raise misplaced(stack.structure.name)
        notes += _paint_stack(canvas, stack, pitch, grid.size[::-1])
    return list(dict.fromkeys(notes))
