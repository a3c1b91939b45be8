import itertools

import numpy as np
import pytest

from dfq_mm.data.checks import check_cases
from dfq_mm.data.errors import InputError
from dfq_mm.data.layouts import load_cases
from dfq_mm.data.synthetic import images, is_synthetic, make_sites
from dfq_mm.metrics import score_case


@pytest.mark.parametrize("kind", ["fundus", "ct", "histology"])
def test_sites_load_pass_the_checks_and_repeat(tmp_path, kind):
    first, again, other = (
        load_cases(make_sites(kind, tmp_path / name, cases_per_site=2, size=32, seed=seed))
        for name, seed in (("first", 0), ("again", 0), ("other", 1))
    )
    assert (len(first.sites), len(first.cases)) == (4, 8)
    assert not check_cases(first).errors
    assert first.fingerprint() == again.fingerprint() != other.fingerprint()
    assert is_synthetic(first.root)


def test_fundus_sites_differ_and_a_mean_mask_does_badly():
    rng = np.random.default_rng(0)
    sites = [[images.fundus(site, 48, rng) for _ in range(12)] for site in range(4)]
    colours = [np.mean([image for image, _ in site], axis=(0, 1, 2)) for site in sites]
    assert min(np.abs(a - b).max() for a, b in itertools.combinations(colours, 2)) > 15
    discs = np.array([classes > 0 for site in sites for _, classes in site])
    assert np.mean([score_case(discs.mean(axis=0) > 0.5, disc)["dice"] for disc in discs]) < 0.7


def test_the_shifted_sites_differ_in_spacing_and_field_of_view():
    usual, unseen = (
        images.fundus(site, 128, np.random.default_rng(0), shifted=True)[1] > 0 for site in (0, 3)
    )
    assert usual.sum() / unseen.sum() == pytest.approx(2**2, rel=0.05)
    assert usual.mean() / unseen.mean() == pytest.approx(1.5**2, rel=0.05)


def test_replaces_its_own_files_and_no_others(tmp_path):
    make_sites("histology", tmp_path, cases_per_site=4, size=16)
    (tmp_path / "Site1" / "notes.txt").write_text("mine")
    make_sites("histology", tmp_path, cases_per_site=2, size=16)
    assert len(load_cases(tmp_path).cases) == 8
    with pytest.raises(InputError, match="already holds"):
        make_sites("fundus", tmp_path / "Site1")
    assert (tmp_path / "Site1" / "notes.txt").read_text() == "mine"
