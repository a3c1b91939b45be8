"""Runs that can stand in one table, and the numbers that compare them."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from difflib import SequenceMatcher
from functools import cached_property
from typing import Any

import numpy as np
from more_itertools import map_reduce

from dfq_mm.data.errors import check_choice
from dfq_mm.data.names import natural_key
from dfq_mm.metrics.detection import is_lesion_like
from dfq_mm.metrics.findings import MULTI_LABEL, auc_by_case
from dfq_mm.metrics.protocols import PERFECT, PROTOCOLS
from dfq_mm.metrics.results import TASK_SCORES
from dfq_mm.metrics.risk import RiskCoverage
from dfq_mm.metrics.statistics import Difference, PairedSite, paired_difference
from dfq_mm.metrics.surface import DISTANCES
from dfq_mm.study.report.collect import Collection, Run
from dfq_mm.study.report.structure_names import common_names
from dfq_mm.study.report.unlike_runs import unlike_runs_apart

_DEEPALL = re.compile(r"deep[\W_]?all|nnUNetTrainer(?![a-z])", re.IGNORECASE)
_ORACLE, _INTRA_SITE, _SEEN = " (oracle)", " (intra-site)", " (site seen)"
_SELECTION_RULES = {
    "source validation": "the best on the source sites' validation cases",
    "last": "the last",
    "oracle": "the best on the target site (oracle: the site is not unseen)",
}


@dataclass(frozen=True)
class Contrast:
    """A method against its baseline on one score, by site and over all sites."""

    method: str
    baseline: str
    score: str
    by_site: dict[str, Difference | None]
    overall: Difference | None


@dataclass(frozen=True)
class Comparison:
    """Runs of one task, scored by one protocol and rule for absent structures, on one data set.

    Attributes:
        majority: for each site, the scores of an answer that never looks at the image. They are no
            method's, so they are kept apart from ``runs``.
        risks: by method, site and seed, where the cases' confidences are known.
    """

    runs: tuple[Run, ...]
    task: str
    sites: tuple[str, ...]
    baseline: str | None = None
    majority: tuple[Run, ...] = ()
    risks: Mapping[tuple[str, str, int | None], RiskCoverage] = field(default_factory=dict)

    @cached_property
    def finished(self) -> tuple[Run, ...]:
        return tuple(run for run in self.runs if run.results)

    @cached_property
    def methods(self) -> tuple[str, ...]:
        return _distinct(run.method for run in self.runs)

    @property
    def scores(self) -> tuple[str, ...]:
        """The first is the one that figures and rankings use."""
        return TASK_SCORES[self.task]

    @property
    def part(self) -> str:
        """The word for one of ``structures``."""
        return "finding" if self.task == MULTI_LABEL else "structure"

    @cached_property
    def renamed(self) -> dict[str, dict[str, str]]:
        """For each method, the name in these tables of any structure that it names otherwise."""
        return common_names(self.finished) if self.task == "segmentation" else {}

    def name_of(self, run: Run, structure: str) -> str:
        return self.renamed.get(run.method, {}).get(structure, structure)

    def by_structure(self, run: Run) -> dict[str, Mapping[str, Any]]:
        """A finished run's means at its site."""
        means = run.summary["sites"][run.site]["structures"]
        return {self.name_of(run, name): means[name] for name in means}

    @cached_property
    def structures(self) -> tuple[str, ...]:
        return _distinct(name for run in self.finished for name in self.by_structure(run))

    @cached_property
    def lesions(self) -> tuple[str, ...]:
        """The structures whose lesions are worth counting in any run."""
        if self.task != "segmentation":
            return ()
        entries = (entry for run in self.finished for entry in self.by_structure(run).items())
        return _distinct(name for name, means in entries if is_lesion_like(means))

    @property
    def synthetic(self) -> bool:
        return any(run.summary.get("synthetic") for run in self.finished)

    @property
    def protocol(self) -> str:
        described = _by_method(self.finished, _protocol_of)
        if self.absent is None:
            return described
        fate = "score as perfect" if self.absent == PERFECT else "are left out"
        return f"{described}; structures in neither mask {fate}"

    @cached_property
    def absent(self) -> str | None:
        """The rule for a structure in neither mask, or None if it changes no mean here."""
        return next(iter(_absent_rules(self.runs)), None)

    @cached_property
    def selection(self) -> str:
        """How checkpoints were chosen, in words."""
        return _by_method(self.finished, _selection_of)

    def recorded(self, key: str) -> tuple[str, ...]:
        """The different values that the finished runs give for a key of their summaries."""
        return _distinct(str(run.summary[key]) for run in self.finished if run.summary.get(key))

    def unit(self, score: str) -> str:
        if score not in DISTANCES:
            return "%"
        return " or ".join(self.recorded("distance_unit")) or "unit not recorded"

    def at(self, method: str, site: str) -> list[Run]:
        """The runs of one cell of a table, finished or not."""
        return [run for run in self.runs if (run.method, run.site) == (method, site)]

    def values(
        self, method: str, site: str, score: str, structure: str | None = None
    ) -> dict[int | None, float]:
        """The site's mean for each seed that has one."""
        values = {}
        for run in self.at(method, site):
            if run.results:
                overall = run.summary["sites"][site]["mean"]
                means = overall if structure is None else self.by_structure(run).get(structure)
                if means and means.get(score) is not None:
                    values[run.seed] = means[score]
        return values

    def risks_at(self, method: str, site: str) -> dict[int | None, RiskCoverage]:
        """The curves of each seed that has them."""
        return {key[2]: risk for key, risk in self.risks.items() if key[:2] == (method, site)}

    def baseline_of(self, method: str) -> str | None:
        """The chosen baseline, or else the DeepAll whose name is most like the method's."""
        if self.baseline is not None:
            return self.baseline if self.baseline in set(self.methods) - {method} else None
        candidates = _distinct(run.method for run in self.runs if _is_deepall(run))
        if not candidates or method in candidates:
            return None
        return max(candidates, key=lambda name: SequenceMatcher(None, name, method).ratio())

    @cached_property
    def contrasts(self) -> tuple[Contrast, ...]:
        # Of the scores that are no mean over cases, only findings' AUC has a paired difference.
        paired = {"auc"} if self.task == MULTI_LABEL else set(self.scores) - {"auc"}
        return tuple(
            self._contrast(method, baseline, score)
            for score in self.scores
            for method in self.methods
            if score in paired and (baseline := self.baseline_of(method))
        )

    def _contrast(self, method: str, baseline: str, score: str) -> Contrast:
        paired = {site: self._paired(method, baseline, site, score) for site in self.sites}
        by_site = {site: paired_difference([p]) if p else None for site, p in paired.items()}
        pairs = [pair for pair in paired.values() if pair]
        overall = paired_difference(pairs) if len(pairs) == len(paired) else None
        return Contrast(method, baseline, score, by_site, overall)

    def _paired(self, method: str, baseline: str, site: str, score: str) -> PairedSite | None:
        sides = [[run for run in self.at(name, site) if run.results] for name in (method, baseline)]
        units = {run.summary.get("distance_unit") for side in sides for run in side}
        if not all(sides) or (score in DISTANCES and len(units) > 1):
            return None
        # Each row is indexed by its case, so methods that list cases in another order still pair.
        patients = {r.case: r.patient or r.case for run in sides[0] for r in run.rows}
        index = {case: place for place, case in enumerate(sorted(patients))}
        columns = {name: 0 if score == "accuracy" else k for k, name in enumerate(self.structures)}

        def in_common(column: str) -> list[np.ndarray]:
            arrays = [np.full((len(side), len(index), len(columns)), np.nan) for side in sides]
            listed = np.zeros((2, len(index), len(columns)), bool)
            for side, array, has_row in zip(sides, arrays, listed, strict=True):
                for seed, run in enumerate(side):
                    for row in run.rows:
                        if row.case in index:
                            place = index[row.case], columns[self.name_of(run, row.structure)]
                            array[seed][place], has_row[place] = row.scores[column], True
            return [np.where(listed.all(axis=0), array, np.nan) for array in arrays]

        if self.task == MULTI_LABEL:
            ours, theirs = map(_aucs_by_case, in_common("truth"), in_common("probability"))
        else:
            ours, theirs = in_common(score if self.task == "segmentation" else "correct")
        return PairedSite(ours, theirs, [patients[case] for case in index], score == "dice")


