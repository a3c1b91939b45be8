"""Writing a report: one self-contained page, with its tables and charts as files beside it."""

import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

import jinja2

from dfq_mm import __version__
from dfq_mm.data.errors import InputError
from dfq_mm.data.storage.files import write_text
from dfq_mm.data.storage.tables import write_csv
from dfq_mm.metrics.detection import DETECTION_SCORES
from dfq_mm.metrics.results import format_score
from dfq_mm.study.report import findings
from dfq_mm.study.report.collect import collect_runs, find_sites
from dfq_mm.study.report.comparison import Comparison, comparisons
from dfq_mm.study.report.figures.drawing import Panel
from dfq_mm.study.report.figures.galleries import FigureOptions, draw_galleries
from dfq_mm.study.report.measuring.cache import CACHE, ReportCache
from dfq_mm.study.report.measuring.confidences import risk_curves
from dfq_mm.study.report.measuring.majority_baseline import majority_baseline
from dfq_mm.study.report.saving import replace_report
from dfq_mm.study.report.tables import builders
from dfq_mm.study.report.tables.exports import write_tables
from dfq_mm.study.report.tables.table import Table

# More structures than this would fill a terminal.
_MOST_LESIONS_IN_HEADLINE = 4


@dataclass(frozen=True)
class Section:
    """The part of a report about one comparison. ``prefix`` starts its files' names.

    ``headline`` are those of the ``tables`` that a terminal shows.
    """

    comparison: Comparison
    prefix: str
    findings: Sequence[str]
    cautions: Sequence[str]
    headline: Sequence[Table]
    tables: Sequence[Table]
    more_tables: Sequence[Table]
    panels: Mapping[str, Sequence[Panel]]
    figure_notes: Sequence[str]


@dataclass(frozen=True)
class Report:
    title: str
    notes: Sequence[str]
    sections: Sequence[Section]
    figures: FigureOptions


def write_report(
    folder: str | Path,
    *,
    out: str | Path | None = None,
    baseline: str | None = None,
    data_root: str | Path | None = None,
    figure_sites: Sequence[str] = (),
    images: bool = True,
    model_figures: bool = True,
    log: Callable[[str], None] | None = None,
    confidence_seconds: float | None = None,
) -> Path:
    """Report on a study, a run, or a folder of runs, and return the path of ``report.html``.

    Args:
        out: where the page, ``tables/`` and ``figures/`` go; ``folder`` by default.
        baseline: the method that the others are compared with; each one's DeepAll by default.
        data_root: where the data are now, if they have moved since training.
        figure_sites: the unseen sites whose runs are drawn, or ``["all"]``; the hardest by default.
        images: False leaves patients' images out.
        model_figures: False skips all that loads a checkpoint and reads the data.
        log: called with a line for each slow step, and with any error that the page leaves out.
        confidence_seconds: the CPU time to spend on predicting masks for their confidence; by
            default 2 for each run, and at least 30.
    """
    root = None if data_root is None else Path(data_root)
    options = FigureOptions(figure_sites, root, images, model_figures, confidence_seconds)
    out, log = Path(out or folder), log or (lambda line: None)
    return save_report(build_report(Path(folder), baseline, options, log, out), out, log)


def build_report(
    folder: Path,
    baseline: str | None,
    options: FigureOptions,
    log: Callable[[str], None],
    out: Path | None = None,
) -> Report:
    """What had to be measured from checkpoints and data is cached under ``out``."""
    collection = collect_runs(folder.absolute())
    parts = comparisons(collection, baseline)
    if options.data_root is not None and not options.data_root.exists():
        raise InputError(f"--data-root {options.data_root} does not exist. Check its spelling.")
    # A study that was continued after its data moved knows better than its older runs.
    latest = collection.manifest and Path(collection.manifest.data_root)
    data_root = options.data_root or (latest if latest and latest.exists() else None)
    sites = find_sites(options.sites, [run.site for run in collection.runs])
    options = replace(options, data_root=data_root, sites=sites)
    sections = [
        _section(comparison, f"part{number}_" if len(parts) > 1 else "", options, log, out)
        for number, comparison in enumerate(parts, start=1)
    ]
    notes = list(collection.notes)
    if len({comparison.absent for comparison in parts} - {None}) > 1:
        notes.append(
            "Some runs leave out a structure that is in neither mask, and others score it as "
            "perfect, so they are in different parts. To score a run anew, delete its "
            "summary.json and repeat its command, for `train` with --resume."
        )
    return Report(folder.resolve().name, notes, sections, options)


