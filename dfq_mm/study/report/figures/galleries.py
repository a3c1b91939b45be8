"""Which figures a comparison gets. The page's template says what each kind shows."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from dfq_mm.data.cases import CaseTable
from dfq_mm.study.report.collect import Run
from dfq_mm.study.report.comparison import Comparison
from dfq_mm.study.report.figures import curves, model_figures, risk_charts, score_charts
from dfq_mm.study.report.figures.drawing import Panel, chart_style
from dfq_mm.study.report.probes import data_of, open_probe, reason_of


@dataclass(frozen=True)
class FigureOptions:
    """``sites`` are the unseen sites whose runs are shown; none means the hardest."""

    sites: Sequence[str] = ()
    data_root: Path | None = None
    images: bool = True
    model_figures: bool = True
    confidence_seconds: float | None = None


def draw_galleries(
    comparison: Comparison, options: FigureOptions, log: Callable[[str], None]
) -> tuple[dict[str, list[Panel]], list[str]]:
    """The figures of each kind, and a note for each that could not be drawn."""
    panels: dict[str, list[Panel]] = defaultdict(list)
    notes: list[str] = []
    tables: dict[Path, CaseTable] = {}
    with chart_style():
        panels["sites"] = score_charts.site_charts(comparison)
        panels["differences"] = score_charts.difference_charts(comparison)
        panels["risk"] = risk_charts.risk_charts(comparison)
        for run in _shown_runs(comparison, options.sites):
            log(f"Drawing {run.method}, {run.site}")
            panels["losses"] += curves.loss_chart(run)
            panels["gap"] += curves.gap_charts(run)
            if not options.model_figures:
                continue
            with _noting(notes, "No contours, correlations or t-SNE", run, log):
                table = data_of(run, options.data_root, tables)
                probe = open_probe(run, table)
                if options.images and comparison.task == "segmentation":
                    with _noting(notes, "No contours", run, log):
                        panels["contours"] += model_figures.contour_panels(run, probe, table)
                with _noting(notes, "No correlations or t-SNE", run, log):
                    sample = model_figures.sample_features(run, probe, table)
                    panels["correlation"] += model_figures.correlation_chart(run, sample)
                    with _noting(notes, "No t-SNE", run, log):
                        panels["tsne"] += model_figures.tsne_charts(
                            run, sample, probe.labels.classes
                        )
    return {kind: own for kind, own in panels.items() if own}, notes


def _shown_runs(comparison: Comparison, sites: Sequence[str]) -> list[Run]:
    """Each method's lowest finished seed on those sites, or else on its hardest site."""

    def mean_score(site: str) -> float:
        by_method = (comparison.values(m, site, comparison.scores[0]) for m in comparison.methods)
        return statistics.fmean([value for seeds in by_method for value in seeds.values()] or [1])

    order = sorted(comparison.sites, key=mean_score)
    shown = []
    for method in comparison.methods:
        runs = [run for run in comparison.finished if run.method == method]
        runs.sort(key=lambda run: (order.index(run.site), run.seed or 0))
        for site in sites or [run.site for run in runs[:1]]:
            shown += [run for run in runs if run.site == site][:1]
    return sorted(shown, key=lambda run: comparison.sites.index(run.site))


@contextmanager
def _noting(notes: list[str], what: str, run: Run, log: Callable[[str], None]) -> Iterator[None]:
    try:
        yield
    # Any registered model can turn up here, and one that fails must not cost a study its tables.
    except Exception as error:
        notes.append(f"{what} for {run.method}, {run.site}: {reason_of(error, log)}")
