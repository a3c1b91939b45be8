"""Run this file as a script for the coverage table of docs/studies.md."""

import numpy as np
import pytest
from scipy import special, stats

from dfq_mm.metrics.statistics import PairedSite, paired_difference

SCENARIOS = {
    "one site of 8 patients": dict(patients=[8]),
    "six sites of 8 to 30 patients": dict(patients=[30, 30, 19, 13, 12, 8]),
    "four sites of 20 patients, 1 to 8 cases each": dict(patients=[20] * 4, most_cases=8),
    "three seeds, alike": dict(patients=[20] * 4, seeds=3),
    "three seeds that differ": dict(patients=[20] * 4, seeds=3, run_spread=0.25),
}


def simulate(rng, patients, most_cases=1, seeds=1, run_spread=0.0, advantage=0.0):
    """Skewed Dice-like scores. Each method has its own luck with each patient and each run."""
    sites = []
    for count in patients:
        owner = np.repeat(np.arange(count), rng.integers(1, most_cases + 1, count))
        difficulty = rng.normal(1.8, 0.7, (len(owner), 2))
        method, baseline = (
            special.expit(
                difficulty
                + shift
                + rng.normal(0, 0.4, (count, 1))[owner]
                + rng.normal(0, run_spread, (seeds, 1, 1))
                + rng.normal(0, 0.25, (seeds, len(owner), 2))
            )
            for shift in (advantage, 0)
        )
        sites.append(PairedSite(method, baseline, [str(patient) for patient in owner]))
    return sites


def coverage(trials, interval="over_patients", resamples=200, by_case=False, **scenario):
    rng = np.random.default_rng(0)
    covered = 0
    for trial in range(trials):
        sites = simulate(rng, **scenario)
        if by_case:
            sites = [PairedSite(s.method, s.baseline, range(len(s.patients))) for s in sites]
        low, high = getattr(paired_difference(sites, resamples=resamples, seed=trial), interval)
        covered += low <= 0 <= high
    return covered / trials


@pytest.mark.parametrize("name", list(SCENARIOS)[:4])
def test_interval_covers_zero_95_times_in_100(name):
    assert 0.925 <= coverage(600, **SCENARIOS[name]) <= 0.975


def test_resampling_cases_instead_of_patients_would_be_overconfident():
    assert coverage(150, by_case=True, patients=[20] * 4, most_cases=8) < 0.8


def test_only_the_interval_with_seeds_survives_luck_in_training():
    scenario = SCENARIOS["three seeds that differ"]
    assert coverage(150, **scenario) < 0.85
    assert 0.925 <= coverage(400, "over_patients_and_seeds", **scenario) <= 0.98


def test_a_real_advantage_is_found():
    assert coverage(50, patients=[20] * 4, advantage=0.4) < 0.05


def test_one_site_agrees_with_the_paired_t_test():
    method, baseline = np.random.default_rng(1).normal(size=(2, 1, 12, 1))
    found = paired_difference([PairedSite(method, baseline, list("abcdefghijkl"))], resamples=40000)
    expected = stats.ttest_rel(method.ravel(), baseline.ravel()).confidence_interval()
    assert found.over_patients == pytest.approx(tuple(expected), abs=0.01)
    assert found.over_patients_and_seeds is None


def test_sites_and_structures_count_equally_and_undefined_pairs_drop_out():
    small = np.array([[[1.0, 3.0], [1.0, np.nan]]])
    large = np.zeros((1, 50, 2))
    sites = [PairedSite(small, 0 * small, ["a", "b"]), PairedSite(large, large, range(50))]
    assert paired_difference(sites).estimate == 1.0


def test_too_little_to_compare():
    ones = np.ones((1, 3, 1))
    single_patient = paired_difference([PairedSite(ones, 0 * ones, ["a"] * 3)])
    assert (single_patient.estimate, single_patient.over_patients) == (1.0, None)
    assert paired_difference([PairedSite(ones * np.nan, ones, list("abc"))]) is None


def test_own_means_change_nothing_where_both_methods_score_every_case():
    rng = np.random.default_rng(0)
    site = rng.random((2, 9, 3)), rng.random((3, 9, 3)), list("aaabbcdef")
    common, own = (paired_difference([PairedSite(*site, flag)]) for flag in (False, True))
    assert own.over_patients == pytest.approx(common.over_patients)
    assert own.over_patients_and_seeds == pytest.approx(common.over_patients_and_seeds)


@pytest.mark.parametrize("with_lesion", [2, 4])
def test_a_structure_that_few_patients_have_is_averaged_alike_in_the_interval(with_lesion):
    rng, covered = np.random.default_rng(0), 0
    for trial in range(300):
        scores = rng.normal((0.9, 0.4), (0.02, 0.1), (2, 1, 20, 2))
        scores[:, :, with_lesion:, 1] = np.nan
        level, ahead = (
            paired_difference([PairedSite(ours, scores[1], range(20))], resamples=200, seed=trial)
            for ours in (scores[0], scores[0] + (0, 0.4))
        )
        assert np.subtract(ahead.over_patients, 0.2) == pytest.approx(level.over_patients)
        covered += level.over_patients[0] <= 0 <= level.over_patients[1]
    assert 0.91 < covered / 300 < 0.99


if __name__ == "__main__":
    for name, scenario in SCENARIOS.items():
        intervals = ["over_patients", "over_patients_and_seeds"][: 1 + ("seeds" in scenario)]
        print(name, [coverage(2000, interval, 2000, **scenario) for interval in intervals])
