import copy
import itertools

import pytest
import torch
from torch.nn import functional as F
from torch.nn.utils import parameters_to_vector

from tests.core.toy import ToyRun, toy_batch

BATCH = toy_batch()


def pixels(network, inputs=BATCH.inputs):
    """Each sample's embeddings, and their classes."""
    return network.encoder(inputs).flatten(2).mT, BATCH.labels.flatten(1)


def cos(a, b):
    return F.cosine_similarity(a, b, dim=-1)


def hinge(z, label, prototypes):
    others = [cos(z, p) for c, p in enumerate(prototypes) if c != label]
    return 1 - cos(z, prototypes[label]) + max(0, *others)


def divergence(first, second):
    p, q = (torch.stack(logits).softmax(0) for logits in (first, second))
    return ((p * (p / q).log()).sum() + (q * (q / p).log()).sum()) / 2


def mean(values):
    values = list(values)
    return sum(values) / len(values)


def by_class(cost, points, labels):
    points, labels = points.flatten(0, 1), labels.flatten()
    return mean(mean(cost(z, c) for z in points[labels == c]) for c in labels.unique().tolist())


def projected_by_loops(embeddings, labels, maps, prototypes):
    z = F.normalize(embeddings @ maps, dim=-1)
    sets = [[z[s][labels[s] == c].mean(0) for c in range(3)] for s in (slice(2), slice(2, 4))]

    def disagreement(point, _label):
        logits = [[cos(point, p) / 0.1 for p in own] for own in (*sets, prototypes)]
        return mean(divergence(a, b) for a, b in itertools.combinations(logits, 2))

    sample = by_class(lambda point, c: hinge(point, c, prototypes), z, labels)
    return sample, by_class(disagreement, z[4:], labels[4:])


def gradient(loss, parameters):
    return parameters_to_vector(torch.autograd.grad(loss, parameters, retain_graph=True))


@pytest.mark.parametrize("second_order", [False, True])
def test_the_default_is_the_task_loss_on_all_and_alignment_after_an_inner_step(second_order):
    settings = dict(inner_lr=0.5, inner_clip=None, second_order=second_order, alter=0)
    run = ToyRun([dict(type="ETTA", **settings)])
    own = list(run.methods.parameters())
    embeddings, labels = pixels(run.network)
    z = F.normalize(embeddings[:4] @ own[0][0], dim=-1)
    inner = by_class(lambda point, c: hinge(point, c, own[1][0]), z, labels[:4])
    steps = torch.autograd.grad(inner, own, retain_graph=True, create_graph=second_order)
    fast = [(parameter - 0.5 * step)[0] for parameter, step in zip(own, steps, strict=True)]
    sample, prototype = projected_by_loops(embeddings, labels, *fast)
    expected = {
        "task": F.cross_entropy(run.network(BATCH.inputs), BATCH.labels),
        "sample_alignment": 0.1 * sample,
        "prototype_alignment": 0.05 * prototype,
    }
    terms = run.terms(BATCH)
    torch.testing.assert_close(terms, expected)
    trained = [*run.network.parameters(), *own]
    torch.testing.assert_close(*(gradient(sum(t.values()), trained) for t in (terms, expected)))


@pytest.mark.parametrize(("alteration", "share"), [("colour", 0), ("grey", 0.5), ("contrast", 0.5)])
def test_the_meta_test_and_a_share_of_the_meta_train_are_altered_in_one_pass(alteration, share):
    run, seen = ToyRun([dict(type="ETTA", alteration=alteration, alter=1)]), []
    run.network.register_forward_pre_hook(lambda _module, given: seen.append(given[0]))
    for _ in range(50):
        run.terms(BATCH)
    assert len(seen) == 50
    altered = (torch.stack(seen) != BATCH.inputs).flatten(2).any(2).double()
    assert altered[:, 4:].all()
    assert altered[:, :4].mean() == pytest.approx(share, rel=0.25)


@pytest.mark.parametrize(
    ("spec", "weight"),
    [
        (dict(type="MLDG"), 1),
        (dict(type="ETTA", alter=0, sample_weight=0, prototype_weight=0), 1),
        (dict(type="ETTA", alter=0, meta_test_weight=0.3), 0.3),
        (dict(type="ETTA", alter=0, adapt="all"), 2 / 4),
    ],
)
def test_the_meta_test_loss_is_the_task_loss_of_the_adapted_network(spec, weight):
    run = ToyRun([dict(spec, inner_lr=0.1, inner_clip=None)])
    terms, fast = run.terms(BATCH), copy.deepcopy(run.network)
    task = F.cross_entropy(fast(BATCH.inputs[:4]), BATCH.labels[:4])
    task.backward()
    torch.optim.SGD(fast.parameters(), 0.1).step()
    adapted = F.cross_entropy(fast(BATCH.inputs[4:]), BATCH.labels[4:])
    torch.testing.assert_close((terms["task"], terms["meta_test"]), (task, weight * adapted))


def test_the_authors_form_takes_two_optimisers_through_a_cosine_classifier():
    run = ToyRun([dict(type="ETTA", form="authors", inner_lr=0.01, meta_lr=0.02)])
    twin = copy.deepcopy(run.network)
    weights, (embeddings, labels) = twin.head.weight.flatten(1), pixels(twin)
    z = F.normalize(embeddings, dim=-1)
    sites = slice(2), slice(2, 4)
    logits = z @ F.normalize(weights).T / 0.05
    losses = [F.cross_entropy(logits[s].flatten(0, 1), labels[s].flatten()) for s in sites]
    (inner,) = torch.autograd.grad(sum(losses), weights, retain_graph=True)
    assert inner.norm() > 2
    general = F.normalize(weights - 0.01 * inner * 2 / inner.norm())
    sample = mean(map(hinge, z.flatten(0, 1), labels.flatten(), itertools.repeat(general)))
    prototype = mean(
        divergence(
            [point @ z[s][labels[s] == c].mean(0) / 0.1 for c in range(3)],
            [*(general @ point / 0.1)],
        )
        for s in sites
        for point in z[4:].flatten(0, 1)
    )
    trained = [*twin.encoder.parameters(), twin.head.weight]
    task_steps = torch.autograd.grad(mean(losses), trained, retain_graph=True)
    meta_steps = torch.autograd.grad(sample + 6 * prototype, trained)
    moved = []
    for parameter, task, meta in zip(trained, task_steps, meta_steps, strict=True):
        clipped = meta * min(1, 2 / meta.norm())
        # Adam's first step is the sign of the gradient.
        moved.append(parameter - 0.1 * task - 0.02 * clipped / (clipped.abs() + 1e-8))

    run.step(BATCH)
    torch.testing.assert_close(list(run.network.encoder.parameters()), moved[:-1])
    torch.testing.assert_close(run.network.head.weight, F.normalize(moved[-1]))
    nearest = cos(pixels(run.network)[0].unsqueeze(2), moved[-1].flatten(1)).argmax(2)
    assert torch.equal(run.network(BATCH.inputs).argmax(1).flatten(1), nearest)


def test_the_authors_held_out_share_is_one_of_five():
    tasks = ToyRun([dict(type="ETTA", form="authors")]).methods.batches(3, 30)
    episodes = (tasks.episode(0, number) for number in range(200))
    assert {episode.sites.count(episode.held_out) for episode in episodes} == {0, 3, 5, 7, 10}