def _aucs_by_case(truth: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    """From ``[seeds, cases, findings]`` to ``auc_by_case``'s two columns for each finding."""
    seeds = zip(truth, probabilities, strict=True)
    return np.stack([np.hstack([*map(auc_by_case, t.T, p.T)]) for t, p in seeds])


def case_means(run: Run, score: str) -> dict[str, float]:
    """Each case's score, averaged over the structures that have one."""
    scored = (row for row in run.rows if not np.isnan(row.scores[score]))
    rows = map_reduce(scored, lambda row: row.case)
    return {case: float(np.mean([row.scores[score] for row in rows[case]])) for case in rows}


def mean_percentiles(runs: Sequence[Run], score: str, percents: Sequence[float]) -> np.ndarray:
    """Percentiles over a structure's cases, averaged as its mean is: over structures, then seeds.

    Those of ``case_means`` would lie far from the mean wherever most cases lack a structure.
    """
    by_run = []
    for run in runs:
        scored = (row for row in run.rows if not np.isnan(row.scores[score]))
        values = map_reduce(scored, lambda row: row.structure, lambda row: row.scores[score])
        if values:
            by_run.append(np.mean([np.percentile(v, percents) for v in values.values()], axis=0))
    return np.asarray(np.mean(by_run, axis=0))


def comparisons(collection: Collection, baseline: str | None) -> list[Comparison]:
    """Group the runs so that no mean mixes tasks, protocols, data sets or rules for absence."""
    manifest = collection.manifest
    runs = _with_seen_suffixes(unlike_runs_apart(collection.runs))
    names = _distinct(run.method for run in runs)
    baseline = baseline or (manifest.baseline if manifest else None)
    if baseline is not None and baseline not in names:
        renamed = {old.method: new.method for old, new in zip(collection.runs, runs, strict=True)}
        baseline = renamed.get(baseline, baseline)
        check_choice("--baseline", baseline, names)

    def setting(run: Run) -> tuple[object, ...]:
        return tuple(run.summary.get(key) for key in ("task", "protocol", "data_fingerprint"))

    rules = map_reduce(runs, setting, reducefunc=_absent_rules)

    def kind(run: Run) -> tuple[object, ...]:
        apart = len(rules[setting(run)]) > 1
        return *setting(run), run.results.absent if run.results and apart else None

    # A run that has not finished goes where the finished runs of its method are.
    kind_of_method = {run.method: kind(run) for run in runs if run.results}
    fallback = next(iter(kind_of_method.values()), ())
    groups = map_reduce(
        runs, lambda run: kind(run) if run.results else kind_of_method.get(run.method, fallback)
    )

    parts = []
    for group in groups.values():
        sites = _distinct(run.site for run in group)
        task = next((run.summary["task"] for run in group if run.results), None)
        if manifest is None:
            sites = tuple(sorted(sites, key=natural_key))
            group.sort(key=lambda run: not _is_deepall(run))
        else:
            task = task or manifest.task
        parts.append(Comparison(tuple(group), str(task), sites, baseline))
    return parts


def saw_target(method: str) -> bool:
    """Whether this name is that of a method for which the scored site was not unseen."""
    return method.endswith((_ORACLE, _INTRA_SITE, _SEEN))


def _absent_rules(runs: Sequence[Run]) -> set[str]:
    return {run.results.absent for run in runs if run.results and run.results.absent_matters}


def _with_seen_suffixes(runs: Sequence[Run]) -> list[Run]:
    summaries = {run.method: run.summary for run in runs if run.results}
    marked = []
    for run in runs:
        summary = run.summary or summaries.get(run.method, {})
        suffix = _ORACLE if summary.get("selection") == "oracle" else ""
        if summary.get("intra_site"):
            suffix += _INTRA_SITE
        elif run.summary.get("target_was_seen"):
            suffix += _SEEN
        marked.append(replace(run, method=run.method + suffix))
    return marked


def _by_method(runs: Sequence[Run], rule_of: Callable[[Run], str]) -> str:
    """The rule that all runs follow, or else each rule with its methods."""
    methods = map_reduce(runs, rule_of, lambda run: run.method)
    if len(methods) < 2:
        return next(iter(methods), "not recorded")
    return "; ".join(f"{rule} for {', '.join(_distinct(who))}" for rule, who in methods.items())


def _selection_of(run: Run) -> str:
    rule = run.summary.get("selection") or "not recorded"
    return _SELECTION_RULES.get(rule, rule)


def _protocol_of(run: Run) -> str:
    name = run.summary["protocol"]
    steps = {"largest_component": "largest component", "fill_holes": "hole filling"}
    departures = [
        f"{'with' if run.summary[key] else 'without'} {step}"
        for key, step in steps.items()
        if run.summary.get(key) not in (None, getattr(PROTOCOLS.get(name), key, None))
    ]
    departures += ["with stray pieces removed"] * bool(run.summary.get("remove_strays"))
    return ", ".join([name, *departures])


def _is_deepall(run: Run) -> bool:
    return bool(_DEEPALL.search(run.method)) and not saw_target(run.method)


def _distinct(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(names))
