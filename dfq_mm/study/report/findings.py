"""What the numbers say, in sentences, and what a reader must know before trusting them."""

from collections import Counter
from collections.abc import Sequence
from itertools import product
from statistics import fmean

from more_itertools import map_reduce

from dfq_mm.data.names import examples
from dfq_mm.metrics.detection import was_never_found
from dfq_mm.metrics.findings import MULTI_LABEL
from dfq_mm.metrics.protocols import PERFECT
from dfq_mm.metrics.results import SCORE_TITLES, format_score
from dfq_mm.metrics.risk import beats_chance
from dfq_mm.study.report.comparison import Comparison, Contrast, saw_target
from dfq_mm.study.report.tables.table import Cell, Row, Table

# Of more structures than this, the headline gives the lowest. The tables have all.
_MOST_STRUCTURES = 16


def findings(comparison: Comparison, main: Table) -> list[str]:
    """``main`` is the score table of the comparison's first score."""
    score = comparison.scores[0]
    title = SCORE_TITLES[score] if score in ("dice", "auc") else SCORE_TITLES[score].lower()
    rows = [row for row in main.rows if not (row.reference or saw_target(row.labels[0]))]
    complete = [row for row in rows if row.cells[-2].value is not None and not row.cells[-2].remark]
    sentences = []
    if len(complete) == 1:
        (method,), (*_, mean, worst) = complete[0].labels, complete[0].cells
        sentences.append(f"{method} has a mean {title} of {mean.figure} on {_where(comparison)}.")
    elif complete:
        among = "" if len(complete) == len(rows) else ", among methods whose runs all finished"
        top = max(complete, key=lambda row: row.cells[-2].value or 0)
        sentences.append(
            f"Highest mean {title} on {_where(comparison)}{among}: "
            f"{top.labels[0]}, {top.cells[-2].figure}."
        )
        sentences += _within_seeds(top, complete)
        if len(comparison.sites) > 1:
            top = max(complete, key=lambda row: row.cells[-1].value or 0)
            worst = top.cells[-1]
            sentences.append(
                f"Highest {title} on its worst site: {top.labels[0]}, {worst.figure} "
                f"on {worst.remark}."
            )
    if comparison.task != "classification":
        best = max(complete or rows, key=lambda row: row.cells[-2].value or 0, default=None)
        sentences += _by_structure(comparison, best.labels[0]) if best else []
    if comparison.task == "segmentation":
        sentences += _never_found(comparison)
    sentences += _against_majority(main, complete, title)
    contrasts = [c for c in comparison.contrasts if c.score == score]
    sentences += [_verdict(comparison, contrast, title) for contrast in contrasts]
    return sentences + _confidence_at_chance(comparison)


def _confidence_at_chance(comparison: Comparison) -> list[str]:
    """A site whose cases all score the same has nothing to rank."""
    by_site = map_reduce(comparison.risks.items(), lambda item: item[0][:2], lambda item: item[1])
    at_chance = (
        (method, site)
        for (method, site), curves in by_site.items()
        if any(curve.random.mean() - curve.perfect.mean() > 1e-9 for curve in curves)
        and not beats_chance(curves)
    )
    return [
        f"The confidence of {method} ranks the cases of {', '.join(sites)} no better than chance "
        "could. Do not rely on it there to pick the cases to review."
        for method, sites in map_reduce(at_chance, lambda at: at[0], lambda at: at[1]).items()
    ]


def _by_structure(comparison: Comparison, method: str) -> list[str]:
    """Each structure's score, over the sites where it has one, since a mean can hide a failure."""
    means, count, score = {}, len(comparison.sites), comparison.scores[0]
    for name in comparison.structures:
        sites = (comparison.values(method, site, score, name) for site in comparison.sites)
        if scored := [fmean(by_seed.values()) for by_seed in sites if by_seed]:
            remark = f" (on {len(scored)} of {count} sites)" * (len(scored) < count)
            means[name] = fmean(scored), remark
    if len(means) < 2:
        return []
    lowest = sorted(means, key=means.__getitem__)[:_MOST_STRUCTURES]
    listed = ", ".join(
        f"{name} {format_score(score, mean)}{remark}"
        for name, (mean, remark) in means.items()
        if name in lowest
    )
    which = f", the lowest {len(lowest)} of {len(means)}" * (len(lowest) < len(means))
    return [f"{SCORE_TITLES[score]} of {method} by {comparison.part}{which}: {listed}."]


