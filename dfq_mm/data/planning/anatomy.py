"""What a fingerprint says of the modality, and of what the anatomy allows."""

from collections.abc import Sequence
from statistics import mode

import numpy as np

from dfq_mm.data.consensus import nearly_all, upper_quartile
from dfq_mm.data.hounsfield import share_hounsfield
from dfq_mm.data.planning.fingerprint import Fingerprint, MeasuredCase

# The share of its cases in which a structure has to be one piece, for cleaning to be tried.
_ONE_PIECE_SHARE = 0.9


def _usual_top(values: np.ndarray, sites: np.ndarray) -> float:
    """The upper quartile of all the values, or that of a site if three of its values reach it."""
    by_site = (np.sort(values[sites == site]) for site in set(sites))
    tops = [min(upper_quartile(site), site[-3]) for site in by_site if len(site) >= 3]
    return float(max([upper_quartile(values), *tops]))


def ct_window(cases: Sequence[MeasuredCase], channel: int) -> tuple[float, float] | None:
    """The Hounsfield units of the structures, with room for their surroundings; None unless CT.

    Quartiles keep one case's metal out of it. They are also taken at each site, so that a small
    one with contrast is in it.
    """
    if not share_hounsfield((case.site, case.units[channel]) for case in cases):
        return None
    measured = [case for case in cases if channel in case.hounsfield]
    drawn = [case for case in measured if case.shapes] or measured
    sites = np.array([case.site for case in drawn])
    lows, highs = np.transpose([case.hounsfield[channel] for case in drawn])
    low, high = sorted([-_usual_top(-lows, sites), _usual_top(highs, sites)])
    margin = max((high - low) / 4, 100)
    # Scanners pad with anything from -1024 down, and all of that has to look the same.
    return max(round(low - margin), -1000), max(round(high + margin), -500)


def is_stained(cases: Sequence[MeasuredCase]) -> bool:
    """Whether most pictures are the pink and purple of haematoxylin and eosin, on a light slide."""
    colours = [case.colour for case in cases if case.colour]
    stained = sum(green < min(red, blue) and min(red, blue) > 0.4 for red, green, blue in colours)
    return 2 * stained > len(cases)


def nested_regions(sources: Fingerprint) -> list[list[int]] | None:
    """Each class with the later ones that lie within it, or None if none does."""
    regions = {kind: [kind] for kind in range(1, len(sources.labels.classes))}
    for kind, members in sorted(sources.established_shapes().items(), reverse=True):
        around = [shape.within for _, shape in members]
        if 0 < (outer := mode(around)) < kind and nearly_all(one == outer for one in around):
            regions[outer] = sorted(regions[outer] + regions[kind])
    return list(regions.values()) if any(len(region) > 1 for region in regions.values()) else None


def is_one_piece(sources: Fingerprint) -> bool:
    """Whether keeping each structure's largest part would leave nearly every true mask whole."""
    return all(
        np.mean([shape.largest_piece > 0.99 for _, shape in members]) >= _ONE_PIECE_SHARE
        for members in sources.shapes().values()
    )
