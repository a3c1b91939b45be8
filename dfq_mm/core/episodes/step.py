"""The episodic step of ETTA-SE (Li et al., 2021), Eq. 1, 2 and 6, for any host."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, Literal

import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from pydantic.dataclasses import dataclass
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from dfq_mm.core.episodes.embeddings import alignment_losses, check_classifier, watching
from dfq_mm.core.episodes.fast_weights import call_with
from dfq_mm.core.episodes.tasks import EpisodeShape
from dfq_mm.core.precision import without_autocast


@dataclass(frozen=True)
class EpisodeSettings:
    """The defaults are the paper's.

    Attributes:
        inner_lr: α of Eq. 1.
        inner_clip: the inner gradient is clipped to this norm; ``None`` leaves it.
        second_order: differentiate through the inner gradient.
        adapt: what the inner step changes: ``"all"`` or ``"classifier"``.
        sample_weight: γ₁, of sample alignment.
        prototype_weight: γ₂, of prototype alignment.
        meta_test_weight: of the task loss on the meta-test. ``None`` is 1 when both alignment
            weights are 0, and 0 otherwise.
        temperature: of prototype alignment.
        max_pixels: the positions of each sample that alignment draws; ``None`` takes all.
    """

    inner_lr: NonNegativeFloat = 5e-5
    inner_clip: PositiveFloat | None = 2.0
    second_order: bool = False
    adapt: Literal["all", "classifier"] = "all"
    sample_weight: NonNegativeFloat = 1.0
    prototype_weight: NonNegativeFloat = 0.5
    meta_test_weight: NonNegativeFloat | None = None
    temperature: PositiveFloat = 0.1
    max_pixels: PositiveInt | None = None

    @property
    def aligns(self) -> bool:
        return self.sample_weight > 0 or self.prototype_weight > 0

    def weighted(self, sample: Tensor, prototype: Tensor) -> dict[str, Tensor]:
        """The two alignment losses as terms, without one whose weight is 0."""
        terms = {
            "sample_alignment": (self.sample_weight, sample),
            "prototype_alignment": (self.prototype_weight, prototype),
        }
        return {name: weight * loss for name, (weight, loss) in terms.items() if weight > 0}

    @property
    def task_weight_on_meta_test(self) -> float:
        if self.meta_test_weight is None:
            return 0.0 if self.aligns else 1.0
        return self.meta_test_weight


class _FirstOrder(torch.autograd.Function):
    """Returns the task loss and the fast weights; its backward reuses the inner gradient.

    The task loss's graph is then walked once and freed before the second pass, while the host
    still makes one ordinary ``backward()``, with its scaler, accumulation and DDP averaging.
    """

    @staticmethod
    def forward(
        ctx: Any, loss: Tensor, gradients: list[Tensor], fast: list[Tensor], *_parameters: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.gradients = gradients
        return (loss.clone(), *fast)

    @staticmethod
    def backward(ctx: Any, loss_gradient: Tensor, *fast_gradients: Tensor) -> tuple[Any, ...]:
        total = torch._foreach_mul(ctx.gradients, loss_gradient)
        torch._foreach_add_(total, fast_gradients)
        return (None, None, None, *total)


def inner_gradients(
    loss: Tensor, parameters: Sequence[Tensor], keep_graph: bool, scale: Tensor | float | None
) -> dict[Tensor, Tensor]:
    """By parameter, without those that ``loss`` does not reach. ``scale`` is divided out again."""
    with without_autocast(loss):
        gradients = torch.autograd.grad(
            loss if scale is None else loss * scale,
            parameters,
            create_graph=keep_graph,
            allow_unused=True,
        )
    return {
        parameter: gradient if scale is None else gradient / scale
        for parameter, gradient in zip(parameters, gradients, strict=True)
        if gradient is not None
    }


def inner_step(gradients: Mapping[Tensor, Tensor], settings: EpisodeSettings) -> list[Tensor]:
    """Eq. 1: θ − α·clip(g), in the parameters' own precision."""
    parameters, values = list(gradients), list(gradients.values())
    rate = values[0].new_full((), settings.inner_lr)
    if settings.inner_clip is not None:
        norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(values)))
        rate = rate * settings.inner_clip / norm.clamp(min=settings.inner_clip)
    if settings.second_order:
        return [p - rate * g for p, g in zip(parameters, values, strict=True)]
    return list(torch._foreach_sub(parameters, torch._foreach_mul(values, rate)))


