"""Giving runs of one name, which did not train alike, rows of their own."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations
from typing import Any

from more_itertools import map_reduce

from dfq_mm.study.report.collect import Run

# Runs that differ in one of these are already in different parts, or are marked.
_APART = ("task", "protocol", "data_fingerprint", "intra_site")


@dataclass
class _Training:
    """What is known of how a finished run trained."""

    run: Run

    @cached_property
    def settings(self) -> Mapping[str, Any] | None:
        """From the summary, or else from the checkpoint. None if neither tells."""
        summary = self.run.summary
        if "settings" in summary or not summary.get("checkpoint"):
            return summary.get("settings")
        if not (checkpoint := self.run.folder / summary["checkpoint"]).is_file():
            return None
        # The host may not be installed, and a file that cannot be read must not cost the tables.
        with suppress(Exception):
            if summary.get("host") == "nnunet":
                from nnunet_plugin.runs.run_settings import run_settings as nnunet_settings

                return nnunet_settings(self.run.folder, checkpoint)
            from dfq_mm.engine.run.training_settings import run_settings

            return run_settings(checkpoint)
        return None

    @cached_property
    def version(self) -> object:
        """Without settings, runs are taken to be alike if one version of dfq-mm wrote them."""
        summary = self.run.summary
        return "settings" in summary, (summary.get("versions") or {}).get("dfq-mm")

    @cached_property
    def at_its_site(self) -> dict[str, Any]:
        assert self.run.results is not None
        results, names = self.run.results, ("max_iters", "selection", "source_sites")
        return {
            **{name: self.run.summary.get(name) for name in names},
            "validation cases": self.run.validation_cases,
            "scored cases": {row.case for row in results.rows if row.site == self.run.site},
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


def _variants(runs: Sequence[Run]) -> list[list[_Training]]:
    variants: list[list[_Training]] = []
    for training in map(_Training, runs):
        alike = (found for found in variants if not any(map(training.differences, found)))
        if (variant := next(alike, None)) is None:
            variants.append(variant := [])
        variant.append(training)
    return variants


def with_variants(runs: Sequence[Run]) -> list[Run]:
    """The same runs, numbered as in ``DFQ (settings 2)`` where a method's are not all alike."""

    def row(run: Run) -> tuple[object, ...]:
        oracle = run.summary.get("selection") == "oracle"
        return run.method, oracle, *(run.summary.get(name) for name in _APART)

    renamed, newest = {}, {}
    for (method, *_), group in map_reduce((run for run in runs if run.results), row).items():
        if len(variants := _variants(group)) < 2:
            continue
        pairs = (
            (first, second)
            for some, others in combinations(variants, 2)
            for first in some
            for second in others
        )
        differing = tuple(dict.fromkeys(name for a, b in pairs for name in a.differences(b)))
        for number, variant in enumerate(variants, start=1):
            newest[method] = f"{method} (settings {number})"
            for run in (training.run for training in variant):
                renamed[id(run)] = replace(run, method=newest[method], differs_in=differing)
    # A run that has not finished counts as missing from the last of its method's rows.
    return [
        renamed.get(id(run), run)
        if run.results
        else replace(run, method=newest.get(run.method, run.method))
        for run in runs
    ]
