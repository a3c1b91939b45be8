"""A small network's gradients on a device, beside the same in float64 on the CPU."""

from contextlib import nullcontext

import torch
from torch import Tensor
from torch.nn import functional as F

from dfq_mm.core.precision import bf16_on_cpu
from dfq_mm.data.errors import InputError

# Each with the relative error that it may have. A GPU convolves fp32 in TF32, which is like fp16.
_PRECISIONS = {
    "fp32": (torch.float32, 5e-3),
    "fp16": (torch.float16, 1e-2),
    "bf16": (torch.bfloat16, 5e-2),
}


def in_use(device: torch.device) -> list[str]:
    """The precisions in which a run may train on ``device``."""
    if device.type != "cuda":
        return ["fp32", "bf16"] if bf16_on_cpu(device) else ["fp32"]
    return list(_PRECISIONS)[: 3 if torch.cuda.get_device_capability(device)[0] >= 8 else 2]


def _gradients(device: torch.device, stored: torch.dtype, computed: torch.dtype) -> Tensor:
    """Through a channels-last convolution, a norm, attention and resizing, as in a segmentor."""
    generator = torch.Generator().manual_seed(0)
    images, kernel, matrix, output_weights = (
        torch.randn(shape, generator=generator).to(device, stored)
        for shape in ((4, 8, 8, 8), (32, 8, 3, 3), (96, 32), (4, 32, 16, 16))
    )
    weights = kernel.requires_grad_(), matrix.requires_grad_()
    images = images.contiguous(memory_format=torch.channels_last)
    with nullcontext() if computed == stored else torch.autocast(device.type, computed):
        tokens = F.gelu(F.conv2d(images, kernel / 8, padding=1)).flatten(2).mT
        query, key, value = F.linear(F.layer_norm(tokens, [32]), matrix / 6)[:, None].chunk(3, -1)
        maps = F.scaled_dot_product_attention(query, key, value)[:, 0].mT.unflatten(2, (8, 8))
        loss = (F.interpolate(maps, scale_factor=2, mode="bilinear") * output_weights).sum()
    return torch.cat([g.flatten() for g in torch.autograd.grad(loss, weights)]).cpu().double()


def check(device: torch.device, name: str) -> str:
    """Describe the error of the gradients in a precision. Too large a one is an ``InputError``."""
    dtype, allowed = _PRECISIONS[name]
    exact = _gradients(torch.device("cpu"), torch.float64, torch.float64)
    error = float((_gradients(device, torch.float32, dtype) - exact).norm() / exact.norm())
    if not error <= allowed:
        raise InputError(
            f"gradients are {error:.1e} off those of float64, where {allowed:.0e} is allowed. "
            "Do not train in this precision with this torch and device."
        )
    return f"gradients are within {error:.1e} of float64"
