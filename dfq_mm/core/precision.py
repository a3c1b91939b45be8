"""Keeping statistics out of half precision."""

import torch
from torch import Tensor


def at_least_fp32(tensor: Tensor) -> Tensor:
    """Promote half precision to fp32, and leave fp32 and fp64 as they are."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def without_autocast(like: Tensor) -> torch.autocast:
    """A context in which operations on ``like``'s device keep their inputs' precision."""
    return torch.autocast(like.device.type, enabled=False)
