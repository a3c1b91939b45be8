"""Some operations within others' models, computed in a way that is fast and can be exported."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

# Up to this many keys the attention map is small, and beats a CPU's fused bf16 kernel.
_FEW_KEYS = 1024


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    **options: Any,
) -> Tensor:
    """``F.scaled_dot_product_attention``, by plain products where those are faster."""
    is_plain = attn_mask is None and not is_causal and not options
    if is_plain and value.is_cpu and value.dtype == torch.bfloat16 and key.shape[-2] <= _FEW_KEYS:
        weights = (query @ (key * (scale or key.shape[-1] ** -0.5)).mT).softmax(-1)
        return F.dropout(weights, dropout_p) @ value
    return F.scaled_dot_product_attention(
        query, key, value, attn_mask, dropout_p, is_causal, scale=scale, **options
    )


def _bicubic_weights(old: int, new: int, device: torch.device) -> Tensor:
    """``[new, old]``: Keys' cubic with a = -0.5, widened when it shrinks so as not to alias."""
    sources, targets = (torch.arange(count, device=device) + 0.5 for count in (old, new))
    distance = (sources - targets[:, None] * (old / new)).abs() / max(old / new, 1)
    near = (1.5 * distance - 2.5) * distance**2 + 1
    far = ((2.5 - 0.5 * distance) * distance - 4) * distance + 2
    weights = torch.where(distance < 1, near, far) * (distance < 2)
    return weights / weights.sum(1, keepdim=True)


def resample(maps: Tensor, size: Sequence[int]) -> Tensor:
    """Antialiased bicubic resizing of ``[B, C, H, W]``, as a product along each axis."""
    rows, columns = (
        _bicubic_weights(int(old), int(new), maps.device).to(maps.dtype)
        for old, new in zip(maps.shape[2:], size, strict=True)
    )
    # A position embedding is stored channels last, so these products copy nothing.
    grid = maps.permute(0, 2, 3, 1)
    grid = (rows @ grid.flatten(2)).unflatten(2, grid.shape[2:])
    return (columns @ grid).permute(0, 3, 1, 2)


class FastKernels(TorchFunctionMode):
    """A context in which a model's calls of torch go to the functions above.

    A ViT resizes its position embedding in each pass, and torch's antialiased bicubic is slow and
    has no ONNX form.
    """

    def __torch_function__(
        self, function: Callable[..., Any], _types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is F.scaled_dot_product_attention:
            return attention(*args, **kwargs)
        is_smooth = function is F.interpolate and kwargs["antialias"] and kwargs["size"]
        if is_smooth and kwargs["mode"] == "bicubic" and not kwargs["align_corners"]:
            return resample(args[0], kwargs["size"])
        return function(*args, **kwargs)
