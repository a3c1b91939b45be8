"""The resolution and the size of the network's input."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from dfq_mm.data.consensus import lower_quartile, trimmed_deviation, upper_quartile
from dfq_mm.data.planning.budget import Budget
from dfq_mm.data.planning.fingerprint import Fingerprint, MeasuredCase
from dfq_mm.data.planning.organs import is_organ
from dfq_mm.data.planning.shapes import Shape
from dfq_mm.data.tiles import origins

# An input should span this many lengths of the largest structure.
_CONTEXT = 2.4
# The thinnest structure should be this many pixels wide, even if that leaves less context.
_WANTED_WIDTH = 4.0
# But an input spans at least this many widths of the thickest structure.
_LEAST_CONTEXT = 1.5
# Above all, each structure is this many pixels wide in three quarters of its cases.
_LEAST_WIDTH = 2.0
# A ViT tells apart only what lies in different patches, so it wants both widths greater, and
# gains from inputs that are enlarged up to this much.
_VIT_WIDTHS, _VIT_ENLARGEMENT = (6.0, 4.0), 2.0
# A scan that is up to this much larger than an input is seen whole, and not as four tiles.
_NEARLY_WHOLE = 1.1
# Where scoring is too slow, even the thinnest structure gives up this much for fewer tiles.
_COARSENING = 1.25
# Lengths are in millimetres if this share of the cases states a spacing.
_SPACED_SHARE = 0.75
# An input is halved four times, and instance norm needs two positions after that.
_SIDE_MULTIPLE, _LEAST_SIDE = 16, 32

#: The length in which the cases agree.
Unit = Literal["mm", "long side", "pixel"]


@dataclass(frozen=True)
class Geometry:
    """``settings`` are ``Preprocessing``'s. A typical scan becomes ``slices`` of ``grid``."""

    settings: dict[str, Any]
    reason: str
    grid: tuple[int, ...]
    slices: int


def _field_of_view(case: MeasuredCase) -> np.ndarray:
    return np.multiply(case.shape, (case.spacing or (1.0, 1.0))[-2:])


def _pixel_size(case: MeasuredCase) -> float:
    return min((case.spacing or (1.0,))[-2:])


def _shares_field_of_view(sources: Fingerprint) -> bool:
    """Of pictures with no spacing: whether structures grow with the picture, as between cameras.

    Otherwise they keep their pixels, as in crops from one microscope.
    """
    members = max(sources.shapes().values(), key=len, default=[])
    if not members:
        return True
    widths = np.log([shape.thickness / _pixel_size(case) for case, shape in members])
    sides = np.log([max(case.shape) for case, _ in members])
    return trimmed_deviation(widths - sides) <= trimmed_deviation(widths) + 0.05


def _shared_unit(sources: Fingerprint) -> Unit:
    spaced = sum(bool(case.spacing) for case in sources.cases)
    if sources.task == "segmentation" and spaced >= _SPACED_SHARE * len(sources.cases):
        return "mm"
    return "long side" if _shares_field_of_view(sources) else "pixel"


def _factor(case: MeasuredCase, unit: Unit) -> float:
    """What turns a case's lengths into that unit."""
    return 1 / {"mm": 1, "long side": _field_of_view(case).max(), "pixel": _pixel_size(case)}[unit]


def _least_thickness(
    holders: Sequence[tuple[MeasuredCase, Shape]], cases: int, unit: Unit
) -> float:
    """Of a class, in a quarter of its cases. Small lesions count, but no islands of an organ."""
    organ = is_organ([(c.site, s.thickness * _factor(c, unit)) for c, s in holders], cases)
    return lower_quartile(
        [(s.thickness if organ else s.small_thickness) * _factor(c, unit) for c, s in holders]
    )


def _resampling(unit: Unit, pixel: float, long_side: int) -> tuple[dict[str, Any], str]:
    """``Preprocessing``'s settings for pixels of that size, and the same in words."""
    if unit == "mm":
        spacing = float(f"{pixel:.3g}")
        # The long side serves a scan at the next site whose file states no spacing.
        return {"spacing": spacing, "long_side": long_side}, f"{spacing:g} mm a pixel"
    if unit == "long side":
        return {"long_side": long_side}, f"{long_side} pixels along the longer side"
    return {"zoom": float(f"{1 / pixel:.3g}")}, "one magnification"


