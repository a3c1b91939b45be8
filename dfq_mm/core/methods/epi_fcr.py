"""Epi-FCR (Li et al., ICCV 2019)."""

from functools import partial

import torch
from pydantic import NonNegativeFloat
from torch import Tensor, nn

from dfq_mm.core.contract.method import Method, Objective, Terms
from dfq_mm.core.contract.net import Batch, Net
from dfq_mm.core.contract.replicas import Replica, site_blocks
from dfq_mm.core.episodes.fast_weights import call_with
from dfq_mm.core.episodes.tasks import MixedTasks
from dfq_mm.core.settings import Share, checked


class EpiFCR(Method):
    """Trains a network for each site beside the main one, whose halves must also work with theirs.

    The halves are the classifier, which is the last layer, and the extractor before it.

    Args:
        extractor_weight: of the main extractor under another site's classifier.
        classifier_weight: of the main classifier over another site's extractor.
        random_weight: of the main extractor under a classifier that is never trained.
        warm_up: the share of the run before those three terms count.
    """

    least_sites = 2
    warmed_up: Tensor

    @checked
    def __init__(
        self,
        extractor_weight: NonNegativeFloat = 2.0,
        classifier_weight: NonNegativeFloat = 0.05,
        random_weight: NonNegativeFloat = 0.1,
        warm_up: Share = 1 / 6,
    ) -> None:
        super().__init__()
        self.weights = {
            "task_extractor": extractor_weight,
            "task_classifier": classifier_weight,
            "task_random": random_weight,
        }
        self.warm_up = warm_up
        self.register_buffer("warmed_up", torch.tensor(float(warm_up == 0)))

    def batches(self, sites: int, size: int) -> MixedTasks:
        return MixedTasks.of_every_site(sites, size)

    def attach(self, net: Net) -> None:
        self.tap = net.watch(net.classifier)
        self.replicas = [Replica(net.module) for _ in range(net.sites)]
        self.of_sites = nn.ModuleList(self.replicas)
        self.untrained = Replica(net.classifier).requires_grad_(False)
        for weights in self.untrained:
            bound = weights[0].numel() ** -0.5 if weights.dim() > 1 else 0.0
            weights.copy_(torch.empty(weights.shape).uniform_(-bound, bound))

    def passes(self, net: Net, batch: Batch, objective: Objective) -> Terms:
        terms = objective(batch)
        features = self.tap.input
        site_losses, site_logits, site_features = [], [], []
        homes, others = site_blocks(net, batch.sites)
        for replica, home, other in zip(self.replicas, homes, others, strict=True):
            site_loss = partial(net.task_loss, batch.inputs[home], batch.labels[home])
            site_losses.append(replica.run(site_loss))
            fixed = {name: weights.detach() for name, weights in replica.weights().items()}
            classify = partial(net.classifier, features[other])
            site_logits.append(call_with(net.classifier, fixed, classify))
            with torch.no_grad():
                replica.run(partial(net.logits, batch.inputs[other]))
            site_features.append(self.tap.input)
        labels = batch.labels[others.flatten()]
        losses = (
            net.loss_on(torch.cat(site_logits), labels),
            net.loss_on(net.classifier(torch.cat(site_features)), labels),
            net.loss_on(self.untrained.run(lambda: net.classifier(features)), batch.labels),
        )
        for (name, weight), loss in zip(self.weights.items(), losses, strict=True):
            terms[name] = weight * self.warmed_up * loss
        return {**terms, "task_sites": torch.stack(site_losses).sum()}

    def after_step(self, net: Net) -> None:
        self.warmed_up.fill_(net.iteration >= self.warm_up * net.iterations)
