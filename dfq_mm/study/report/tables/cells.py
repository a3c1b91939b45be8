"""From the seeds' values to a table's cells: means, spreads, what is missing, and bold."""

import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from dfq_mm.metrics.results import display_scale
from dfq_mm.study.report.collect import Run
from dfq_mm.study.report.comparison import saw_target
from dfq_mm.study.report.tables.table import Cell, Row

BySeed = Mapping[int | None, float]


def missing(runs: Sequence[Run]) -> str:
    counts = Counter(run.status for run in runs if not run.results)
    if len(counts) == 1 and counts.total() == len(runs):
        return next(iter(counts))
    return ", ".join(f"{count} of {len(runs)} {status}" for status, count in counts.items())


def _spread(values: Sequence[float], score: str) -> float | None:
    return statistics.stdev(values) * display_scale(score) if len(values) > 1 else None


def site_cell(by_seed: BySeed, runs: Sequence[Run], score: str) -> Cell:
    remark = missing(runs) if runs else "not run"
    if not by_seed:
        return Cell(remark=remark or "n/a", incomplete=bool(remark))
    values = list(by_seed.values())
    mean = statistics.fmean(values) * display_scale(score)
    return Cell(mean, _spread(values, score), remark=remark, incomplete=bool(remark))


def mean_cell(values: Sequence[BySeed], cells: Sequence[Cell], score: str) -> Cell:
    """The mean over all sites or none: a mean without the hardest site would flatter."""
    incomplete = any(cell.incomplete for cell in cells)
    means = [cell.value for cell in cells if cell.value is not None]
    if len(means) < len(cells):
        return Cell(remark="incomplete" if incomplete else "n/a", incomplete=incomplete)
    # The spread of some seeds is not that of a mean which has others in it too.
    seeds = values[0] if all(site.keys() == values[0].keys() for site in values) else ()
    spread = _spread([statistics.fmean(site[seed] for site in values) for seed in seeds], score)
    remark = "incomplete" if incomplete else ""
    return Cell(statistics.fmean(means), spread, remark=remark, incomplete=incomplete)


def best_in_bold(rows: Sequence[Row], *, lowest: bool) -> list[Row]:
    """Methods that saw the target site do not compete, nor do cells that lack a run."""
    rivals = [row for row in rows if not saw_target(row.labels[-1])]

    def rank(cell: Cell) -> tuple[float, float] | None:
        if cell.value is None or cell.incomplete:
            return None
        # Missing the hard cases lowers a mean distance, so misses come first.
        return round(cell.left_out, 6), round(cell.value, 2) * (1 if lowest else -1)

    best = []
    for column in zip(*(row.cells for row in rivals), strict=True):
        ranks = set(filter(None, map(rank, column)))
        best.append(min(ranks) if len(ranks) > 1 else None)

    def marked(row: Row) -> Row:
        cells = (
            replace(cell, bold=top is not None and rank(cell) == top)
            for cell, top in zip(row.cells, best, strict=True)
        )
        return replace(row, cells=tuple(cells))

    return [marked(row) if row in rivals else row for row in rows]
