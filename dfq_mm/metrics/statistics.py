"""Is a difference between two methods more than chance? Intervals over patients and seeds."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import special

Interval = tuple[float, float]
Combine = Callable[[np.ndarray], np.ndarray]
_DRAWS_AT_ONCE = 2_000_000


@dataclass(frozen=True)
class PairedSite:
    """Two methods' scores on the same cases of one site.

    ``method`` and ``baseline`` are [seeds, cases, structures], and may differ in their number of
    seeds. NaN marks an undefined score. ``patients`` names the patient of each case.

    A score that only one method has is dropped, unless ``own_means`` is on: then each side is
    averaged over all that it has. Dice needs that, since a false alarm scores 0 where a rightly
    empty prediction has no score.
    """

    method: np.ndarray
    baseline: np.ndarray
    patients: Sequence[str]
    own_means: bool = False


@dataclass(frozen=True)
class Difference:
    """Method minus baseline, averaged over seeds, cases, structures and sites in that order.

    Attributes:
        over_patients: the interval for these trained models on other patients of these sites.
            None when a site has a single patient.
        over_patients_and_seeds: the interval if the models were also trained again. None unless
            both methods have two or more seeds at every site.
    """

    estimate: float
    over_patients: Interval | None
    over_patients_and_seeds: Interval | None


def paired_difference(
    sites: Sequence[PairedSite], *, confidence: float = 0.95, resamples: int = 2000, seed: int = 0
) -> Difference | None:
    """Compare two methods, or return None if at some site no case is scored by both.

    Patients are resampled whole and within their site. The interval is the estimate plus and
    minus Student's t times the bootstrap's standard error, since percentile intervals are too
    narrow for the ten or so patients that a site often has.
    """
    rng = np.random.default_rng(seed)
    estimates = []
    # Each part is a variance and its degrees of freedom.
    patient_parts: list[tuple[float, float]] = []
    seed_parts: list[tuple[float, float]] = []
    for site in sites:
        columns, combine = _contrast(site)
        estimates.append(float(combine(defined_mean(columns, 0))))
        if np.isnan(estimates[-1]):
            return None
        patient_parts.append(_patient_variance(columns, combine, site.patients, resamples, rng))
        counted = True if site.own_means else ~np.isnan(columns)
        for scores in (site.method, site.baseline):
            seed_parts.append(_seed_variance(np.where(counted, scores, np.nan)))
    estimate = float(np.mean(estimates))
    return Difference(
        estimate,
        _interval(estimate, patient_parts, len(sites), confidence),
        _interval(estimate, patient_parts + seed_parts, len(sites), confidence),
    )


def _contrast(site: PairedSite) -> tuple[np.ndarray, Combine]:
    """Values [cases, columns], and what makes the site's difference of the columns' means."""
    if not site.own_means:
        differences = defined_mean(site.method, 0) - defined_mean(site.baseline, 0)
        return differences, lambda means: defined_mean(means, -1)
    runs, first = np.concatenate([site.method, site.baseline]), len(site.method)

    def combine(means: np.ndarray) -> np.ndarray:
        by_run = defined_mean(means.reshape(*means.shape[:-1], len(runs), -1), -1)
        return defined_mean(by_run[..., :first], -1) - defined_mean(by_run[..., first:], -1)

    return np.concatenate(list(runs), axis=1), combine


def defined_mean(values: np.ndarray, axis: int) -> np.ndarray:
    """np.nanmean without its warning where nothing is defined."""
    with np.errstate(invalid="ignore"):
        return np.nansum(values, axis) / (~np.isnan(values)).sum(axis)


def _site_mean(scores: np.ndarray) -> np.ndarray:
    return defined_mean(defined_mean(scores, -2), -1)


def _patient_variance(
    columns: np.ndarray,
    combine: Combine,
    patients: Sequence[str],
    resamples: int,
    rng: np.random.Generator,
) -> tuple[float, float]:
    scored = ~np.isnan(columns).all(axis=1)
    columns = columns[scored]
    names, owner = np.unique(np.asarray(patients)[scored], return_inverse=True)
    count = len(names)
    if count < 2:
        return 0.0, 0
    sums, cases = np.zeros((2, count, columns.shape[1]))
    np.add.at(sums, owner, np.nan_to_num(columns))
    np.add.at(cases, owner, ~np.isnan(columns))
    # A patient with many cases pulls the mean towards their own, and so seems to deviate less than
    # they do. This is Bell and McCaffrey's correction; it changes nothing if all have equally many.
    expected = cases * np.nan_to_num(defined_mean(columns, 0))
    others_share = 1 - cases / cases.sum(axis=0).clip(1)
    sums = expected + (sums - expected) * np.sqrt((1 - 1 / count) / others_share.clip(1e-9))

    # What rests on one patient has no fallback: that it comes and goes is all that shows its luck.
    patients_with = np.count_nonzero(cases, axis=0)
    fallback = np.where(patients_with > 1, defined_mean(columns, 0), np.nan)
    means = []
    step = max(1, _DRAWS_AT_ONCE // count)
    for done in range(0, resamples, step):
        rows = min(step, resamples - done)
        # Drawing n - 1 of n patients makes the bootstrap's variance of a mean unbiased.
        drawn = rng.integers(count, size=(rows, count - 1)) + count * np.arange(rows)[:, None]
        weights = np.bincount(drawn.ravel(), minlength=rows * count).reshape(rows, count)
        with np.errstate(invalid="ignore"):
            drawn_means = (weights @ sums) / (weights @ cases)
        # A draw that misses a structure's few patients must still average over that structure.
        means.append(combine(np.where(np.isnan(drawn_means), fallback, drawn_means)))
    # Each structure counts equally in the mean, so one that few patients have adds most variance.
    counts = patients_with[patients_with > 0]
    degrees = 1 / np.average(1 / (counts - 1).clip(1), weights=1 / counts)
    return float(np.nanvar(np.concatenate(means), ddof=1)), float(degrees)


def _seed_variance(scores: np.ndarray) -> tuple[float, int]:
    means = _site_mean(scores)
    means = means[~np.isnan(means)]
    if len(means) < 2:
        return 0.0, 0
    return float(means.var(ddof=1) / len(means)), len(means) - 1


def _interval(
    estimate: float, parts: Sequence[tuple[float, float]], sites: int, confidence: float
) -> Interval | None:
    variances, degrees = np.array(parts).T
    if degrees.min() < 1:
        return None
    total = variances.sum()
    if total == 0:
        return estimate, estimate
    # Welch and Satterthwaite's degrees of freedom for a sum of variances.
    pooled_degrees = 1 / np.sum((variances / total) ** 2 / degrees)
    half = float(special.stdtrit(pooled_degrees, (1 + confidence) / 2) * np.sqrt(total) / sites)
    return estimate - half, estimate + half
