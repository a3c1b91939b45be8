"""The papers' tables: sites across, methods down."""

import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from dfq_mm.metrics.detection import FALSE_POSITIVE_RATE
from dfq_mm.metrics.findings import MULTI_LABEL
from dfq_mm.metrics.results import SCORE_TITLES, display_scale
from dfq_mm.metrics.statistics import Difference
from dfq_mm.metrics.surface import DISTANCES
from dfq_mm.study.report.collect import Run
from dfq_mm.study.report.comparison import Comparison
from dfq_mm.study.report.tables.cells import BySeed, best_in_bold, mean_cell, missing, site_cell
from dfq_mm.study.report.tables.table import Cell, Row, Table

_COUNT = "false_alarms"


def score_table(comparison: Comparison, score: str, *, by_structure: bool = False) -> Table:
    """One score on each unseen site, over all of them, and on the worst."""
    rows = []
    one_unit = score not in DISTANCES or len(comparison.recorded("distance_unit")) < 2
    for structure in comparison.structures if by_structure else (None,):
        block = [_score_row(comparison, name, score, structure) for name in comparison.methods]
        rows += best_in_bold(block, lowest=score in DISTANCES) if one_unit else block
        if comparison.majority:
            majority = replace(comparison, runs=comparison.majority)
            rows.append(
                replace(_score_row(majority, majority.methods[0], score, structure), reference=True)
            )
    explanation = _seeds_sentence(comparison)
    if len(comparison.structures) > 1 and comparison.task != "classification" and not by_structure:
        explanation += f" Averaged over {', '.join(comparison.structures)}."
    left_out = any(cell.left_out for row in rows for cell in row.cells)
    if any(cell.bold for row in rows for cell in row.cells):
        among = " among the methods that leave out the fewest" if left_out else ""
        explanation += f" Bold is the {'lowest' if score in DISTANCES else 'highest'}{among}."
    if left_out:
        explanation += " Left out are structures that only the prediction or only the truth holds."
    explanation += _majority_sentence(comparison)
    by_part = f", by {comparison.part}"
    return Table(
        comparison,
        name=f"{score}_by_{comparison.part}" if by_structure else score,
        title=f"{_title(comparison, score)} on the unseen site{by_part * by_structure}",
        explanation=explanation,
        label_columns=(comparison.part.capitalize(), "Method") if by_structure else ("Method",),
        summaries=("Mean", "Worst site"),
        rows=rows,
    )


def overview_table(comparison: Comparison, main: Table) -> Table:
    """A line a method. ``main`` is the score table of the comparison's first score."""
    score, rows = comparison.scores[0], []
    for row in main.rows:
        more = [Cell()] * 3
        if not row.reference:
            (method,) = row.labels
            source, _, change = (line.cells[-1] for line in _source_rows(comparison, method))
            gap = replace(change, value=change.value and -change.value, signed=False)
            more = [source, gap, _minutes_cell(comparison, method)]
        rows.append(replace(row, cells=(*row.cells[-2:], *more)))
    return Table(
        comparison,
        name="overview",
        title=f"{_title(comparison, score)}, the gap from the source sites, and training time",
        explanation=f"The gap is source validation minus unseen. {_seeds_sentence(comparison)} "
        "Training is a run's minutes by the clock: the median, with the shortest and the longest.",
        label_columns=("Method",),
        summaries=("Unseen", "Worst site", "Source", "Gap", "Training (min)"),
        rows=rows,
        by_site=False,
    )


def risk_table(comparison: Comparison) -> Table | None:
    """The area under each method's risk-coverage curve, beside random and perfect order."""
    if not comparison.risks:
        return None
    rows = []
    for method in comparison.methods:
        ranked, random, perfect = (
            _area_cells(comparison, method, order) for order in ("confidence", "random", "perfect")
        )
        rows.append(Row((method,), (*ranked, random[-1], perfect[-1])))
    risk = "100 minus its Dice" if comparison.task == "segmentation" else "100 if it is wrong"
    if comparison.task == MULTI_LABEL:
        risk = "the share of its known findings that are called wrongly"
    return Table(
        comparison,
        name="risk_coverage",
        title="Area under the risk-coverage curve (%) on the unseen site",
        explanation=f"A case's risk is {risk}. The area averages the risk of the cases kept, as "
        "they are set aside from the least confident up. Lower is better: a useful confidence "
        f"lies well below random order and near perfect order. {_seeds_sentence(comparison)}",
        label_columns=("Method",),
        summaries=("Mean", "Random order", "Perfect order"),
        rows=rows,
    )


def lesion_table(comparison: Comparison, score: str) -> Table | None:
    """The lesion sensitivity, or the false positives a scan, of each structure like a lesion."""
    is_count, rows = score == FALSE_POSITIVE_RATE, []
    for structure in comparison.lesions:
        block = [_score_row(comparison, name, score, structure) for name in comparison.methods]
        rows += best_in_bold([replace(row, cells=row.cells[:-1]) for row in block], lowest=is_count)
    if not rows:
        return None
    pooled = "Healthy cases count too." if is_count else "A site's lesions are pooled."
    return Table(
        comparison,
        name=score,
        title=f"{SCORE_TITLES[score]}{'' if is_count else ' (%)'} on the unseen site",
        explanation="A lesion is a connected piece, and is found if the prediction overlaps it. "
        "A false positive is a predicted piece that overlaps none. "
        f"{pooled} {_seeds_sentence(comparison)}",
        label_columns=("Structure", "Method"),
        summaries=("Mean",),
        rows=rows,
    )


