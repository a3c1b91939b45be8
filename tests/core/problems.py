"""Tiny problems on which plain training goes wrong in a known way, and a loop that trains on them.

A problem draws a batch for a tensor of sites. Sites 0 to 2 are the sources, and 3 is unseen.
"""

import functools
import itertools
from collections import OrderedDict
from dataclasses import dataclass, replace

import torch
from torch import nn
from torch.nn import functional as F

from dfq_mm.core import Batch
from dfq_mm.core.contract.combined import Methods
from tests.core.toy import ToyNet

SOURCES, UNSEEN, SIDE = 3, 3, 12
SEED = 0


def network(layers, head):
    return nn.Sequential(OrderedDict(encoder=nn.Sequential(*layers), head=head))


def by_site(sites, values):
    return torch.tensor(values)[sites].view(-1, 1, 1, 1)


def two_classes(sites):
    """Labels, and the same as ±1, shaped to broadcast over images."""
    labels = torch.randint(2, sites.shape)
    return labels, (2 * labels - 1).view(-1, 1, 1, 1)


def noisy(images, labels, sites, noise):
    return Batch(images + noise * torch.randn(images.shape), labels, sites)


class Centre(nn.Module):
    def forward(self, images):
        return 4 * (images - 0.5)


class Problem:
    task, steps, rate, batch_size = "classification", 100, 1e-2, 36
    #: The accuracy or Dice at the source sites that shows that a network has learned the task.
    learned = 0.8

    def sample(self, count, site=None):
        """Fresh cases of one site, or of the sources in turn."""
        sites = torch.arange(count) % SOURCES
        return self.draw(sites if site is None else torch.full_like(sites, site))

    def loss(self, logits, labels):
        return F.cross_entropy(logits, labels)

    def task_loss(self, module, inputs, labels):
        return self.loss(module(inputs), labels)

    def score(self, module, site=None):
        batch = self.sample(3000, site)
        return (module(batch.inputs).argmax(1) == batch.labels).float().mean()


class _Net(ToyNet):
    def __init__(self, problem):
        super().__init__(problem.network())
        self.problem, self.task, self.iterations = problem, problem.task, problem.steps
        self.example = problem.sample(1).inputs

    def task_loss(self, inputs, labels, samples=None):
        return self.problem.task_loss(self.module, inputs, labels)

    def loss_on(self, logits, labels):
        return self.problem.loss(logits, labels)

    def augmented(self, batch, stack):
        masks = batch.labels if self.task == "segmentation" else None
        return replace(batch, inputs=stack(batch.inputs, masks, batch.sites)[0])

    def batches(self, part):
        return (self.problem.sample(300) for _ in (itertools.count() if part == "train" else [0]))


def train(problem, *specs):
    """The ``Net``, with its ``problem`` and ``methods``, once it has learned the source sites."""
    torch.manual_seed(SEED)
    net = _Net(problem)
    methods = net.methods = Methods(specs)
    tasks = methods.batches(SOURCES, problem.batch_size)
    net.episode = tasks and tasks.shape
    optimizer = torch.optim.Adam(net.module.parameters(), problem.rate, foreach=True)
    methods.attach(net, optimizer)
    for step in range(problem.steps):
        sites = tasks and torch.tensor(tasks.episode(SEED, step).sites)
        batch = problem.draw(sites) if tasks else problem.sample(problem.batch_size)
        optimizer.zero_grad()
        sum(methods.terms(batch, net.module).values()).backward()
        optimizer.step()
        methods.after_step(step + 1)
    net.module.eval().requires_grad_(False)
    assert problem.score(net.module) > problem.learned
    return net


plain = functools.cache(train)


def at_unseen_site(net):
    return net.problem.score(net.module, UNSEEN)


def independence(features):
    """1 less the mean absolute correlation between two channels of an image."""
    matrices = torch.stack([torch.corrcoef(image.flatten(1)) for image in features]).abs()
    return 1 - matrices[:, ~torch.eye(features.shape[1], dtype=torch.bool)].mean()


