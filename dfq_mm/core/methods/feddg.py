"""FedDG (Liu et al., CVPR 2021), with its sites simulated in one process."""

from functools import partial

import torch
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor, nn

from dfq_mm.core.augment import AmplitudeMix, Stack
from dfq_mm.core.contract.classes import edge_and_ring
from dfq_mm.core.contract.inner_step import after_inner_step
from dfq_mm.core.contract.method import Method, Objective, Terms
from dfq_mm.core.contract.net import Batch, Net
from dfq_mm.core.contract.replicas import Replica, site_blocks
from dfq_mm.core.episodes.contrastive import nt_xent_loss
from dfq_mm.core.episodes.step import EpisodeSettings
from dfq_mm.core.episodes.tasks import MixedTasks
from dfq_mm.core.settings import Count, Share, checked


class FedDG(Method):
    """Each site trains its own weights on its part of each batch, and they are averaged in rounds.

    A site takes an inner step on its images, and is then judged on copies of them that have another
    site's Fourier amplitudes. Within a round the network holds the first site's weights, so only
    the final average is validated.

    Args:
        local_steps: in a round.
        inner_lr: see ``EpisodeSettings``.
        band: see ``AmplitudeMix``.
        contrast_weight, temperature: of the loss that tells edges from their surroundings.
        ring: the width of those surroundings, in pixels of the classifier's input.
    """

    least_sites = 2
    tasks = ("segmentation",)
    chooses_weights = True

    @checked
    def __init__(
        self,
        local_steps: Count = 10,
        inner_lr: NonNegativeFloat = 1e-3,
        band: Share = 0.01,
        contrast_weight: NonNegativeFloat = 0.1,
        temperature: PositiveFloat = 0.05,
        ring: Count = 5,
    ) -> None:
        super().__init__()
        self.local_steps, self.inner = local_steps, EpisodeSettings(inner_lr, None)
        self.exchange = Stack((AmplitudeMix(prob=1.0, band=band, max_share=1.0),))
        self.contrast_weight, self.temperature, self.ring = contrast_weight, temperature, ring

    def batches(self, sites: int, size: int) -> MixedTasks:
        return MixedTasks.of_every_site(sites, size)

    def attach(self, net: Net) -> None:
        self.tap = net.watch(net.classifier)
        self.replicas = [Replica(net.module) for _ in range(net.sites - 1)]
        self.others = nn.ModuleList(self.replicas)

    def passes(self, net: Net, batch: Batch, objective: Objective) -> Terms:
        altered = net.augmented(batch, self.exchange).inputs
        first, *others = (
            partial(self._at_one_site, net, batch.reordered(places), altered[places], objective)
            for places in site_blocks(net, batch.sites)[0]
        )
        sites = [first()]
        sites += [r.run(f, own_buffers=True) for r, f in zip(self.replicas, others, strict=True)]
        # Each site's weights get the whole gradient of its own loss, and the log gets the mean.
        totals = {name: torch.stack([terms[name] for terms in sites]).sum() for name in sites[0]}
        return {name: t - t.detach() * (1 - 1 / net.sites) for name, t in totals.items()}

    def _at_one_site(self, net: Net, batch: Batch, altered: Tensor, objective: Objective) -> Terms:
        def on_altered() -> Terms:
            plain = self.tap.input.detach()
            loss = net.task_loss(altered, batch.labels)
            both = torch.cat([batch.labels] * 2), torch.cat([plain, self.tap.input])
            contrast = nt_xent_loss(*edge_and_ring(net, *both, self.ring), self.temperature)
            return {"task_altered": loss, "contrast": self.contrast_weight * contrast}

        terms, meta = after_inner_step(net, objective, batch, self.inner, on_altered)
        return terms | meta

    def after_step(self, net: Net) -> None:
        if net.iteration % self.local_steps == 0:
            self.finish(net)

    @torch.no_grad()
    def finish(self, net: Net) -> None:
        """End a round: every site gets the mean of all sites' weights."""
        for copies in zip(self.replicas[0].originals, *self.replicas, strict=True):
            mean = torch.stack(copies).mean(0)
            for weights in copies:
                weights.copy_(mean)
