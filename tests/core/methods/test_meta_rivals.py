"""MASF, SAML, FedDG, Epi-FCR and MetaReg, against copies of the network, stepped by hand."""

import copy
import math

import numpy as np
import pytest
import torch
from scipy import special, stats
from torch.nn import functional as F

from dfq_mm.core import Batch, EpisodeShape
from dfq_mm.core.augment import Stack
from dfq_mm.core.contract.classes import edge_and_ring
from dfq_mm.core.episodes.contrastive import nt_xent_loss, semi_hard_triplet_loss
from dfq_mm.core.methods.masf import class_relation_loss
from dfq_mm.core.methods.saml import compactness
from tests.core.toy import ToyRun, toy_batch

# The last site first, as in an episode that holds the first one out.
BATCH = Batch(toy_batch().inputs, toy_batch().labels, torch.tensor([1, 1, 2, 2, 0, 0]))
INVERTED = Stack((lambda images, masks, _: (1 - images, masks),))


def loss_of(network, batch):
    return F.cross_entropy(network(batch.inputs), batch.labels)


def gradients(loss, network):
    return torch.autograd.grad(loss, list(network.parameters()))


def stepped(network, batch, rate):
    moved = copy.deepcopy(network)
    for weights, gradient in zip(
        moved.parameters(), gradients(loss_of(moved, batch), moved), strict=True
    ):
        weights.data -= rate * gradient
    return moved


def of_site(site):
    return BATCH.reordered(torch.nonzero(BATCH.sites == site)[:, 0])


def test_masfs_class_relations_are_scipys_divergences():
    rng = np.random.default_rng(0)
    logits, labels = rng.normal(size=(7, 3, 4)), rng.integers(3, size=(7, 4))
    labels[:2] %= 2

    def soft(block, label):
        chosen = logits[block].transpose(0, 2, 1)[labels[block] == label]
        return special.softmax(chosen.mean(0) / 2) if len(chosen) else None

    costs = []
    for block, label in [(slice(a, a + 2), label) for a in (0, 2) for label in range(3)]:
        a, b = soft(block, label), soft(slice(4, 7), label)
        costs.append(0 if a is None else (stats.entropy(a, b) + stats.entropy(b, a)) / 2)
    classes = F.one_hot(torch.from_numpy(labels)).mT.bool()
    found = class_relation_loss(torch.from_numpy(logits), classes, EpisodeShape(2, 2, 3), 2)
    assert 0 in costs
    assert found.item() == pytest.approx(np.mean(costs))


def test_masf_compares_the_classes_after_the_inner_step():
    run = ToyRun([dict(type="MASF", inner_lr=0.7, inner_clip=None)])
    moved = stepped(run.network, BATCH[:4], 0.7)
    logits = moved(BATCH.inputs)
    classes = F.one_hot(BATCH.labels).movedim(-1, 1).bool()
    expected = class_relation_loss(logits, classes, EpisodeShape(2, 2, 2), 2)
    terms = run.terms(BATCH)
    torch.testing.assert_close(terms["class_relations"], expected)
    features = moved.encoder(BATCH.inputs).movedim(1, -1)
    found = [(image, c) for image in range(6) for c in BATCH.labels[image].unique()]
    points = torch.stack([features[i][BATCH.labels[i] == c].mean(0) for i, c in found])
    embedded, labels = run.methods["MASF"].metric(points), torch.stack([c for _, c in found])
    expected = 0.005 * semi_hard_triplet_loss(embedded, labels, 10)
    torch.testing.assert_close(terms["triplets"], expected)


def test_compactness_is_one_for_a_disc_and_follows_ramanujans_ellipse():
    y, x = torch.meshgrid(*[torch.arange(-100.0, 100)] * 2, indexing="ij")
    disc, ellipse = ((30 * (1 - torch.hypot(x / a, y / 30))).sigmoid() for a in (30, 90))
    perimeter = math.pi * (3 * 120 - math.sqrt((3 * 90 + 30) * (90 + 3 * 30)))
    assert compactness(disc) == pytest.approx(1, abs=0.02)
    assert compactness(ellipse) == pytest.approx(perimeter**2 / (4 * math.pi**2 * 2700), rel=0.02)


def test_samls_gradient_is_the_tasks_plus_the_held_out_sites_after_the_inner_step():
    settings = dict(inner_lr=0.7, inner_clip=None, compactness_weight=0.3, smoothness_weight=0)
    run = ToyRun([dict(type="SAML", **settings)])
    moved = stepped(run.network, BATCH[:4], 0.7)
    shape = compactness(moved(BATCH.inputs[4:]).softmax(1)[:, 1:])
    meta = gradients(loss_of(moved, BATCH[4:]) + 0.3 * shape, moved)
    expected = map(torch.add, gradients(loss_of(run.network, BATCH[:4]), run.network), meta)
    found = gradients(sum(run.terms(BATCH).values()), run.network)
    torch.testing.assert_close(found, tuple(expected))


def test_saml_tells_edges_from_rings_in_the_whole_episode_after_the_inner_step():
    run = ToyRun([dict(type="SAML", inner_lr=0.7, inner_clip=None)])
    features = stepped(run.network, BATCH[:4], 0.7).encoder(BATCH.inputs)
    points, sides = edge_and_ring(run.net, BATCH.labels, features, 5)
    expected = 0.005 * semi_hard_triplet_loss(run.methods["SAML"].metric(points), sides, 10)
    torch.testing.assert_close(run.terms(BATCH)["smoothness"], expected)


