"""From what a network expects of its own result to the score that such results really have."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Annotated, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from pydantic import Field
from scipy import special

#: In place of a structure's name: a class, a case's findings, or a mask that is empty.
WHOLE_CASE = ""
LEAST_CASES, _LEAST_TRIALS = 2, 8
# Keeps the logits of 0 and 1 finite.
_MARGIN = 5e-4
# Calibration keeps the order of cases.
_LEAST_SLOPE = 0.2
# The weight with which a curve is held to its prior. One trial weighs about ten times that.
_PRIOR_WEIGHT = 0.02
# In logits, the least deviation of a case from the curve. A few may all happen to lie on it.
_CASE_DEVIATION = 0.25

_Share = Annotated[float, Field(ge=0, le=1)]
_Size = Annotated[float, Field(ge=0, allow_inf_nan=False)]
#: The intercept and the slope of a line between logits.
Curve = tuple[
    Annotated[float, Field(allow_inf_nan=False)], Annotated[float, Field(gt=0, allow_inf_nan=False)]
]
_IDENTITY = 0.0, 1.0


class Trial(NamedTuple):
    """One prediction of a held-out case.

    ``raw`` and ``true`` are by structure, or of the ``WHOLE_CASE``. ``raw`` has only what was
    found, and ``true`` also what was missed.
    """

    case: str
    is_shifted: bool
    raw: Mapping[str, float]
    true: Mapping[str, float]


def _logit(share: ArrayLike) -> np.ndarray:
    return special.logit(_MARGIN + (1 - 2 * _MARGIN) * np.asarray(share))


@dataclass(frozen=True)
class Calibration:
    """Fitted on source validation, under shifts of every strength.

    Attributes:
        curves: by structure, and for the ``WHOLE_CASE``.
        missed: by structure, how often it is there when a mask has only others.
        cases: the number of validation cases.
        error: the standard error that so few of them leave in the curves' height, in logits.
        dispersion: the variance of a case's score around its confidence c, over c(1 - c).
        usual, deviation: of the confidence of those cases as they are, its mean and deviation.
    """

    curves: Mapping[str, Curve]
    missed: Mapping[str, _Share] = field(default_factory=dict)
    cases: Annotated[int, Field(ge=1)] = 1
    error: _Size = 0.0
    dispersion: _Size = 0.0
    usual: _Share = 0.0
    deviation: _Share = 0.0

    def __call__(self, raw: Mapping[str, float]) -> dict[str, float]:
        """What has no chance at all keeps none."""
        return {
            name: float(special.expit(intercept + slope * _logit(value))) if value else 0.0
            for name, value in raw.items()
            for intercept, slope in [self.curves.get(name, _IDENTITY)]
        }

    def after_sharpening(
        self, before: Sequence[Mapping[str, float]], after: Sequence[Mapping[str, float]]
    ) -> "Calibration":
        """For a model that learnt from its own results, which makes it surer whether or not it is
        more right. The mean confidence ``after`` is then the same as ``before``."""
        curves = dict(self.curves)
        for name, (intercept, slope) in self.curves.items():
            pairs = [(old.get(name), new.get(name)) for old, new in zip(before, after, strict=True)]
            if found := [pair for pair in pairs if all(pair)]:
                first, second = intercept + slope * _logit(np.array(found, float)).T
                curves[name] = intercept + _shift_to_same_mean(second, first), slope
        return replace(self, curves=curves)


def _shift_to_same_mean(logits: np.ndarray, wanted: np.ndarray) -> float:
    """What to add to ``logits``, so that their probabilities have the mean of those ``wanted``."""
    from scipy import optimize  # It is slow to import, and prediction seldom needs it.

    def excess(shift: float) -> float:
        return float((special.expit(logits + shift) - special.expit(wanted)).mean())

    reach = np.abs(wanted - logits).max() + 1
    return float(optimize.brentq(excess, -reach, reach))


def mean_calibration(each: Sequence[Calibration | None]) -> Calibration | None:
    """Of models that are averaged. There is none unless each has one."""
    known = [calibration for calibration in each if calibration]
    if len(known) < len(each):
        return None
    by_name = {name: [c.curves.get(name, _IDENTITY) for c in known] for name in known[0].curves}
    curves = {name: tuple(np.mean(of_name, axis=0).tolist()) for name, of_name in by_name.items()}
    return replace(known[0], curves=curves)


def _fitted_curve(points: Sequence[tuple[float, float, float]], prior: Curve) -> Curve:
    """A logistic regression. A point is a raw confidence, its true score and a weight."""
    from scipy import optimize  # It is slow to import, and only training needs it.

    raw, true, weights = np.reshape(points, (-1, 3)).T
    terms = np.stack([np.ones_like(raw), _logit(raw)])

    def cost_and_gradient(curve: np.ndarray) -> tuple[float, np.ndarray]:
        logits, away = curve @ terms, curve - prior
        cost = weights @ (np.logaddexp(0, logits) - true * logits) + _PRIOR_WEIGHT / 2 * away @ away
        return cost, terms * weights @ (special.expit(logits) - true) + _PRIOR_WEIGHT * away

    bounds = [(None, None), (_LEAST_SLOPE, None)]
    intercept, slope = optimize.minimize(cost_and_gradient, prior, jac=True, bounds=bounds).x
    return float(intercept), float(slope)


def _missed(structure: str, trials: Sequence[Trial], weights: np.ndarray) -> float:
    unfound = np.array([not trial.raw.keys() & {structure, WHOLE_CASE} for trial in trials])
    there = np.array([structure in trial.true for trial in trials])
    return float(weights @ (unfound & there) / (weights @ unfound + 1))


def fitted_calibration(trials: Sequence[Trial], structures: Sequence[str]) -> Calibration | None:
    """None if the trials are of too few cases, or too few of them found anything.

    The unshifted trials weigh as much as the shifted ones, since many a new site is like a source.
    """
    is_shifted = np.array([trial.is_shifted for trial in trials], int)
    if np.count_nonzero(is_shifted == 0) < LEAST_CASES:
        return None
    weights = len(trials) / 2 / np.bincount(is_shifted)[is_shifted]
    points: dict[str, list[tuple[float, float, float]]] = defaultdict(list)
    for trial, weight in zip(trials, weights, strict=True):
        for name in (name for name, raw in trial.raw.items() if raw):
            points[name].append((trial.raw[name], trial.true[name], weight))
    scored = [point for name in structures or [WHOLE_CASE] for point in points[name]]
    if len(scored) < _LEAST_TRIALS:
        return None
    # A structure that was seldom found leans on the others.
    shared = _fitted_curve(scored, _IDENTITY) if structures else _IDENTITY
    curves = {name: _fitted_curve(points[name], shared) for name in structures}
    # With no healthy case to try, every empty mask was wrong, which says nothing of healthy scans.
    can_tell = not structures or any(true for _, true, _ in points[WHOLE_CASE])
    whole = points[WHOLE_CASE] if can_tell else []
    fitted = Calibration(curves | {WHOLE_CASE: _fitted_curve(whole, _IDENTITY)})
    confidences = np.array([fmean(fitted(trial.raw).values()) for trial in trials])
    errors = confidences - [fmean(trial.true.values()) for trial in trials]
    spread = weights @ (confidences * (1 - confidences))
    # A case's trials go wrong together, so it is cases that count.
    cases, case_of = np.unique([trial.case for trial in trials], return_inverse=True)
    error = np.sqrt(len(cases) * np.bincount(case_of, weights * errors).var(ddof=1)) / spread
    unshifted = confidences[is_shifted == 0]
    return replace(
        fitted,
        missed={name: _missed(name, trials, weights) for name in structures},
        cases=len(cases),
        error=float(max(error, _CASE_DEVIATION / np.sqrt(len(cases)))),
        dispersion=float(weights @ errors**2 / spread),
        usual=float(unshifted.mean()),
        deviation=float(unshifted.std(ddof=1)),
    )
