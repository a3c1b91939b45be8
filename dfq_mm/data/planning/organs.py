"""Telling organs, which their shape and place give away, from lesions, which only contrast does."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
from more_itertools import map_reduce

# Between the quartiles of a site's cases, the logarithm of an organ's width changes by up to 0.3,
# and that of a lesion's by 0.5 and more.
_ORGAN_VARIATION = 0.4
_LEAST_CASES = 4


def is_organ(widths: Sequence[tuple[str, float]], cases: int) -> bool:
    """From the site and the width of each case that has the class."""
    if len(widths) < max(_LEAST_CASES, 0.75 * cases):
        return False
    by_site = map_reduce(widths, lambda case: case[0], lambda case: np.log(case[1])).values()
    deviations = np.concatenate([np.subtract(site, np.median(site)) for site in by_site])
    return bool(np.ptp(np.percentile(deviations, (25, 75))) < _ORGAN_VARIATION)


def are_organs(voxels: Sequence[Mapping[int, int]], sites: Sequence[str]) -> bool:
    """Whether over three quarters of the classes are in most volumes, and alike in size in them.

    ``voxels`` has, for each volume, the number of voxels of each class that it shows.
    """
    widths = defaultdict(list)
    for counts, site in zip(voxels, sites, strict=True):
        for kind, count in counts.items():
            widths[kind].append((site, count ** (1 / 3)))
    organs = sum(is_organ(of_class, len(voxels)) for of_class in widths.values())
    return organs > 0.75 * len(widths)
