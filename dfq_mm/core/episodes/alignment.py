"""Embedding alignment of ETTA-SE (Li et al., 2021), Eq. 4 and 5.

Both losses are means where the paper writes sums, so that their weights hold at any batch size.
Embeddings that take no part are masked rather than removed, which keeps every shape fixed.
"""

import torch
from torch import Tensor

from dfq_mm.core.precision import at_least_fp32, without_autocast


def _inverse_norm(vectors: Tensor) -> Tensor:
    # Smooth at zero, where dead ReLUs and absent classes put their vectors.
    return torch.rsqrt(vectors.square().sum(-1) + 1e-12)


def _cosines(prototypes: Tensor, embeddings: Tensor) -> Tensor:
    """``[..., C, D]`` and ``[N, D]`` to ``[..., C, N]``."""
    embeddings = at_least_fp32(embeddings)
    prototypes = prototypes.to(embeddings.dtype)
    directions = (prototypes * _inverse_norm(prototypes).unsqueeze(-1)).flatten(0, -2)
    with without_autocast(embeddings):
        cosines = directions @ embeddings.T * _inverse_norm(embeddings)
    return cosines.unflatten(0, prototypes.shape[:-1])


def one_hot(labels: Tensor, classes: int) -> Tensor:
    """``[..., N]`` to one-hot ``[..., C, N]``; a label outside the classes belongs to none."""
    return labels.unsqueeze(-2) == torch.arange(classes, device=labels.device).unsqueeze(-1)


def masked_mean(values: Tensor, keep: Tensor) -> Tensor:
    return (values * keep).sum() / keep.sum().clamp(min=1)


def class_balance(labels: Tensor, classes: int) -> Tensor:
    """Weights ``[N]`` that add up to 1 in each class that is present, and are 0 outside them."""
    members = one_hot(labels, classes)
    return (members / members.sum(1, keepdim=True).clamp(min=1)).sum(0)


def symmetric_kl(first: Tensor, second: Tensor) -> Tensor:
    """½(KL(a‖b) + KL(b‖a)) of the softmaxes over axis 1 of two sets of logits."""
    log_a, log_b = first.log_softmax(1), second.log_softmax(1)
    return 0.5 * ((log_a.exp() - log_b.exp()) * (log_a - log_b)).sum(1)


def sample_alignment_loss(
    embeddings: Tensor,
    labels: Tensor,
    prototypes: Tensor,
    *,
    hinge: bool = False,
    balanced: bool = False,
) -> Tensor:
    """Eq. 4: 1 − cos to the own class's prototype, plus the sum of cos to the others.

    Args:
        embeddings: ``[N, D]``.
        labels: ``[N]``. An embedding whose label is outside ``0..C-1`` takes no part.
        prototypes: ``[C, D]``, the classifier's weight vectors.
        hinge: as the authors' code does, count only the largest other cosine, and only above 0.
        balanced: give each class that is present the same total weight.
    """
    cosines = _cosines(prototypes, embeddings)
    in_class = one_hot(labels, len(prototypes))
    if hinge:
        costs = 1 - (cosines * in_class).sum(0) + cosines.masked_fill(in_class, 0).amax(0)
    else:
        costs = 1 + torch.where(in_class, -cosines, cosines).sum(0)
    return masked_mean(
        costs, class_balance(labels, len(prototypes)) if balanced else in_class.any(0)
    )


def prototype_alignment_loss(
    queries: Tensor,
    prototype_sets: Tensor,
    temperature: float = 0.1,
    *,
    present: Tensor | None = None,
    valid: Tensor | None = None,
) -> Tensor:
    """Eq. 5: the symmetric KL divergence between the predictions of each pair of prototype sets.

    Args:
        queries: ``[N, D]``, the meta-test embeddings.
        prototype_sets: ``[K, C, D]``.
        temperature: divides the cosines before the softmax.
        present: ``[K, C]`` booleans. A pair compares the classes that both of its sets have, and
            a pair with fewer than two such classes is left out of the mean.
        valid: ``[N]`` booleans, the queries that take part, or their weights.
    """
    sets, classes, _ = prototype_sets.shape
    logits = _cosines(prototype_sets, queries) / temperature
    if present is None:
        present = logits.new_ones((sets, classes), dtype=torch.bool)
    if valid is None:
        valid = logits.new_ones(len(queries), dtype=torch.bool)
    first, second = torch.triu_indices(sets, sets, 1, device=logits.device)
    shared = present[first] & present[second]
    of_first, of_second = (
        logits.index_select(0, side).masked_fill(~shared.unsqueeze(-1), -1e9)
        for side in (first, second)
    )
    return masked_mean(symmetric_kl(of_first, of_second), (shared.sum(1, keepdim=True) > 1) * valid)


def means_within(masks: Tensor, features: Tensor) -> tuple[Tensor, Tensor]:
    """Each sample's mean features ``[B, M, D]`` in each of its masks, and their sizes ``[B, M]``.

    ``masks`` is ``[B, M, *grid]``, and ``features`` is ``[B, D, *grid]``.
    """
    features = at_least_fp32(features).reshape(*features.shape[:2], -1)
    masks = masks.reshape(*masks.shape[:2], -1).to(features.dtype)
    sizes = masks.sum(2)
    with without_autocast(features):
        return masks @ features.mT / sizes.clamp(min=1).unsqueeze(2), sizes


def with_site_centroids(
    general: Tensor, embeddings: Tensor, labels: Tensor, sites: int
) -> tuple[Tensor, Tensor]:
    """Eq. 5's sets and what is present in them, from meta-train embeddings in equal blocks."""
    members = one_hot(labels.unflatten(0, (sites, -1)), len(general))
    centroids, sizes = means_within(members, embeddings.unflatten(0, (sites, -1)).mT)
    sets = torch.cat([centroids, general.unsqueeze(0).to(centroids.dtype)])
    return sets, torch.cat([sizes, torch.ones_like(sizes[:1])]) > 0
