"""Whitening losses of DFQ (Bi et al., AAAI 2024). Features are ``[B, C, *spatial]``."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dfq_mm.core.precision import at_least_fp32, without_autocast

EPSILON = 1e-5
# The stages of MiT-B1 to B5, on which the paper chose its λ.
_PAPER_WIDTHS = (64, 128, 320, 512)
_PAPER_WEIGHT = 1e-4
# The most that a "relative" term can be at the paper's λ, as a share of the task loss.
_SHARE_OF_TASK = 0.1


def _by_position(features: Tensor) -> Tensor:
    if features.dim() < 3:
        raise ValueError(f"features must be [B, C, *spatial], not {list(features.shape)}")
    return at_least_fp32(features).flatten(2)


def _check_reduction(reduction: str) -> None:
    if reduction not in ("sum", "mean"):
        raise ValueError(f"reduction must be 'sum' or 'mean', not {reduction!r}")


def _pairs(channels: int) -> int:
    return channels * (channels - 1) // 2


def pairs_over_papers(widths: Iterable[int]) -> float:
    """The channel pairs in stages of these widths, as a multiple of those in the paper's."""
    return sum(map(_pairs, widths)) / sum(map(_pairs, _PAPER_WIDTHS))


def _with_positions(stages: Sequence[Tensor]) -> list[Tensor]:
    """The stages that have more than one position, and so a correlation."""
    return [stage for stage in stages if stage[0, 0].numel() > 1]


class _Gram(torch.autograd.Function):
    """``x @ x.mT``, outside autocast both ways: compiling would put it around the backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        with without_autocast(x):
            return x @ x.mT

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        (x,) = ctx.saved_tensors
        with without_autocast(x):
            return torch.baddbmm(gradient @ x, gradient.mT, x)


def _gram(features: Tensor) -> Tensor:
    return _Gram.apply(features * features.shape[-1] ** -0.5)


def standardize(features: Tensor) -> Tensor:
    """Eq. 7: zero mean and unit population variance for each channel of each sample, in fp32."""
    flat = _by_position(features)
    centred = flat - flat.mean(-1, keepdim=True)
    variance = centred.square().mean(-1, keepdim=True)
    return (centred * torch.rsqrt(variance + EPSILON)).view(features.shape)


def correlation(features: Tensor) -> Tensor:
    """Each sample's channel correlation matrix, ``[B, C, C]``."""
    return _gram(standardize(features).flatten(2))


def rdwt_loss(features: Tensor, reduction: str = "sum") -> Tensor:
    """Eq. 9: the absolute correlations strictly above the diagonal, averaged over the batch.

    ``reduction="mean"`` averages over the channel pairs instead of adding them up, so that the
    loss does not grow with C². Features with a single position cost nothing.
    """
    _check_reduction(reduction)
    total = correlation(features).abs().sum(0).triu(1).sum() / len(features)
    return total if reduction == "sum" else total / max(_pairs(features.shape[1]), 1)


def dwt_loss(features: Tensor, reduction: str = "sum") -> Tensor:
    """Eq. 4: the L1 distance from the covariance to the identity, averaged over the batch.

    ``reduction="mean"`` averages over the C² entries. Features with a single position cost nothing.
    """
    _check_reduction(reduction)
    flat = _by_position(features)
    _, channels, positions = flat.shape
    covariance = _gram(flat - flat.mean(-1, keepdim=True))
    if positions > 1:
        covariance = covariance - torch.eye(channels, dtype=flat.dtype, device=flat.device)
    total = covariance.abs().sum((1, 2)).mean()
    return total if reduction == "sum" else total / channels**2


_LOSSES = {"rdwt": rdwt_loss, "dwt": dwt_loss}


@dataclass(frozen=True)
class WhiteningSettings:
    """The whitening term of Eq. 14.

    Attributes:
        weight: λ.
        stages: the stages that it acts on, counted from 0; ``None`` is all of them.
        kind: ``"rdwt"`` or ``"dwt"``.
        reduction: ``"sum"`` or ``"mean"`` over each stage's channel pairs. ``"scaled"`` is the sum
            that a network would have if all its stages had as many pairs together as the paper's.
            ``"relative"`` is the mean over pairs and stages, times the task loss, times 1,000 λ.
    """

    weight: float = _PAPER_WEIGHT
    stages: Sequence[int] | None = None
    kind: str = "rdwt"
    reduction: str = "sum"

    def __post_init__(self) -> None:
        if self.kind not in _LOSSES:
            raise ValueError(f"kind must be 'rdwt' or 'dwt', not {self.kind!r}")
        if not self.weight >= 0:
            raise ValueError(f"the whitening weight must not be negative, but is {self.weight}")
        if self.reduction not in ("scaled", "relative"):
            _check_reduction(self.reduction)
        if isinstance(self.stages, int):
            object.__setattr__(self, "stages", (self.stages,))

    @property
    def active(self) -> bool:
        """Whether the term can be anything but zero."""
        return self.weight > 0 and (self.stages is None or len(self.stages) > 0)

    def chosen_stages(self, count: int) -> list[int]:
        """The indices that ``stages`` picks among ``count`` stages."""
        if self.stages is None:
            return list(range(count))
        if any(not -count <= stage < count for stage in self.stages):
            raise ValueError(
                f"stages is {list(self.stages)}, but there are {count} stages: 0 to {count - 1}"
            )
        return sorted({stage % count for stage in self.stages})

    def loss(self, features: Sequence[Tensor], task_loss: Tensor | float = 1.0) -> Tensor:
        """The weighted term of the chosen stages of ``features``.

        Only ``"relative"`` reads ``task_loss``, which is 0 for a perfect prediction, and passes no
        gradient to it.
        """
        chosen = [features[stage] for stage in self.chosen_stages(len(features))]
        reduction = {"scaled": "sum", "relative": "mean"}.get(self.reduction, self.reduction)
        zero = features[0].new_zeros((), dtype=torch.float32)
        total = sum((_LOSSES[self.kind](stage, reduction) for stage in chosen), zero)
        if self.reduction == "scaled":
            pairs = pairs_over_papers(stage.shape[1] for stage in _with_positions(features))
            return self.weight / (pairs or 1) * total
        if self.reduction == "relative":
            mean = total / max(len(_with_positions(chosen)), 1)
            # Correlations are at most 1, but DWT's covariances grow with the features.
            bounded = mean / mean.detach().clamp(min=1)
            size = (zero + task_loss).detach().abs()
            return _SHARE_OF_TASK * self.weight / _PAPER_WEIGHT * size * bounded
        return self.weight * total
