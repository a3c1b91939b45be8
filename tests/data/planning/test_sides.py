"""The rule for sides, on positions in three axes."""

import numpy as np
import pytest

from dfq_mm.data.case_facts.positions import Position
from dfq_mm.data.planning.sides import find_sides, sided_axes


def at(x, spread=0.04):
    return Position((0.0, 0.0, x), (spread,) * 3)


def test_a_position_is_the_mean_and_deviation_of_the_voxels():
    place = Position.of_voxels(np.argwhere(np.ones((10, 4))) + np.array([0, 12]), (10, 16))
    assert place.centre == pytest.approx((0, 0.375))
    assert place.spread == pytest.approx(np.array([1, 0.25]) / 12**0.5)


@pytest.mark.parametrize("swapped", [0, 1, 2, 5, 8])
def test_twin_organs_have_sides_however_many_are_swapped(swapped):
    cases = [{1: at(x), 2: at(-x)} for x in [0.2] * (16 - swapped) + [-0.2] * swapped]
    assert sided_axes(cases) == {-1}
    assert {index for side in find_sides(cases) for index in side.odd} == {*range(16 - swapped, 16)}


@pytest.mark.parametrize(("usual", "odd"), [(2, 1), (3, 2), (4, 2), (14, 2), (11, 5)])
def test_one_labelled_organ_keeps_its_side_against_a_minority(usual, odd):
    assert sided_axes([{1: at(0.2)}] * usual + [{1: at(-0.2)}] * odd) == {-1}


def test_sites_that_contradict_each_other_do_not_hide_a_side():
    cases = [{1: at(0.2)}, {1: at(-0.2)}] * 4
    assert sided_axes(cases, list("AB" * 4)) == {-1}
    assert sided_axes(cases, list("AABB" * 2)) == set()


def test_a_small_organ_beside_the_middle_has_a_side():
    assert sided_axes([{1: at(0.03, spread=0.005)}] * 8) == {-1}


def test_lesions_anywhere_in_a_central_organ_have_no_side():
    places = np.random.default_rng(0).uniform(-0.3, 0.3, 60)
    cases = [{1: at(x / 20, spread=0.2), 2: at(x)} for x in places]
    assert sided_axes([*cases, {1: at(0.3, spread=0.2)}]) == set()
