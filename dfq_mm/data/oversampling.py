"""Repeating the training items of rare classes, so that every sampler draws them more often."""

from collections.abc import Sequence

import numpy as np
from more_itertools import map_reduce

from dfq_mm.data.prepared import PreparedSet


def _spread(prepared: PreparedSet, cases: Sequence[int], kind: int, count: int) -> list[int]:
    """``count`` items with a class: as many from a case with a small lesion as from any other."""
    items = []
    for place, wanted in enumerate(np.bincount(np.arange(count) * len(cases) // count)):
        slices = prepared.slices_by_class(cases[place])[kind]
        first = np.searchsorted(prepared.case_index, cases[place])
        items += [first + slices[(2 * n + 1) * len(slices) // (2 * wanted)] for n in range(wanted)]
    return [int(item) for item in items]


def repeated_items(
    prepared: PreparedSet,
    items: np.ndarray,
    kinds: Sequence[int],
    share: float,
    foreground_share: float,
) -> list[tuple[int, int]]:
    """What to add to ``items``, for about ``share`` of a site's inputs to show one of ``kinds``.

    Each is an item, and the class that it is added for. The classes that a site has divide the
    share evenly, and one that is shown often enough as it is gets no repeats.
    ``foreground_share`` is as ``PreparedSet.patch`` takes it, and 0 where no patches are drawn.
    """
    counts = np.bincount(prepared.case_index[items], minlength=len(prepared.cases))

    def showing(case: int, kind: int) -> float:
        """About how many inputs show a class, when each of a case's items is drawn once."""
        classes = prepared.slices_by_class(case)
        covered = np.divide(prepared.preprocessing.size, prepared.grids[case]).clip(0, 1).prod()
        moved, by_chance = counts[case] / len(classes), covered * len(classes[kind])
        return float(foreground_share * moved + (1 - foreground_share) * by_chance)

    repeats = []
    for cases in map_reduce(range(len(counts)), lambda case: prepared.cases[case].site).values():
        holders = {k: [c for c in cases if k in prepared.slices_by_class(c)] for k in kinds}
        shown = {k: sum(showing(case, k) for case in held) for k, held in holders.items() if held}
        each, size = share / max(len(shown), 1), counts[cases].sum()
        short = {kind: count for kind, count in shown.items() if count < each * size}
        # The site's items with the repeats, of which each class that was short has its share.
        total = (size - sum(short.values())) / (1 - each * len(short))
        for kind, count in short.items():
            added = _spread(prepared, holders[kind], kind, max(round(each * total - count), 1))
            repeats += [(item, kind) for item in added]
    return repeats
