"""A U-Net's decoder for any backbone."""

from collections.abc import Sequence
from typing import Any

import torch
from mmcv.cnn import ConvModule
from mmseg.registry import MODELS
from torch import Tensor, nn
from torch.nn import functional as F

from dfq_mm.seg.fusion_head import FusionHead


@MODELS.register_module()
class UNetHead(FusionHead):
    """Goes up from the coarsest stage, and merges each finer one by a 3×3 convolution.

    With one stage it is the classifier alone.

    Args:
        shares: of the pixels, for each foreground class or region. The classifier starts from them,
            so that the first steps are not spent on silencing the small ones.
        **options: ``FusionHead``'s. ``channels`` is the width at the finest stage, and doubles with
            each coarser one.
    """

    def __init__(self, *, shares: Sequence[float] | None = None, **options: Any) -> None:
        super().__init__(**options)
        self.shares = shares

    def init_weights(self) -> None:
        super().init_weights()
        if self.shares:
            shares = torch.tensor(self.shares)
            odds = shares.logit() if self.regions else F.pad(shares.log(), (1, 0))
            self.conv_seg.get_parameter("bias").data.copy_(odds)

    def _build_fusion(self) -> None:
        layers = {"norm_cfg": self.norm_cfg, "act_cfg": self.act_cfg}
        self.narrow, self.merge = nn.ModuleList(), nn.ModuleList()
        coarser = self.in_channels[-1]
        for level, skip in reversed(list(enumerate(self.in_channels[:-1]))):
            width = self.channels << level
            self.narrow.append(nn.Conv2d(coarser, width, 1, bias=False))
            self.merge.append(ConvModule(width + skip, width, 3, padding=1, **layers))
            coarser = width

    def fuse(self, stages: Sequence[Tensor]) -> Tensor:
        *skips, fused = stages
        for narrow, merge, skip in zip(self.narrow, self.merge, reversed(skips), strict=True):
            wide = F.interpolate(
                narrow(fused), skip.shape[2:], mode="bilinear", align_corners=self.align_corners
            )
            fused = merge(torch.cat([wide, skip], 1))
        return fused
