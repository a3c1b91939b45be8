"""Where half precision is used, and keeping statistics out of it."""

import os

import torch
from torch import Tensor


def at_least_fp32(tensor: Tensor) -> Tensor:
    """Promote half precision to fp32, and leave fp32 and fp64 as they are."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def without_autocast(like: Tensor) -> torch.autocast:
    """A context in which operations on ``like``'s device keep their inputs' precision."""
    return torch.autocast(like.device.type, enabled=False)


def bf16_on_cpu(device: torch.device) -> bool:
    """Whether ``device`` is a CPU that computes bf16 itself, unless ``DFQ_MM_BF16`` is 0.

    Other CPUs emulate it, which is slower than fp32.
    """
    native = getattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    return device.type == "cpu" and os.environ.get("DFQ_MM_BF16") != "0" and native()
