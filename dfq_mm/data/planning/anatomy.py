"""What a fingerprint says of the modality, and of what the anatomy allows."""

from collections.abc import Sequence

import numpy as np
from more_itertools import map_reduce

from dfq_mm.data.planning.fingerprint import Fingerprint, Measured
from dfq_mm.data.planning.sides import sided_axes

# Of a thumbnail's deviation: the most by which a symmetric mean differs from its mirror image.
_ASYMMETRY = 0.25
_NEARLY_ALL = 0.9


def ct_window(cases: Sequence[Measured], channel: int) -> tuple[float, float] | None:
    """The Hounsfield units of the structures, with room for their surroundings; None unless CT.

    Medians over the cases keep one case's metal out of it.
    """
    ranges = [case.hounsfield[channel] for case in cases if channel in case.hounsfield]
    if 2 * len(ranges) <= len(cases):
        return None
    low, high = np.median(ranges, axis=0).tolist()
    margin = max((high - low) / 4, 100)
    # Scanners pad with anything from -1024 down, and all of that has to look the same.
    return max(round(low - margin), -1000), max(round(high + margin), -500)


def is_stained(cases: Sequence[Measured]) -> bool:
    """Whether most pictures are the pink and purple of haematoxylin and eosin, on a light slide."""
    colours = [case.colour for case in cases if case.colour]
    stained = sum(green < min(red, blue) and min(red, blue) > 0.4 for red, green, blue in colours)
    return 2 * stained > len(cases)


def _asymmetry(cases: Sequence[Measured], axis: int) -> float:
    """Of the mean thumbnail, less what so few cases would show by chance."""
    odd = np.array([case.thumbnail - np.flip(case.thumbnail, axis) for case in cases]) / 2
    chance = odd.var(axis=0).mean() / max(len(cases) - 1, 1)
    return float(np.sqrt(max((odd.mean(axis=0) ** 2).mean() - chance, 0)))


def mirror_axes(found: Fingerprint) -> tuple[int, ...]:
    """The axes along which a mirrored scan could be a real one: -1 left to right, -2 up and down.

    One site that has both orientations is proof enough, but each class of picture needs its own.
    """
    by_class = map_reduce(found.cases, lambda case: case.case.label).values()
    groups = [map_reduce(own, lambda case: case.case.site).values() for own in by_class]
    sided = sided_axes(
        [{kind: shape.position for kind, shape in case.shapes.items()} for case in found.cases],
        [case.case.site for case in found.cases],
    )
    return tuple(
        axis
        for axis in ((-1,) if found.cases[0].is_volume else (-1, -2))
        if all(min(_asymmetry(site, axis) for site in sites) < _ASYMMETRY for sites in groups)
        and axis not in sided
    )


def nested_regions(found: Fingerprint) -> list[list[int]] | None:
    """Each class with the later ones that lie within it, or None if none does."""
    regions = {kind: [kind] for kind in range(1, len(found.labels.classes))}
    for kind, own in sorted(found.shapes().items(), reverse=True):
        outer = round(np.median([shape.within for _, shape in own]))
        if 0 < outer < kind and np.mean([s.within == outer for _, s in own]) >= _NEARLY_ALL:
            regions[outer] = sorted(regions[outer] + regions[kind])
    return list(regions.values()) if any(len(region) > 1 for region in regions.values()) else None


def is_one_piece(found: Fingerprint) -> bool:
    """Whether keeping each structure's largest part would leave nearly every true mask whole."""
    return all(
        np.mean([shape.largest_piece > 0.99 for _, shape in own]) >= _NEARLY_ALL
        for own in found.shapes().values()
    )