def _never_found(comparison: Comparison) -> list[str]:
    """For each method, the structures that some site has, and that a run found in no case."""
    sentences = []
    for method in comparison.methods:
        places: dict[str, list[str]] = {}
        for site in comparison.sites:
            runs = [run for run in comparison.at(method, site) if run.results]
            entries = (entry for run in runs for entry in comparison.by_structure(run).items())
            for name, count in Counter(n for n, means in entries if was_never_found(means)).items():
                seeds = f" ({count} of {len(runs)} seeds)" * (count < len(runs))
                places.setdefault(name, []).append(site + seeds)
        if lost := [f"{name} on {' or '.join(sites)}" for name, sites in places.items()]:
            sentences.append(f"{method} never found {examples(lost, _MOST_STRUCTURES)}.")
    return sentences


def _within_seeds(top: Row, rows: Sequence[Row]) -> list[str]:
    """Names the methods that trail by no more than their own or the top's standard deviation."""
    best, close = top.cells[-2], []
    for row in (row for row in rows if row is not top):
        mean = row.cells[-2]
        spread = max(mean.spread or 0, best.spread or 0)
        lead = (best.value or 0) - (mean.value or 0)
        if spread and lead <= spread:
            close.append(f"{row.labels[0]} ({lead:.2f} against ± {spread:.2f})")
    if not close:
        return []
    return [f"Its lead is within the spread between seeds for {', '.join(close)}."]


def _against_majority(main: Table, rows: Sequence[Row], title: str) -> list[str]:
    majority = next((row for row in main.rows if row.reference), None)
    if majority is None or (floor := majority.cells[-2].value) is None:
        return []
    below = [row.labels[0] for row in rows if round((row.cells[-2].value or 0) - floor, 6) <= 0]
    return [
        f"The {majority.labels[0].lower()}, which never looks at the image, has a mean {title} of "
        f"{majority.cells[-2].figure}."
        + (f" No better than it: {', '.join(below)}." if below else "")
    ]


def _where(comparison: Comparison) -> str:
    sites = comparison.sites
    return f"{len(sites)} unseen sites" if len(sites) > 1 else f"the unseen site {sites[0]}"


def _verdict(comparison: Comparison, contrast: Contrast, title: str) -> str:
    pair, overall = f"{contrast.method} against {contrast.baseline}", contrast.overall
    both = (contrast.method, contrast.baseline)
    scored = {(run.method, run.site) for run in comparison.finished}
    if overall is None and scored.issuperset(product(both, comparison.sites)):
        return f"{pair}: no comparison, since they share no scored case and structure at a site."
    if overall is None:
        return f"{pair}: no comparison until both have a result on every site."
    if any(not run.results for run in comparison.runs if run.method in both):
        pair += " (some runs are missing)"
    points = Cell(100 * overall.estimate, signed=True).figure
    interval = overall.over_patients_and_seeds or overall.over_patients
    if interval is None:
        return f"{pair}: {points} points of {title}, with too few patients for an interval."
    low, high = interval
    bounds = Cell(interval=(100 * low, 100 * high), signed=True).uncertainty
    over = "patients and seeds" if overall.over_patients_and_seeds else "patients"
    direction = "better" if low > 0 else "worse"
    if low <= 0 <= high:
        verdict = "That could be chance."
    elif overall.over_patients_and_seeds:
        verdict = f"It is {direction} on these sites by more than chance explains."
    else:
        verdict = f"These models are {direction}; only more seeds can show that the method is."
    return f"{pair}: {points} points of {title}, 95% interval over {over} {bounds}. {verdict}"


