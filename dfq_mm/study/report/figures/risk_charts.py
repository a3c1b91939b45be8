"""Charts of how the risk falls as the least confident cases are set aside."""

import numpy as np

from dfq_mm.metrics.charts import colour, new_chart
from dfq_mm.study.records import safe_name
from dfq_mm.study.report.comparison import Comparison
from dfq_mm.study.report.figures.drawing import Panel, chart_panel

_POINTS = 200


def risk_charts(comparison: Comparison) -> list[Panel]:
    """For each method, its curves averaged over seeds and then over sites."""
    panels, coverage = [], np.arange(1, _POINTS + 1)
    for place, method in enumerate(comparison.methods):
        sites = [seeds for site in comparison.sites if (seeds := comparison.risks_at(method, site))]
        if not sites:
            continue
        figure, axes = new_chart(height=3.0)
        styles = {
            "confidence": (colour(place), "-"),
            "random": ("#777777", "--"),
            "perfect": ("#222222", ":"),
        }
        for order, (ink, dashes) in styles.items():
            curves = [[100 * getattr(risk, order) for risk in seeds.values()] for seeds in sites]
            # Sites differ in their number of cases, so each curve is read at the same shares.
            read = [[c[(coverage * len(c) - 1) // _POINTS] for c in seeds] for seeds in curves]
            line = np.mean([np.mean(seeds, axis=0) for seeds in read], axis=0)
            area = np.mean([np.mean([curve.mean() for curve in seeds]) for seeds in curves])
            axes.plot(
                100 * coverage / _POINTS, line, dashes, color=ink, label=f"{order}\n{area:.2f}"
            )
        risk = "100 − Dice" if comparison.task == "segmentation" else "errors"
        axes.set(xlabel="Cases kept (%)", ylabel=f"Risk: {risk} (%)", xlim=(0, 100), ylim=(0, None))
        axes.grid()
        figure.legend(loc="outside lower center", ncols=3)
        count = len(comparison.sites)
        caption = method + (f", {len(sites)} of {count} sites" if len(sites) < count else "")
        name = f"risk_coverage_{safe_name(method)}"
        panels.append(chart_panel(figure, name, caption, synthetic=comparison.synthetic))
    return panels
