"""MetaReg (Balaji, Sankaranarayanan and Chellappa, NeurIPS 2018)."""

import torch
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor, nn

from dfq_mm.core.contract.method import Method, Terms
from dfq_mm.core.contract.net import Batch, Net
from dfq_mm.core.contract.replicas import Replica, site_blocks
from dfq_mm.core.episodes.fast_weights import call_with
from dfq_mm.core.episodes.step import inner_gradients
from dfq_mm.core.episodes.tasks import MixedTasks
from dfq_mm.core.settings import Count, Share, checked


class MetaReg(Method):
    """Learns a weighted L1 penalty on the classifier that helps other sites, and then applies it.

    Args:
        learning: the share of the run in which the penalty is learned. It applies after that.
        inner_steps, inner_lr: of a site's classifier under the penalty, before another site's loss.
        start: each of the penalty's weights, before learning.
    """

    least_sites = 2
    applied: Tensor
    learned: Tensor

    @checked
    def __init__(
        self,
        learning: Share = 1 / 3,
        inner_steps: Count = 3,
        inner_lr: PositiveFloat = 0.01,
        start: NonNegativeFloat = 1e-3,
    ) -> None:
        super().__init__()
        self.learning, self.start = learning, start
        self.inner_steps, self.inner_lr = inner_steps, inner_lr

    def batches(self, sites: int, size: int) -> MixedTasks:
        return MixedTasks.of_every_site(sites, size)

    def attach(self, net: Net) -> None:
        weight = net.classifier.get_parameter("weight")
        if not weight.requires_grad:
            raise ValueError("the classifier is frozen, so there is nothing to regularise")
        self.tap = net.watch(net.classifier)
        self.replicas = [Replica(net.classifier) for _ in range(net.sites)]
        self.of_sites = nn.ModuleList(self.replicas)
        self.penalty = nn.Parameter(torch.full_like(weight, self.start))
        self.register_buffer("applied", torch.zeros_like(weight))
        self.register_buffer("learned", torch.tensor(False))

    def losses(self, net: Net, batch: Batch) -> Terms:
        features, weight = self.tap.input.detach(), net.classifier.get_parameter("weight")

        def loss_of(weights: dict[Tensor, Tensor], places: Tensor) -> Tensor:
            logits = call_with(net.classifier, weights, lambda: net.classifier(features[places]))
            return net.loss_on(logits, batch.labels[places])

        at_home, abroad = [], []
        for replica, home, other in zip(self.replicas, *site_blocks(net, batch.sites), strict=True):
            at_home.append(loss_of(replica.weights(), home))
            fixed = {name: value.detach() for name, value in replica.weights().items()}
            moved = fixed[weight]
            for _ in range(self.inner_steps):
                now = moved.detach().requires_grad_()
                loss = loss_of({**fixed, weight: now}, home)
                gradient = inner_gradients(loss, [now], False, net.loss_scale)[now]
                moved = moved - self.inner_lr * (gradient + self.penalty * now.detach().sign())
            abroad.append(loss_of({**fixed, weight: moved}, other))
        return {
            "penalty": (self.applied * weight.abs()).sum(),
            "task_sites": torch.stack(at_home).mean(),
            "task_other_sites": torch.stack(abroad).mean(),
        }

    @torch.no_grad()
    def after_step(self, net: Net) -> None:
        # A negative weight would reward growth without bound.
        self.penalty.clamp_(min=0)
        if net.iteration >= self.learning * net.iterations:
            self.applied.copy_(torch.where(self.learned, self.applied, self.penalty))
            self.learned.fill_(True)
