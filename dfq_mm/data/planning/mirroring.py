"""The axes along which a mirrored scan could be a real one, with the same classes."""

import re
from collections.abc import Sequence

import numpy as np
from more_itertools import map_reduce

from dfq_mm.data.planning.fingerprint import Fingerprint, Measured
from dfq_mm.data.planning.sides import sided_axes
from dfq_mm.data.slicing import mirrorable

# Of a thumbnail's deviation: the most by which a symmetric mean differs from its mirror image.
_ASYMMETRY = 0.25
# A site shows symmetry alone from this many cases.
_SITE_CASES = 5
# The F statistic from which a pixel's asymmetry tells classes apart.
_TELLING = 30
_SIDE_WORD = re.compile(r"(?<![A-Za-z])(?i:left|right)|(?<=[a-z])(Left|Right)|[ _-][LR]$")


def _odd_parts(cases: Sequence[Measured], axis: int) -> np.ndarray:
    """``[cases, pixels]``: the part of each thumbnail that mirroring negates."""
    return np.array([(c.thumbnail - np.flip(c.thumbnail, axis)).ravel() for c in cases]) / 2


def _asymmetry(cases: Sequence[Measured], axis: int) -> float:
    """Of the mean thumbnail, less what so few cases would show by chance.

    The two cases that most oppose the mean are left out, since they may have been saved flipped.
    """
    odd = _odd_parts(cases, axis)
    odd = odd[np.argsort(odd @ np.median(odd, axis=0))[min(2, len(odd) // 3) :]]
    chance = odd.var(axis=0).mean() / max(len(odd) - 1, 1)
    return float(np.sqrt(max((odd.mean(axis=0) ** 2).mean() - chance, 0)))


def _by_site(cases: Sequence[Measured]) -> list[list[Measured]]:
    return list(map_reduce(cases, lambda case: case.case.site).values())


def _looks_symmetric(cases: Sequence[Measured], axis: int) -> bool:
    """One site that has both orientations is proof enough, unless it is a small one."""
    sites = _by_site(cases)
    least = max(_SITE_CASES, len(cases) / len(sites) / 2)
    witnesses = [site for site in sites if len(site) >= least] or [list(cases)]
    return any(_asymmetry(site, axis) < _ASYMMETRY for site in witnesses)


def _side_tells_class(cases: Sequence[Measured], axis: int) -> bool:
    """Whether a classifier's classes differ in asymmetry, as a left and a right lesion do."""
    groups = map_reduce(cases, lambda case: case.case.label).values()
    if len(groups) < 2 or len(cases) < 4 * len(groups):
        return False
    odd = [_odd_parts(group, axis) for group in groups]
    means = np.array([parts.mean(axis=0) for parts in odd])
    sizes = np.array([len(parts) for parts in odd])
    between = sizes @ (means - sizes @ means / len(cases)) ** 2 / (len(odd) - 1)
    within = sum(len(parts) * parts.var(axis=0) for parts in odd) / (len(cases) - len(odd))
    return bool((between > _TELLING * within + 1e-4).any())


def mirror_axes(found: Fingerprint) -> tuple[int, ...]:
    """Of -1, left to right, and -2, up and down. Any sign of a side rules an axis out."""
    cases = found.cases
    sided = sided_axes(
        [{kind: shape.position for kind, shape in case.shapes.items()} for case in cases],
        [case.case.site for case in cases],
    )
    if any(_SIDE_WORD.search(name) for name in found.labels.classes):
        sided.add(-1)
    alike = map_reduce(cases, lambda case: (case.case.label, case.plane)).values()
    return tuple(
        axis
        for axis in (mirrorable((-1,), found.planes) if cases[0].is_volume else (-1, -2))
        if axis not in sided
        and all(_looks_symmetric(members, axis) for members in alike)
        and not any(_side_tells_class(group, axis) for group in (cases, *_by_site(cases)))
    )
