"""DoFE (Wang et al., IEEE TMI 2020)."""

from collections.abc import Sequence
from typing import Any

import torch
from mmseg.registry import MODELS
from pydantic import NonNegativeFloat
from torch import Tensor, nn
from torch.nn import functional as F

from dfq_mm.core import Batch, Method, Net
from dfq_mm.core.contract.method import Terms
from dfq_mm.core.settings import Share, checked
from dfq_mm.seg.site_heads.base import SiteHead


class _VectorNorm(nn.BatchNorm1d):
    """A lone sample has no spread, so it takes the running statistics in training too."""

    def forward(self, vectors: Tensor) -> Tensor:
        if not self.training or len(vectors) > 1:
            return super().forward(vectors)
        statistics = self.running_mean, self.running_var
        return F.batch_norm(vectors, *statistics, self.weight, self.bias, eps=self.eps)


@MODELS.register_module()
class DoFEHead(SiteHead):
    """Adds to the decoder's features the mean features of the sites that the image resembles.

    It trains with the method ``DoFE``. The arguments are ``SiteHead``'s.
    """

    pool: Tensor

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        deepest = self.in_channels[-1]
        self.site_branch = nn.Sequential(
            _VectorNorm(deepest), nn.ReLU(), nn.Linear(deepest, self.max_sites)
        )
        self.selector = nn.Conv2d(self.channels, self.channels, 1)
        self.register_buffer("pool", torch.zeros(self.max_sites, self.channels))

    def forward(self, inputs: Sequence[Tensor]) -> Tensor:
        stages = self._transform_inputs(inputs)
        features = self.fuse(stages)
        likeness = self.among_sites(self.site_branch(stages[-1].amax((2, 3)))).softmax(1)
        # DoFE updates the pool in place before the backward pass, which needs the old values.
        pooled = likeness.to(self.pool.dtype) @ self.pool.clone()
        return self.cls_seg(features + self.selector(features).tanh() * pooled[..., None, None])


def soft_site_labels(is_site: Tensor, in_use: Tensor) -> Tensor:
    """For one-hot booleans: 0.8 to 1 for the true site, and the rest at random for the others."""
    true_share = torch.empty(len(is_site), 1, device=is_site.device).uniform_(0.8, 1)
    others = torch.empty(is_site.shape, device=is_site.device).uniform_(1e-3, 1) * (
        in_use & ~is_site
    )
    return torch.where(is_site, true_share, (1 - true_share) * others / others.sum(1, keepdim=True))


class DoFE(Method):
    """Teaches a ``DoFEHead`` the sites, and keeps its pool of their mean features.

    Args:
        weight: of the squared error of the site probabilities.
        momentum: of the pool.
    """

    least_sites = 2
    tasks = ("segmentation",)

    @checked
    def __init__(self, weight: NonNegativeFloat = 0.1, momentum: Share = 0.9) -> None:
        super().__init__()
        self.weight, self.momentum = weight, momentum

    def attach(self, net: Net) -> None:
        head = DoFEHead.taught_in(net)
        self._head = (head,)
        self.sites, self.features = net.watch(head.site_branch), net.watch(head.selector)

    def losses(self, net: Net, batch: Batch) -> Terms:
        (head,) = self._head
        is_site = batch.sites.unsqueeze(1) == torch.arange(
            head.max_sites, device=batch.sites.device
        )
        means = self.features.input.detach().mean((2, 3), dtype=head.pool.dtype)
        counts = is_site.sum(0).unsqueeze(1)
        of_sites = (is_site.unsqueeze(2) * means.unsqueeze(1)).sum(0) / counts.clamp(min=1)
        head.pool += (of_sites - head.pool) * (counts > 0) * (1 - self.momentum)
        error = head.among_sites(self.sites.output).softmax(1) - soft_site_labels(
            is_site, head.in_use
        )
        return {"site": self.weight * error.square().sum(1).mean() / net.sites}
