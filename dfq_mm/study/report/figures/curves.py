"""Charts of what training logged: the loss terms, and meta-test against unseen loss."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.ticker import FormatStrFormatter, LogLocator, MaxNLocator, NullFormatter
from scipy.integrate import trapezoid

from dfq_mm.study.report.collect import Run
from dfq_mm.study.report.figures.drawing import Panel, colour, new_chart, run_panel

Curve = tuple[np.ndarray, np.ndarray]
_MOST_POINTS = 300


def read_curves(path: Path) -> dict[str, Curve]:
    """Each number of a JSON-lines log against the iteration; nested keys are joined by "/".

    A line that a kill cut short is skipped, and a step that a resumed run repeated counts once.
    """
    if not path.is_file():
        return {}
    series: dict[str, dict[int, float]] = {}
    for line in path.read_text(encoding="utf-8", errors="replace").splitlines():
        try:
            entry = json.loads(line)
            iteration = int(entry.pop("iteration"))
        except (ValueError, KeyError, TypeError, AttributeError):
            continue
        for name, value in _numbers(entry):
            series.setdefault(name, {})[iteration] = value
    return {
        name: (np.array(sorted(values)), np.array([values[step] for step in sorted(values)]))
        for name, values in series.items()
    }


def _numbers(entry: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    for name, value in entry.items():
        if isinstance(value, Mapping):
            yield from _numbers(value, f"{prefix}{name}/")
        elif isinstance(value, int | float) and np.isfinite(value):
            yield prefix + name, value


def loss_chart(run: Run) -> list[Panel]:
    """The total loss and each of its terms."""
    curves = {n: c for n, c in read_curves(run.folder / "losses.jsonl").items() if "loss" in n}
    if not curves:
        return []
    figure, axes = new_chart(height=3.0)
    named = {name.replace("loss_", "").replace("_", " "): curve for name, curve in curves.items()}
    total = named.pop("loss", None)
    # Our own terms come first, so that each has one colour in every method's chart.
    order = ["rdwt", "sample alignment", "prototype alignment"]
    order += [name for name in named if name not in order]
    lines = [(name, curve, colour(order.index(name))) for name, curve in named.items()]
    for name, curve, ink in lines if total is None else [*lines, ("total", total, "#222222")]:
        style = "o-" if len(curve[0]) < 5 else "-"
        axes.plot(*_thinned(curve), style, color=ink, markersize=3, label=name)
    values = np.concatenate([values for _, values in curves.values()])
    if values.min() > 0 and values.max() > 20 * values.min():
        axes.set_yscale("log")
        few_decades = values.max() < 1000 * values.min()
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 3) if few_decades else (1,), numticks=9))
        axes.yaxis.set_major_formatter(FormatStrFormatter("%g"))
        axes.yaxis.set_minor_formatter(NullFormatter())
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.set(xlabel="Iteration", ylabel="Loss")
    axes.grid()
    figure.legend(loc="outside lower center", ncols=2)
    return [run_panel(figure, run, "losses")]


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


def _thinned(curve: Curve) -> Curve:
    """Means over equal stretches, where a long log would be drawn as a smear."""
    if len(curve[0]) <= _MOST_POINTS:
        return curve
    steps, values = ([part.mean() for part in np.array_split(a, _MOST_POINTS)] for a in curve)
    return np.array(steps), np.array(values)
