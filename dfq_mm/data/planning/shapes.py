"""The size, thinness, position and nesting of the structures in one mask."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from dfq_mm.data.case_facts.positions import Position
from dfq_mm.data.labels import IGNORE

# A structure lies within a class that makes up this share of what borders on it.
_ENCLOSED = 0.8
_SAMPLED, _SAMPLED_PIECES = 1 << 14, 32
# A piece is a speck if it is under this many pixels thick, or this share of its class's thickness.
_SPECK_PIXELS, _SPECK_SHARE = 3, 1 / 8


@dataclass(frozen=True)
class Shape:
    """One class in one case. Lengths are in the plane, in the unit of the spacing.

    Attributes:
        share: of the scan's pixels.
        extent: the longer side of the box around it.
        thickness: the width of a strip whose pixels lie as deep as its own, on its largest slice.
        small_thickness: that of its small pieces: the lower quartile of those that are no specks.
        position: along the rows and the columns.
        largest_piece: the share of its pixels that are in its largest connected part.
        within: the class that surrounds it, or 0.
        slices: how many have it.
    """

    share: float
    extent: float
    thickness: float
    small_thickness: float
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


def _thickness(inside: np.ndarray, spacing: Sequence[float]) -> float:
    plane = np.pad(inside[inside.sum(axis=(1, 2)).argmax()], 1)
    depth = ndimage.distance_transform_edt(plane, spacing)[plane].mean() - min(spacing) / 2
    return float(4 * depth)


def _small_thickness(
    pieces: np.ndarray, sizes: np.ndarray, thickness: float, spacing: Sequence[float]
) -> float:
    """``pieces`` numbers a class's connected parts, and ``sizes`` has the pixels of each number."""
    numbers, boxes = np.flatnonzero(sizes >= _SPECK_PIXELS**2), ndimage.find_objects(pieces)
    sample = numbers[:: len(numbers) // _SAMPLED_PIECES + 1] if len(numbers) > 1 else ()
    widths = (_thickness(pieces[boxes[number - 1]] == number, spacing) for number in sample)
    least = max(_SPECK_PIXELS * max(spacing), _SPECK_SHARE * thickness)
    kept = [width for width in widths if width >= least] or [thickness]
    return min(float(np.percentile(kept, 25, method="lower")), thickness)


def measure_shapes(classes: np.ndarray, spacing: Sequence[float]) -> dict[int, Shape]:
    """Of each foreground class in ``[Z, Y, X]``. A class counts with those that it surrounds."""
    boxes = dict(_boxes(classes))
    within = {kind: _surrounding(classes[box], kind) % IGNORE for kind, box in boxes.items()}
    shapes = {}
    for kind, box in boxes.items():
        inside = np.isin(classes[box], [kind, *(inner for inner in boxes if within[inner] == kind)])
        pieces, _ = ndimage.label(inside, np.ones((3, 3, 3)))
        sizes, thickness = np.bincount(pieces[inside]), _thickness(inside, spacing)
        sample = np.flatnonzero(inside)[:: int(inside.sum()) // _SAMPLED | 1]
        voxels = np.transpose(np.unravel_index(sample, inside.shape)) + [span.start for span in box]
        shapes[kind] = Shape(
            share=float(inside.sum() / classes.size),
            extent=float(np.multiply(inside.shape[1:], spacing).max()),
            thickness=thickness,
            small_thickness=_small_thickness(pieces, sizes, thickness, spacing),
            position=Position.of_voxels(voxels[:, 1:], classes.shape[1:]),
            largest_piece=float(sizes.max() / sizes.sum()),
            within=within[kind],
            slices=int(inside.any(axis=(1, 2)).sum()),
        )
    return shapes