def adapt(
    loss: Tensor,
    trained: Iterable[Tensor],
    network: nn.Module,
    classifier: nn.Module,
    settings: EpisodeSettings,
    scale: Tensor | float | None,
) -> tuple[Tensor, dict[Tensor, Tensor]]:
    """The task loss, ready for the outer backward, and the fast weights by parameter."""
    owner = network if settings.adapt == "all" else classifier
    adapted: list[Tensor] = [p for p in owner.parameters() if p.requires_grad]
    if not adapted:
        raise ValueError(f"adapt={settings.adapt!r}, but those parameters are all frozen")
    if settings.second_order:
        gradients = inner_gradients(loss, adapted, True, scale)
        return loss, dict(zip(gradients, inner_step(gradients, settings), strict=True))
    gradients = inner_gradients(loss, [p for p in trained if p.requires_grad], False, scale)
    with torch.no_grad():
        moving = {p: gradients[p] for p in adapted if p in gradients}
        moved = dict(zip(moving, inner_step(moving, settings), strict=True))
        values = [moved[p] if p in moved else p.clone() for p in gradients]
    loss, *fast = _FirstOrder.apply(loss.detach(), list(gradients.values()), values, *gradients)
    return loss, dict(zip(gradients, fast, strict=True))


def episodic_losses(
    network: nn.Module,
    classifier: nn.Module,
    *,
    task_loss: Callable[[slice], Tensor],
    forward: Callable[[slice], object],
    labels: Tensor,
    shape: EpisodeShape,
    settings: EpisodeSettings,
    sigmoid: bool = False,
    loss_scale: Tensor | float | None = None,
    trained: Iterable[Tensor] | None = None,
    align: Callable[..., tuple[Tensor, Tensor]] = alignment_losses,
) -> dict[str, Tensor]:
    """One episode's weighted loss terms. Their sum is the objective of Eq. 2.

    Call ``backward()`` on the sum, as on any loss. No parameter's value or ``.grad`` is changed
    here, and only the meta-train pass updates BatchNorm. Under DDP, call it in ``run_through``.

    Args:
        network: the bare network, without a DDP wrapper.
        classifier: its last Linear or 1×1 convolution, whose input is the embedding.
        task_loss: runs the network on those samples of the batch and returns the task loss.
        forward: runs the network on those samples, at least as far as the classifier.
        labels: of the whole batch, as ``alignment_losses`` takes them.
        shape: the order of the batch.
        settings: of the method.
        sigmoid: whether each output is a sigmoid of its own.
        loss_scale: the fp16 gradient scaler's factor. It guards the inner gradient against
            underflow, and is divided out again before the inner step.
        trained: all that the task loss depends on, if that is more than the network's parameters.
        align: in place of ``alignment_losses``.

    Returns:
        ``task`` and, where their weights are not 0, ``sample_alignment``, ``prototype_alignment``
        and ``meta_test``.
    """
    if len(labels) != shape.size:
        raise ValueError(f"the episode has {len(labels)} samples instead of {shape.size}")
    # Fused attention has no second derivative.
    with sdpa_kernel(SDPBackend.MATH) if settings.second_order else nullcontext():
        loss = task_loss(slice(0, shape.meta_train_size))
    trained = network.parameters() if trained is None else trained
    loss, fast_weights = adapt(loss, trained, network, classifier, settings, loss_scale)
    terms = {"task": loss}

    if settings.aligns:
        check_classifier(classifier)
        with watching(classifier) as calls:
            call_with(network, fast_weights, lambda: forward(slice(0, shape.size)))
        if not calls:
            raise ValueError(f"the forward pass never reached the classifier {classifier}")
        sample, prototype = align(
            calls[-1],
            labels,
            shape,
            sigmoid=sigmoid,
            temperature=settings.temperature,
            max_pixels=settings.max_pixels,
        )
        terms |= settings.weighted(sample, prototype)
    if settings.task_weight_on_meta_test > 0:
        meta_test = slice(shape.meta_train_size, shape.size)
        loss = call_with(network, fast_weights, lambda: task_loss(meta_test))
        terms["meta_test"] = settings.task_weight_on_meta_test * loss
    return terms