@dataclass(frozen=True)
class Discs(Problem):
    """Each site has a background, and a disc of some contrast; with a contrast of 0, no disc."""

    background: tuple = (0.38, 0.4, 0.42, 0.4)
    contrast: tuple = (0.2, 0.2, 0.2, 0.2)
    noise: float = 0.02
    steps: int = 80
    learned: float = 0.8
    task, batch_size = "segmentation", 6

    def network(self):
        local = nn.Conv2d(1, 16, 7, padding=3, padding_mode="replicate")
        layers = Centre(), local, nn.LeakyReLU(0.1), nn.Conv2d(16, 8, 1), nn.Tanh()
        return network(layers, nn.Conv2d(8, 2, 1))

    def draw(self, sites):
        grid = torch.stack(torch.meshgrid([torch.arange(SIDE)] * 2, indexing="ij"))
        centres = torch.empty(len(sites), 2, 1, 1).uniform_(3, SIDE - 4)
        contrast = by_site(sites, self.contrast)
        masks = ((grid - centres).square().sum(1, keepdim=True) < 5) & (contrast != 0)
        images = by_site(sites, self.background) + contrast * masks
        return noisy(images, masks[:, 0].long(), sites, self.noise)

    def loss(self, logits, labels):
        # Unweighted, a run this short may end before the small discs show.
        return F.cross_entropy(logits, labels, torch.tensor([1.0, 4.0]))

    def score(self, module, site=None):
        batch = self.sample(90, site)
        masks = module(batch.inputs).argmax(1)
        return 2 * (masks * batch.labels).sum() / (masks.sum() + batch.labels.sum())


class BrightnessShortcut(Problem):
    """The class is the brighter side. At the sources, the mean brightness gives it away too."""

    def network(self):
        layers = Centre(), nn.Conv2d(1, 4, 3, 3), nn.Conv2d(4, 4, 2, 2), nn.Flatten()
        return network(layers, nn.Linear(16, 2))

    def draw(self, sites):
        labels, sign = two_classes(sites)
        slope = 0.03 * torch.linspace(-1, 1, SIDE).expand(SIDE, SIDE)
        images = 0.5 + sign * (slope + by_site(sites, (0.1, 0.1, 0.1, -0.1)))
        return noisy(images, labels, sites, 0.03)


class UnstableFeature(Problem):
    """One feature tells the class alike everywhere. The other is stronger, but differs by site."""

    rate, batch_size, steps = 5e-2, 192, 120

    def network(self):
        return network([nn.Flatten()], nn.Linear(2, 2))

    def draw(self, sites):
        labels, sign = two_classes(sites)
        strengths = F.pad(by_site(sites, (3.0, 2.0, -1.0, -3.0)), (1, 0), value=1.0)
        return noisy(sign * strengths, labels, sites, 1.0)


@dataclass(frozen=True)
class ShiftedSites(Problem):
    """Points about a centre for each class, moved by an offset for each site."""

    classes: int
    steps: int = 100

    def network(self):
        layers = nn.Flatten(), nn.Linear(self.classes + 4, 16), nn.Tanh(), nn.Linear(16, 16)
        return network(layers, nn.Linear(16, self.classes))

    def draw(self, sites):
        labels = torch.randint(self.classes, sites.shape)
        points = torch.cat([2 * F.one_hot(labels, self.classes), 3 * F.one_hot(sites, 4)], 1)
        return noisy(points[..., None, None], labels, sites, 0.3)


class Gradient(Problem):
    """The class is the mean brightness. Every image also grows brighter towards one corner."""

    def network(self):
        return network([nn.Flatten(), nn.Linear(SIDE**2, 6)], nn.Linear(6, 2))

    def draw(self, sites):
        labels, sign = two_classes(sites)
        slope = torch.linspace(-1, 1, SIDE**2).view(SIDE, SIDE)
        return noisy(0.5 * (sign + slope), labels, sites, 1.0)


class NoisySteps(Problem):
    """Small batches, at a rate too high for a linear classifier to settle."""

    rate, batch_size, steps, learned = 0.3, 6, 300, 0.6

    def network(self):
        return network([nn.Flatten()], nn.Linear(30, 2))

    def draw(self, sites):
        labels, sign = two_classes(sites)
        return noisy(0.2 * sign.expand(-1, 1, 1, 30), labels, sites, 1.0)
