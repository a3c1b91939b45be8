"""RAM-DSIR (Zhou, Qi and Shi, ECCV 2022)."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from pydantic import NonNegativeFloat
from torch import Tensor, nn
from torch.nn import functional as F

from dfq_mm.core.augment import AmplitudeMix, Stack
from dfq_mm.core.contract.method import Method, Terms
from dfq_mm.core.contract.net import Batch, Net
from dfq_mm.core.contract.stages import deepest
from dfq_mm.core.precision import at_least_fp32
from dfq_mm.core.settings import Share, checked


def consistency(first: Tensor, second: Tensor, sigmoid: bool) -> Tensor:
    """KL both ways between two sets of logits, averaged over their elements."""
    a, b = (
        F.logsigmoid(logits) if sigmoid else logits.log_softmax(1)
        for logits in map(at_least_fp32, (first, second))
    )
    return ((a.exp() - b.exp()) * (a - b)).mean()


class SiteNorm(nn.Module):
    """One training-mode BatchNorm for each site, over that site's samples in the batch."""

    def __init__(self, sites: int, channels: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(sites, channels, 1))
        self.bias = nn.Parameter(torch.zeros(sites, channels, 1))

    def forward(self, features: Tensor, sites: Tensor) -> Tensor:
        flat = at_least_fp32(features).flatten(2)
        peers = (sites == sites.unsqueeze(1))[..., None, None]

        def site_mean(values: Tensor) -> Tensor:
            return (peers * values.mean(2, keepdim=True)).sum(1) / peers.sum(1)

        centred = flat - site_mean(flat)
        scale = self.weight[sites] * torch.rsqrt(site_mean(centred.square()) + 1e-5)
        return torch.addcmul(self.bias[sites], centred, scale).view(features.shape)


class Restorer(nn.Module):
    """A decoder with no skips, from the deepest features to an image in ±1."""

    def __init__(self, features: Tensor, image: Tensor, sites: int) -> None:
        super().__init__()
        levels = max(math.ceil(math.log2(image.shape[-1] / features.shape[-1])), 1)
        widths = [features.shape[1], *(min(8 << level, 128) for level in reversed(range(levels)))]
        convolution = nn.Conv2d if image.dim() == 4 else nn.Conv3d
        self.layers = nn.ModuleList(convolution(a, b, 3, padding=1) for a, b in pairwise(widths))
        self.norms = nn.ModuleList(SiteNorm(sites, width) for width in widths[1:])
        self.output = convolution(widths[-1], image.shape[1], 1)

    def forward(self, features: Tensor, sites: Tensor, grid: Sequence[int]) -> Tensor:
        mode = "bilinear" if len(grid) == 2 else "trilinear"
        for done, (layer, norm) in enumerate(zip(self.layers, self.norms, strict=True), start=1):
            size = [max(side >> (len(self.layers) - done), 1) for side in grid]
            features = F.interpolate(norm(layer(features), sites).relu(), size, mode=mode)
        return self.output(features).tanh()


class RAMDSIR(Method):
    """Also segments a copy with another site's Fourier amplitudes, and restores the original.

    Args:
        band: see ``AmplitudeMix``.
        consistency_weight: of the agreement between the two segmentations.
        restoration_weight: of each site's mean squared error.
    """

    least_sites = 2
    tasks = ("segmentation",)

    @checked
    def __init__(
        self,
        band: Share = 0.1,
        consistency_weight: NonNegativeFloat = 0.5,
        restoration_weight: NonNegativeFloat = 0.1,
    ) -> None:
        super().__init__()
        self.mix = Stack((AmplitudeMix(prob=1.0, band=band, max_share=0.9),))
        self.consistency_weight, self.restoration_weight = consistency_weight, restoration_weight

    def attach(self, net: Net) -> None:
        self.encoded, self.classified = net.watch(net.encoder), net.watch(net.classifier)
        features = deepest(net.rehearsed(self.encoded).output)
        if features.dim() != net.example.dim():
            raise ValueError("the encoder gives no feature map to restore an image from")
        if net.rehearsed(self.classified).output.shape[1] != net.rehearse().shape[1]:
            raise ValueError("the network's logits are not the output of its classifier")
        self.restorer = Restorer(features, net.example, net.sites)

    def losses(self, net: Net, batch: Batch) -> Terms:
        plain, images = self.classified.output, batch.inputs
        loss = net.task_loss(net.augmented(batch, self.mix).inputs, batch.labels, batch.samples)
        restored = self.restorer(deepest(self.encoded.output), batch.sites, images.shape[2:])
        low, high = images.flatten(1).aminmax(dim=1, keepdim=True)
        original = 2 * (images.flatten(1) - low) / (high - low).clamp(min=1e-6) - 1
        error = (restored.flatten(1) - original).square().mean()
        agreement = consistency(plain, self.classified.output, net.sigmoid)
        return {
            "task_altered": loss,
            "consistency": self.consistency_weight * agreement,
            "restoration": self.restoration_weight * net.sites * error,
        }
