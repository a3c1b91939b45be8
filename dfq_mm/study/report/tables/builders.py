"""The papers' tables: sites across, methods down."""

import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from dfq_mm.metrics.results import SCORE_TITLES, display_scale
from dfq_mm.metrics.statistics import Difference
from dfq_mm.metrics.surface import DISTANCES
from dfq_mm.study.report.collect import Run
from dfq_mm.study.report.comparison import Comparison, saw_target
from dfq_mm.study.report.tables.table import Cell, Row, Table

BySeed = Mapping[int | None, float]
_COUNT = "false_alarms"


def score_table(comparison: Comparison, score: str, *, by_structure: bool = False) -> Table:
    """One score on each unseen site, over all of them, and on the worst."""
    rows = []
    one_unit = score not in DISTANCES or len(comparison.recorded("distance_unit")) < 2
    for structure in comparison.structures if by_structure else (None,):
        block = [_score_row(comparison, name, score, structure) for name in comparison.methods]
        rows += _best_in_bold(block, lowest=score in DISTANCES) if one_unit else block
    explanation = _seeds_sentence(comparison)
    if len(comparison.structures) > 1 and comparison.task == "segmentation" and not by_structure:
        explanation += f" Averaged over {', '.join(comparison.structures)}."
    left_out = any(cell.left_out for row in rows for cell in row.cells)
    if any(cell.bold for row in rows for cell in row.cells):
        among = " among the methods that leave out the fewest" if left_out else ""
        explanation += f" Bold is the {'lowest' if score in DISTANCES else 'highest'}{among}."
    if left_out:
        explanation += " Left out are structures that only the prediction or only the truth holds."
    return Table(
        comparison,
        name=f"{score}_by_structure" if by_structure else score,
        title=f"{_title(comparison, score)} on the unseen site{', by structure' * by_structure}",
        explanation=explanation,
        label_columns=("Structure", "Method") if by_structure else ("Method",),
        summaries=("Mean", "Worst site"),
        rows=rows,
    )


def false_alarm_table(comparison: Comparison) -> Table | None:
    """How often a structure was predicted in a case that lacks it, if it ever was."""
    rows = []
    for method in comparison.methods:
        runs = [comparison.at(method, site) for site in comparison.sites]
        counts = list(map(_false_alarms, runs))
        cells = [_cell(v, r, _COUNT) for v, r in zip(counts, runs, strict=True)]
        rows.append(Row((method,), (*cells, _mean_cell(counts, cells, _COUNT))))
    if not any(cell.value for row in rows for cell in row.cells):
        return None
    return Table(
        comparison,
        name="false_alarms",
        title="False alarms on the unseen site",
        explanation="The number of structures predicted in a case whose truth lacks them. Each "
        f"has Dice 0. {_seeds_sentence(comparison)} Bold is the lowest.",
        label_columns=("Method",),
        summaries=("Mean",),
        rows=_best_in_bold(rows, lowest=True),
    )


def source_table(comparison: Comparison) -> Table | None:
    """What is lost between the source sites' validation cases and the unseen site."""
    score = comparison.scores[0]
    rows = []
    for method in comparison.methods:
        runs = [comparison.at(method, site) for site in comparison.sites]
        unseen = [comparison.values(method, site, score) for site in comparison.sites]
        source = [_source_values(cell, score) for cell in runs]
        if not any(source):
            continue
        change = [
            {seed: after[seed] - before[seed] for seed in before if seed in after}
            for before, after in zip(source, unseen, strict=True)
        ]
        for name, values in (("source", source), ("unseen", unseen), ("change", change)):
            cells = [_cell(v, r, score) for v, r in zip(values, runs, strict=True)]
            cells.append(_mean_cell(values, cells, score))
            signed = (replace(cell, signed=name == "change") for cell in cells)
            rows.append(Row((method, name), tuple(signed)))
    if not rows:
        return None
    return Table(
        comparison,
        name="source_and_unseen",
        title=f"{_title(comparison, score)} on the source sites and on the unseen site",
        explanation="Columns are the site left out. Source is the other sites' validation cases, "
        "which is optimistic where they also chose the checkpoint. " + _seeds_sentence(comparison),
        label_columns=("Method", "Scored on"),
        summaries=("Mean",),
        rows=rows,
    )


def difference_table(comparison: Comparison, score: str) -> Table | None:
    """Each method minus its baseline, on the same cases."""
    contrasts = [contrast for contrast in comparison.contrasts if contrast.score == score]
    if not contrasts:
        return None
    with_seeds = any(c.overall and c.overall.over_patients_and_seeds for c in contrasts)
    baselines = {contrast.baseline for contrast in contrasts}
    labels, against = (1, min(baselines)) if len(baselines) == 1 else (2, "the baseline")
    rows = []
    for contrast in contrasts:
        runs = [
            [*comparison.at(contrast.method, site), *comparison.at(contrast.baseline, site)]
            for site in comparison.sites
        ]
        every_run = [run for cell in runs for run in cell]
        cells = [
            _difference_cell(contrast.by_site[site], cell, score)
            for site, cell in zip(comparison.sites, runs, strict=True)
        ]
        cells.append(_difference_cell(contrast.overall, every_run, score))
        if with_seeds:
            cells.append(_difference_cell(contrast.overall, every_run, score, seeds=True))
        rows.append(Row((contrast.method, contrast.baseline)[:labels], tuple(cells)))
    explanation = (
        "Method minus baseline on the same cases, with a 95% bootstrap interval that resamples "
        "patients within each site. Bold is better than the baseline: its interval lies "
        f"{'below' if score in DISTANCES else 'above'} zero. "
    )
    if with_seeds:
        explanation += "The last column adds the variance between seeds."
    else:
        explanation += "Luck in training is not covered: that takes two or more seeds."
    return Table(
        comparison,
        name=f"{score}_difference",
        title=f"Difference in {_title(comparison, score)} from {against}",
        explanation=explanation,
        label_columns=("Method", "Baseline")[:labels],
        summaries=("Mean", "Mean, with seeds") if with_seeds else ("Mean",),
        rows=rows,
    )