def save_report(report: Report, out: Path, log: Callable[[str], None] = lambda line: None) -> Path:
    with tempfile.TemporaryDirectory() as folder:
        _write_files(report, Path(folder))
        if moved := replace_report(Path(folder), out):
            log(f"Files that may have been edited are now in {moved}")
    return out / "report.html"


def _write_files(report: Report, out: Path) -> None:
    tables = [t for section in report.sections for t in (*section.tables, *section.more_tables)]
    write_tables(out / "tables", tables)
    (out / "figures").mkdir()
    for section in report.sections:
        _write_runs(out / "tables" / f"{section.prefix}runs.csv", section.comparison)
        for panel in chain(*section.panels.values()):
            if panel.pdf is not None:
                (out / "figures" / f"{section.prefix}{panel.name}.pdf").write_bytes(panel.pdf)

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    page = environment.get_template("report.html.j2").render(
        report=report, version=__version__, format_score=format_score, versions=findings.versions
    )
    write_text(out / "report.html", page)


def _section(
    comparison: Comparison,
    prefix: str,
    options: FigureOptions,
    log: Callable[[str], None],
    out: Path | None,
) -> Section:
    cache = ReportCache(out and out / CACHE, options.data_root, options.model_figures, log)
    comparison = replace(
        comparison,
        majority=majority_baseline(comparison, cache),
        risks=risk_curves(comparison, cache, options.confidence_seconds),
    )

    def tables_of(score: str) -> list[Table | None]:
        several = comparison.task != "classification" and len(comparison.structures) > 1
        return [
            builders.score_table(comparison, score),
            builders.difference_table(comparison, score),
            builders.score_table(comparison, score, by_structure=True) if several else None,
        ]

    def named(some: Sequence[Table | None]) -> list[Table]:
        return [replace(table, name=prefix + table.name) for table in some if table]

    first, *others = comparison.scores
    main, *details = named(tables_of(first))
    headline = [
        main,
        *named([builders.overview_table(comparison, main), builders.risk_table(comparison)]),
    ]
    lesions = named([builders.lesion_table(comparison, score) for score in DETECTION_SCORES])
    (headline if len(comparison.lesions) <= _MOST_LESIONS_IN_HEADLINE else details).extend(lesions)
    details += named([builders.false_alarm_table(comparison), builders.source_table(comparison)])
    return Section(
        comparison,
        prefix,
        findings.findings(comparison, main),
        [*findings.cautions(comparison), *cache.take_notes()],
        headline,
        [*headline, *details],
        named([table for score in others for table in tables_of(score)]),
        draw_galleries(comparison, options, cache),
        cache.take_notes(),
    )


def _write_runs(path: Path, comparison: Comparison) -> None:
    """A row a run with unrounded scores, for the reader's own analysis."""
    facts = ("protocol", "selection", "iteration", "distance_unit", "synthetic", "data_fingerprint")
    rows = []
    for run in comparison.runs:
        site = run.summary["sites"][run.site] if run.results else {"mean": {}}
        scores = [site["mean"].get(score) for score in comparison.scores]
        recorded = [run.summary.get(fact) for fact in facts]
        rule = run.results.absent if run.results and comparison.task == "segmentation" else None
        recorded += [rule, site.get("false_alarms")]
        rows.append([run.method, run.site, run.seed, run.status, *scores, *recorded])
    header = ["method", "site", "seed", "status", *comparison.scores, *facts]
    write_csv(path, [*header, "absent", "false_alarms"], rows)