def cautions(comparison: Comparison) -> list[str]:
    """Whatever makes the tables less comparable than they look."""
    notes = []
    missing = Counter(run.status for run in comparison.runs if not run.results)
    if missing:
        counts = " and ".join(f"{count} {status}" for status, count in missing.items())
        notes.append(
            f"Of {len(comparison.runs)} runs, {counts}. Every mean that lacks one is marked."
        )
    if any(run.summary.get("selection") == "oracle" for run in comparison.finished):
        notes.append(
            "Oracle runs chose their checkpoint on the site that they are scored on. "
            "They are an optimistic bound, not an estimate for an unseen site."
        )
    if any(run.summary.get("target_was_seen") for run in comparison.finished):
        notes.append("Runs that were trained on the site that they are scored on do not compete.")
    notes += _unscored_findings(comparison) if comparison.task == MULTI_LABEL else []
    if comparison.absent == PERFECT:
        notes.append(
            "These runs give Dice 1 and distance 0 to a structure that is in neither mask. That "
            "flatters the means wherever a case lacks a structure."
        )
    if len(comparison.recorded("distance_unit")) > 1:
        notes.append("Some runs measure distances in millimetres and some in pixels.")
    for method, names in comparison.renamed.items():
        if names:
            pairs = ", ".join(f"{ours} is taken as {theirs}" for ours, theirs in names.items())
            notes.append(f"Among the structures of {method}, {pairs}.")
    for site in comparison.sites:
        scored = {
            frozenset((row.case, comparison.name_of(run, row.structure)) for row in run.rows)
            for run in comparison.finished
            if run.site == site
        }
        if len(scored) > 1:
            notes.append(
                f"The runs on {site} were not all scored on the same cases and structures. "
                "Differences use those in common; the other tables use each run's own."
            )
    validated = map_reduce(
        (run for run in comparison.runs if run.validation_cases),
        lambda run: run.site,
        lambda run: run.validation_cases,
        set,
    )
    if sites := [site for site, splits in validated.items() if len(splits) > 1]:
        notes.append(f"The runs on {examples(sites)} did not all split the source sites alike.")
    rows = map_reduce(comparison.finished, lambda run: run.differs_in, lambda run: run.method)
    notes += [
        f"The rows {', '.join(dict.fromkeys(names))} are kept apart, since their runs differ in: "
        f"{examples(settings, 6)}. For one row, move the unwanted runs' folders away and train "
        "those again."
        for settings, names in rows.items()
        if settings
    ]
    for package, numbers in versions(comparison).items():
        if len(numbers) > 1:
            notes.append(f"The runs used different versions of {package}: {', '.join(numbers)}.")
    if len(comparison.methods) > 1 and not comparison.contrasts:
        notes.append("No method has a DeepAll to be compared with. Name one with --baseline.")
    return notes


def _unscored_findings(comparison: Comparison) -> list[str]:
    """A site's mean is over fewer findings if it cannot score one, or its model lacks one."""
    left_out = {
        f"{name} at {run.site}": None
        for run in comparison.finished
        for name in comparison.structures
        for counts in [comparison.by_structure(run).get(name)]
        if not (counts and 0 < counts["positives"] < counts["cases"])
    }
    note = (
        "With no positive or no negative case at the site or its sources, these are left out of "
        f"that site's mean: {examples([*left_out], _MOST_STRUCTURES)}."
    )
    return [note] if left_out else []


def versions(comparison: Comparison) -> dict[str, list[str]]:
    """Each package's versions among the finished runs."""
    by_package: dict[str, set[str]] = {}
    for run in comparison.finished:
        for package, number in (run.summary.get("versions") or {}).items():
            by_package.setdefault(package, set()).add(str(number))
    return {package: sorted(numbers) for package, numbers in by_package.items()}