def test_feddg_contrasts_each_sites_images_with_their_altered_copies_after_its_inner_step():
    run, losses = ToyRun([dict(type="FedDG", inner_lr=0.7)]), []
    run.methods["FedDG"].exchange = INVERTED
    for own in map(of_site, range(3)):
        altered = stepped(run.network, own, 0.7).encoder(1 - own.inputs)
        features = torch.cat([run.network.encoder(own.inputs), altered])
        points = edge_and_ring(run.net, own.labels.repeat(2, 1, 1), features, 5)
        losses.append(nt_xent_loss(*points, 0.05))
    torch.testing.assert_close(run.terms(BATCH)["contrast"], 0.1 * sum(losses) / 3)


def test_feddg_is_the_average_of_sites_that_train_apart():
    run = ToyRun([dict(type="FedDG", local_steps=2, inner_lr=0.7, contrast_weight=0)])
    run.methods["FedDG"].exchange = INVERTED
    sites = [copy.deepcopy(run.network) for _ in range(3)]
    for step in range(2):
        for number, own in enumerate(sites):
            batch = of_site(number)
            moved = stepped(own, batch, 0.7)
            meta = gradients(loss_of(moved, Batch(1 - batch.inputs, batch.labels, None)), moved)
            plain = gradients(loss_of(own, batch), own)
            for weights, first, second in zip(own.parameters(), plain, meta, strict=True):
                weights.data -= 0.1 * (first + second)
        run.step(BATCH)
        expected = [
            sum(each) / 3 if step else each[0]
            for each in zip(*(site.parameters() for site in sites), strict=True)
        ]
        torch.testing.assert_close(list(run.network.parameters()), expected)
    torch.testing.assert_close(list(run.methods["FedDG"].replicas[1]), expected)


def with_weights(network, weights):
    network = copy.deepcopy(network)
    for own, given in zip(network.parameters(), weights, strict=True):
        own.data = given.detach().clone()
    return network


def test_epi_fcr_pairs_each_half_with_a_fixed_half_of_another_site():
    run = ToyRun([dict(type="Epi-FCR", warm_up=0.05)])
    assert run.terms(BATCH)["task_extractor"] == 0
    for _ in range(5):
        run.step(BATCH)
    main, method = run.network, run.methods["EpiFCR"]
    sites = [with_weights(main, replica) for replica in method.replicas]
    terms = run.terms(BATCH)

    def crossed(shift, extractors, classifiers):
        batches = [of_site((site + shift) % 3) for site in range(3)]
        return sum(
            F.cross_entropy(top.head(bottom.encoder(batch.inputs)), batch.labels) / 3
            for bottom, top, batch in zip(extractors, classifiers, batches, strict=True)
        ).item()

    either = [
        pytest.approx((2 * crossed(s, [main] * 3, sites), 0.05 * crossed(s, sites, [main] * 3)))
        for s in (1, 2)
    ]
    assert (terms["task_extractor"].item(), terms["task_classifier"].item()) in either
    assert terms["task_sites"].item() == pytest.approx(3 * crossed(0, sites, sites))
    parts = (
        main.encoder[0][0].weight,
        main.head.weight,
        method.replicas[0][0],
        method.replicas[0][4],
    )
    reached = {
        name: [
            gradient is not None
            for gradient in torch.autograd.grad(term, parts, retain_graph=True, allow_unused=True)
        ]
        for name, term in terms.items()
    }
    assert reached == {
        "task": [1, 1, 0, 0],
        "task_extractor": [1, 0, 0, 0],
        "task_classifier": [0, 1, 0, 0],
        "task_random": [1, 0, 0, 0],
        "task_sites": [0, 0, 1, 1],
    }


def test_metaregs_penalty_follows_the_finite_difference_of_the_other_sites_loss():
    run = ToyRun([dict(type="MetaReg", inner_steps=1, inner_lr=0.5)])
    penalty = run.methods["MetaReg"].penalty

    def abroad(weights, shift):
        total = 0
        for site in range(3):
            own = copy.deepcopy(run.network)
            loss = loss_of(own, of_site(site)) + (weights * own.head.weight.abs()).sum()
            own.head.weight.data -= 0.5 * torch.autograd.grad(loss, own.head.weight)[0]
            total += loss_of(own, of_site((site + shift) % 3)).item() / 3
        return total

    direction, here = torch.randn_like(penalty), penalty.detach()
    (gradient,) = torch.autograd.grad(sum(run.terms(BATCH).values()), penalty)
    slopes = [
        (abroad(here + 1e-6 * direction, shift) - abroad(here - 1e-6 * direction, shift)) / 2e-6
        for shift in (1, 2)
    ]
    assert (gradient * direction).sum().item() in [pytest.approx(s, rel=1e-5) for s in slopes]


def test_metareg_applies_its_penalty_once_learned_and_then_keeps_it():
    run = ToyRun([dict(type="MetaReg", learning=0.2, inner_lr=0.5)], iterations=10)
    method = run.methods["MetaReg"]
    run.step(BATCH)
    assert run.terms(BATCH)["penalty"] == 0
    # Under gradient accumulation, the iteration at which learning ends may see no update.
    run.net.iteration += 1
    run.step(BATCH)
    learned = method.penalty.detach().clone()
    run.step(BATCH)
    assert learned.std() > 0
    expected = (learned * run.network.head.weight.abs()).sum()
    torch.testing.assert_close(run.terms(BATCH)["penalty"], expected)
