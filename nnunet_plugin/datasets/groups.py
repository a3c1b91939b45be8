"""Cases that name no site, but whose spacing or intensities suggest several."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from dfq_mm.data.cases import Case
from dfq_mm.data.errors import InputError
from dfq_mm.data.names import examples
from dfq_mm.data.scans import read_scan
from dfq_mm.data.splits import spread_over_sites
from dfq_mm.data.storage.cache import FileMemo

_MOST_CASES = 48
_SMALLEST_GROUP = 3
# The least ratio between two groups' values, which one scanner's variation does not reach.
_LEAST_RATIO = {"pixel spacing": 1.25, "slice spacing": 1.25, "range of intensity": 1.5}


def _measure(image: Path) -> dict[str, float]:
    try:
        scan = read_scan(image)
    except InputError:
        return {}  # nnU-Net may have a reader for it, and says so itself if not.
    low, high = np.percentile(scan.array.reshape(-1)[:: scan.array.size // 2**16 | 1], (5, 95))
    measures = {"range of intensity": float(high - low)}
    if scan.spacing:
        measures["pixel spacing"] = min(scan.spacing)
    if scan.spacing and scan.is_volume:
        measures["slice spacing"] = max(scan.spacing)
    return measures


def _clear_groups(values: Mapping[str, float], least_ratio: float) -> list[list[str]]:
    """The names, cut at each gap that is wider than the middle half of the groups beside it."""
    names = sorted(values, key=values.__getitem__)
    logs = np.log([values[name] for name in names])
    cuts = np.flatnonzero(np.diff(logs) >= np.log(least_ratio)) + 1
    groups = [g for g in np.split(np.arange(len(names)), cuts) if len(g) >= _SMALLEST_GROUP]
    widths = [np.ptp(np.percentile(logs[group], (25, 75))) for group in groups]
    clear = all(
        logs[groups[i + 1][0]] - logs[groups[i][-1]] > max(widths[i : i + 2])
        for i in range(len(groups) - 1)
    )
    return [[names[i] for i in group] for group in groups] if clear and len(groups) > 1 else []


def group_notes(root: Path, cases: Sequence[Case]) -> Iterator[str]:
    """A note for each measure by which a sample of one site's ``cases`` falls into clear groups."""
    with FileMemo("site-groups", root) as memo:
        measured = {
            case.name: memo.get([case.image], partial(_measure, case.image))
            for case in spread_over_sites(cases, _MOST_CASES)
        }
    for measure, least_ratio in _LEAST_RATIO.items():
        values = {
            name: measures[measure] for name, measures in measured.items() if measures.get(measure)
        }
        if groups := _clear_groups(values, least_ratio):
            listed = "; ".join(
                f"about {np.median([values[name] for name in group]):.4g} in {examples(group, 2)}"
                for group in groups
            )
            yield (
                f"By their {measure}, the cases fall into {len(groups)} groups: {listed}. If these "
                "are hospitals or scanners, name them as sites."
            )
