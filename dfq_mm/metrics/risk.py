"""How well a confidence ranks cases: the risk-coverage curve and its area."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

# Random orders are drawn this often, and confidence has to beat this share of them.
_ORDERS, _BEATEN = 1000, 0.95


@dataclass(frozen=True, eq=False)
class RiskCoverage:
    """The mean risk of the 1, 2, ... n cases that are kept, for three orders of keeping them.

    A curve's area is its mean, and lower is better. ``chance`` is the area that a random order
    gets below one time in twenty.
    """

    confidence: np.ndarray
    random: np.ndarray
    perfect: np.ndarray
    chance: float


def risk_coverage(risks: ArrayLike, confidences: ArrayLike) -> RiskCoverage:
    """Keep the most confident cases first. A case's risk is 1 minus its score."""
    risks = np.asarray(risks, float)
    orders = np.asarray(confidences, float), np.zeros_like(risks), -risks
    ranked, random, perfect = (_mean_of_kept(risks, order) for order in orders)
    # The area is a weighted sum of the risks, with a weight for each place in the order.
    weights = np.cumsum(1 / np.arange(len(risks), 0, -1)) / len(risks)
    shuffled = np.random.default_rng(0).permutation
    chance = np.quantile([shuffled(risks) @ weights for _ in range(_ORDERS)], 1 - _BEATEN)
    return RiskCoverage(ranked, random, perfect, float(chance))


def beats_chance(curves: Sequence[RiskCoverage]) -> bool:
    """Whether confidence ranks clearly better than random order, in the mean of several models'
    curves. Those are of the same cases, so more of them do not count as more evidence."""
    return bool(np.mean([curve.chance - curve.confidence.mean() for curve in curves]) > 1e-9)


def _mean_of_kept(risks: np.ndarray, confidences: np.ndarray) -> np.ndarray:
    # Tied cases share their mean risk, which averages the curve over every order among them.
    _, tie, counts = np.unique(-confidences, return_inverse=True, return_counts=True)
    ranked = np.repeat(np.bincount(tie, risks) / counts, counts)
    return ranked.cumsum() / np.arange(1, len(risks) + 1)
