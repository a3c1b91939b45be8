import itertools

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cosine as cosine_distance
from scipy.special import softmax
from scipy.stats import entropy

from dfq_mm.core import EpisodeShape, prototype_alignment_loss, sample_alignment_loss
from dfq_mm.core.episodes.embeddings import Embedded, alignment_losses

SHAPE = EpisodeShape(train_sites=2, samples_per_site=2, meta_test_size=3)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def cos(a, b):
    return 1 - cosine_distance(a, b)


def equation_4(embeddings, labels, prototypes):
    return np.mean(
        [
            1 - cos(x, prototypes[y]) + sum(cos(x, p) for d, p in enumerate(prototypes) if d != y)
            for x, y in zip(embeddings, labels, strict=True)
            if 0 <= y < len(prototypes)
        ]
    )


def equation_5(queries, sets, temperature=0.1):
    """Each set is a dict from class to prototype."""
    costs = []
    for a, b in itertools.combinations(sets, 2):
        shared = sorted(a.keys() & b.keys())
        for x in queries if len(shared) > 1 else []:
            p, q = (softmax([cos(x, s[c]) / temperature for c in shared]) for s in (a, b))
            costs.append((entropy(p, q) + entropy(q, p)) / 2)
    return np.mean(costs)


def episode_by_loops(embeddings, labels, prototypes):
    pixels = [sample.reshape(len(sample), -1).T for sample in embeddings.numpy()]
    classes = [sample.reshape(-1) for sample in labels.numpy()]
    sets = [dict(enumerate(prototypes))]
    for site in (slice(0, 2), slice(2, 4)):
        x, y = np.concatenate(pixels[site]), np.concatenate(classes[site])
        sets.append({c: x[y == c].mean(0) for c in range(len(prototypes)) if (y == c).any()})
    queries = np.concatenate(pixels[4:])[np.concatenate(classes[4:]) != 255]
    sample = equation_4(np.concatenate(pixels), np.concatenate(classes), prototypes)
    return sample, equation_5(queries, sets)


def test_sample_alignment_equals_equation_4():
    x, y, w = torch.randn(9, 4).double(), torch.randint(3, (9,)), torch.randn(3, 4).double()
    expected = equation_4(x.numpy(), y.numpy(), w.numpy())
    assert sample_alignment_loss(x, y, w).item() == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize("temperature", [0.1, 1.0])
def test_prototype_alignment_equals_equation_5(temperature):
    x, sets = torch.randn(6, 4).double(), torch.randn(4, 3, 4).double()
    expected = equation_5(x.numpy(), [dict(enumerate(s)) for s in sets.numpy()], temperature)
    assert prototype_alignment_loss(x, sets, temperature).item() == pytest.approx(expected)


@pytest.mark.parametrize("grid", [(), (3, 4), (2, 3, 2)])
def test_an_episode_with_an_absent_class_and_ignored_labels(grid):
    x, w = torch.randn(7, 5, *grid).double(), torch.randn(3, 5).double()
    y = torch.randint(3, (7, *grid))
    y[0], y[1], y[2], y[3], y[5] = 0, 1, 1, 2, 255
    y[2:4].view(-1)[2:] = torch.randint(3, (y[2:4].numel() - 2,))
    losses = alignment_losses(Embedded(x, w), y, SHAPE)
    assert [v.item() for v in losses] == pytest.approx(episode_by_loops(x, y, w.numpy()))


def test_each_sigmoid_is_a_two_class_problem():
    x, w = torch.randn(7, 5, 3, 3).double(), torch.randn(2, 5).double()
    y = torch.randint(2, (7, 2, 3, 3))
    expected = [episode_by_loops(x, y[:, r], np.stack([-w[r], w[r]])) for r in range(2)]
    losses = alignment_losses(Embedded(x, w), y, SHAPE, sigmoid=True)
    assert [v.item() for v in losses] == pytest.approx(np.mean(expected, 0))


def test_finer_labels_are_read_at_the_embeddings_centres():
    x, w, y = torch.randn(7, 5, 2, 3).double(), torch.randn(2, 5), torch.randint(2, (7, 6, 9))
    losses = alignment_losses(Embedded(x, w), y, SHAPE)
    expected = episode_by_loops(x, y[:, 1::3, 1::3], w.double().numpy())
    assert [v.item() for v in losses] == pytest.approx(expected)


def test_drawing_pixels_approximates_all_of_them():
    y = torch.randint(2, (7, 64, 64))
    embedded = Embedded(torch.randn(7, 4, 64, 64) + y.unsqueeze(1), torch.randn(2, 4))
    full = alignment_losses(embedded, y, SHAPE)[0]
    drawn = alignment_losses(embedded, y, SHAPE, max_pixels=1024)[0]
    assert 0 < abs(full - drawn) < 0.03


@pytest.mark.parametrize("label", [0, 255])
@pytest.mark.parametrize("fill", [torch.randn, torch.zeros])
def test_degenerate_episodes_stay_finite(label, fill):
    x, w = fill(7, 5, 2, 2, requires_grad=True), torch.randn(3, 5, requires_grad=True)
    total = sum(alignment_losses(Embedded(x, w), torch.full((7, 2, 2), label), SHAPE))
    total.backward()
    assert all(value.isfinite().all() for value in (total, x.grad, w.grad))