def false_alarm_table(comparison: Comparison) -> Table | None:
    """How often a structure was predicted in a case that lacks it, if it ever was."""
    rows = []
    for method in comparison.methods:
        runs = [comparison.at(method, site) for site in comparison.sites]
        counts = list(map(_false_alarms, runs))
        cells = [site_cell(v, r, _COUNT) for v, r in zip(counts, runs, strict=True)]
        rows.append(Row((method,), (*cells, mean_cell(counts, cells, _COUNT))))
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
        rows=best_in_bold(rows, lowest=True),
    )


def source_table(comparison: Comparison) -> Table | None:
    """What is lost between the source sites' validation cases and the unseen site."""
    score = comparison.scores[0]
    rows = []
    for method in comparison.methods:
        of_method = _source_rows(comparison, method)
        rows += of_method if any(cell.value is not None for cell in of_method[0].cells) else []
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


def _majority_sentence(comparison: Comparison) -> str:
    if not comparison.majority:
        return ""
    if comparison.task == MULTI_LABEL:
        return " The constant answer is no finding, and never looks at the image."
    masks = comparison.task == "segmentation"
    answer = "what most training masks hold at each place" if masks else "the commonest in training"
    return (
        f" The {comparison.majority[0].method.lower()} is {answer}, and never looks at the image."
    )


def _minutes_cell(comparison: Comparison, method: str) -> Cell:
    runs = (run for run in comparison.finished if run.method == method)
    minutes = [seconds / 60 for run in runs if (seconds := run.summary.get("train_seconds"))]
    if not minutes:
        return Cell(remark="n/a")
    extremes = (min(minutes), max(minutes)) if len(minutes) > 1 else None
    return Cell(statistics.median(minutes), interval=extremes)


def _area_cells(comparison: Comparison, method: str, order: str) -> list[Cell]:
    """For each site, and then their mean."""
    values, cells = [], []
    for site in comparison.sites:
        runs, risks = comparison.at(method, site), comparison.risks_at(method, site)
        values.append({seed: float(getattr(risk, order).mean()) for seed, risk in risks.items()})
        cell = site_cell(values[-1], runs, "risk")
        if 0 < len(risks) < sum(run.results is not None for run in runs):
            cell = replace(cell, remark=f"{len(risks)} of {len(runs)} seeds", incomplete=True)
        cells.append(cell)
    return [*cells, mean_cell(values, cells, "risk")]


def _source_rows(comparison: Comparison, method: str) -> list[Row]:
    """The first score on source validation and on the unseen site, and its change."""
    score, rows = comparison.scores[0], []
    runs = [comparison.at(method, site) for site in comparison.sites]
    unseen = [comparison.values(method, site, score) for site in comparison.sites]
    source = [_source_values(cell, score) for cell in runs]
    change = [
        {seed: after[seed] - before[seed] for seed in before if seed in after}
        for before, after in zip(source, unseen, strict=True)
    ]
    for name, values in (("source", source), ("unseen", unseen), ("change", change)):
        cells = [site_cell(v, r, score) for v, r in zip(values, runs, strict=True)]
        cells.append(mean_cell(values, cells, score))
        signed = (replace(cell, signed=name == "change") for cell in cells)
        rows.append(Row((method, name), tuple(signed)))
    return rows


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
        cell = site_cell(by_seed, runs, score)
        if score in DISTANCES and (count := _left_out(comparison, runs, structure)):
            remark = ", ".join(filter(None, [cell.remark, f"{count} left out"]))
            finished = sum(run.results is not None for run in runs)
            cell = replace(cell, remark=remark, left_out=count / finished)
        cells.append(cell)
    mean = mean_cell(values, cells, score)
    if left_out := sum(cell.left_out for cell in cells):
        mean = replace(mean, remark=mean.remark or "some left out", left_out=left_out)
    worst = mean
    if mean.value is not None:
        pick = max if score in DISTANCES else min
        site, cell = pick(zip(comparison.sites, cells, strict=True), key=lambda p: p[1].value or 0)
        remark = f"{site}, {mean.remark}" if mean.remark else site
        worst = replace(cell, remark=remark, incomplete=mean.incomplete, left_out=left_out)
    return Row((method,) if structure is None else (structure, method), (*cells, mean, worst))


def _left_out(comparison: Comparison, runs: Sequence[Run], structure: str | None) -> int:
    return sum(
        means["distances_left_out"]
        for run in runs
        if run.results
        for name, means in comparison.by_structure(run).items()
        if structure in (None, name)
    )


def _difference_cell(
    difference: Difference | None, runs: Sequence[Run], score: str, *, seeds: bool = False
) -> Cell:
    remark = missing(runs)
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
