"""The resolution and the size of the network's input."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dfq_mm.data.consensus import lower_quartile, trimmed_deviation, upper_quartile
from dfq_mm.data.planning.fingerprint import Fingerprint, Measured

# An input spans this many of the largest structure, unless the thinnest then has too few pixels.
_CONTEXT = 2.4
_THINNEST = 4.0
# Even then it spans this many widths of the thickest.
_AROUND = 1.5
# But that gives way where a small structure would be narrower than this many pixels.
_NARROWEST = 2.0
# The ratio of length to width above which a structure counts as thin.
_LONG = 8
# The share of its scan's side above which a structure counts as framed.
_MOST = 0.6
# Lengths are in millimetres if this share of the cases states a spacing.
_SPACED = 0.75
# Four halvings, and two positions left for instance norm.
_MULTIPLE, _SMALLEST = 16, 32


@dataclass(frozen=True)
class Geometry:
    """``settings`` are ``Preprocessing``'s. ``thin`` structures are a few pixels wide.

    ``framed`` means that scans are seen whole, and that a structure fills most of each.
    """

    settings: dict[str, Any]
    reason: str
    thin: bool
    framed: bool


def _sides(case: Measured) -> np.ndarray:
    return np.multiply(case.shape, (case.spacing or (1.0, 1.0))[-2:])


def _pixel(case: Measured) -> float:
    return min((case.spacing or (1.0,))[-2:])


def _shares_field_of_view(found: Fingerprint) -> bool:
    """Of pictures with no spacing: whether structures grow with the picture, as between cameras.

    Otherwise they keep their pixels, as in crops from one microscope.
    """
    members = max(found.shapes().values(), key=len, default=[])
    if not members:
        return True
    widths = np.log([shape.thickness / _pixel(case) for case, shape in members])
    sides = np.log([max(case.shape) for case, _ in members])
    return trimmed_deviation(widths - sides) <= trimmed_deviation(widths) + 0.05


def _rounded(value: float) -> float:
    return float(f"{value:.3g}")


def choose_geometry(found: Fingerprint, side: int, scan_pixels: float) -> Geometry:
    """The coarsest grid that keeps the structures, for an input of about ``side``² pixels.

    A whole scan gets at most about ``scan_pixels``, which bounds the time of a prediction.
    """
    spaced = tuple(case for case in found.cases if case.spacing)
    in_mm = found.task == "segmentation" and len(spaced) >= _SPACED * len(found.cases)
    found = replace(found, cases=spaced) if in_mm else found
    cases = found.cases
    whole = not in_mm and _shares_field_of_view(found)

    def unit(case: Measured) -> float:
        """Of the case's lengths, in the lengths that the cases share."""
        return 1.0 if in_mm else 1 / _sides(case).max() if whole else 1 / _pixel(case)

    field = np.median([_sides(case) * unit(case) for case in cases], axis=0)
    stored = float(np.median([_pixel(case) * unit(case) for case in cases]))
    shapes = found.established_shapes().values()
    extents = [upper_quartile([s.extent * unit(c) for c, s in members]) for members in shapes]
    thicknesses = [[s.thickness * unit(c) for c, s in members] for members in shapes]
    widths = [np.median(values) for values in thicknesses]
    narrowest = min(map(lower_quartile, thicknesses), default=math.inf)
    view = min(_CONTEXT * max(extents, default=math.inf), field.max())
    thinnest = min(widths, default=math.inf)
    around_thickest = min(_AROUND * max(widths, default=0), view) / side
    wanted = max(min(view / side, thinnest / _THINNEST), around_thickest)
    wanted = max(min(wanted, narrowest / _NARROWEST), stored)
    slices = np.median([case.slices for case in cases])
    step = max(wanted, math.sqrt(field.prod() * slices / scan_pixels))

    pixels = np.rint(field / step)
    size = [int(np.clip(math.ceil(n / _MULTIPLE) * _MULTIPLE, _SMALLEST, side)) for n in pixels]
    settings: dict[str, Any] = {"size": tuple(size)}
    if in_mm:
        settings["spacing"] = _rounded(step)
        scale = f"{settings['spacing']:g} mm a pixel"
    else:
        scale = f"{pixels.max():.0f} pixels along the longer side" if whole else "one magnification"
    # Also for a scan at the next site whose file states no spacing.
    settings |= {"long_side": int(pixels.max())} if in_mm or whole else {"zoom": _rounded(1 / step)}
    part = "whole" if all(pixels <= size) else "in overlapping tiles, and patches in training,"
    reason = f"Scans are seen {part} at {scale}, as {size[1]} × {size[0]} inputs."
    if widths:
        reason += (
            f" There the largest structure spans {max(extents) / step:.0f} pixels, and the thinnest"
            f" is {thinnest / step:.0f} wide."
        )
    if step > wanted:
        reason += " Finer would be better, but too slow for this budget."
    is_thin = [
        w / step < 1.5 * _THINNEST and e > _LONG * w for e, w in zip(extents, widths, strict=True)
    ]
    framed = all(pixels <= size) and max(extents, default=0) > _MOST * field.max()
    return Geometry(settings, reason, bool(is_thin) and all(is_thin), bool(framed))
