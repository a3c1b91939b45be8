"""SAML (Liu, Dou and Heng, MICCAI 2020)."""

import math

from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor, nn

from dfq_mm.core.contract.classes import edge_and_ring
from dfq_mm.core.contract.inner_step import after_inner_step
from dfq_mm.core.contract.method import Method, Objective, Terms
from dfq_mm.core.contract.net import Batch, Net
from dfq_mm.core.episodes.contrastive import semi_hard_triplet_loss
from dfq_mm.core.episodes.step import EpisodeSettings
from dfq_mm.core.episodes.tasks import MixedTasks
from dfq_mm.core.precision import at_least_fp32
from dfq_mm.core.settings import Count, checked


def compactness(probabilities: Tensor) -> Tensor:
    """The mean over planes of perimeter² / (4π area), which is least for a disc."""
    down, across = probabilities.diff(dim=-2)[..., 1:], probabilities.diff(dim=-1)[..., 1:, :]
    perimeter = (down.square() + across.square() + 1e-12).sqrt().sum((-2, -1))
    return (perimeter.square() / (4 * math.pi * (probabilities.sum((-2, -1)) + 1e-3))).mean()


class SAML(Method):
    """After an inner step, asks the held-out site for compact masks, and all for clear edges.

    Args:
        inner_lr, inner_clip: see ``EpisodeSettings``.
        compactness_weight: the authors' 0.01², times the five slices that they sum over.
        smoothness_weight, margin: of the triplet loss that tells edges from their surroundings.
        ring: the width of those surroundings, in pixels of the classifier's input.
    """

    least_sites = 2
    tasks = ("segmentation",)

    @checked
    def __init__(
        self,
        inner_lr: NonNegativeFloat = 1e-4,
        inner_clip: PositiveFloat | None = 10.0,
        compactness_weight: NonNegativeFloat = 5e-4,
        smoothness_weight: NonNegativeFloat = 0.005,
        margin: PositiveFloat = 10.0,
        ring: Count = 5,
    ) -> None:
        super().__init__()
        self.inner = EpisodeSettings(inner_lr, inner_clip)
        self.compactness_weight, self.smoothness_weight = compactness_weight, smoothness_weight
        self.margin, self.ring = margin, ring

    def batches(self, sites: int, size: int) -> MixedTasks:
        return MixedTasks.filling(sites, size, held_out_share=1.0)

    def attach(self, net: Net) -> None:
        self.tap = net.watch(net.classifier)
        width = net.rehearsed(self.tap).input.shape[1]
        self.metric = nn.Sequential(nn.Linear(width, 24), nn.LeakyReLU(), nn.Linear(24, 16))

    def passes(self, net: Net, batch: Batch, objective: Objective) -> Terms:
        assert net.episode is not None
        cut = net.episode.meta_train_size
        terms, logits = after_inner_step(
            net, objective, batch[:cut], self.inner, lambda: net.logits(batch.inputs)
        )
        held_out = at_least_fp32(logits[cut:])
        foreground = held_out.sigmoid() if net.sigmoid else held_out.softmax(1)[:, 1:]
        points, sides = edge_and_ring(net, batch.labels, self.tap.input, self.ring)
        smoothness = semi_hard_triplet_loss(self.metric(points), sides, self.margin)
        return {
            **terms,
            "task_meta_test": net.loss_on(held_out, batch.labels[cut:]),
            "compactness": self.compactness_weight * compactness(foreground),
            "smoothness": self.smoothness_weight * smoothness,
        }
