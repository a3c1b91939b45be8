"""Summaries of cases that one or two odd ones cannot move."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike


def _most_outliers(total: int) -> int:
    """How many cases may be odd: two or a tenth of ``total``, but no more than a quarter."""
    return min(max(2, total // 10), total // 4)


def are_few(odd: int, total: int) -> bool:
    return odd <= _most_outliers(total)


def are_stray(count: int, usual: int) -> bool:
    """Whether a class's ``count`` of cases is one or two, and few beside the ``usual`` count."""
    return count <= 2 and are_few(count, usual)


def nearly_all(flags: Iterable[object]) -> bool:
    """Whether all but a few are true."""
    votes = [bool(flag) for flag in flags]
    return are_few(votes.count(False), len(votes))


def upper_quartile(values: ArrayLike) -> float:
    """The 75th percentile, but one or two large values do not raise it."""
    ordered = np.sort(values, axis=None)
    limit = ordered[-1 - min(2, len(ordered) // 2)]
    return float(min(np.percentile(ordered, 75), limit))


def lower_quartile(values: ArrayLike) -> float:
    """The mirror image of ``upper_quartile``."""
    return -upper_quartile(np.negative(values))


def trimmed_deviation(values: ArrayLike) -> float:
    """The standard deviation without the few values that lie furthest from the median."""
    flat = np.ravel(values)
    nearest = np.argsort(np.abs(flat - np.median(flat)))
    return float(flat[nearest[: len(flat) - _most_outliers(len(flat))]].std())
