"""ETTA-SE's default form, which aligns embeddings in a space that only training uses."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dfq_mm.core.contract.method import Terms
from dfq_mm.core.contract.net import Batch, Net
from dfq_mm.core.episodes.alignment import (
    class_balance,
    prototype_alignment_loss,
    sample_alignment_loss,
    with_site_centroids,
)
from dfq_mm.core.episodes.embeddings import Embedded, check_classifier, embedded_by, sampled_points
from dfq_mm.core.episodes.step import EpisodeSettings, inner_gradients, inner_step
from dfq_mm.core.episodes.tasks import EpisodeShape
from dfq_mm.core.methods.etta.printed import PrintedForm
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
        for vectors, truth, general in zip(projected, labels, prototypes, strict=True):
            meta_train, queries = vectors[:cut], vectors[cut:]
            sets, present = with_site_centroids(general, meta_train, truth[:cut], shape.train_sites)
            valid = class_balance(truth[cut:], len(general))
            terms.append(
                prototype_alignment_loss(queries, sets, temperature, present=present, valid=valid)
            )
        return _sample_alignment(projected, labels, prototypes), torch.stack(terms).mean()


class ProjectedForm(PrintedForm):
    """Synthesises its meta-test, and by default adapts only a ``Projection``, in one plain pass."""

    defaults: ClassVar = {**PrintedForm.defaults, "sample_weight": 0.1, "prototype_weight": 0.05}
    alter = 0.5

    def __init__(self, stated: Mapping[str, Any]) -> None:
        adapt, scores_meta_test = stated.get("adapt"), stated["meta_test_weight"] is not None
        if adapt == "projection" and scores_meta_test:
            raise ValueError("meta_test_weight needs an adapted network: leave out adapt")
        adapts_network = adapt in ("all", "classifier")
        super().__init__({**stated, "adapt": adapt if adapts_network else "all"})
        # Without alignment, an inner step can only be judged by the adapted network's task loss.
        scores_meta_test |= self.settings.inner_lr > 0 and not self.settings.aligns
        self.owns_passes = adapts_network or scores_meta_test

    def attach(self, net: Net) -> dict[str, nn.Module]:
        assert net.episode is not None
        if not self.settings.aligns:
            return {}
        check_classifier(net.classifier)
        outputs, features = net.classifier.get_parameter("weight").shape[:2]
        projection = Projection(features, outputs, net.sigmoid)
        self.align, self.tap = projection.forward, net.watch(net.classifier)
        if self.settings.meta_test_weight is None:
            # In two passes as in one, each sample counts alike in the task loss.
            weight = net.episode.meta_test_size / net.episode.meta_train_size
            self.settings = replace(self.settings, meta_test_weight=weight)
        return {"projection": projection}

    def losses(self, net: Net, batch: Batch) -> Terms:
        settings = self.settings
        if self.owns_passes or not settings.aligns:
            return {}
        alignments = self.align(
            embedded_by(net.classifier, self.tap.input),
            net.targets(batch.labels),
            net.episode,
            sigmoid=net.sigmoid,
            temperature=settings.temperature,
            max_pixels=settings.max_pixels,
            inner=settings,
        )
        return settings.weighted(*alignments)
