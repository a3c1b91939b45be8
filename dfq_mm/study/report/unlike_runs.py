"""Giving runs of one name, which did not train alike, rows of their own."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations, product
from typing import Any

from more_itertools import map_reduce

from dfq_mm.study.migrations import training_settings
from dfq_mm.study.report.collect import Run

# Runs that differ in one of these are already in different parts, or are marked.
_APART = ("task", "protocol", "data_fingerprint", "intra_site")


@dataclass
class _Training:
    """What is known of how a finished run trained."""

    run: Run

    @cached_property
    def settings(self) -> Mapping[str, Any] | None:
        return training_settings(self.run.folder, self.run.summary)

    @cached_property
    def version(self) -> object:
        """Without settings, runs are taken to be alike if one version of dfq-mm wrote them."""
        summary = self.run.summary
        return "settings" in summary, (summary.get("versions") or {}).get("dfq-mm")

    @cached_property
    def at_its_site(self) -> dict[str, Any]:
        names = ("max_iters", "selection", "source_sites")
        return {
            **{name: self.run.summary.get(name) for name in names},
            "validation cases": self.run.validation_cases,
            "scored cases": {row.case for row in self.run.rows},
        }

    def differences(self, other: "_Training") -> list[str]:
        same_site = self.run.site == other.run.site
        pairs = [(self.at_its_site, other.at_its_site)] if same_site else []
        if self.settings and other.settings:
            kinds = ("shared", "by_site") if same_site else ("shared",)
            pairs = [*((self.settings[kind], other.settings[kind]) for kind in kinds), *pairs]
        elif self.version != other.version:
            return ["the version of dfq-mm"]
        return [name for a, b in pairs for name in {**a, **b} if a.get(name) != b.get(name)]


def _alike_groups(runs: Sequence[Run]) -> list[list[_Training]]:
    groups: list[list[_Training]] = []
    for training in map(_Training, runs):
        alike = (group for group in groups if not any(map(training.differences, group)))
        if (group := next(alike, None)) is None:
            groups.append(group := [])
        group.append(training)
    return groups


def unlike_runs_apart(runs: Sequence[Run]) -> list[Run]:
    """The same runs, numbered as in ``DFQ (settings 2)`` where a method's are not all alike."""

    def row(run: Run) -> tuple[object, ...]:
        oracle = run.summary.get("selection") == "oracle"
        return run.method, oracle, *(run.summary.get(name) for name in _APART)

    renamed, newest = {}, {}
    for (method, *_), of_row in map_reduce((run for run in runs if run.results), row).items():
        if len(groups := _alike_groups(of_row)) < 2:
            continue
        pairs = (pair for two in combinations(groups, 2) for pair in product(*two))
        differing = tuple(dict.fromkeys(name for a, b in pairs for name in a.differences(b)))
        for number, group in enumerate(groups, start=1):
            newest[method] = f"{method} (settings {number})"
            for run in (training.run for training in group):
                renamed[id(run)] = replace(run, method=newest[method], differs_in=differing)
    # A run that has not finished counts as missing from the last of its method's rows.
    return [
        renamed.get(id(run), run)
        if run.results
        else replace(run, method=newest.get(run.method, run.method))
        for run in runs
    ]
