"""Recognising one structure under the names that different methods give it."""

import re
from collections.abc import Sequence
from itertools import product

from more_itertools import map_reduce

from dfq_mm.data.names import fold, squeeze
from dfq_mm.study.report.collect import Run

# For each structure, whether the truth of a site's case holds it.
_Truths = dict[str, dict[tuple[str, str], float | None]]


def _truths(runs: Sequence[Run]) -> _Truths:
    truths: _Truths = {}
    for run in runs:
        for row in run.results.rows if run.results else ():
            truths.setdefault(row.structure, {})[row.site, row.case] = row.presence[0]
    return truths


def _sorted_words(name: str) -> str:
    return " ".join(sorted(re.findall(r"[^\W_]+", fold(name))))


def _renamed(ours: _Truths, theirs: _Truths) -> dict[str, str]:
    """Those of our names that stand for one of theirs."""
    renamed: dict[str, str] = {}
    for name, other in product(sorted({*ours} - {*theirs}), sorted({*theirs} - {*ours})):
        is_free = name not in renamed and other not in renamed.values()
        if is_free and any(key(name) == key(other) != "" for key in (squeeze, _sorted_words)):
            renamed[name] = other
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

    Names are matched by their words. If as many are then left on both sides, they are matched in
    order, unless the truth holds them in different cases.
    """
    truths = map_reduce(runs, lambda run: run.method, reducefunc=_truths)
    first = next(iter(truths.values()), {})
    return {method: _renamed(of_method, first) for method, of_method in truths.items()}
