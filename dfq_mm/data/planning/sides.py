"""Along which axes the classes have sides, so that a mirrored mask would be a wrong one.

Mirroring such an axis costs half the Dice, and not mirroring another costs little. So a clear
majority of the cases is enough to forbid it, and so is one site.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from dfq_mm.data.case_facts.positions import Position, stack_positions
from dfq_mm.data.consensus import are_few

# The distance from the middle, in scan widths, at which a structure of any size is on one side.
_OFF_CENTRE = 0.05
# One site settles a side alone if it has this many more cases on it than on the other.
_SITE_LEAD = 6


@dataclass(frozen=True)
class Side:
    """One class that keeps to a side of ``axis``, or two that keep their order along it.

    Attributes:
        axis: counted from the end, so that -1 is the last.
        odd: the indices of the cases that have it the other way round, where that looks like a
            slip. A lesion that is usually on the left may well be on the right.
    """

    axis: int
    classes: tuple[int, ...]
    odd: tuple[int, ...]


def _is_steady(offsets: np.ndarray) -> bool:
    """Whether offsets are of one length, as an organ's are and a lesion's are not."""
    lengths = np.abs(offsets)
    return bool(np.percentile(np.abs(lengths / np.median(lengths) - 1), 75) < 0.25)


def _has_majority(signs: np.ndarray, ratio: int) -> bool:
    """Whether one side has a third of the cases, and ``ratio`` times the other's or all but two."""
    fewer, more = sorted([(signs < 0).sum(), (signs > 0).sum()])
    outweighs = more >= ratio * fewer or fewer <= 2
    return bool(more > fewer and 3 * more >= len(signs) and outweighs)


def _keeps_to_a_side(signs: np.ndarray, sites: np.ndarray, ratio: int) -> bool:
    """Whether all the cases have a majority, or one site has: sites may contradict each other."""
    if _has_majority(signs, ratio):
        return True
    by_site = [signs[sites == site] for site in np.unique(sites)]
    return all(abs(site.sum()) == len(site) > 1 for site in by_site) or any(
        abs(site.sum()) >= _SITE_LEAD and _has_majority(site, _SITE_LEAD) for site in by_site
    )


def _are_twins(centres: np.ndarray, spreads: np.ndarray) -> bool:
    """Whether two classes, ``[cases, 2, axes]``, mirror each other along the last axis."""
    reach = spreads.mean(axis=1)
    mirrored = centres[:, 1] * [*[1] * (centres.shape[2] - 1), -1]
    alike = (np.abs(centres[:, 0] - mirrored) < 2 * reach) & (np.ptp(spreads, axis=1) < reach / 2)
    opposite = (centres[..., -1].prod(axis=1) < 0) & (
        np.ptp(centres[..., -1], axis=1) > 2 * reach[:, -1]
    )
    return bool(np.mean(alike.all(axis=1) & opposite) > 0.5)


def _odd_cases(centres: np.ndarray, spreads: np.ndarray, sites: np.ndarray) -> np.ndarray | None:
    """Whether each case is odd, or None if there is no side. Shapes are as in ``_are_twins``."""
    centre, spread = centres[..., -1], spreads[..., -1]
    if centre.shape[1] == 1:
        offsets, least = centre[:, 0], np.minimum(_OFF_CENTRE, 2 * spread[:, 0])
    else:
        # A class within another, or around the same centre, is on no side of it.
        offsets, least = centre[:, 0] - centre[:, 1], spread.max(axis=1) / 2
    signs = np.sign(offsets) * (np.abs(offsets) > least)
    if not signs.any():
        return None
    if signs.min() * signs.max() >= 0 and _has_majority(signs, 1):
        return np.zeros(len(signs), bool)
    steady = _is_steady(offsets[signs != 0])
    twins = centre.shape[1] == 2 and _are_twins(centres, spreads)
    if not (twins or _keeps_to_a_side(signs, sites, 2 if steady else 3)):
        return None
    odd = signs == (-1 if signs.sum() >= 0 else 1)
    far = np.abs(offsets) > 2 * spread.max(axis=1)
    is_slip = twins or (steady and far.mean() > 0.5 and are_few(odd.sum(), len(odd)))
    return odd & far & is_slip


def find_sides(
    cases: Sequence[Mapping[int, Position]], sites: Sequence[str] | None = None
) -> Iterator[Side]:
    """Every side, given where each case has each of its classes, and each case's site.

    One of two like organs that is labelled alone, such as the left kidney, keeps to a side.
    """
    names = np.array([""] * len(cases) if sites is None else sites)
    classes, centres, spreads = stack_positions(cases)
    present = ~np.isnan(centres).any(axis=2)
    columns = range(len(classes))
    for axis in range(-centres.shape[2], 0):
        turned = np.roll([centres, spreads], -1 - axis, axis=3)
        for group in map(list, (*combinations(columns, 1), *combinations(columns, 2))):
            having = np.flatnonzero(present[:, group].all(axis=1))
            group_centres, group_spreads = turned[:, :, group][:, having]
            if (odd := _odd_cases(group_centres, group_spreads, names[having])) is not None:
                yield Side(axis, tuple(classes[i] for i in group), tuple(having[odd].tolist()))


def sided_axes(
    cases: Sequence[Mapping[int, Position]], sites: Sequence[str] | None = None
) -> set[int]:
    """The axes of ``find_sides``, counted from the end. These must not be mirrored."""
    return {side.axis for side in find_sides(cases, sites)}
