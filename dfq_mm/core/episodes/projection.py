"""Embedding alignment in a space that only training uses."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dfq_mm.core.episodes.alignment import (
    class_balance,
    prototype_alignment_loss,
    sample_alignment_loss,
    with_site_centroids,
)
from dfq_mm.core.episodes.embeddings import Embedded, sampled_points
from dfq_mm.core.episodes.step import EpisodeSettings, inner_gradients, inner_step
from dfq_mm.core.episodes.tasks import EpisodeShape
from dfq_mm.core.precision import without_autocast

CHANNELS = 16


def _project(points: Tensor, maps: Tensor) -> Tensor:
    """``[N, D]`` to unit vectors ``[problems, N, CHANNELS]``."""
    with without_autocast(points):
        return F.normalize(points @ maps, dim=-1, eps=1e-6)


def _sample_alignment(projected: Tensor, labels: Tensor, prototypes: Tensor) -> Tensor:
    terms = [
        sample_alignment_loss(points, classes, general, hinge=True, balanced=True)
        for points, classes, general in zip(projected, labels, prototypes, strict=True)
    ]
    return torch.stack(terms).mean()


class Projection(nn.Module):
    """A linear map of the classifier's input, and a free prototype for each class in its image.

    Aligning the classifier's own input and weights would fight the task for them. Each sigmoid
    output is a two-class problem, and has a map of its own.
    """

    def __init__(self, features: int, outputs: int, sigmoid: bool) -> None:
        super().__init__()
        problems, classes = (outputs, 2) if sigmoid else (1, outputs)
        self.maps = nn.Parameter(torch.randn(problems, features, CHANNELS) / features**0.5)
        self.prototypes = nn.Parameter(F.normalize(torch.randn(problems, classes, CHANNELS), dim=2))

    def forward(
        self,
        embedded: Embedded,
        labels: Tensor,
        shape: EpisodeShape,
        *,
        sigmoid: bool,
        temperature: float,
        max_pixels: int | None,
        inner: EpisodeSettings | None = None,
    ) -> tuple[Tensor, Tensor]:
        """As ``alignment_losses``, with the authors' hinge and equal weight for each class present.

        With ``inner``, the map and the prototypes first take Eq. 1's step on the meta-train.
        """
        points, labels = sampled_points(embedded.embeddings, labels, sigmoid, max_pixels)
        cut = len(points) // shape.size * shape.meta_train_size
        maps: Tensor = self.maps
        prototypes: Tensor = self.prototypes
        if inner is not None and inner.inner_lr > 0:
            train = points[:cut] if inner.second_order else points[:cut].detach()
            loss = _sample_alignment(_project(train, maps), labels[:, :cut], prototypes)
            gradients = inner_gradients(loss, [maps, prototypes], inner.second_order, None)
            maps, prototypes = inner_step(gradients, inner)
        projected, terms = _project(points, maps), []
        for own, truth, general in zip(projected, labels, prototypes, strict=True):
            sets, present = with_site_centroids(general, own[:cut], truth[:cut], shape.train_sites)
            valid = class_balance(truth[cut:], len(general))
            terms.append(
                prototype_alignment_loss(own[cut:], sets, temperature, present=present, valid=valid)
            )
        return _sample_alignment(projected, labels, prototypes), torch.stack(terms).mean()
