"""Faster forward passes for the stock MiT's blocks, on their own weights and checkpoint keys."""

from typing import Any

from mmseg.models.backbones.mit import EfficientMultiheadAttention, MixFFN
from torch import Tensor
from torch.nn import functional as F

from dfq_mm.seg.feature_queries import attend


def _on_grid(layer: Any, tokens: Tensor, hw_shape: Any) -> Tensor:
    """Apply a convolution to tokens, which are already a channels-last image."""
    return layer(tokens.unflatten(1, tuple(hw_shape)).permute(0, 3, 1, 2)).flatten(2).mT


def _attention(module: Any, x: Tensor, hw_shape: Any, identity: Tensor | None = None) -> Tensor:
    """The stock forward asks for the attention map and drops it, which rules out fused kernels."""
    attention, sizes = module.attn, [x.shape[-1], 2 * x.shape[-1]]
    source = module.norm(_on_grid(module.sr, x, hw_shape)) if module.sr_ratio > 1 else x
    weights, bias = attention.in_proj_weight.split(sizes), attention.in_proj_bias
    biases = (None, None) if bias is None else bias.split(sizes)
    queries = F.linear(x, weights[0], biases[0])
    keys, values = F.linear(source, weights[1], biases[1]).chunk(2, dim=-1)
    dropout = attention.dropout if module.training else 0.0
    attended = attention.out_proj(attend(queries, keys, values, attention.num_heads, dropout))
    return (x if identity is None else identity) + module.dropout_layer(module.proj_drop(attended))


def _mix_ffn(module: Any, x: Tensor, hw_shape: Any, identity: Tensor | None = None) -> Tensor:
    """The stock forward copies its tokens to the channels-first layout and back.

    Its 1×1 convolutions stay convolutions: as matrix products they would lose TF32 on CUDA.
    """
    mixed = _on_grid(module.layers, x, hw_shape)
    return (x if identity is None else identity) + module.dropout_layer(mixed)


def fast_forward(module: Any) -> Any:
    """The function to call with ``module`` in place of its ``forward``, or ``None``."""
    if type(module) is EfficientMultiheadAttention and module.batch_first:
        return _attention
    return _mix_ffn if type(module) is MixFFN else None