def _with_fewer_tiles(
    pixel: float, coarsest: float, field: np.ndarray, side: int, most_tiles: float
) -> float:
    """A pixel up to ``coarsest``, at which a slice has ``most_tiles``, or as few as it can."""
    # Tiles overlap by half, so these are the longest sides that each number of them covers.
    for halves in range(math.ceil(2 * field.max() / pixel / side) - 1, 1, -1):
        tiles = origins(np.rint(field / pixel).astype(int).tolist(), (side, side))
        # A pixel is kept in hand, since the spacing is rounded and fields of view vary a little.
        coarser = field.max() / (halves * side // 2 - 1)
        if len(tiles) <= most_tiles or coarser > coarsest:
            break
        pixel = coarser
    return pixel


def choose_geometry(
    sources: Fingerprint, side: int, budget: Budget, pixel_work: float, patch: int | None = None
) -> Geometry:
    """The coarsest grid that keeps the structures, for an input of about ``side``² pixels.

    ``budget`` bounds the time of a prediction, and of scoring with a network that takes
    ``pixel_work`` for each pixel. For a ViT, the input's sides are a multiple of its ``patch``,
    as ``side`` has to be.
    """
    unit = _shared_unit(sources)
    cases = tuple(case for case in sources.cases if case.spacing or unit != "mm")
    field = np.median([_field_of_view(case) * _factor(case, unit) for case in cases], axis=0)
    native = float(np.median([_pixel_size(case) * _factor(case, unit) for case in cases]))
    classes = replace(sources, cases=cases).established_shapes().values()
    lengths = [upper_quartile([s.extent * _factor(c, unit) for c, s in one]) for one in classes]
    widths = [np.median([s.thickness * _factor(c, unit) for c, s in one]) for one in classes]
    thinnest = min((_least_thickness(one, len(cases), unit) for one in classes), default=math.inf)

    width, least_width = _VIT_WIDTHS if patch else (_WANTED_WIDTH, _LEAST_WIDTH)
    for_width = min(widths, default=math.inf) / width
    for_least_width = thinnest / least_width

    # The size of a pixel. Each line overrules those before it.
    view = min(_CONTEXT * max(lengths, default=math.inf), field.max())
    wanted = min(view / side, for_width)
    wanted = max(wanted, min(_LEAST_CONTEXT * max(widths, default=0), view) / side)
    wanted = min(wanted, for_least_width)
    wanted = max(wanted, min(native / _VIT_ENLARGEMENT, field.max() / side) if patch else native)
    if wanted < field.max() / side <= _NEARLY_WHOLE * wanted:
        wanted = field.max() / side
    slices = np.median([case.slices for case in cases])
    pixel = max(wanted, math.sqrt(field.prod() * slices / budget.scan_pixels))
    most_tiles = budget.scoring_work / (sources.case_count * slices * side**2 * pixel_work)
    coarsest = max(min(for_width, for_least_width), _COARSENING * pixel)
    pixel = _with_fewer_tiles(pixel, coarsest, field, side, most_tiles)

    shape, multiple = np.rint(field / pixel).clip(1), patch or _SIDE_MULTIPLE
    size = (np.ceil(shape.clip(_LEAST_SIDE) / multiple) * multiple).clip(max=side).astype(int)
    is_whole = all(shape <= size)
    settings, scale = _resampling(unit, pixel, int(shape.max()))
    part = "whole" if is_whole else "in overlapping tiles, and patches in training,"
    reason = f"Scans are seen {part} at {scale}, as {size[1]} × {size[0]} inputs."
    if widths:
        reason += (
            f" There the largest structure spans {max(lengths) / pixel:.0f} pixels, and the"
            f" thinnest is {min(widths) / pixel:.0f} wide."
        )
    if pixel > wanted:
        reason += " Finer would be better, but too slow for this budget."
    grid = tuple(shape.astype(int).tolist())
    return Geometry({"size": tuple(size.tolist()), **settings}, reason, grid, round(slices))
