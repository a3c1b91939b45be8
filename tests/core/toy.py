"""A host of a few lines, for testing methods without mmengine or nnU-Net."""

import itertools
from dataclasses import replace

import torch
from torch import nn
from torch.nn import functional as F

from dfq_mm.core import Batch, Net
from dfq_mm.core.contract.combined import Methods


def toy_network(norm=nn.Identity):
    stages = [nn.Sequential(nn.Conv2d(a, 4, 2, 2), norm(4), nn.Tanh()) for a in (1, 4)]
    parts = {"encoder": nn.Sequential(*stages), "head": nn.Conv2d(4, 3, 1)}
    network = nn.Sequential()
    for name, part in parts.items():
        network.add_module(name, part)
    return network.double()


def toy_batch(seed=0):
    generator = torch.Generator().manual_seed(seed)
    inputs = torch.rand(6, 1, 12, 12, generator=generator).double()
    return Batch(inputs, torch.randint(3, (6, 3, 3), generator=generator), torch.arange(6) // 2)


class ToyNet(Net):
    task, sigmoid, sites = "segmentation", False, 3

    def __init__(self, network):
        super().__init__(network)
        self.encoder, self.example = network.encoder, toy_batch().inputs[:1]

    @property
    def classifier(self):
        return self.module.head

    def logits(self, inputs):
        return self.module(inputs)

    def task_loss(self, inputs, labels, samples=None):
        return F.cross_entropy(self.module(inputs), labels)

    def loss_on(self, logits, labels):
        return F.cross_entropy(logits, labels)

    def targets(self, labels):
        return labels

    def augmented(self, batch, stack):
        return replace(batch, inputs=stack(batch.inputs)[0])

    def batches(self, part):
        return map(toy_batch, itertools.count() if part == "train" else [99])


class ToyRun:
    """Plain SGD around a list of methods."""

    def __init__(self, specs, network=None, saved=None, iterations=100, rate=0.1):
        torch.manual_seed(0)
        self.network = network or toy_network()
        self.net, self.methods = ToyNet(self.network), Methods(specs, saved)
        tasks = self.methods.batches(3, 6)
        self.net.episode, self.net.iterations = tasks and tasks.shape, iterations
        self.optimizer = torch.optim.SGD(self.network.parameters(), rate)
        self.methods.attach(self.net, self.optimizer)
        self.methods.double()

    def terms(self, batch):
        return self.methods.terms(batch, self.network)

    def step(self, batch):
        self.optimizer.zero_grad()
        sum(self.terms(batch).values()).backward()
        self.optimizer.step()
        self.methods.after_step(self.net.iteration + 1)
