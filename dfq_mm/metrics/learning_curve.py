"""A run's losses and validation scores as a chart, and whether more steps would help."""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FormatStrFormatter, LogLocator, MaxNLocator, NullFormatter

from dfq_mm.data.names import examples
from dfq_mm.data.storage.files import atomic_path
from dfq_mm.metrics.charts import chart_style, colour
from dfq_mm.metrics.results import SCORE_TITLES, TASK_SCORES
from dfq_mm.metrics.run_records import LOSSES

VALIDATIONS, PICTURE = "validations.jsonl", "learning_curve.png"
MAIN_SCORES = tuple(scores[0] for scores in TASK_SCORES.values())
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


def _validation(folder: Path) -> tuple[str, Curve, int] | None:
    """The main score's name, its curve in per cent, and the cases that it was measured on."""
    curves = read_curves(folder / VALIDATIONS)
    for name in filter(curves.__contains__, MAIN_SCORES):
        steps, scores = curves[name]
        if len(steps) > 2:
            return name, (steps, 100 * scores), int(curves["cases"][1][-1])
    return None


def _thinned(curve: Curve) -> Curve:
    """Means over equal stretches, where a long log would be drawn as a smear."""
    if len(curve[0]) <= _MOST_POINTS:
        return curve
    steps, values = ([part.mean() for part in np.array_split(a, _MOST_POINTS)] for a in curve)
    return np.array(steps), np.array(values)


def _draw_losses(axes: Axes, curves: Mapping[str, Curve]) -> None:
    named = {name.replace("loss_", "").replace("_", " "): curve for name, curve in curves.items()}
    total = named.pop("loss", None)
    if total is not None and len(named) == 1:
        named.clear()  # A single term would be hidden under the total.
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
    axes.set(ylabel="Training loss")
    axes.grid()


def learning_chart(folder: Path) -> Figure | None:
    """The total loss and its terms, above the validation score if the run has three or more."""
    losses = {name: curve for name, curve in read_curves(folder / LOSSES).items() if "loss" in name}
    if not losses:
        return None
    validation = _validation(folder)
    figure = Figure(figsize=(3.8, 4.4 if validation else 3.0), layout="constrained")
    rows = figure.subplots(2 if validation else 1, sharex=True, squeeze=False)[:, 0]
    _draw_losses(rows[0], losses)
    if validation:
        name, curve, cases = validation
        rows[1].plot(*curve, "o-", color=colour(0), markersize=3)
        rows[1].set(ylabel=f"{SCORE_TITLES[name]} (%)", title=f"Validation, on {cases} cases")
        rows[1].grid()
    rows[-1].xaxis.set_major_locator(MaxNLocator(5, integer=True))
    rows[-1].set(xlabel="Step")
    figure.legend(loc="outside lower center", ncols=2)
    return figure


def advice_on_length(name: str, curve: Curve, cases: int, missed: Sequence[str] = ()) -> str:
    """A sentence on whether more steps would help, from a validation curve in per cent.

    A decaying learning rate flattens the end of every curve. So the last score is compared with
    the best in the first 60% of the run. A flat curve proves nothing while structures are
    ``missed`` in every validation case.
    """
    steps, scores = curve
    early = max(np.searchsorted(steps, 0.61 * steps[-1]), 1)
    gain, longer = scores[-1] - scores[:early].max(), f"try --max-iters {2 * steps[-1]}"
    if name == "accuracy" and 1 <= abs(gain) < 150 / cases:
        verdict = "which is about one case: too few to tell whether more steps would help"
    elif gain >= 1:
        verdict = f"so more steps would probably help: {longer}"
    elif scores.max() < (50 if name == "dice" else 60):  # Guessing gets 50% of two classes.
        verdict = f"and is still low: check the labels, and {longer}"
    elif missed:
        verdict = f"but it never found {examples(missed)}: check the labels, and {longer}"
    else:
        verdict = "so more steps are unlikely to help"
    change = f"{'rose' if gain >= 0 else 'fell'} by {abs(gain):.1f} points"
    return f"Validation {SCORE_TITLES[name]} {change} after step {steps[early - 1]:,}, {verdict}."


def save_learning_curve(folder: Path, missed: Sequence[str] = ()) -> tuple[Path | None, str]:
    """Returns the picture and the advice, if the run has validated often enough to have a curve."""
    with chart_style():
        if not (validation := _validation(folder)) or not (figure := learning_chart(folder)):
            return None, ""
        with atomic_path(folder / PICTURE) as temporary:
            figure.savefig(temporary, format="png", dpi=200)
    return folder / PICTURE, advice_on_length(*validation, missed)
