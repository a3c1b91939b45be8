"""How well a confidence ranks cases: the risk-coverage curve and its area."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike


@dataclass(frozen=True, eq=False)
class RiskCoverage:
    """The mean risk of the 1, 2, ... n cases that are kept, for three orders of keeping them.

    A curve's area is its mean, and lower is better.
    """

    confidence: np.ndarray
    random: np.ndarray
    perfect: np.ndarray


def risk_coverage(risks: ArrayLike, confidences: ArrayLike) -> RiskCoverage:
    """Keep the most confident cases first. A case's risk is 1 minus its score."""
    risks = np.asarray(risks, float)
    orders = np.asarray(confidences, float), np.zeros_like(risks), -risks
    return RiskCoverage(*(_mean_of_kept(risks, order) for order in orders))


def _mean_of_kept(risks: np.ndarray, confidences: np.ndarray) -> np.ndarray:
    # Tied cases share their mean risk, which averages the curve over every order among them.
    _, tie, counts = np.unique(-confidences, return_inverse=True, return_counts=True)
    ranked = np.repeat(np.bincount(tie, risks) / counts, counts)
    return ranked.cumsum() / np.arange(1, len(risks) + 1)
