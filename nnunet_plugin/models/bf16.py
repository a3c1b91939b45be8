"""nnU-Net's networks in bf16, for a CPU that has it. nnU-Net itself halves only on a GPU."""

from collections.abc import Mapping
from typing import Any

import torch
from dynamic_network_architectures.architectures.unet import PlainConvUNet, ResidualEncoderUNet
from torch import Tensor, nn
from torch.nn import functional as F

from dfq_mm.core.precision import bf16_on_cpu

_LAYOUTS = {4: torch.channels_last, 5: torch.channels_last_3d}


class _Norm(nn.Module):
    """Instance norm that leaves a batch of one, as nnU-Net predicts, in the channels-last layout.

    torch's own leaves that layout. Its group and batch norms keep it, but sum a channel in
    sequence, which for a patch of 128³ is percents off.
    """

    def __init__(self, norm: Any) -> None:
        super().__init__()
        self.weight, self.bias, self.eps = norm.weight, norm.bias, norm.eps

    def forward(self, features: Tensor) -> Tensor:
        if len(features) > 1:
            return F.instance_norm(features, weight=self.weight, bias=self.bias, eps=self.eps)
        axes = tuple(range(2, features.dim()))
        mean = features.mean(axes, keepdim=True)
        variance = (features - mean).square_().mean(axes)
        statistics = mean.flatten().float(), variance.flatten().float()
        return F.batch_norm(features, *statistics, self.weight, self.bias, eps=self.eps)


class _InBf16(nn.Module):
    """Takes and gives fp32, and loads the weights of ``network``."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network
        for parent in list(network.modules()):
            for name, layer in parent.named_children():
                if isinstance(layer, nn.modules.conv._ConvNd):
                    layer.to(torch.bfloat16, memory_format=_LAYOUTS[layer.weight.dim()])  # type: ignore[call-overload]
                elif isinstance(layer, nn.InstanceNorm2d | nn.InstanceNorm3d):
                    setattr(parent, name, layer if layer.track_running_stats else _Norm(layer))

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        return self.network.load_state_dict(state_dict, *args, **kwargs)

    def forward(self, patch: Tensor) -> Tensor:
        with torch.autocast("cpu", torch.bfloat16):
            return self.network(patch).float().contiguous()


def for_predicting(network: nn.Module, device: torch.device) -> nn.Module:
    """``network`` as an ``nnUNetPredictor`` runs it fastest. It may be changed in place."""
    is_known = type(network) in (PlainConvUNet, ResidualEncoderUNet)
    return _InBf16(network) if is_known and bf16_on_cpu(device) else network
