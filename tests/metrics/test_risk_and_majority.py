import itertools

import numpy as np
import pytest

from dfq_mm.data.labels import FUNDUS, IGNORE
from dfq_mm.metrics.majority import count_votes, majority_mask, stretched
from dfq_mm.metrics.risk import beats_chance, risk_coverage


def test_curves_are_the_means_over_every_order_that_each_rule_allows():
    risks, confidences = [0.3, 0.0, 0.9, 0.2, 0.6], [0.9, 0.5, 0.5, 0.7, 0.5]
    orders = list(itertools.permutations(range(5)))
    curves = np.array([[np.mean([risks[i] for i in o[:n]]) for n in range(1, 6)] for o in orders])
    allowed = [[confidences[i] for i in o] == sorted(confidences, reverse=True) for o in orders]
    found = risk_coverage(risks, confidences)
    np.testing.assert_allclose(found.confidence, curves[allowed].mean(axis=0))
    np.testing.assert_allclose(found.random, curves.mean(axis=0))
    np.testing.assert_allclose(found.perfect, curves.min(axis=0))
    assert np.mean(curves.mean(axis=1) < found.chance) == pytest.approx(0.05, abs=0.02)


def test_a_random_confidence_seldom_beats_chance_and_a_noisy_true_one_does():
    rng = np.random.default_rng(0)
    risks, noises = rng.beta(1, 6, 40), rng.normal(0, 0.1, (100, 40))
    random, true = (
        np.mean([beats_chance([risk_coverage(risks, noise - share * risks)]) for noise in noises])
        for share in (0, 1)
    )
    assert 0 < random < 0.12 < 0.9 < true
    assert not beats_chance([risk_coverage(risks, np.ones(40))])
    one_error = np.arange(200) == 0
    assert beats_chance([risk_coverage(one_error, np.arange(200))])


@pytest.mark.parametrize("shape", [(4, 8), (3, 4, 8)])
def test_each_structure_is_its_own_majority_whatever_the_masks_sizes(shape):
    masks = np.random.default_rng(0).choice([0, 1, 2, IGNORE], (7, *shape)).astype(np.uint8)
    sized = [np.kron(mask, np.ones((1 + n % 3,) * len(shape), int)) for n, mask in enumerate(masks)]
    found = stretched(majority_mask(count_votes(sized, 3), FUNDUS.structures), shape)
    for place in np.ndindex(shape):
        cast = [mask[place] for mask in masks if mask[place] != IGNORE]
        for members in FUNDUS.structures.values():
            assert (found[place] in members) == (sum(v in members for v in cast) > len(cast) / 2)
