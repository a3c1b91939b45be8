"""What the per-case metrics of both tasks share."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

from mmengine.dist import all_gather_object
from mmengine.evaluator import BaseMetric

from dfq_mm.metrics.results import CaseScore, summarize


class BaseCaseMetric(BaseMetric):
    """Scores each case, then averages over cases, structures and sites.

    After an evaluation, ``rows`` holds its per-case scores.
    """

    task: ClassVar[str]
    default_prefix = "case"

    def __init__(self, prefix: str | None = None) -> None:
        super().__init__(prefix=prefix)
        self.rows: list[CaseScore] = []

    def finish(self, results: Sequence[Any]) -> list[CaseScore]:
        """The scores in what ``process`` left on all ranks."""
        return list(results)

    def compute_metrics(self, results: list[Any]) -> dict[str, float]:
        # A distributed sampler repeats a few items to give every rank as many.
        unique = {(row.site, row.case, row.structure): row for row in self.finish(results)}
        self.rows = sorted(unique.values(), key=lambda row: (row.site, row.case))
        summary = summarize(self.rows, self.task)
        values = dict(summary["mean"])
        main_score = next(iter(values))
        # Hooks go by the first score, so it stays even if no mask held anything to score.
        if values[main_score] is None:
            values[main_score] = math.nan
        for name, site in summary["sites"].items():
            values[f"{name}.{main_score}"] = site["mean"][main_score]
        return {name: value for name, value in values.items() if value is not None}

    def evaluate(self, size: int) -> dict[str, float]:
        # mmengine 0.10's collection assumes one result for each item, but a volume is many items.
        gathered = [result for rank in all_gather_object(self.results) for result in rank]
        self.results.clear()
        values = self.compute_metrics(gathered)
        return {f"{self.prefix}/{name}": value for name, value in values.items()}
