"""The size, thinness, position and nesting of the structures in one mask."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from dfq_mm.data.case_facts.positions import Position
from dfq_mm.data.labels import IGNORE

# A structure lies within a class that makes up this share of what borders on it.
_ENCLOSED = 0.8
_SAMPLED = 1 << 14


@dataclass(frozen=True)
class Shape:
    """One class in one case. Lengths are in the plane, in the unit of the spacing.

    Attributes:
        share: of the scan's pixels.
        extent: the longer side of the box around it.
        thickness: the width of a strip whose pixels lie as deep as its own, on its largest slice.
        position: along the rows and the columns.
        largest_piece: the share of its pixels that are in its largest connected part.
        within: the class that surrounds it, or 0.
        slices: how many have it.
    """

    share: float
    extent: float
    thickness: float
    position: Position
    largest_piece: float
    within: int
    slices: int


def _surrounding(box: np.ndarray, kind: int) -> int:
    inside = box == kind
    border = box[ndimage.binary_dilation(inside, np.ones((1, 3, 3), bool)) & ~inside]
    counts = np.bincount(border, minlength=1)
    # The inner edge of a ring borders on what it holds, so only the outer edge counts.
    if counts.argmax() and not inside.all():
        filled = np.array([ndimage.binary_fill_holes(plane) for plane in inside])
        border = box[ndimage.binary_dilation(filled, np.ones((1, 3, 3), bool)) & ~filled]
        counts = np.bincount(border, minlength=1)
    return int(counts.argmax()) if counts.max() >= _ENCLOSED * len(border) else 0


def _boxes(classes: np.ndarray) -> Iterator[tuple[int, tuple[slice, ...]]]:
    """Each class with its box, a pixel wider all round."""
    for kind, box in enumerate(ndimage.find_objects(classes, IGNORE - 1), start=1):
        if box is not None:
            yield kind, tuple(slice(max(span.start - 1, 0), span.stop + 1) for span in box)


def measure_shapes(classes: np.ndarray, spacing: Sequence[float]) -> dict[int, Shape]:
    """Of each foreground class in ``[Z, Y, X]``. A class counts with those that it surrounds."""
    boxes = dict(_boxes(classes))
    within = {kind: _surrounding(classes[box], kind) % IGNORE for kind, box in boxes.items()}
    shapes = {}
    for kind, box in boxes.items():
        inside = np.isin(classes[box], [kind, *(inner for inner in boxes if within[inner] == kind)])
        plane = np.pad(inside[inside.sum(axis=(1, 2)).argmax()], 1)
        depth = ndimage.distance_transform_edt(plane, spacing)[plane].mean() - min(spacing) / 2
        pieces = np.bincount(ndimage.label(inside, np.ones((3, 3, 3)))[0][inside])
        sample = np.flatnonzero(inside)[:: int(inside.sum()) // _SAMPLED | 1]
        voxels = np.transpose(np.unravel_index(sample, inside.shape)) + [span.start for span in box]
        shapes[kind] = Shape(
            share=float(inside.sum() / classes.size),
            extent=float(np.multiply(inside.shape[1:], spacing).max()),
            thickness=float(4 * depth),
            position=Position.of_voxels(voxels[:, 1:], classes.shape[1:]),
            largest_piece=float(pieces.max() / pieces.sum()),
            within=within[kind],
            slices=int(inside.any(axis=(1, 2)).sum()),
        )
    return shapes
