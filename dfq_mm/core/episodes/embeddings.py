"""From a classifier's input and weights to an episode's alignment losses."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from dfq_mm.core.episodes.alignment import (
    prototype_alignment_loss,
    sample_alignment_loss,
    with_site_centroids,
)
from dfq_mm.core.episodes.tasks import EpisodeShape
from dfq_mm.core.precision import at_least_fp32


@dataclass(frozen=True)
class Embedded:
    """What a classifier saw: its input ``[B, D, *spatial]`` and its weights ``[C, D]``."""

    embeddings: Tensor
    prototypes: Tensor


def check_classifier(classifier: nn.Module) -> None:
    """Refuse a module whose weights are not one vector for each class."""
    linear = isinstance(classifier, nn.Linear) or (
        isinstance(classifier, nn.Conv1d | nn.Conv2d | nn.Conv3d)
        and set(classifier.kernel_size) == {1}
        and classifier.groups == 1
    )
    if not linear:
        raise ValueError(
            "the classifier's weights serve as prototypes, so it must be a Linear or a 1×1 "
            f"convolution, not {classifier}"
        )


def embedded_by(classifier: nn.Module, inputs: Tensor) -> Embedded:
    """A classifier's input, with the weights that it has now."""
    channels_first = inputs.movedim(-1, 1) if isinstance(classifier, nn.Linear) else inputs
    return Embedded(channels_first, classifier.weight.flatten(1))  # type: ignore[operator]


@contextmanager
def watching(classifier: nn.Module) -> Iterator[list[Embedded]]:
    """Record each call of ``classifier``, with the weights that it had at that call."""
    calls: list[Embedded] = []
    with classifier.register_forward_pre_hook(lambda m, x: calls.append(embedded_by(m, x[0]))):
        yield calls


def at_centres(labels: Tensor, grid: torch.Size) -> Tensor:
    """Sample ``[B, R, *spatial]`` labels at the pixel centres of a coarser or finer grid."""
    if labels.dim() - 2 != len(grid):
        raise ValueError(
            f"labels have {labels.dim() - 2} spatial axes, but the embeddings have {len(grid)}"
        )
    for axis, size in enumerate(grid, start=2):
        if labels.shape[axis] != size:
            centres = 2 * torch.arange(size, device=labels.device) + 1
            labels = labels.index_select(axis, centres * labels.shape[axis] // (2 * size))
    return labels


def sampled_points(
    embeddings: Tensor, labels: Tensor, sigmoid: bool, max_pixels: int | None
) -> tuple[Tensor, Tensor]:
    """Embeddings as ``[N, D]``, sample after sample, and their labels as ``[problems, N]``.

    The arguments are those of ``alignment_losses``.
    """
    labels = at_centres(labels if sigmoid else labels.unsqueeze(1), embeddings.shape[2:])
    embeddings = embeddings.reshape(*embeddings.shape[:2], -1)
    labels = labels.reshape(*labels.shape[:2], -1)
    if max_pixels is not None and embeddings.shape[-1] > max_pixels:
        chosen = torch.randint(embeddings.shape[-1], (max_pixels,), device=embeddings.device)
        embeddings, labels = embeddings.index_select(2, chosen), labels.index_select(2, chosen)
    return at_least_fp32(embeddings).mT.flatten(0, 1), labels.transpose(0, 1).flatten(1)


def printed_alignment(
    embeddings: Tensor, labels: Tensor, general: Tensor, shape: EpisodeShape, temperature: float
) -> tuple[Tensor, Tensor]:
    """Eq. 4 and 5, for embeddings ``[N, D]`` in the episode's order."""
    cut = len(embeddings) // shape.size * shape.meta_train_size
    sets, present = with_site_centroids(general, embeddings[:cut], labels[:cut], shape.train_sites)
    valid = (labels[cut:] >= 0) & (labels[cut:] < len(general))
    return (
        sample_alignment_loss(embeddings, labels, general),
        prototype_alignment_loss(embeddings[cut:], sets, temperature, present=present, valid=valid),
    )


def alignment_losses(
    embedded: Embedded,
    labels: Tensor,
    shape: EpisodeShape,
    *,
    sigmoid: bool = False,
    temperature: float = 0.1,
    max_pixels: int | None = None,
    alignment: Callable[..., tuple[Tensor, Tensor]] = printed_alignment,
) -> tuple[Tensor, Tensor]:
    """An episode's sample alignment and prototype alignment, unweighted.

    Args:
        embedded: for the whole episode, meta-train sites first.
        labels: class indices ``[B, *spatial]`` or, with ``sigmoid``, ``[B, C, *spatial]`` of 0
            and 1. Any other value is ignored. Their resolution may differ from the embeddings'.
        shape: which samples belong to which part.
        sigmoid: each output is its own two-class problem with prototypes (−w, w); the losses are
            averaged over the outputs.
        temperature: of prototype alignment.
        max_pixels: use this many positions of each sample, drawn at random, to bound the memory.
        alignment: gives both losses for one problem.
    """
    points, labels = sampled_points(embedded.embeddings, labels, sigmoid, max_pixels)
    weights = embedded.prototypes
    problems = [torch.stack([-weight, weight]) for weight in weights] if sigmoid else [weights]
    terms = [
        torch.stack(alignment(points, classes, general, shape, temperature))
        for general, classes in zip(problems, labels, strict=True)
    ]
    sample, prototype = torch.stack(terms).mean(0)
    return sample, prototype
