"""MixStyle (Zhou et al., ICLR 2021)."""

from collections.abc import Sequence

import torch
from pydantic import PositiveFloat, StrictInt
from torch import Tensor

from dfq_mm.core.contract.method import Method
from dfq_mm.core.contract.net import Net
from dfq_mm.core.contract.styles import chosen_stages, restyle_after, style
from dfq_mm.core.settings import Share, checked


def mix_style(features: Tensor, partners: Tensor, own_share: Tensor) -> Tensor:
    """Give sample i the style λᵢ·own + (1 − λᵢ)·that of sample ``partners[i]``."""
    mean, deviation = style(features.detach())
    share = own_share.view(-1, *[1] * (features.dim() - 1))
    mixed_mean, mixed_deviation = (torch.lerp(s[partners], s, share) for s in (mean, deviation))
    return (features - mean) / deviation * mixed_deviation + mixed_mean


class MixStyle(Method):
    """Mixes the style of each sample's shallow features with that of another in the batch.

    Args:
        prob: the share of steps in which each stage is mixed.
        alpha: λ is drawn from Beta(α, α).
        stages: by place or by name; by default the first three, but never the last.
    """

    @checked
    def __init__(
        self,
        prob: Share = 0.5,
        alpha: PositiveFloat = 0.1,
        stages: Sequence[StrictInt | str] | None = None,
    ) -> None:
        super().__init__()
        self.prob, self.alpha, self.stages = prob, alpha, stages

    def attach(self, net: Net) -> None:
        stages = range(min(3, len(net.stages) - 1)) if self.stages is None else self.stages
        restyle_after(net, chosen_stages(net, stages), self.prob, self.mix)

    def mix(self, features: Tensor) -> Tensor:
        alpha = features.new_full((len(features),), self.alpha)
        share = torch.distributions.Beta(alpha, alpha, validate_args=False).sample()
        return mix_style(features, torch.rand_like(alpha).argsort(), share)
