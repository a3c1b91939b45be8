"""How the engine handles mmsegmentation's models."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from itertools import product
from typing import Any

import torch
from mmengine.structures import PixelData
from mmseg.models import EncoderDecoder
from mmseg.models.decode_heads.decode_head import BaseDecodeHead
from mmseg.structures import SegDataSample
from torch import Tensor, nn
from torch.nn import functional as F

from dfq_mm.engine.host.tasks import Task, mean_over_flips, overriding
from dfq_mm.seg.fast_mit import fast_forward
from dfq_mm.seg.losses import head_losses
from dfq_mm.seg.regions import region_logits, region_targets


def _slide_inference(model: Any, inputs: Tensor, metas: list[dict[str, Any]]) -> Tensor:
    """The mean logits of the model's windows.

    mmsegmentation 1.2's own method asserts on a tensor's value, which no export can follow.
    """
    shape, settings = inputs.shape[2:], model.test_cfg
    crop = [min(sides) for sides in zip(settings.crop_size, shape, strict=True)]
    starts = (
        [*range(0, side - window, stride), side - window]
        for side, window, stride in zip(shape, crop, settings.stride, strict=True)
    )
    metas = [meta | {"img_shape": torch.Size(crop)} for meta in metas]
    sums = counts = inputs.new_zeros(())
    for top, left in product(*starts):
        bottom, right = top + crop[0], left + crop[1]
        margins = (left, shape[1] - right, top, shape[0] - bottom)
        sums = sums + F.pad(
            model.encode_decode(inputs[..., top:bottom, left:right], metas), margins
        )
        counts = counts + F.pad(inputs.new_ones(crop), margins)
    return sums / counts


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

    @property
    def network_pass(self) -> tuple[object, str]:
        return self.model, "encode_decode"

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
        # In an export the batch has no fixed size, and most heads read only the first sample's.
        count = inputs.shape[0] if isinstance(inputs.shape[0], int) else 1
        scores = self.model.inference(inputs, [dict(shapes) for _ in range(count)])
        return region_logits(scores) if getattr(self.head, "regions", None) else scores

    def losses_on(self, logits: Tensor, labels: Tensor) -> dict[str, Any]:
        return self.head.loss_by_feat(logits, self.samples(labels))

    def averaging_flips(self, axes: Sequence[int]) -> Any:
        stock = self.model.inference

        def inference(inputs: Tensor, metas: list[dict[str, Any]]) -> Tensor:
            return mean_over_flips(
                lambda flipped: stock(flipped, metas), inputs, axes, spatial=True
            )

        return overriding(self.model, "inference", inference)

    def exporting(self) -> AbstractContextManager[None]:
        if type(self.model).slide_inference is not EncoderDecoder.slide_inference:
            return nullcontext()
        return overriding(self.model, "slide_inference", partial(_slide_inference, self.model))

    @contextmanager
    def fast_modules(self, *, fused_attention: bool) -> Iterator[None]:
        with ExitStack() as stack:
            for module in self.model.modules():
                forward = fast_forward(module) if fused_attention else None
                if forward is not None:
                    stack.enter_context(overriding(module, "forward", partial(forward, module)))
                elif getattr(type(module), "loss_by_feat", None) is BaseDecodeHead.loss_by_feat:
                    losses = partial(head_losses, module)
                    stack.enter_context(overriding(module, "loss_by_feat", losses))
            yield
