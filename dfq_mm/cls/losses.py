"""Losses for several labels a case, in which an unknown finding takes no part.

Their targets are ``[N, findings]`` from 0 to 1, with NaN for unknown. That survives Mixup, and
makes a loss that knows nothing of it fail at once.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from mmpretrain.registry import MODELS
from torch import Tensor, nn
from torch.nn import functional as F


def _known_only(losses: Tensor, targets: Tensor) -> Tensor:
    return torch.where(targets.isnan(), 0, losses).sum()


@MODELS.register_module()
class FindingLoss(nn.Module):
    """Binary cross-entropy, as the mean over the known findings of a batch.

    Args:
        positive_weights: of each finding's positive cases. A weight of w would multiply the learnt
            odds by w, so the loss sees the logits raised by log w, and the model's own stay true.
    """

    weights: Tensor

    def __init__(self, positive_weights: Sequence[float] | float = 1.0) -> None:
        super().__init__()
        weights = torch.tensor(positive_weights, dtype=torch.float32)
        if not (weights > 0).all():
            raise ValueError(f"positive_weights must be above 0, not {positive_weights}")
        self.register_buffer("weights", weights, persistent=False)

    def forward(self, logits: Tensor, targets: Tensor, **_: Any) -> Tensor:
        losses = F.binary_cross_entropy_with_logits(
            logits.float() + self.weights.log(),
            targets.nan_to_num(),
            pos_weight=self.weights,
            reduction="none",
        )
        return _known_only(losses, targets) / (~targets.isnan()).sum().clamp(min=1)


@MODELS.register_module()
class KnownFindingsLoss(nn.Module):
    """One of mmpretrain's multi-label losses, summed over the known findings of each image."""

    def __init__(self, loss: Mapping[str, Any]) -> None:
        super().__init__()
        self.loss = MODELS.build(loss)

    def forward(self, logits: Tensor, targets: Tensor, **_: Any) -> Tensor:
        losses = self.loss(logits, targets.nan_to_num(), reduction_override="none")
        return _known_only(losses, targets) / len(logits)
