"""The axes along which a mirrored scan could be a real one, with the same classes."""

import re
from collections.abc import Iterable, Sequence
from operator import itemgetter

import numpy as np
from more_itertools import map_reduce

from dfq_mm.data.consensus import are_stray
from dfq_mm.data.planning.fingerprint import Fingerprint, MeasuredCase
from dfq_mm.data.planning.sides import sided_axes
from dfq_mm.data.slicing import mirrorable

# The most by which a symmetric mean thumbnail differs from its mirror image, in deviations.
_MOST_ASYMMETRY = 0.25
# The fewest cases with which one site can show that the anatomy is symmetric.
_SITE_CASES = 5
# The F statistic from which a pixel's asymmetry tells classes apart.
_LEAST_F = 30
_SIDE_WORD = re.compile(
    r"(?<![A-Za-z])(?i:left|right)|(?<=[a-z])(Left|Right)|[ _-][LR]$|^[LR][ _-]"
)


def names_a_side(name: str) -> bool:
    """Whether a class's name says left or right."""
    return bool(_SIDE_WORD.search(name))


def _asymmetric_parts(thumbnails: Iterable[np.ndarray], axis: int) -> np.ndarray:
    """``[cases, pixels]``: the part of each thumbnail that mirroring negates."""
    return np.array([(small - np.flip(small, axis)).ravel() for small in thumbnails]) / 2


def _asymmetry(thumbnails: np.ndarray, axis: int) -> float:
    """The asymmetry of the mean thumbnail, less what so few cases would show by chance.

    The two cases that most oppose the mean are left out, since they may have been saved flipped.
    """
    parts = _asymmetric_parts(thumbnails, axis)
    parts = parts[np.argsort(parts @ np.median(parts, axis=0))[min(2, len(parts) // 3) :]]
    chance = parts.var(axis=0).mean() / max(len(parts) - 1, 1)
    return float(np.sqrt(max((parts.mean(axis=0) ** 2).mean() - chance, 0)))


def looks_symmetric(thumbnails: Sequence[np.ndarray], sites: Sequence[str], axis: int) -> bool:
    """One site that has both orientations is proof enough, unless it is a small one.

    ``thumbnails`` are each case's mean slice, tiny and standardised.
    """
    by_site = [np.array(thumbnails)[np.array(sites) == site] for site in set(sites)]
    least = max(_SITE_CASES, len(sites) / len(by_site) / 2)
    witnesses = [site for site in by_site if len(site) >= least] or [np.array(thumbnails)]
    return any(_asymmetry(site, axis) < _MOST_ASYMMETRY for site in witnesses)


def _side_tells_class(cases: Sequence[MeasuredCase], axis: int) -> bool:
    """Whether a classifier's classes differ in asymmetry, as a left and a right lesion do."""
    findings = {name for c in cases if c.case.findings for name in c.case.findings.present}
    divisions: list[list[object]] = [
        [c.case.stated_findings.has(name) for c in cases] for name in findings
    ]
    return any(_side_tells(cases, kinds, axis) for kinds in divisions or [[c.label for c in cases]])


def _side_tells(cases: Sequence[MeasuredCase], kinds: Sequence[object], axis: int) -> bool:
    groups = map_reduce(zip(kinds, cases, strict=True), itemgetter(0), itemgetter(1)).values()
    if len(groups) < 2 or len(cases) < 4 * len(groups):
        return False
    by_class = [_asymmetric_parts([case.thumbnail for case in group], axis) for group in groups]
    means = np.array([parts.mean(axis=0) for parts in by_class])
    sizes = np.array([len(parts) for parts in by_class])
    between = sizes @ (means - sizes @ means / len(cases)) ** 2 / (len(by_class) - 1)
    within = sizes @ [parts.var(axis=0) for parts in by_class] / (len(cases) - len(by_class))
    return bool((between > _LEAST_F * within + 1e-4).any())


def mirror_axes(sources: Fingerprint) -> tuple[int, ...]:
    """Of -1, left to right, and -2, up and down. Any sign of a side rules an axis out.

    A class that only one or two cases have is no such sign.
    """
    # Each combination of findings has too few cases to judge by.
    by_kind = map_reduce(
        sources.cases, lambda case: (None if case.case.findings else case.label, case.plane)
    ).values()
    alike = [group for group in by_kind if not are_stray(len(group), max(map(len, by_kind)))]
    cases, classes = [case for group in alike for case in group], sources.established_shapes()
    sided = sided_axes(
        [{k: shape.position for k, shape in case.shapes.items() if k in classes} for case in cases],
        [case.site for case in cases],
    )
    if any(map(names_a_side, sources.labels.classes)):
        sided.add(-1)
    by_site = map_reduce(cases, lambda case: case.site).values()
    return tuple(
        axis
        for axis in (mirrorable((-1,), sources.planes) if cases[0].is_volume else (-1, -2))
        if axis not in sided
        and all(
            looks_symmetric([c.thumbnail for c in group], [c.site for c in group], axis)
            for group in alike
        )
        and not any(_side_tells_class(group, axis) for group in (cases, *by_site))
    )
