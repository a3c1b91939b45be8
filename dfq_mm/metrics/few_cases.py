"""Intervals for a mean score, or its change, from a handful of labelled cases.

Most cases score well and a few fail, so a small sample often holds no failure, and Student's
interval is then far too narrow. These are Bayesian bootstraps over patients, to which half a
patient with an extreme score is added: a low one for the lower end, a high one for the upper.
With a whole patient that is Gaffke's interval, which for 0 and 1 is Clopper and Pearson's.

``scores`` are ``[cases, structures]``, with NaN where one is undefined. Their mean is taken over
cases and then structures.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dfq_mm.metrics.statistics import Interval, defined_mean

LEVEL = 0.95
_ADDED_PATIENTS = 0.5
_DRAWS = 4000


@dataclass(frozen=True)
class Estimate:
    """A mean, and the ends of its interval at ``LEVEL``."""

    mean: float
    low: float
    high: float


def _case_values(scores: np.ndarray) -> np.ndarray:
    """A value for each case, with the mean of ``scores`` and, to first order, its variance."""
    scores = scores[:, ~np.isnan(scores).all(axis=0)]
    means, shares = defined_mean(scores, 0), (~np.isnan(scores)).mean(axis=0)
    return means.mean() + np.nan_to_num((scores - means) / shares).mean(axis=1)


def _interval(
    scores: np.ndarray,
    patients: Sequence[str],
    extremes: Interval,
    corrections: np.ndarray | float = 0.0,
    further_error: float = 0.0,
) -> Interval:
    """Of the mean of ``scores`` plus that of the cases' ``corrections`` and a normal error."""
    scores, rng = scores[:, ~np.isnan(scores).all(axis=0)], np.random.default_rng(0)
    names, owner = np.unique(np.asarray(patients), return_inverse=True)
    weights = rng.standard_exponential((_DRAWS, len(names)))[:, owner]
    added = rng.standard_gamma(_ADDED_PATIENTS, (_DRAWS, 1)) * len(owner) / len(names)
    shift = (weights * corrections).sum(axis=1) / (weights.sum(axis=1) + added[:, 0])
    shift += rng.normal(0, further_error, _DRAWS)
    sums, counts = weights @ np.nan_to_num(scores), weights @ ~np.isnan(scores)
    low, high = (
        float(np.quantile(((sums + added * extreme) / (counts + added)).mean(axis=1) + shift, tail))
        for extreme, tail in zip(extremes, ((1 - LEVEL) / 2, (1 + LEVEL) / 2), strict=True)
    )
    return low, high


def _slope(values: np.ndarray, confidences: np.ndarray) -> float:
    if len(values) < 3 or np.ptp(confidences) == 0:
        return 0.0
    covariances = np.cov(values, confidences)
    return float(np.clip(covariances[0, 1] / covariances[1, 1], 0, 1))


def site_mean(
    scores: np.ndarray, patients: Sequence[str], confidences: np.ndarray, others: np.ndarray
) -> Estimate:
    """A site's mean score from 0 to 1, by prediction-powered inference (PPI++).

    The cases must be a random sample. Their mean is corrected by λ times the difference between the
    mean confidence of all the site's cases and their own, where λ is the slope of score on
    confidence, within 0 to 1. So a confidence that says nothing, or is too high, adds no bias.

    Args:
        confidences: of the labelled cases.
        others: the confidences of the site's other cases.
    """
    values, everyone = _case_values(scores), np.concatenate([confidences, others])
    gaps, slope = everyone.mean() - confidences, _slope(values, confidences)
    mean = float(np.clip(values.mean() + slope * gaps.mean(), 0, 1))
    # A line fits its own few points too well, so each case gets the slope of the rest.
    slopes = [_slope(np.delete(values, n), np.delete(confidences, n)) for n in range(len(values))]
    error = slope * everyone.std() / np.sqrt(len(everyone))
    low, high = _interval(scores, patients, (0, 1), slopes * gaps, error)
    return Estimate(mean, float(np.clip(low, 0, mean)), float(np.clip(high, mean, 1)))


def change_interval(
    before: np.ndarray, after: np.ndarray, patients: Sequence[str], swing: float
) -> Interval:
    """Of the change in the mean, from two models' scores of the same cases.

    The added half patient changes by ``swing`` beyond both the mean change and none.
    """
    changes = _case_values(after) - _case_values(before)
    mean = float(changes.mean())
    extremes = min(min(mean, 0) - swing, changes.min()), max(max(mean, 0) + swing, changes.max())
    low, high = _interval(changes[:, None], patients, extremes)
    return max(low, -1.0), min(high, 1.0)