def _title(comparison: Comparison, score: str) -> str:
    return f"{SCORE_TITLES[score]} ({comparison.unit(score)})"


def _seeds_sentence(comparison: Comparison) -> str:
    counts = set(Counter((run.method, run.site) for run in comparison.runs).values())
    if counts == {1}:
        return "One seed."
    number = f"{min(counts)} to {max(counts)}" if len(counts) > 1 else max(counts)
    return f"Mean ± standard deviation over {number} seeds."


def _source_values(runs: Sequence[Run], score: str) -> BySeed:
    values = {run.seed: run.summary["source"]["mean"][score] for run in runs if run.results}
    return {seed: value for seed, value in values.items() if value is not None}


def _false_alarms(runs: Sequence[Run]) -> BySeed:
    sites = {run.seed: run.summary["sites"][run.site] for run in runs if run.results}
    return {seed: site[_COUNT] for seed, site in sites.items() if _COUNT in site}


def _score_row(comparison: Comparison, method: str, score: str, structure: str | None) -> Row:
    values = [comparison.values(method, site, score, structure) for site in comparison.sites]
    cells = []
    for site, by_seed in zip(comparison.sites, values, strict=True):
        runs = comparison.at(method, site)
        cell = _cell(by_seed, runs, score)
        if score in DISTANCES and (count := _left_out(runs, structure)):
            remark = ", ".join(filter(None, [cell.remark, f"{count} left out"]))
            finished = sum(run.results is not None for run in runs)
            cell = replace(cell, remark=remark, left_out=count / finished)
        cells.append(cell)
    mean = _mean_cell(values, cells, score)
    if left_out := sum(cell.left_out for cell in cells):
        mean = replace(mean, remark=mean.remark or "some left out", left_out=left_out)
    worst = mean
    if mean.value is not None:
        pick = max if score in DISTANCES else min
        site, cell = pick(zip(comparison.sites, cells, strict=True), key=lambda p: p[1].value or 0)
        remark = f"{site}, {mean.remark}" if mean.remark else site
        worst = replace(cell, remark=remark, incomplete=mean.incomplete, left_out=left_out)
    return Row((method,) if structure is None else (structure, method), (*cells, mean, worst))


def _left_out(runs: Sequence[Run], structure: str | None) -> int:
    return sum(
        means["distances_left_out"]
        for run in runs
        if run.results
        for name, means in run.summary["sites"][run.site]["structures"].items()
        if structure in (None, name)
    )


def _missing(runs: Sequence[Run]) -> str:
    counts = Counter(run.status for run in runs if not run.results)
    if len(counts) == 1 and counts.total() == len(runs):
        return next(iter(counts))
    return ", ".join(f"{count} of {len(runs)} {status}" for status, count in counts.items())


def _spread(values: Sequence[float], score: str) -> float | None:
    return statistics.stdev(values) * display_scale(score) if len(values) > 1 else None


def _cell(by_seed: BySeed, runs: Sequence[Run], score: str) -> Cell:
    remark = _missing(runs) if runs else "not run"
    if not by_seed:
        return Cell(remark=remark or "n/a", incomplete=bool(remark))
    values = list(by_seed.values())
    mean = statistics.fmean(values) * display_scale(score)
    return Cell(mean, _spread(values, score), remark=remark, incomplete=bool(remark))


def _mean_cell(values: Sequence[BySeed], cells: Sequence[Cell], score: str) -> Cell:
    """The mean over all sites or none: a mean without the hardest site would flatter."""
    incomplete = any(cell.incomplete for cell in cells)
    means = [cell.value for cell in cells if cell.value is not None]
    if len(means) < len(cells):
        return Cell(remark="incomplete" if incomplete else "n/a", incomplete=incomplete)
    seeds = [seed for seed in values[0] if all(seed in site for site in values)]
    spread = _spread([statistics.fmean(site[seed] for site in values) for seed in seeds], score)
    remark = "incomplete" if incomplete else ""
    return Cell(statistics.fmean(means), spread, remark=remark, incomplete=incomplete)


def _difference_cell(
    difference: Difference | None, runs: Sequence[Run], score: str, *, seeds: bool = False
) -> Cell:
    remark = _missing(runs)
    if difference is None:
        return Cell(remark=remark or "n/a", incomplete=bool(remark))
    scale = display_scale(score)
    cell = Cell(difference.estimate * scale, remark=remark, signed=True, incomplete=bool(remark))
    interval = difference.over_patients_and_seeds if seeds else difference.over_patients
    if interval is None:
        return replace(cell, remark=remark or "no interval")
    low, high = interval
    better = high < 0 if score in DISTANCES else low > 0
    return replace(cell, interval=(low * scale, high * scale), bold=better)


def _best_in_bold(rows: Sequence[Row], *, lowest: bool) -> list[Row]:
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
