import itertools
import math

import pytest
import torch

from dfq_mm.core.episodes.contrastive import nt_xent_loss, semi_hard_triplet_loss

LABELS = [0, 0, 0, 1, 1, -1, -1, 2, 1, 0]


def pairs_and_negatives():
    for a, p in itertools.permutations(range(len(LABELS)), 2):
        if LABELS[a] == LABELS[p] >= 0:
            yield a, p, [n for n, label in enumerate(LABELS) if label not in (-1, LABELS[a])]


@pytest.fixture(params=range(3))
def points(request):
    return torch.randn(10, 3, generator=torch.Generator().manual_seed(request.param)).double()


def test_triplets_are_facenets_semi_hard_ones(points):
    costs = []
    for a, p, negatives in pairs_and_negatives():
        near, *others = (math.dist(points[a], points[i]) ** 2 for i in (p, *negatives))
        chosen = min((far for far in others if far > near), default=max(others))
        costs.append(max(near - chosen + 1.5, 0))
    found = semi_hard_triplet_loss(points, torch.tensor(LABELS), 1.5)
    assert found.item() == pytest.approx(sum(costs) / len(costs))


def test_nt_xent_sets_each_positive_against_all_negatives(points):
    costs = []
    for a, p, negatives in pairs_and_negatives():
        odds = (torch.cosine_similarity(points[a], points[[p, *negatives]]) / 0.2).exp()
        costs.append(-math.log(odds[0] / odds.sum()))
    found = nt_xent_loss(points, torch.tensor(LABELS), 0.2)
    assert found.item() == pytest.approx(sum(costs) / len(costs))


@pytest.mark.parametrize("loss", [semi_hard_triplet_loss, nt_xent_loss])
@pytest.mark.parametrize("labels", [[-1, -1, -1], [0, 0, 0], [0, 1, 2]])
def test_without_a_triplet_there_is_no_loss_and_no_gradient(loss, labels):
    points = torch.zeros(3, 2, requires_grad=True)
    found = loss(points, torch.tensor(labels), 1.0)
    found.backward()
    assert found == 0
    assert not points.grad.any()
