"""How a model's main score changed on the same cases, and whether there are enough to tell."""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import numpy as np
from more_itertools import map_reduce

from dfq_mm.metrics.few_cases import change_interval
from dfq_mm.metrics.findings import MULTI_LABEL, auc_by_case
from dfq_mm.metrics.results import TASK_SCORES, CaseScore, summarize

BETTER, WORSE, UNCLEAR = "better", "worse", "too few cases to tell"
_LEAST_PATIENTS = 3
# How much a case that the sample missed may change. A class flips between right and wrong.
_SWINGS = {"segmentation": 0.2, "classification": 1.0, MULTI_LABEL: 1.0}


def _score_columns(rows: Sequence[CaseScore], task: str, cases: Sequence[Any]) -> np.ndarray:
    """``[cases, columns]``, whose mean over cases and then columns is the task's main score."""
    by_class = task == "classification"
    groups = map_reduce(rows, lambda row: (row.site, "" if by_class else row.structure))
    place_of, columns = {case: place for place, case in enumerate(cases)}, []
    for group in groups.values():
        if task == MULTI_LABEL:
            sides = ([row.scores[key] for row in group] for key in ("truth", "probability"))
            values = auc_by_case(*map(np.array, sides))
        else:
            values = np.array([[row.scores["correct" if by_class else "dice"]] for row in group])
        columns.append(np.full((len(cases), values.shape[1]), np.nan))
        columns[-1][[place_of[row.site, row.case] for row in group]] = values
    return np.hstack(columns)


def measured_change(
    before: Sequence[CaseScore], after: Sequence[CaseScore], task: str
) -> dict[str, Any] | None:
    """The ``mean`` change, its ``interval`` over ``patients`` and a ``verdict``.

    None if either side has no score. Fewer than three patients give no interval.
    """
    old, new = (summarize(rows, task)["mean"][TASK_SCORES[task][0]] for rows in (before, after))
    if old is None or new is None:
        return None
    patients = {(row.site, row.case): repr((row.site, row.patient or row.case)) for row in before}
    first, second = (_score_columns(rows, task, list(patients)) for rows in (before, after))
    scored = ~np.isnan(np.hstack([first, second])).all(axis=1)
    owners = list(compress(patients.values(), scored))
    count, interval, verdict = len(set(owners)), None, UNCLEAR
    if count >= _LEAST_PATIENTS:
        low, high = change_interval(first[scored], second[scored], owners, _SWINGS[task])
        interval = [min(low, new - old), max(high, new - old)]
        verdict = BETTER if interval[0] > 0 else WORSE if interval[1] < 0 else UNCLEAR
    return {"mean": new - old, "interval": interval, "patients": count, "verdict": verdict}
