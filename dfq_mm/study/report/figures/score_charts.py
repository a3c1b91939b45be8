"""Charts of the scores: how they spread at each site, and how methods differ."""

import numpy as np

from dfq_mm.metrics.charts import colour, new_chart
from dfq_mm.metrics.results import SCORE_TITLES
from dfq_mm.study.records import safe_name
from dfq_mm.study.report.comparison import Comparison, mean_percentiles
from dfq_mm.study.report.figures.drawing import Panel, chart_panel, wrapped


def site_charts(comparison: Comparison) -> list[Panel]:
    """For each site, every method's seeds, and for segmentation the spread of its cases."""
    score = comparison.scores[0]
    charts = {}
    for site in comparison.sites:
        figure, axes = new_chart(height=0.8 + 0.42 * len(comparison.methods))
        for place, method in enumerate(comparison.methods):
            means = 100 * np.array(list(comparison.values(method, site, score).values()))
            if not len(means):
                where = axes.get_yaxis_transform()
                axes.text(0.02, place, "no result", va="center", color="#a12622", transform=where)
                continue
            if comparison.task == "segmentation":
                runs = comparison.at(method, site)
                low, first, third, high = 100 * mean_percentiles(runs, score, [5, 25, 75, 95])
                axes.hlines(place, low, high, color=colour(place), linewidth=1, alpha=0.6)
                axes.hlines(place, first, third, color=colour(place), linewidth=11, alpha=0.3)
            axes.plot(means, [place] * len(means), "o", color=colour(place), mec="white", mew=0.5)
        axes.set_yticks(range(len(comparison.methods)), map(wrapped, comparison.methods), size=8)
        axes.set_ylim(len(comparison.methods) - 0.5, -0.5)
        axes.set_xlabel(f"{SCORE_TITLES[score]} (%)")
        axes.grid(axis="x")
        if axes.lines:
            charts[site] = figure, axes
    limits = [limit for _, axes in charts.values() for limit in axes.get_xlim()]
    for _, axes in charts.values():
        axes.set_xlim(min(limits), min(max(limits), 101))
    return [
        chart_panel(figure, f"scores_{safe_name(site)}", site, synthetic=comparison.synthetic)
        for site, (figure, _) in charts.items()
    ]


def difference_charts(comparison: Comparison) -> list[Panel]:
    """A forest plot for each method that has a baseline."""
    panels = []
    for contrast in comparison.contrasts:
        if contrast.score != comparison.scores[0] or not any(contrast.by_site.values()):
            continue
        differences = [*contrast.by_site.items(), ("Mean", contrast.overall)]
        lines = [(name, change, change and change.over_patients) for name, change in differences]
        if contrast.overall and contrast.overall.over_patients_and_seeds:
            interval = contrast.overall.over_patients_and_seeds
            lines.append(("Mean, with seeds", contrast.overall, interval))
        figure, axes = new_chart(height=0.9 + 0.3 * len(lines))
        axes.axvline(0, color="#555555", linewidth=0.8)
        ink = colour(comparison.methods.index(contrast.method))
        for place, (_, change, bounds) in enumerate(lines):
            if bounds:
                axes.hlines(place, 100 * bounds[0], 100 * bounds[1], color=ink)
            if change:
                shape = "o" if place < len(comparison.sites) else "D"
                axes.plot(100 * change.estimate, place, shape, color=ink, markersize=5)
        labels = [wrapped(name) + ("" if change else " (no result)") for name, change, _ in lines]
        axes.set_yticks(range(len(lines)), labels, size=8)
        axes.set_ylim(len(lines) - 0.5, -0.5)
        axes.set_xlabel(f"Difference in {SCORE_TITLES[contrast.score]} (points)")
        axes.grid(axis="x")
        name = f"difference_{safe_name(contrast.method)}"
        caption = f"{contrast.method} minus {contrast.baseline}"
        panels.append(chart_panel(figure, name, caption, synthetic=comparison.synthetic))
    return panels
