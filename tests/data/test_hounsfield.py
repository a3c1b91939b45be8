"""Which values are CT in Hounsfield units, and which sets of cases share a window."""

import numpy as np
import pytest

from dfq_mm.data.hounsfield import fit_window, share_hounsfield, units_of


def values(*tissues, count=20_000, seed=0):
    """Each tissue is its share, its mean and its deviation."""
    rng = np.random.default_rng(seed)
    parts = [rng.normal(mean, noise, round(share * count)) for share, mean, noise in tissues]
    return rng.permutation(np.concatenate(parts))


BODY = [(0.2, -100, 20), (0.3, 45, 20), (0.03, 500, 200)]
SCANS = {
    "abdomen": ("hounsfield", [(0.5, -1000, 15), *BODY]),
    "padded": ("hounsfield", [(0.21, -3024, 0), (0.3, -1000, 15), *BODY]),
    "noisy with metal": ("hounsfield", [(0.5, -1000, 90), *BODY, (0.01, 3000, 3000)]),
    "water phantom": ("hounsfield", [(0.5, -1000, 5), (0.5, 0, 5)]),
    "crop of a lung": ("hounsfield", [(0.85, -840, 70), (0.1, -400, 200), (0.05, 20, 50)]),
    "crop with a bubble": ("hounsfield", [(0.001, -990, 10), *BODY]),
    "crop": ("airless", BODY),
    "no intercept": ("other", [(0.5, 24, 15), (0.2, 924, 20), (0.3, 1069, 20)]),
    "padded with no intercept": ("other", [(0.2, -2000, 0), (0.3, 24, 15), (0.5, 1050, 60)]),
    "intercept twice": ("other", [(0.5, -2024, 15), (0.5, -1000, 60)]),
    "MRI": ("other", [(0.5, 20, 5), (0.5, 600, 150)]),
    "standardised MRI": ("other", [(1, 0, 1)]),
    "subtraction": ("other", [(0.9, 0, 50), (0.002, -1000, 10), (0.05, 600, 50)]),
    "subtraction with washout": ("other", [(0.9, 0, 50), (0.04, -950, 30), (0.05, 600, 50)]),
    "loud subtraction": ("other", [(0.9, 0, 900), (0.1, 5000, 900)]),
}


@pytest.mark.parametrize("name", SCANS)
def test_units_are_told_from_the_values(name):
    units, tissues = SCANS[name]
    for seed, count in enumerate((3000, 20_000, 200_000)):
        assert units_of(values(*tissues, count=count, seed=seed)) == units


@pytest.mark.parametrize(
    ("tissues", "moved"),
    [
        (SCANS["abdomen"][1], 0),
        (SCANS["no intercept"][1], 1024),
        (SCANS["padded with no intercept"][1], 1024),
        (SCANS["intercept twice"][1], -1024),
        ([(0.4, 924, 20), (0.6, 1069, 20)], 1024),
        ([(1, -840, 70)], 0),
        ([(0.3, 30, 20), (0.3, 400, 150), (0.4, 1100, 300)], 0),
    ],
    ids=["abdomen", "no intercept", "padded", "twice", "crop", "only lung", "crop of a bone"],
)
def test_a_window_is_moved_only_for_a_wrong_intercept(tissues, moved):
    assert fit_window((-100, 1500), values(*tissues)) == (moved - 100, moved + 1500)


def test_a_window_is_shared_despite_a_slip_but_not_with_a_site_in_other_units():
    ct = [(site, "hounsfield") for site in "AB" * 8]
    assert share_hounsfield([*ct, ("A", "other"), ("B", "other")])
    assert share_hounsfield([*ct, *[("C", "airless")] * 8])
    assert not share_hounsfield([*ct, ("C", "other")])
    assert not share_hounsfield([*ct, *[("A", "other"), ("B", "other")] * 3])
    assert not share_hounsfield([("A", "hounsfield"), *[("A", "airless")] * 8])
