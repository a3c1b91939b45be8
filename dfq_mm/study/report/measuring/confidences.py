"""Each run's risk-coverage curve on its unseen site."""

import time
from collections.abc import Sequence
from statistics import fmean

from more_itertools import map_reduce

from dfq_mm.inference.predictor import Predictor
from dfq_mm.metrics.findings import MULTI_LABEL
from dfq_mm.metrics.risk import RiskCoverage, risk_coverage
from dfq_mm.study.report.collect import Run
from dfq_mm.study.report.comparison import Comparison, case_means
from dfq_mm.study.report.measuring.cache import ReportCache
from dfq_mm.study.report.probes import UnavailableError, open_model

SECONDS_A_RUN, LEAST_SECONDS = 2.0, 30.0
_KIND, _WHAT = "confidence", "risk-coverage curve"


def risk_curves(
    comparison: Comparison, cache: ReportCache, seconds: float | None
) -> dict[tuple[str, str, int | None], RiskCoverage]:
    """By method, site and seed. Predicting stops after ``seconds`` of CPU time."""
    if seconds is None:
        seconds = max(SECONDS_A_RUN * len(comparison.finished), LEAST_SECONDS)
    deadline, curves = time.process_time() + seconds, {}
    # Seed by seed and site by site, so that the time goes to whole comparisons.
    for run in sorted(comparison.finished, key=lambda run: (run.seed or 0, run.site)):
        if comparison.task == "classification":
            scores, confidences = case_means(run, "correct"), _stored(run)
        elif comparison.task == MULTI_LABEL:
            scores, confidences = _of_findings(run)
        else:
            scores = case_means(run, "dice")
            confidences = _predicted(run, list(scores), cache, deadline)
        if scores and scores.keys() <= confidences.keys():
            risks = [1 - score for score in scores.values()]
            ranks = [confidences[case] for case in scores]
            curves[run.method, run.site, run.seed] = risk_coverage(risks, ranks)
    return curves


def _stored(run: Run) -> dict[str, float]:
    """The probability of the class that was chosen, unless training diverged."""
    best = {
        row.case: max((p for name, p in row.scores.items() if name.startswith("p_")), default=-1)
        for row in run.rows
    }
    return {case: chance for case, chance in best.items() if chance >= 0}


def _of_findings(run: Run) -> tuple[dict[str, float], dict[str, float]]:
    """By case: the share of its known findings that are called rightly, and its confidence."""
    known = (row for row in run.rows if row.scores["truth"] in (0, 1))
    scores = map_reduce(
        known,
        lambda row: row.case,
        lambda row: row.scores["predicted"] == row.scores["truth"],
        fmean,
    )
    each = map_reduce(run.rows, lambda row: row.case, lambda row: row.scores["confidence"])
    return scores, {case: least for case in each if (least := min(each[case])) >= 0}


def _predicted(
    run: Run, names: Sequence[str], cache: ReportCache, deadline: float
) -> dict[str, float]:
    """The cached confidences, and as many of the others as there is time for."""
    known = {k: v for k, v in cache.load(_KIND, run).items() if isinstance(v, float)}
    wanted = [name for name in names if name not in known]
    if not (wanted and cache.may_open):
        return known
    with cache.noting_failure(_WHAT, run):
        cases = cache.cases(run, wanted)
        _check_time(deadline)
        predictor = Predictor(open_model(run))
        cache.log(f"Measuring the confidence of {run.method}, {run.site}, seed {run.seed}")
        try:
            for case, _, result in predictor.of_cases(cases):
                known[case.name] = result.confidence
                if case is not cases[-1]:
                    _check_time(deadline)
        finally:
            cache.store(_KIND, run, known)
    return known


def _check_time(deadline: float) -> None:
    if time.process_time() >= deadline:
        raise UnavailableError(
            "the time for predicting ran out. Each new report goes on from here, and "
            "--confidence-seconds inf does all at once."
        )
