"""Segmentation losses that never make the host wait for the device."""

from typing import Any

import torch
from mmseg.registry import MODELS
from torch import Tensor, nn
from torch.nn import functional as F

from dfq_mm.core.precision import at_least_fp32
from dfq_mm.seg.regions import class_scores, region_targets


@MODELS.register_module()
class CrossEntropyDiceLoss(nn.Module):
    """Cross-entropy plus soft Dice, for softmax classes or for sigmoid regions.

    Dice pools the batch, so that an empty slice is no special case, and is averaged over the
    foreground classes or the regions. Ignored pixels take part in neither term.

    ``recall_weight`` adds the cross-entropy on each foreground class's own pixels, averaged over
    the classes. A tiny class needs it to start: once its probability is near 0 everywhere, Dice
    has hardly a gradient. Much more than 0.03 brings false positives.
    """

    def __init__(
        self,
        ce_weight: float = 1.0,
        dice_weight: float = 1.0,
        loss_name: str = "loss_ce_dice",
        recall_weight: float = 0.0,
    ) -> None:
        super().__init__()
        self.ce_weight, self.dice_weight, self.loss_name = ce_weight, dice_weight, loss_name
        self.recall_weight = recall_weight

    def forward(
        self, logits: Tensor, target: Tensor, weight: Tensor | None = None, ignore_index: int = 255
    ) -> Tensor:
        """``target`` is class indices ``[B, H, W]``, or has a 0 or 1 for each logit."""
        logits = at_least_fp32(logits).contiguous()
        sigmoid = target.dim() == logits.dim() or logits.shape[1] == 1
        if target.dim() < logits.dim():
            target = target.unsqueeze(1)
        counted = (target != ignore_index).to(logits.dtype)
        if weight is not None:
            counted = counted * weight.unsqueeze(1)
        if sigmoid:
            truth, probability = (target == 1).to(logits.dtype), logits.sigmoid()
            entropy = F.binary_cross_entropy_with_logits(logits, truth, reduction="none")
        else:
            classes = torch.arange(logits.shape[1], device=logits.device).view(-1, 1, 1)
            truth, log_probability = (target == classes).to(logits.dtype), logits.log_softmax(1)
            entropy = -(truth * log_probability).sum(1, keepdim=True)
            truth, probability = truth[:, 1:], log_probability[:, 1:].exp()
        cross_entropy = (entropy * counted).sum() / counted.sum().clamp(min=1)
        overlap = (probability * truth * counted).sum((0, 2, 3))
        total = ((probability + truth) * counted).sum((0, 2, 3))
        dice = (2 * overlap + 1) / (total + 1)
        loss = self.ce_weight * cross_entropy + self.dice_weight * (1 - dice.mean())
        if self.recall_weight:
            truth = truth * counted
            by_class = (entropy * truth).sum((0, 2, 3)) / truth.sum((0, 2, 3)).clamp(min=1)
            loss = loss + self.recall_weight * by_class.mean()
        return loss


def head_losses(head: Any, logits: Tensor, samples: list[Any]) -> dict[str, Tensor]:
    """What ``BaseDecodeHead.loss_by_feat`` returns, also for regions.

    The stock accuracy selects pixels with a mask, whose size the host has to wait for.
    """
    labels = torch.cat([sample.gt_sem_seg.data for sample in samples])
    logits = F.interpolate(
        at_least_fp32(logits).contiguous(),
        labels.shape[1:],
        mode="bilinear",
        align_corners=head.align_corners,
    )
    regions = getattr(head, "regions", None)
    target = region_targets(labels, regions, head.ignore_index) if regions else labels
    weight = head.sampler.sample(logits, labels.unsqueeze(1)) if head.sampler else None
    losses: dict[str, Tensor] = {}
    terms: Any = head.loss_decode
    term: Any
    for term in terms if isinstance(terms, nn.ModuleList) else [terms]:
        value = term(logits, target, weight=weight, ignore_index=head.ignore_index)
        losses[term.loss_name] = losses.get(term.loss_name, 0) + value
    with torch.no_grad():
        scores = class_scores(logits) if regions or logits.shape[1] == 1 else logits
        counted = labels != head.ignore_index
        correct = (scores.max(1).indices == labels) & counted
        losses["acc_seg"] = 100 * correct.sum() / counted.sum().clamp(min=1)
    return losses
