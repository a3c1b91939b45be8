"""Overlapping sigmoid regions in a host that knows only exclusive classes."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor


def region_targets(labels: Tensor, regions: Sequence[Sequence[int]], ignore_index: int) -> Tensor:
    """Class indices ``[B, H, W]`` to ``[B, R, H, W]`` of 0, 1 and ``ignore_index``."""
    inside = [torch.stack([labels == member for member in region]).any(0) for region in regions]
    ignored = (labels == ignore_index).unsqueeze(1)
    return torch.stack(inside, 1).to(labels.dtype).masked_fill(ignored, ignore_index)


def class_scores(region_logits: Tensor) -> Tensor:
    """``[B, R, ...]`` to scores ``[B, R + 1, ...]`` whose arg max paints the regions in order.

    The background scores exactly 0, and class k + 1 leads the earlier ones by region k's logit. The
    stock segmentor, metrics and visualiser then give the right mask with no change.
    """
    scores = [torch.zeros_like(region_logits[:, 0])]
    lead = scores[0]
    for logit in region_logits.unbind(1):
        scores.append(lead + logit)
        lead = torch.maximum(lead, scores[-1])
    return torch.stack(scores, 1)


def region_logits(scores: Tensor) -> Tensor:
    """The inverse of ``class_scores``."""
    # ONNX has no cummax.
    return scores[:, 1:] - torch.stack(list(accumulate(scores[:, :-1].unbind(1), torch.maximum)), 1)
