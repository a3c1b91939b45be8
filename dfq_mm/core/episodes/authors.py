"""The classifier and the alignment of ETTA-SE's released code, where they differ from the paper."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dfq_mm.core.episodes.alignment import (
    class_centroids,
    masked_mean,
    sample_alignment_loss,
    symmetric_kl,
)
from dfq_mm.core.episodes.tasks import EpisodeShape
from dfq_mm.core.precision import at_least_fp32, without_autocast

COSINE_TEMPERATURE = 0.05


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
    centroids, _ = class_centroids(
        torch.stack(points[:-1]), torch.stack(classes[:-1]), len(general)
    )
    with without_autocast(embeddings):
        by_site = centroids @ points[-1].T / temperature
        by_general = F.normalize(general, dim=1) @ points[-1].T / temperature
    valid = (classes[-1] >= 0) & (classes[-1] < len(general))
    divergence = symmetric_kl(by_site, by_general.unsqueeze(0)).mean(0)
    return torch.stack(sample).mean(), masked_mean(divergence, valid)
