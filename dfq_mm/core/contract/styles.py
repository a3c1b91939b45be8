"""A feature map's style, which is its channels' means and deviations, and changing it."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from dfq_mm.core.contract.net import Net
from dfq_mm.core.contract.stages import channels_first, named_module
from dfq_mm.core.precision import at_least_fp32

EPSILON = 1e-6


def style(features: Tensor) -> tuple[Tensor, Tensor]:
    """Each sample's channel means and deviations over positions, shaped to broadcast."""
    axes = tuple(range(2, features.dim()))
    variance, mean = torch.var_mean(features, axes, keepdim=True)
    return mean, (variance + EPSILON).sqrt()


def chosen_stages(net: Net, stages: Sequence[int | str]) -> list[nn.Module]:
    """Modules by their place in ``net.stages``, or by their names."""
    if any(isinstance(s, int) and not -len(net.stages) <= s < len(net.stages) for s in stages):
        raise ValueError(f"stages is {list(stages)}, but the encoder has {len(net.stages)}")
    if not stages:
        raise ValueError(
            "it has no stage to act on. Give stages, as numbers or as the names of modules whose "
            "outputs are feature maps"
        )
    return [net.stages[s] if isinstance(s, int) else named_module(net.module, s) for s in stages]


def restyle_after(
    net: Net, modules: Sequence[nn.Module], prob: float, change: Callable[[Tensor], Tensor]
) -> None:
    """In training, pass each module's output through ``change``, for a share ``prob`` of steps."""

    def hook(module: nn.Module, _input: object, output: Tensor) -> Tensor | None:
        if not net.module.training:
            return None
        if not isinstance(output, Tensor) or output.dim() < 3:
            raise ValueError(f"{type(module).__name__} gives no single feature map to restyle")
        changed = channels_first(change(at_least_fp32(channels_first(output)))).to(output.dtype)
        return torch.where(torch.rand((), device=output.device) < prob, changed, output)

    for module in modules:
        net.hook(module, partial(hook, module))
