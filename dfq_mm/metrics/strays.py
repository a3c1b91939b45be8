"""Removing a structure's stray pieces, and deciding which structures gain by it.

Training data in which a structure is always one piece does not prove that it is so at a new site.
So only pieces that are small, or that the network itself doubts, count as stray.
"""

import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from more_itertools import map_reduce

from dfq_mm.metrics.cleaning import Canvas, among, connected_pieces, surrounding_class
from dfq_mm.metrics.results import CaseScore

# A piece is large from this share of the largest, or from a square or cube with sides of this
# many millimetres, or pixels where there is no spacing.
_LARGE_SHARE, _LARGE_SIDE = 0.05, 8.0
# It is confident from this mean probability, or from this share of the largest piece's.
_CONFIDENT, _AS_CONFIDENT = 0.75, 0.9
# The least change in Dice that counts, and the fewest cases that have to gain.
_CLEAR_CHANGE, _LEAST_CASES = 0.005, 2

STRAYS_IN_WORDS = (
    "A connected piece other than the largest is stray if it is small (under "
    f"{_LARGE_SHARE:.0%} of the largest, and under a square or cube of {_LARGE_SIDE:g} mm, or "
    f"pixels without a spacing) or doubtful (its mean probability is under {_CONFIDENT}, and "
    f"under {_AS_CONFIDENT} times the largest's), unless it holds another structure."
)


def _are_stray(pieces: np.ndarray, probabilities: np.ndarray, large_size: float) -> np.ndarray:
    """For each piece's number, from each pixel's piece and probability."""
    sizes = np.bincount(pieces)
    means = np.bincount(pieces, probabilities) / np.maximum(sizes, 1)
    largest = sizes.argmax()
    large = sizes >= min(_LARGE_SHARE * sizes[largest], large_size)
    return ~(large & (means >= min(_CONFIDENT, _AS_CONFIDENT * means[largest])))


def without_strays(
    classes: np.ndarray,
    structures: Mapping[str, Sequence[int]],
    probabilities: Mapping[str, np.ndarray],
    spacing: Sequence[float] | None = None,
) -> np.ndarray:
    """Class indices without stray pieces. One of a nested structure becomes the outer structure.

    Args:
        probabilities: for each structure to clean, its probability at each of its pixels in
            ``classes``, in row-major order.
    """
    if not probabilities:
        return classes
    canvas, cleaned = Canvas(classes), classes.copy()
    groups = sorted(map(frozenset, structures.values()), key=len, reverse=True)
    large_size = _LARGE_SIDE**classes.ndim / math.prod(spacing or ())
    # Inner structures go first: what they keep, the outer ones have to keep too.
    for name in sorted(probabilities, key=lambda name: len(structures[name])):
        group = frozenset(structures[name])
        if not len(probabilities[name]):
            continue
        planes = canvas.planes(group)
        mask = among(canvas.cut(planes), group)
        numbers, count = connected_pieces(mask)
        if count < 2:
            continue
        pieces = numbers[mask]
        where = canvas.places(planes, mask)
        stray = _are_stray(pieces, probabilities[name], large_size)
        nested = frozenset().union(*(other for other in groups if other < group))
        stray[pieces[among(cleaned[where], nested)]] = False
        cleaned[tuple(axis[stray[pieces]] for axis in where)] = surrounding_class(group, groups)
    return cleaned


def clear_gains(uncleaned: Iterable[CaseScore], cleaned: Iterable[CaseScore]) -> list[str]:
    """The structures whose Dice clearly rises, on average and in several cases, and never falls."""
    before = {(row.site, row.case, row.structure): row.scores["dice"] for row in uncleaned}
    changes = map_reduce(
        cleaned,
        lambda row: row.structure,
        lambda row: row.scores["dice"] - before[row.site, row.case, row.structure],
        lambda gains: np.nan_to_num(np.array(gains)),
    )
    return [
        name
        for name, change in changes.items()
        if change.mean() >= _CLEAR_CHANGE
        and (change >= _CLEAR_CHANGE).sum() >= _LEAST_CASES
        and change.min() > -_CLEAR_CHANGE
    ]
