"""How the engine handles mmsegmentation's models."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from mmengine.structures import PixelData
from mmseg.models import EncoderDecoder
from mmseg.models.backbones.mit import EfficientMultiheadAttention
from mmseg.models.decode_heads.decode_head import BaseDecodeHead
from mmseg.structures import SegDataSample
from torch import Tensor, nn
from torch.nn import functional as F

from dfq_mm.engine.tasks import Task, mean_over_flips, overriding
from dfq_mm.seg.feature_queries import attend
from dfq_mm.seg.losses import head_losses
from dfq_mm.seg.regions import region_logits, region_targets


def _fused_attention(
    module: Any, x: Tensor, hw_shape: Any, identity: Tensor | None = None
) -> Tensor:
    """MiT's attention on its own weights. The stock one asks for the attention map, and drops it."""
    source, attention, width = x, module.attn, x.shape[-1]
    if module.sr_ratio > 1:
        reduced = module.sr(x.unflatten(1, tuple(hw_shape)).permute(0, 3, 1, 2))
        source = module.norm(reduced.flatten(2).transpose(1, 2))
    weights, bias = attention.in_proj_weight.split([width, 2 * width]), attention.in_proj_bias
    biases = (None, None) if bias is None else bias.split([width, 2 * width])
    keys, values = F.linear(source, weights[1], biases[1]).chunk(2, dim=-1)
    dropout = attention.dropout if module.training else 0.0
    attended = attend(
        F.linear(x, weights[0], biases[0]), keys, values, attention.num_heads, dropout
    )
    change = module.dropout_layer(module.proj_drop(attention.out_proj(attended)))
    return (x if identity is None else identity) + change


class SegmentationTask(Task):
    """For ``EncoderDecoder`` and its subclasses."""

    name = "segmentation"
    model_type = EncoderDecoder

    @property
    def head(self) -> Any:
        head = self.model.decode_head
        return head[-1] if isinstance(head, nn.ModuleList) else head

    @property
    def swaps_channels(self) -> bool:
        return bool(getattr(self.model.data_preprocessor, "channel_conversion", False))

    @property
    def sigmoid(self) -> bool:
        return bool(getattr(self.head, "regions", None)) or self.head.out_channels == 1

    def classifier(self) -> nn.Module:
        return self.head.conv_seg

    def labels(self, samples: Sequence[Any]) -> Tensor:
        return torch.cat([sample.gt_sem_seg.data for sample in samples])

    def labels_say_all(self, samples: Sequence[Any]) -> bool:
        return set(samples[0].keys()) == {"gt_sem_seg"}

    def samples(self, labels: Tensor) -> list[Any]:
        shapes = dict.fromkeys(("img_shape", "ori_shape", "pad_shape"), tuple(labels.shape[1:]))
        return [
            SegDataSample(gt_sem_seg=PixelData(data=mask), metainfo=shapes)
            for mask in labels.split(1)
        ]

    def targets(self, labels: Tensor) -> Tensor:
        if not self.sigmoid:
            return labels.masked_fill(labels == self.head.ignore_index, -1)
        regions = getattr(self.head, "regions", None) or [[1]]
        return region_targets(labels, regions, self.head.ignore_index)

    def logits(self, inputs: Tensor) -> Tensor:
        shapes = dict.fromkeys(("img_shape", "ori_shape"), tuple(inputs.shape[2:]))
        scores = self.model.inference(inputs, [dict(shapes) for _ in inputs])
        return region_logits(scores) if getattr(self.head, "regions", None) else scores

    def averaging_flips(self, axes: Sequence[int]) -> Any:
        stock = self.model.inference

        def inference(inputs: Tensor, metas: list[dict[str, Any]]) -> Tensor:
            return mean_over_flips(
                lambda flipped: stock(flipped, metas), inputs, axes, spatial=True
            )

        return overriding(self.model, "inference", inference)

    @contextmanager
    def fast_modules(self, *, fused_attention: bool) -> Iterator[None]:
        with ExitStack() as stack:
            for module in self.model.modules():
                kind: Any = type(module)
                if fused_attention and kind is EfficientMultiheadAttention and module.batch_first:
                    stack.enter_context(
                        overriding(module, "forward", partial(_fused_attention, module))
                    )
                elif getattr(kind, "loss_by_feat", None) is BaseDecodeHead.loss_by_feat:
                    stack.enter_context(
                        overriding(module, "loss_by_feat", partial(head_losses, module))
                    )
            yield
