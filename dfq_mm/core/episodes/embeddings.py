"""From a classifier's input and weights to an episode's alignment losses."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from dfq_mm.core.episodes.alignment import (
    class_centroids,
    prototype_alignment_loss,
    sample_alignment_loss,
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


@contextmanager
def watching(classifier: nn.Module) -> Iterator[list[Embedded]]:
    """Record each call of ``classifier``, with the weights that it had at that call."""
    calls: list[Embedded] = []

    def record(module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        weight = module.weight
        assert isinstance(weight, Tensor)
        channels_first = inputs[0].movedim(-1, 1) if isinstance(module, nn.Linear) else inputs[0]
        calls.append(Embedded(channels_first, weight.flatten(1)))

    handle = classifier.register_forward_pre_hook(record)
    try:
        yield calls
    finally:
        handle.remove()


def _at_centres(labels: Tensor, grid: torch.Size) -> Tensor:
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


def alignment_losses(
    embedded: Embedded,
    labels: Tensor,
    shape: EpisodeShape,
    *,
    sigmoid: bool = False,
    temperature: float = 0.1,
    max_pixels: int | None = None,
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
    """
    embeddings, prototypes = embedded.embeddings, embedded.prototypes
    labels = _at_centres(labels if sigmoid else labels.unsqueeze(1), embeddings.shape[2:])
    embeddings = embeddings.reshape(*embeddings.shape[:2], -1)
    labels = labels.reshape(*labels.shape[:2], -1)
    positions = embeddings.shape[-1]
    if max_pixels is not None and positions > max_pixels:
        chosen = torch.randint(positions, (max_pixels,), device=embeddings.device)
        embeddings, labels = embeddings.index_select(2, chosen), labels.index_select(2, chosen)
        positions = max_pixels
    flat = at_least_fp32(embeddings).transpose(0, 1).flatten(1).T
    problems = (
        [torch.stack([-weight, weight]) for weight in prototypes] if sigmoid else [prototypes]
    )
    cut = shape.meta_train_size * positions
    train, test = flat.split([cut, len(flat) - cut])

    sample_terms, prototype_terms = [], []
    for general, classes in zip(problems, labels.transpose(0, 1).flatten(1), strict=True):
        sample_terms.append(sample_alignment_loss(flat, classes, general))
        centroids, present = class_centroids(
            train.unflatten(0, (shape.train_sites, -1)),
            classes[:cut].unflatten(0, (shape.train_sites, -1)),
            len(general),
        )
        prototype_terms.append(
            prototype_alignment_loss(
                test,
                torch.cat([centroids, general.unsqueeze(0).to(centroids.dtype)]),
                temperature,
                present=torch.cat([present, torch.ones_like(present[:1])]),
                valid=(classes[cut:] >= 0) & (classes[cut:] < len(general)),
            )
        )
    return torch.stack(sample_terms).mean(), torch.stack(prototype_terms).mean()
