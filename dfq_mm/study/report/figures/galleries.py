"""Which figures a comparison gets. The page's template says what each kind shows."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from dfq_mm.metrics.charts import chart_style
from dfq_mm.study.report.collect import Run
from dfq_mm.study.report.comparison import Comparison
from dfq_mm.study.report.figures import curves, model_figures, risk_charts, score_charts
from dfq_mm.study.report.figures.drawing import Panel
from dfq_mm.study.report.measuring.cache import ReportCache
from dfq_mm.study.report.probes import Probe


@dataclass(frozen=True)
class FigureOptions:
    """``sites`` are the unseen sites whose runs are shown; none means the hardest."""

    sites: Sequence[str] = ()
    data_root: Path | None = None
    images: bool = True
    model_figures: bool = True
    confidence_seconds: float | None = None


def draw_galleries(
    comparison: Comparison, options: FigureOptions, cache: ReportCache
) -> dict[str, list[Panel]]:
    """The figures of each kind. ``cache`` notes each that could not be drawn."""
    panels: dict[str, list[Panel]] = defaultdict(list)
    with chart_style():
        panels["sites"] = score_charts.site_charts(comparison)
        panels["differences"] = score_charts.difference_charts(comparison)
        panels["risk"] = risk_charts.risk_charts(comparison)
        for run in _shown_runs(comparison, options.sites):
            cache.log(f"Drawing {run.method}, {run.site}")
            panels["losses"] += curves.loss_chart(run)
            panels["gap"] += curves.gap_charts(run)
            if not options.model_figures:
                continue
            with cache.noting_failure("contours, correlations or t-SNE", run):
                table = cache.table(run)
                probe = Probe(run, table)
                if options.images and comparison.task == "segmentation":
                    with cache.noting_failure("contours", run):
                        panels["contours"] += model_figures.contour_panels(run, probe, table)
                with cache.noting_failure("correlations or t-SNE", run):
                    sample = model_figures.sample_features(run, probe, table)
                    panels["correlation"] += model_figures.correlation_chart(run, sample)
                    with cache.noting_failure("t-SNE", run):
                        panels["tsne"] += model_figures.tsne_charts(run, sample, probe.labels)
    return {kind: drawn for kind, drawn in panels.items() if drawn}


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
