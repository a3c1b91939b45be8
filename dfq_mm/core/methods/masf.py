"""MASF (Dou et al., NeurIPS 2019)."""

import torch
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor, nn
from torch.nn import functional as F

from dfq_mm.core.contract.classes import as_points, means_within, members
from dfq_mm.core.contract.inner_step import after_inner_step
from dfq_mm.core.contract.method import Method, Objective, Terms
from dfq_mm.core.contract.net import Batch, Net
from dfq_mm.core.episodes.alignment import symmetric_kl
from dfq_mm.core.episodes.contrastive import semi_hard_triplet_loss
from dfq_mm.core.episodes.step import EpisodeSettings
from dfq_mm.core.episodes.tasks import EpisodeShape, MixedTasks
from dfq_mm.core.settings import checked


def class_relation_loss(
    logits: Tensor, classes: Tensor, shape: EpisodeShape, temperature: float
) -> Tensor:
    """The symmetric KL between the meta-test's softened class means and each meta-train site's.

    ``classes`` is ``members``'. A class that either side lacks costs 0.
    """
    means, sizes = means_within(classes, logits)
    blocks = [shape.samples_per_site] * shape.train_sites + [shape.meta_test_size]
    totals, counts = (
        torch.stack([block.sum(0) for block in each.split(blocks)])
        for each in (means * sizes.unsqueeze(2), sizes)
    )
    soft = (totals / counts.clamp(min=1).unsqueeze(2) / temperature).mT
    return (symmetric_kl(soft[:-1], soft[-1:]) * (counts[:-1] * counts[-1] > 0)).mean()


class MASF(Method):
    """After an inner step, aligns the sites' relations between classes, and clusters each class.

    In segmentation, the points that it clusters are each image's class means.

    Args:
        inner_lr, inner_clip: see ``EpisodeSettings``.
        global_weight, temperature: of the relations between classes.
        local_weight, margin: of the triplet loss, on a small network over the classifier's input.
    """

    least_sites = 2

    @checked
    def __init__(
        self,
        inner_lr: NonNegativeFloat = 1e-5,
        inner_clip: PositiveFloat | None = 2.0,
        global_weight: NonNegativeFloat = 1.0,
        temperature: PositiveFloat = 2.0,
        local_weight: NonNegativeFloat = 0.005,
        margin: PositiveFloat = 10.0,
    ) -> None:
        super().__init__()
        self.inner = EpisodeSettings(inner_lr, inner_clip)
        self.global_weight, self.temperature = global_weight, temperature
        self.local_weight, self.margin = local_weight, margin

    def batches(self, sites: int, size: int) -> MixedTasks:
        return MixedTasks.filling(sites, size, held_out_share=1.0)

    def attach(self, net: Net) -> None:
        if net.sigmoid and net.task == "classification":
            raise ValueError("its triplets need one class a case, and these have several labels")
        self.tap = net.watch(net.classifier)
        width = net.rehearsed(self.tap).input.shape[1]
        self.metric = nn.Sequential(nn.Linear(width, 1024), nn.LeakyReLU(), nn.Linear(1024, 256))

    def passes(self, net: Net, batch: Batch, objective: Objective) -> Terms:
        assert net.episode is not None
        train = batch[: net.episode.meta_train_size]
        terms, logits = after_inner_step(
            net, objective, train, self.inner, lambda: net.logits(batch.inputs)
        )
        if net.sigmoid:
            logits = F.pad(logits.movedim(1, -1), (1, 0)).movedim(-1, 1)
        classes = members(net, batch.labels, logits.shape[2:])
        points, labels = self.tap.input, batch.labels
        if net.task == "segmentation":
            points, labels = as_points(*means_within(classes, points))
        relations = class_relation_loss(logits, classes, net.episode, self.temperature)
        triplets = semi_hard_triplet_loss(self.metric(points), labels, self.margin)
        return {
            **terms,
            "class_relations": self.global_weight * relations,
            "triplets": self.local_weight * triplets,
        }
