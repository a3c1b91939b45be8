"""A U-Net's decoder for any backbone."""

from collections.abc import Sequence

import torch
from mmcv.cnn import ConvModule
from mmseg.registry import MODELS
from torch import Tensor, nn
from torch.nn import functional as F

from dfq_mm.seg.fusion_head import FusionHead


@MODELS.register_module()
class UNetHead(FusionHead):
    """Goes up from the coarsest stage, and merges each finer one by a 3×3 convolution.

    With one stage it is the classifier alone. The arguments are ``FusionHead``'s. ``channels`` is
    the width at the finest stage, and doubles with each coarser one.
    """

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
