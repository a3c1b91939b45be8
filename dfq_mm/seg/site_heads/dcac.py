"""DCAC (Hu et al., IEEE TMI 2023)."""

from collections.abc import Sequence
from typing import Any

import torch
from mmseg.registry import MODELS
from pydantic import NonNegativeFloat
from torch import Tensor, nn
from torch.nn import functional as F

from dfq_mm.core import Batch, Method, Net
from dfq_mm.core.contract.method import Objective, Terms
from dfq_mm.core.settings import checked
from dfq_mm.seg.site_heads.base import SiteHead


class DynamicConv(nn.Module):
    """A 1×1 convolution whose weights are, for each sample, a linear function of its code."""

    def __init__(self, code: int, channels: int, outputs: int) -> None:
        super().__init__()
        self.controller = nn.Linear(code, outputs * (channels + 1))
        # It starts near an ordinary convolution, since three small ones in a row learn slowly.
        nn.init.normal_(self.controller.weight, std=0.1 / (code * channels) ** 0.5)
        nn.init.normal_(self.controller.bias, std=channels**-0.5)

    def forward(self, features: Tensor, code: Tensor) -> Tensor:
        kernels = self.controller(code).unflatten(1, (-1, features.shape[1] + 1))
        result = torch.baddbmm(kernels[..., -1:], kernels[..., :-1], features.flatten(2))
        return result.unflatten(2, features.shape[2:])


@MODELS.register_module()
class DCACHead(SiteHead):
    """Classifies by convolutions that are made from the image's site, and from its content.

    It trains with the method ``DCAC``. The arguments are ``SiteHead``'s, without ``shares``.
    """

    #: In a training step, the true sites, which take the place of the predicted ones.
    true_sites: Tensor | None = None

    def __init__(self, **options: Any) -> None:
        options.pop("shares", None)
        super().__init__(**options)
        outputs = self.conv_seg.out_channels
        width, deepest = self.max_sites * outputs, self.in_channels[-1]
        self.conv_seg = nn.Conv2d(self.conv_seg.in_channels, width, 1)
        self.site_classifier = nn.Linear(sum(self.in_channels), self.max_sites)
        self.by_site = DynamicConv(self.max_sites, width, width)
        self.by_content = nn.ModuleList(
            DynamicConv(deepest, width, count) for count in (width, width, outputs)
        )

    def forward(self, inputs: Sequence[Tensor]) -> Tensor:
        stages = self._transform_inputs(inputs)
        pooled = [stage.mean((2, 3)) for stage in stages]
        code = self.among_sites(self.site_classifier(torch.cat(pooled, 1).detach())).softmax(1)
        if self.true_sites is not None:
            code = torch.zeros_like(code).scatter_(1, self.true_sites.unsqueeze(1), 1)
        features = self.cls_seg(self.fuse(stages))
        features = features - F.instance_norm(self.by_site(features, code.to(features.dtype)))
        for layer in self.by_content:
            features = layer(F.leaky_relu(features), pooled[-1])
        return features


class DCAC(Method):
    """Tells a ``DCACHead`` each sample's site, and teaches it to recognise them.

    Args:
        weight: of the site classifier's cross-entropy, which reaches no other weight.
    """

    least_sites = 2
    tasks = ("segmentation",)

    @checked
    def __init__(self, weight: NonNegativeFloat = 1.0) -> None:
        super().__init__()
        self.weight = weight

    def attach(self, net: Net) -> None:
        head = DCACHead.taught_in(net)
        self._head, self.tap = (head,), net.watch(head.site_classifier)

    def passes(self, net: Net, batch: Batch, objective: Objective) -> Terms:
        (head,) = self._head
        head.true_sites = batch.sites
        try:
            terms = objective(batch)
        finally:
            head.true_sites = None
        site = F.cross_entropy(head.among_sites(self.tap.output), batch.sites)
        return {**terms, "task_site": self.weight * site}
