"""The axes along which a mirrored scan could be a real one, with the same classes."""

import re
from collections.abc import Sequence

import numpy as np
from more_itertools import map_reduce

from dfq_mm.data.consensus import are_stray
from dfq_mm.data.planning.fingerprint import Fingerprint, Measured
from dfq_mm.data.planning.sides import sided_axes
from dfq_mm.data.slicing import mirrorable

# Of a thumbnail's deviation: the most by which a symmetric mean differs from its mirror image.
_ASYMMETRY = 0.25
# A site shows symmetry alone from this many cases.
_SITE_CASES = 5
# The F statistic from which a pixel's asymmetry tells classes apart.
_TELLING = 30
_SIDE_WORD = re.compile(
    r"(?<![A-Za-z])(?i:left|right)|(?<=[a-z])(Left|Right)|[ _-][LR]$|^[LR][ _-]"
)


def names_a_side(name: str) -> bool:
    """Whether a class's name says left or right."""
    return bool(_SIDE_WORD.search(name))


def _odd_parts(thumbnails: Sequence[np.ndarray], axis: int) -> np.ndarray:
    """``[cases, pixels]``: the part of each thumbnail that mirroring negates."""
    return np.array([(small - np.flip(small, axis)).ravel() for small in thumbnails]) / 2


def _asymmetry(thumbnails: Sequence[np.ndarray], axis: int) -> float:
    """Of the mean thumbnail, less what so few cases would show by chance.

    The two cases that most oppose the mean are left out, since they may have been saved flipped.
    """
    odd = _odd_parts(thumbnails, axis)
    odd = odd[np.argsort(odd @ np.median(odd, axis=0))[min(2, len(odd) // 3) :]]
    chance = odd.var(axis=0).mean() / max(len(odd) - 1, 1)
    return float(np.sqrt(max((odd.mean(axis=0) ** 2).mean() - chance, 0)))


def _by_site(cases: Sequence[Measured]) -> list[list[Measured]]:
    return list(map_reduce(cases, lambda case: case.case.site).values())


def looks_symmetric(thumbnails: Sequence[np.ndarray], sites: Sequence[str], axis: int) -> bool:
    """One site that has both orientations is proof enough, unless it is a small one.

    ``thumbnails`` are each case's mean slice, tiny and standardised.
    """
    by_site = map_reduce(range(len(sites)), sites.__getitem__, thumbnails.__getitem__).values()
    least = max(_SITE_CASES, len(sites) / len(by_site) / 2)
    witnesses = [site for site in by_site if len(site) >= least] or [list(thumbnails)]
    return any(_asymmetry(site, axis) < _ASYMMETRY for site in witnesses)


def _side_tells_class(cases: Sequence[Measured], axis: int) -> bool:
    """Whether a classifier's classes differ in asymmetry, as a left and a right lesion do."""
    groups = map_reduce(cases, lambda case: case.case.label).values()
    if len(groups) < 2 or len(cases) < 4 * len(groups):
        return False
    odd = [_odd_parts([case.thumbnail for case in group], axis) for group in groups]
    means = np.array([parts.mean(axis=0) for parts in odd])
    sizes = np.array([len(parts) for parts in odd])
    between = sizes @ (means - sizes @ means / len(cases)) ** 2 / (len(odd) - 1)
    within = sum(len(parts) * parts.var(axis=0) for parts in odd) / (len(cases) - len(odd))
    return bool((between > _TELLING * within + 1e-4).any())


def mirror_axes(found: Fingerprint) -> tuple[int, ...]:
    """Of -1, left to right, and -2, up and down. Any sign of a side rules an axis out.

    A class that only one or two cases have is no such sign.
    """
    by_kind = map_reduce(found.cases, lambda case: (case.case.label, case.plane)).values()
    alike = [group for group in by_kind if not are_stray(len(group), max(map(len, by_kind)))]
    cases, classes = [case for group in alike for case in group], found.established_shapes()
    sided = sided_axes(
        [{k: shape.position for k, shape in case.shapes.items() if k in classes} for case in cases],
        [case.case.site for case in cases],
    )
    if any(map(names_a_side, found.labels.classes)):
        sided.add(-1)
    return tuple(
        axis
        for axis in (mirrorable((-1,), found.planes) if cases[0].is_volume else (-1, -2))
        if axis not in sided
        and all(
            looks_symmetric([c.thumbnail for c in group], [c.case.site for c in group], axis)
            for group in alike
        )
        and not any(_side_tells_class(group, axis) for group in (cases, *_by_site(cases)))
    )
