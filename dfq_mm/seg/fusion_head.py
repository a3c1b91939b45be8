"""The linear decoder that DFQ builds on, and that is its baseline."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import torch
from mmcv.cnn import ConvModule
from mmseg.models.decode_heads.decode_head import BaseDecodeHead
from mmseg.registry import MODELS
from torch import Tensor, nn
from torch.nn import functional as F

from dfq_mm.core.contract.stages import finest_first
from dfq_mm.core.precision import at_least_fp32
from dfq_mm.data.errors import InputError
from dfq_mm.seg.losses import head_losses
from dfq_mm.seg.regions import class_scores


@MODELS.register_module()
class FusionHead(BaseDecodeHead):
    """Resizes all stages to the first, concatenates them, and fuses them by a 1×1 convolution.

    That is Eq. 13 of DFQ, and the first row of its Table 4.

    Args:
        in_channels: of each stage, in the backbone's order or finest first.
        channels: of the fused features.
        num_classes: with the background.
        regions: for overlapping sigmoid outputs, the classes in each region, outermost first.
            Region k is painted as class k + 1. Disc and cup are ``[[1, 2], [2]]``.
        embedding_channels: adds a linear layer of this width before the classifier, which
            ETTA-SE's printed form needs.
        sort_stages: take the stages finest first, whatever the backbone's order. ``in_channels``
            that only fall are then read as deepest first.
        shares: of the pixels, for each foreground class or region. The classifier starts from them,
            so that the first steps are not spent on silencing the small ones.
        **options: ``BaseDecodeHead``'s. The loss defaults to ``CrossEntropyDiceLoss``.
    """

    def __init__(
        self,
        in_channels: Sequence[int],
        channels: int = 768,
        *,
        num_classes: int,
        regions: Sequence[Sequence[int]] | None = None,
        embedding_channels: int | None = None,
        sort_stages: bool = True,
        shares: Sequence[float] | None = None,
        **options: Any,
    ) -> None:
        if not isinstance(in_channels, Sequence):
            raise ValueError(
                f"{type(self).__name__} needs in_channels as a list, one for each stage"
            )
        options.setdefault("in_index", list(range(len(in_channels))))
        options.setdefault("norm_cfg", {"type": "BN"})
        options.setdefault("loss_decode", {"type": "CrossEntropyDiceLoss"})
        options["input_transform"] = "multiple_select"
        if sort_stages and all(wide >= narrow for wide, narrow in pairwise(in_channels)):
            in_channels = in_channels[::-1]
        super().__init__(in_channels, channels, num_classes=num_classes, **options)
        self.sort_stages, self.shares = sort_stages, shares
        self.regions = [list(region) for region in regions] if regions else None
        if self.regions:
            self._check_regions(self.regions, options["loss_decode"])
            self.conv_seg = nn.Conv2d(channels, len(self.regions), 1)
        self._build_fusion()
        self.embedding: nn.Module = nn.Identity()
        if embedding_channels is not None:
            if not isinstance(embedding_channels, int) or embedding_channels < 1:
                raise ValueError(
                    f"embedding_channels must be 1 or more, or None; not {embedding_channels!r}"
                )
            self.embedding = nn.Conv2d(channels, embedding_channels, 1)
            self.conv_seg = nn.Conv2d(embedding_channels, self.conv_seg.out_channels, 1)

    def init_weights(self) -> None:
        super().init_weights()
        if self.shares:
            shares = torch.tensor(self.shares)
            odds = shares.logit() if self.regions else F.pad(shares.log(), (1, 0))
            self.conv_seg.get_parameter("bias").data.copy_(odds)

    def _build_fusion(self) -> None:
        self.fusion = ConvModule(
            sum(self.in_channels), self.channels, 1, norm_cfg=self.norm_cfg, act_cfg=self.act_cfg
        )

    def _check_regions(self, regions: list[list[int]], losses: Any) -> None:
        paints_own_class = all(k in region for k, region in enumerate(regions, start=1))
        if self.out_channels != len(regions) + 1 or not paints_own_class:
            raise ValueError(
                f"regions {regions} need num_classes={len(regions) + 1}, and region k must hold "
                "class k + 1, as in [[1, 2], [2]]. For exclusive classes set regions=None"
            )
        for loss in [losses] if isinstance(losses, Mapping) else losses:
            if loss["type"] == "CrossEntropyLoss" and not loss.get("use_sigmoid"):
                raise ValueError(
                    "regions overlap, so a softmax loss is wrong for them. Set "
                    "loss_decode=dict(_delete_=True, type='CrossEntropyDiceLoss')"
                )

    def _transform_inputs(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        stages = super()._transform_inputs(inputs)
        if not self.sort_stages:
            return stages
        stages = finest_first(stages)
        if (widths := [stage.shape[1] for stage in stages]) != list(self.in_channels):
            raise InputError(
                f"the backbone's stages have {widths} channels, finest first, and the head expects "
                f"{list(self.in_channels)}. Correct in_channels, or set sort_stages=False."
            )
        return stages

    def fuse(self, stages: Sequence[Tensor]) -> Tensor:
        """A 1×1 convolution commutes with bilinear resizing, so each stage is projected small."""
        convolution = self.fusion.conv
        weights = convolution.weight.split(list(self.in_channels), dim=1)
        fused: Any = None
        for stage, weight in zip(stages, weights, strict=True):
            bias = convolution.bias if fused is None else None
            part = F.conv2d(stage, weight, bias)
            if fused is not None and part.shape != fused.shape:
                part = F.interpolate(
                    part, fused.shape[2:], mode="bilinear", align_corners=self.align_corners
                )
            fused = part if fused is None else part.add_(fused)
        if self.fusion.with_norm:
            fused = self.fusion.norm(fused)
        return self.fusion.activate(fused) if self.fusion.with_activation else fused

    def cls_seg(self, feat: Tensor) -> Tensor:
        return self.conv_seg(self.embedding(feat if self.dropout is None else self.dropout(feat)))

    def forward(self, inputs: Sequence[Tensor]) -> Tensor:
        return self.cls_seg(self.fuse(self._transform_inputs(inputs)))

    def loss_by_feat(self, seg_logits: Tensor, batch_data_samples: list[Any]) -> dict[str, Tensor]:
        return head_losses(self, seg_logits, batch_data_samples)

    def predict_by_feat(self, seg_logits: Tensor, batch_img_metas: list[dict[str, Any]]) -> Tensor:
        # With few channels, resizing is far slower in the channels-last layout.
        logits, meta = at_least_fp32(seg_logits).contiguous(), batch_img_metas[0]
        # torch takes as long to resize to the same size as to any other.
        sizes = meta["img_shape"], meta.get("pad_shape", meta["img_shape"])
        if any(tuple(size[:2]) != logits.shape[2:] for size in sizes):
            logits = super().predict_by_feat(logits, batch_img_metas)
        return class_scores(logits) if self.regions else logits
