"""ETTA-SE as its authors' released code runs it."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dfq_mm.core.contract.method import Objective, Terms
from dfq_mm.core.contract.net import Batch, Net
from dfq_mm.core.contract.second_adam import SecondAdam
from dfq_mm.core.episodes.alignment import (
    masked_mean,
    means_within,
    one_hot,
    sample_alignment_loss,
    symmetric_kl,
)
from dfq_mm.core.episodes.embeddings import alignment_losses, check_classifier
from dfq_mm.core.episodes.tasks import EpisodeShape
from dfq_mm.core.methods.etta.printed import PrintedForm
from dfq_mm.core.precision import at_least_fp32, without_autocast

COSINE_TEMPERATURE = 0.05
_META_GRADIENT_CLIP = 2.0


def cosine_logits(classifier: nn.Module, embeddings: Tensor, logits: Tensor) -> Tensor:
    """From a linear classifier's logits to cos(embedding, class's weights) / 0.05."""
    axis = -1 if isinstance(classifier, nn.Linear) else 1
    by_class = [-1] + [1] * (0 if axis == -1 else logits.dim() - 2)
    weight, bias = (getattr(classifier, name) for name in ("weight", "bias"))
    products = at_least_fp32(logits) - (0 if bias is None else bias.view(by_class))
    lengths = (at_least_fp32(embeddings).square().sum(axis, keepdim=True) + 1e-12).sqrt()
    return products / (lengths * weight.flatten(1).norm(dim=1).view(by_class) * COSINE_TEMPERATURE)


@torch.no_grad()
def keep_cosine(classifier: nn.Module) -> None:
    """Unit weights and no bias, with which the plain layer picks the cosine classifier's class."""
    weight, bias = (getattr(classifier, name) for name in ("weight", "bias"))
    weight /= weight.flatten(1).norm(dim=1).view(-1, *[1] * (weight.dim() - 1))
    if bias is not None:
        bias.zero_()


def authors_alignment(
    embeddings: Tensor, labels: Tensor, general: Tensor, shape: EpisodeShape, temperature: float
) -> tuple[Tensor, Tensor]:
    """Both losses, for embeddings ``[N, D]`` in the episode's order.

    Sample alignment has a hinge, and is averaged within each site and the meta-test first.
    Centroids are means of unit embeddings, and meet the general prototypes but not each other.
    """
    positions = len(embeddings) // shape.size
    sizes = [shape.samples_per_site * positions] * shape.train_sites
    sizes.append(shape.meta_test_size * positions)
    points, classes = F.normalize(embeddings, dim=1, eps=1e-6).split(sizes), labels.split(sizes)
    sample = [
        sample_alignment_loss(part, truth, general, hinge=True)
        for part, truth in zip(points, classes, strict=True)
    ]
    members = one_hot(torch.stack(classes[:-1]), len(general))
    centroids, _ = means_within(members, torch.stack(points[:-1]).mT)
    with without_autocast(embeddings):
        by_site = centroids @ points[-1].T / temperature
        by_general = F.normalize(general, dim=1) @ points[-1].T / temperature
    valid = (classes[-1] >= 0) & (classes[-1] < len(general))
    divergence = symmetric_kl(by_site, by_general.unsqueeze(0)).mean(0)
    return torch.stack(sample).mean(), masked_mean(divergence, valid)


class AuthorsForm(PrintedForm):
    """Adapts only a cosine classifier, and gives the meta loss to a second Adam at ``meta_lr``."""

    # They sum prototype alignment over 120 samples. As a mean it weighs 6, or 60 in a classifier.
    defaults: ClassVar = {**PrintedForm.defaults, "adapt": "classifier", "prototype_weight": 6.0}
    held_out_share = (0.0, 0.3, 0.5, 0.7, 1.0)

    def __init__(self, stated: Mapping[str, Any], meta_lr: float) -> None:
        super().__init__(stated)
        self.meta_lr, self.align = meta_lr, partial(alignment_losses, alignment=authors_alignment)

    def attach(self, net: Net) -> dict[str, nn.Module]:
        assert net.episode is not None
        super().attach(net)
        check_classifier(net.classifier)
        settings, sites = self.settings, net.episode.train_sites
        factor = 10 if net.task == "classification" and "prototype_weight" not in self.stated else 1
        # Their inner gradient is that of the sum over the meta-train sites.
        self.settings = replace(
            settings,
            inner_lr=settings.inner_lr * sites,
            inner_clip=settings.inner_clip and settings.inner_clip / sites,
            prototype_weight=settings.prototype_weight * factor,
        )
        net.hook(net.classifier, partial(cosine_logits, net.classifier))
        self.meta_adam = SecondAdam(net.module.parameters(), self.meta_lr, _META_GRADIENT_CLIP)
        return {"meta_adam": self.meta_adam}

    def episode(self, net: Net, batch: Batch, objective: Objective) -> tuple[Terms, Terms]:
        meta_train, meta = super().episode(net, batch, objective)
        if meta:
            self.meta_adam.minimise(torch.stack(list(meta.values())).sum(), net.loss_scale)
        return meta_train, {name: term.detach() for name, term in meta.items()}

    def after_step(self, net: Net) -> None:
        self.meta_adam.step()
        keep_cosine(net.classifier)
