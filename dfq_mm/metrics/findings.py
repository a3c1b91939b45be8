"""Scores and thresholds of a classifier that gives each finding a probability of its own.

A target is 1 or 0, and any other value where the finding is unknown. Scores run from 0 to 1.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

#: What a summary calls the task.
MULTI_LABEL = "multi-label classification"
SCORES = ("auc", "average_precision", "sensitivity", "specificity")
#: For a model that has none from validation.
DEFAULT_THRESHOLD = 0.5
# The fewest positive, and negative, validation cases from which a threshold is chosen.
_LEAST_CASES = 3

#: One finding of one case: its ``truth``, which is NaN if unknown, and its ``probability``, whether
#: it is ``predicted``, and the ``confidence`` of that.
Row = Mapping[str, float]


def _log_odds(probabilities: ArrayLike) -> np.ndarray:
    return special.logit(np.clip(np.asarray(probabilities, float), 1e-12, 1 - 1e-12))


def confidences(probabilities: ArrayLike, thresholds: ArrayLike) -> np.ndarray:
    """From 0.5 at the threshold to 1 far from it, on either side, by the distance in log-odds."""
    return special.expit(np.abs(_log_odds(probabilities) - _log_odds(thresholds)))


def finding_row(target: float, probability: float, threshold: float = DEFAULT_THRESHOLD) -> Row:
    """What is recorded of one finding of one case."""
    return {
        "truth": float(target) if target in (0, 1) else math.nan,
        "probability": float(probability),
        "predicted": float(probability >= threshold),
        "confidence": float(confidences(probability, threshold)),
    }


def choose_threshold(targets: np.ndarray, probabilities: np.ndarray, prevalence: float) -> float:
    """The one with the best sum of sensitivity and specificity, halfway between two cases.

    With too few cases it is the ``prevalence``, which is that threshold for true probabilities.
    """
    from sklearn.metrics import roc_curve

    known = np.isin(targets, (0, 1))
    truth, odds = targets[known].astype(int), _log_odds(probabilities[known])
    if np.bincount(truth, minlength=2).min() < _LEAST_CASES:
        return prevalence
    false_rates, true_rates, cuts = roc_curve(truth, odds, drop_intermediate=False)
    best = int(np.argmax(true_rates - false_rates))
    # The first cut calls no case, and wins only if no other is better than chance.
    return float(special.expit(cuts[best : best + 2].mean())) if best else prevalence


def matching_threshold(threshold: float, before: ArrayLike, after: ArrayLike) -> float:
    """The one that calls as many cases of the probabilities ``after`` as this did ``before``.

    If it called all or none, it keeps its distance in log-odds from the nearest case.
    """
    old, new, cut = np.sort(_log_odds(before)), np.sort(_log_odds(after)), _log_odds(threshold)
    return float(special.expit(cut + np.interp(cut, old, new - old)))


def finding_scores(rows: Sequence[Row]) -> dict[str, Any]:
    """One finding's scores and counts. Without a positive and a negative case, each score is None.

    The one side that could be scored would be perfect for a model that always gives one answer.
    """
    from sklearn.metrics import average_precision_score, roc_auc_score

    truth, probability, predicted = (
        np.array([row[key] for row in rows if row["truth"] in (0, 1)], float)
        for key in ("truth", "probability", "predicted")
    )
    counts = {"cases": len(truth), "positives": int(truth.sum()), "unknown": len(rows) - len(truth)}
    if not (0 < truth.sum() < len(truth) and np.isfinite(probability).all()):
        return dict.fromkeys(SCORES) | counts
    return {
        "auc": float(roc_auc_score(truth, probability)),
        "average_precision": float(average_precision_score(truth, probability)),
        "sensitivity": float(predicted[truth == 1].mean()),
        "specificity": float(1 - predicted[truth == 0].mean()),
    } | counts


def auc_by_case(truth: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    """``[cases, 2]``: a value for each positive case, and one for each negative; NaN elsewhere.

    Each column's mean is the AUC, and the mean of the two means has DeLong's variance, so that
    AUCs can be compared as any mean over cases is. A case's placement is the share of the other
    side that it is rightly ranked against. Averaging the columns halves its effect, so it doubles.
    """
    values = np.full((len(truth), 2), np.nan)
    if not ((truth == 1).any() and (truth == 0).any() and np.isfinite(probabilities).all()):
        return values
    for column, (side, sign) in enumerate(((1, 1), (0, -1))):
        ours, others = sign * probabilities[truth == side], sign * probabilities[truth == 1 - side]
        others.sort()
        beaten = np.searchsorted(others, ours, "left") + np.searchsorted(others, ours, "right")
        placements = beaten / (2 * len(others))
        values[truth == side, column] = 2 * placements - placements.mean()
    return values
