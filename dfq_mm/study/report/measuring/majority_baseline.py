"""The scores, at each unseen site, of an answer that never looks at the image."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from more_itertools import map_reduce, unique_everseen

from dfq_mm.data.cases import Case
from dfq_mm.data.labels import LabelScheme
from dfq_mm.data.scans import read_scan
from dfq_mm.metrics.findings import MULTI_LABEL, finding_row
from dfq_mm.metrics.majority import count_votes, majority_mask, stretched
from dfq_mm.metrics.migrations import absent_rule
from dfq_mm.metrics.protocols import get_protocol, score_structures
from dfq_mm.metrics.results import CaseScore, RunResults, summarize
from dfq_mm.study.report.collect import Run
from dfq_mm.study.report.comparison import Comparison
from dfq_mm.study.report.measuring.cache import ReportCache
from dfq_mm.study.report.probes import Probe, UnavailableError

NAMES = {"segmentation": "Majority mask", "classification": "Majority class"}
_KIND = "majority"
# By case and structure. JSON has no NaN, so an undefined score is None.
Scores = Mapping[str, Mapping[str, Mapping[str, Any]]]
# A source site's votes serve every unseen site but itself.
Votes = dict[tuple[object, ...], np.ndarray]


def majority_baseline(comparison: Comparison, cache: ReportCache) -> tuple[Run, ...]:
    """For each site, with the split and labels of its first run that can still be opened."""
    if comparison.task == MULTI_LABEL:
        first_runs = unique_everseen(comparison.finished, lambda run: run.site)
        return tuple(filter(None, map(_constant_answer, first_runs)))
    by_site: list[Run] = []
    votes: Votes = {}
    name = NAMES[comparison.task]
    for site in comparison.sites:
        runs = [
            run
            for run in comparison.finished
            if run.site == site and site not in (run.summary.get("source_sites") or ())
        ]
        majority = next(filter(None, (_as_run(name, r, cache.load(_KIND, r)) for r in runs)), None)
        if majority is None and runs and cache.may_open:
            # One run that opens is enough, so those that have lost their checkpoint go last.
            run = max(runs, key=lambda r: (r.folder / str(r.summary.get("checkpoint"))).is_file())
            with cache.noting_failure(f"{name.lower()} from the training cases", run):
                scores = _measure(run, cache, votes)
                cache.store(_KIND, run, scores)
                majority = _as_run(name, run, scores)
        by_site += [majority] if majority else []
    return tuple(by_site)


def _constant_answer(like: Run) -> Run | None:
    """Its AUC is a half, and its average precision each finding's share of the cases."""
    scores: dict[str, dict[str, Any]] = {row.case: {} for row in like.rows}
    for row in like.rows:
        scores[row.case][row.structure] = finding_row(row.scores["truth"], 0)
    return _as_run("Constant answer", like, scores)


def _as_run(name: str, like: Run, scores: Scores) -> Run | None:
    """None unless ``scores`` cover all that the run was scored on."""
    with suppress(KeyError, TypeError, ValueError, AttributeError):
        rows = tuple(
            CaseScore(row.site, row.case, row.structure, _numbers(scores[row.case][row.structure]))
            for row in like.rows
        )
        results = RunResults(like.folder, summarize(rows, like.summary["task"]), rows, ())
        return Run(name, like.site, None, like.folder, results)
    return None


def _numbers(scores: Mapping[str, Any]) -> dict[str, float]:
    return {name: math.nan if value is None else float(value) for name, value in scores.items()}


def _measure(run: Run, cache: ReportCache, votes: Votes) -> Scores:
    table = cache.table(run)
    probe = Probe(run, table)
    training = probe.training_cases
    if {case.site for case in training} != set(run.summary["source_sites"]):
        raise UnavailableError("its model was trained on other data than it was scored on.")
    if run.summary["task"] == "classification":
        return _class_scores(run, training, probe.labels.classes)
    cache.log(f"Scoring the majority mask on {run.site}")
    mask, labels = _majority(training, probe.labels, votes), probe.labels
    scored = map_reduce(run.rows, lambda row: row.case, lambda row: row.structure)
    if any(set(names) != set(labels.structures) for names in scored.values()):
        raise UnavailableError("it was scored on other structures than its labels name.")
    protocol = get_protocol(run.summary["protocol"], absent=absent_rule(run.summary))
    scores = {}
    for case in cache.cases(run, list(scored)):
        scan = read_scan(case.image)
        guess, truth = stretched(mask, scan.shape), labels.read(case, scan)
        by_structure = score_structures(guess, truth, labels.structures, protocol, scan.spacing)
        scores[case.name] = {
            structure: {k: None if math.isnan(v) else float(v) for k, v in values.items()}
            for structure, values in by_structure.items()
        }
    return scores


def _majority(training: Sequence[Case], labels: LabelScheme, votes: Votes) -> np.ndarray:
    counted = []
    for cases in map_reduce(training, lambda case: case.site).values():
        key = repr(labels), *cases
        if key not in votes:
            masks = (labels.read(case, read_scan(case.image)) for case in cases)
            votes[key] = count_votes(masks, len(labels.classes))
        counted.append(votes[key])
    return majority_mask(sum(counted[1:], counted[0]), labels.structures)


def _class_scores(run: Run, training: Sequence[Case], classes: Sequence[str]) -> Scores:
    counts = Counter(case.label for case in training)
    answer = max(classes, key=lambda name: counts[name])
    chances = {f"p_{name}": float(name == answer) for name in classes}
    return {
        row.case: {row.structure: {"correct": float(row.structure == answer), **chances}}
        for row in run.rows
    }
