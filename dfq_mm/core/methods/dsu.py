"""DSU, or domain shifts with uncertainty (Li et al., ICLR 2022)."""

from collections.abc import Sequence

import torch
from pydantic import StrictInt
from torch import Tensor

from dfq_mm.core.contract.method import Method
from dfq_mm.core.contract.net import Net
from dfq_mm.core.contract.styles import EPSILON, chosen_stages, restyle_after, style
from dfq_mm.core.settings import Share, checked


def perturb_style(features: Tensor) -> Tensor:
    """Move each mean and deviation by Gaussian noise as wide as the batch's spread of it."""
    mean, deviation = style(features)
    # A batch of one has no spread, where the unbiased variance would be NaN.
    correction = min(len(features) - 1, 1)
    new_mean, new_deviation = (
        stat + torch.randn_like(stat) * (stat.var(0, correction=correction) + EPSILON).sqrt()
        for stat in (mean, deviation)
    )
    return (features - mean) / deviation * new_deviation + new_mean


class DSU(Method):
    """Draws the style of each sample's features from around its own.

    Args:
        prob: the share of steps in which each stage is perturbed.
        stages: by place or by name; by default all.
    """

    @checked
    def __init__(self, prob: Share = 0.5, stages: Sequence[StrictInt | str] | None = None) -> None:
        super().__init__()
        self.prob, self.stages = prob, stages

    def attach(self, net: Net) -> None:
        stages = range(len(net.stages)) if self.stages is None else self.stages
        restyle_after(net, chosen_stages(net, stages), self.prob, perturb_style)
