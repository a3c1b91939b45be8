"""Recognising one structure under the names that different methods give it."""

from collections.abc import Sequence

from more_itertools import map_reduce

from dfq_mm.data.names import squeeze
from dfq_mm.study.report.collect import Run

# For each structure, whether the truth of a site's case holds it.
_Truths = dict[str, dict[tuple[str, str], float | None]]


def _truths(runs: Sequence[Run]) -> _Truths:
    found: _Truths = {}
    for run in runs:
        for row in run.results.rows if run.results else ():
            found.setdefault(row.structure, {})[row.site, row.case] = row.presence[0]
    return found


def _renamed(ours: _Truths, theirs: _Truths) -> dict[str, str]:
    """Those of our names that stand for one of theirs."""
    spelt = {squeeze(name): name for name in theirs if name not in ours}
    renamed = {
        name: spelt.pop(squeeze(name))
        for name in ours
        if name not in theirs and squeeze(name) and squeeze(name) in spelt
    }
    left = [name for name in ours if name not in theirs and name not in renamed]
    unmatched = [name for name in theirs if name not in ours and name not in renamed.values()]
    if len(left) != len(unmatched):
        return renamed
    pairs = dict(zip(left, unmatched, strict=True))
    in_other_cases = any(
        {present, theirs[other].get(case)} == {0, 1}
        for name, other in pairs.items()
        for case, present in ours[name].items()
    )
    return renamed if in_other_cases else renamed | pairs


def common_names(runs: Sequence[Run]) -> dict[str, dict[str, str]]:
    """For each method, the first method's name for each structure that it names otherwise.

    Names are matched by spelling. If as many are then left on both sides, they are matched in
    order, unless the truth holds them in different cases.
    """
    truths = map_reduce(runs, lambda run: run.method, reducefunc=_truths)
    first = next(iter(truths.values()), {})
    return {method: _renamed(found, first) for method, found in truths.items()}
