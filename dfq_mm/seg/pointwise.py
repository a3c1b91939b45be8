"""A 1×1 convolution in the form that is quickest on each device."""

from torch import Tensor
from torch.nn import functional as F


def pointwise(features: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Of ``[B, *positions, C]``, by a convolution's ``weight``.

    On a CPU a matrix product spares copies. On CUDA it would lose TF32, which torch allows
    convolutions by default, but not matrix products.
    """
    if not features.is_cuda:
        return F.linear(features, weight.flatten(1), bias)
    column = features.flatten(1, -2).mT.unsqueeze(-1)
    return F.conv2d(column, weight, bias).squeeze(-1).mT.unflatten(1, features.shape[1:-1])
