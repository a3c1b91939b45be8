"""Charts of what training logged: the loss terms, and meta-test against unseen loss."""

import numpy as np
from matplotlib.ticker import MaxNLocator
from scipy.integrate import trapezoid

from dfq_mm.metrics.charts import colour, new_chart
from dfq_mm.metrics.learning_curve import learning_chart, read_curves
from dfq_mm.study.report.collect import Run
from dfq_mm.study.report.figures.drawing import Panel, run_panel


def loss_chart(run: Run) -> list[Panel]:
    figure = learning_chart(run.folder)
    return [run_panel(figure, run, "losses")] if figure else []


def gap_charts(run: Run) -> list[Panel]:
    """ETTA-SE's Figures 5 and 7: each loss on meta-test samples and on the unseen site."""
    curves = read_curves(run.folder / "gap.jsonl")
    panels = []
    for term in ("task", "sample_alignment", "prototype_alignment"):
        if f"meta_test/{term}" not in curves or f"unseen/{term}" not in curves:
            continue
        steps, seen = curves[f"meta_test/{term}"]
        unseen = np.interp(steps, *curves[f"unseen/{term}"])
        figure, axes = new_chart()
        style = "o-" if len(steps) < 5 else "-"
        axes.plot(steps, seen, style, color=colour(0), markersize=3, label="meta-test")
        axes.plot(steps, unseen, style, color=colour(1), markersize=3, label="unseen site")
        axes.fill_between(steps, seen, unseen, color="#888888", alpha=0.2, linewidth=0)
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        title = f"{term.replace('_', ' ')} loss"
        axes.set(xlabel="Iteration", ylabel=title.capitalize())
        axes.grid()
        figure.legend(loc="outside lower center", ncols=2)
        gap = unseen - seen
        mean = trapezoid(gap, steps) / np.ptp(steps) if len(steps) > 1 else gap[0]
        panels.append(run_panel(figure, run, f"gap_{term}", f"{title}, mean gap {mean:.3g}"))
    return panels
