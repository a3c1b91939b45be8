"""Intervals from few cases, against closed forms and by resampling simulated sites."""

import numpy as np
import pytest
from scipy import stats

from dfq_mm.metrics import few_cases
from dfq_mm.metrics.change import measured_change
from dfq_mm.metrics.few_cases import change_interval, site_mean
from dfq_mm.metrics.findings import MULTI_LABEL, finding_row
from dfq_mm.metrics.results import CaseScore


def each_alone(count):
    return [str(number) for number in range(count)]


def simulated_site(rng, count, failures, confidence):
    """Dice near 0.9, but for some failures near 0; and a confidence that is too high."""
    failed = rng.uniform(size=count) < failures
    dice = np.where(failed, rng.beta(1, 6, count), rng.beta(25, 3, count))
    noise = rng.uniform(size=count)
    told = {"good": 0.15 + 0.8 * dice + 0.05 * noise, "useless": noise, "wrong": 1 - dice / 2}
    return dice, told[confidence]


def audits(count, failures, confidence, repeats=200):
    """The true mean, and each sample's scores and estimate."""
    rng = np.random.default_rng(0)
    truth = simulated_site(rng, 200_000, failures, confidence)[0].mean()
    sites = (simulated_site(rng, 100, failures, confidence) for _ in range(repeats))
    return truth, [
        (y[:count], site_mean(y[:count, None], each_alone(count), f[:count], f[count:]))
        for y, f in sites
    ]


@pytest.fixture
def _few_draws(monkeypatch):
    monkeypatch.setattr(few_cases, "_DRAWS", 1000)


@pytest.mark.usefixtures("_few_draws")
@pytest.mark.parametrize("count", [5, 10])
@pytest.mark.parametrize(
    ("failures", "confidence"), [(0.15, "good"), (0.3, "good"), (0.15, "useless"), (0.3, "wrong")]
)
def test_the_interval_holds_the_mean_of_a_site_with_failures(count, failures, confidence):
    truth, results = audits(count, failures, confidence)
    assert np.mean([e.low <= truth <= e.high for _, e in results]) >= 0.93
    assert all(0 <= e.low <= e.mean <= e.high <= 1 for _, e in results)
    if failures == 0.15:
        halves = [stats.t.ppf(0.975, count - 1) * stats.sem(y) for y, _ in results]
        assert np.mean(np.abs([y.mean() - truth for y, _ in results]) <= halves) < 0.9


@pytest.mark.usefixtures("_few_draws")
def test_a_good_confidence_brings_the_mean_nearer_and_narrows_the_interval():
    errors, widths = {}, {}
    for confidence in ("good", "useless"):
        truth, results = audits(10, 0.3, confidence, 60)
        errors[confidence] = np.mean([abs(e.mean - truth) for _, e in results])
        widths[confidence] = np.mean([e.high - e.low for _, e in results])
    assert errors["good"] < 0.6 * errors["useless"]
    assert widths["good"] < 0.8 * widths["useless"]


def test_the_mean_is_that_of_ppi_plus_plus():
    rng = np.random.default_rng(0)
    f, others = rng.uniform(size=10), rng.uniform(0.2, 1, 40)
    y = 0.2 + 0.6 * f + rng.normal(0, 0.05, 10)
    weight = np.cov(y, f)[0, 1] / ((1 + 10 / 40) * f.var(ddof=1))
    expected = y.mean() + weight * (others.mean() - f.mean())
    assert site_mean(y[:, None], each_alone(10), f, others).mean == pytest.approx(expected)


def test_right_and_wrong_give_the_quantiles_of_a_beta_distribution():
    correct = np.array([[1.0]] * 16 + [[0.0]] * 4)
    found = site_mean(correct, each_alone(20), np.ones(20), np.ones(50))
    expected = stats.beta.ppf([0.025, 0.975], [16, 16.5], [4.5, 4])
    assert (found.low, found.high) == pytest.approx(expected, abs=0.015)


def test_more_cases_of_the_same_patients_add_no_certainty():
    scores, patients = np.array([[0.9], [0.5], [0.8], [0.7], [0.85]]), each_alone(5)
    once = site_mean(scores, patients, np.ones(5), np.ones(0))
    often = site_mean(np.tile(scores, (8, 1)), patients * 8, np.ones(40), np.ones(0))
    assert (often.low, often.high) == pytest.approx((once.low, once.high), abs=0.02)


def test_each_structure_counts_alike_however_few_cases_have_it():
    scores = np.array([[0.9, np.nan], [0.9, 0.3], [0.9, np.nan], [np.nan, np.nan], [0.9, 0.5]])
    assert site_mean(scores, each_alone(5), np.ones(5), np.ones(9)).mean == pytest.approx(0.65)


@pytest.mark.usefixtures("_few_draws")
@pytest.mark.parametrize("count", [3, 10])
def test_a_changes_interval_holds_a_gain_that_few_cases_have(count):
    rng, held = np.random.default_rng(0), []
    for _ in range(200):
        gains = 0.3 * (rng.uniform(size=(count, 1)) < 0.15) + rng.normal(0, 0.01, (count, 1))
        low, high = change_interval(0 * gains + 0.6, 0.6 + gains, each_alone(count), 0.2)
        held.append(low <= 0.3 * 0.15 <= high)
    assert np.mean(held) >= 0.93


def dice_rows(values, patient=""):
    return [CaseScore("A", str(n), "liver", {"dice": d}, patient) for n, d in enumerate(values)]


@pytest.mark.parametrize(
    ("before", "after", "verdict"),
    [
        ([0.83, 0.84, 0.82], [0.84, 0.85, 0.83], "too few cases to tell"),
        ([0.3, 0.4, 0.2], [0.8, 0.85, 0.75], "better"),
        ([0.8, 0.85] * 10, [0.7, 0.76] * 10, "worse"),
        ([0.8, 0.7, 0.0, np.nan], [0.8, 0.7, np.nan, np.nan], "too few cases to tell"),
    ],
)
def test_a_change_in_dice_gets_a_verdict(before, after, verdict):
    change = measured_change(dice_rows(before), dice_rows(after), "segmentation")
    assert change["mean"] == pytest.approx(np.nanmean(after) - np.nanmean(before))
    assert change["interval"][0] < change["mean"] < change["interval"][1]
    assert change["verdict"] == verdict


def test_one_patient_gives_no_interval_and_no_score_no_change():
    before, after = dice_rows([0.1] * 9, "P"), dice_rows([0.9] * 9, "P")
    change = measured_change(before, after, "segmentation")
    assert (change["interval"], change["verdict"]) == (None, "too few cases to tell")
    assert measured_change(before, [], "segmentation") is None


@pytest.mark.parametrize(("count", "verdict"), [(4, "too few cases to tell"), (40, "better")])
@pytest.mark.parametrize("task", ["classification", MULTI_LABEL])
def test_a_classifiers_change_needs_enough_cases(task, count, verdict):
    def rows(probabilities):
        for n in range(count):
            truth, p = n % 2, probabilities[n % 4]
            scores = {"correct": float((p > 0.5) == truth), "p_0": 1 - p, "p_1": p}
            named = ("mass", finding_row(truth, p)) if task == MULTI_LABEL else (str(truth), scores)
            yield CaseScore("A", str(n), *named)

    change = measured_change([*rows([0.1, 0.2, 0.9, 0.8])], [*rows([0.1, 0.9, 0.2, 0.8])], task)
    assert (change["mean"], change["verdict"]) == (0.5, verdict)
