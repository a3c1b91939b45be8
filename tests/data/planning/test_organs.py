import numpy as np
import pytest

from dfq_mm.data.planning.organs import are_organs


def voxels(*variations, cases=24):
    """Each class's width is log-normal. The second site's pixels are half as wide."""
    rng = np.random.default_rng(0)
    return [
        {
            kind: round((20 * (1 + case % 2) * np.exp(rng.normal(0, variation))) ** 3)
            for kind, variation in enumerate(variations)
        }
        for case in range(cases)
    ]


@pytest.mark.parametrize(
    ("variations", "expected"),
    [([0.1], True), ([0.6], False), ([0.1, 0.6], False), ([0.1] * 8 + [0.6], True)],
)
def test_organs_are_alike_in_size_and_lesions_are_not(variations, expected):
    assert are_organs(voxels(*variations), ["A", "B"] * 12) is expected


def test_two_odd_cases_change_nothing_and_a_class_that_many_lack_is_no_organ():
    cases, sites = voxels(0.1), ["A", "B"] * 12
    assert are_organs([{0: 1}, {}, *cases[2:]], sites)
    assert not are_organs([{}] * 10 + cases[10:], sites)
    assert not are_organs([{}] * 24, sites)
