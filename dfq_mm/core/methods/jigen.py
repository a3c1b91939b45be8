"""JiGen (Carlucci et al., CVPR 2019)."""

from dataclasses import replace

import torch
from pydantic import NonNegativeFloat
from torch import Tensor, nn
from torch.nn import functional as F

from dfq_mm.core.contract.hooks import Tap
from dfq_mm.core.contract.method import Method, Objective, Terms
from dfq_mm.core.contract.net import Batch, Net
from dfq_mm.core.contract.stages import deepest
from dfq_mm.core.settings import Count, Share, checked


def distant_orders(count: int) -> Tensor:
    """Nine tiles in order, then ``count`` orders that each differ most from the ones before."""
    generator = torch.Generator().manual_seed(0)
    candidates = torch.rand(100 * count, 9, generator=generator, device="cpu").argsort(1)
    orders = torch.arange(9, device="cpu").unsqueeze(0)
    for _ in range(count):
        nearest = (candidates.unsqueeze(1) != orders).sum(2).amin(1)
        orders = torch.cat([orders, candidates[nearest.argmax(0, keepdim=True)]])
    return orders


def _tiles(planes: Tensor) -> Tensor:
    """``[B, ..., H, W]`` as a view ``[B, 3, 3, ..., h, w]``, without any remainder."""
    height, width = (side // 3 * 3 for side in planes.shape[-2:])
    split = planes[..., :height, :width].unflatten(-1, (3, -1)).unflatten(-3, (3, -1))
    return split.movedim((-4, -2), (1, 2))


def shuffled(planes: Tensor, orders: Tensor, grey: Tensor | None = None) -> Tensor:
    """Place i of each sample gets its tile ``orders[:, i]``, in grey where ``grey`` says so."""
    samples = torch.arange(len(planes), device=planes.device).unsqueeze(1)
    tiles = _tiles(planes).flatten(1, 2)[samples, orders]
    if grey is not None:
        chosen = grey.view(*grey.shape, *[1] * (tiles.dim() - 2))
        tiles = torch.where(chosen, tiles.mean(2, keepdim=True), tiles)
    result = planes.clone()
    _tiles(result).copy_(tiles.unflatten(1, (3, 3)))
    return result


class JiGen(Method):
    """Shuffles some images' 3 × 3 tiles, and also learns to name the order.

    In segmentation the mask is shuffled alike, and the order is read from the deepest features.

    Args:
        weight: of the puzzle's cross-entropy.
        whole: the share of images that stay in order.
        orders: the number of other orders.
        grey: the share of a picture's tiles that lose their colour, in classification.
    """

    orders: Tensor

    @checked
    def __init__(
        self,
        weight: NonNegativeFloat = 0.7,
        whole: Share = 0.9,
        orders: Count = 30,
        grey: Share = 0.1,
    ) -> None:
        super().__init__()
        self.weight, self.whole, self.grey = weight, whole, grey
        self.register_buffer("orders", distant_orders(orders))

    def attach(self, net: Net) -> None:
        self._segments = net.task == "segmentation"
        self.tap = net.watch(net.encoder if self._segments else net.classifier)
        width = self._features(net.rehearsed(self.tap)).shape[1]
        self.solver = nn.Linear(width, len(self.orders))

    def _features(self, tap: Tap) -> Tensor:
        return deepest(tap.output).flatten(2).mean(2) if self._segments else tap.input

    def passes(self, net: Net, batch: Batch, objective: Objective) -> Terms:
        count, device = len(batch.inputs), batch.inputs.device
        drawn = torch.randint(1, len(self.orders), (count,), device=device)
        drawn = drawn * (torch.rand(count, device=device) >= self.whole)
        orders = self.orders[drawn]
        if self._segments:
            batch = Batch(
                shuffled(batch.inputs, orders), shuffled(batch.labels, orders), batch.sites
            )
        else:
            grey = torch.rand(count, 9, device=device) < self.grey
            batch = replace(batch, inputs=shuffled(batch.inputs, orders, grey))
        terms = objective(batch)
        puzzle = F.cross_entropy(self.solver(self._features(self.tap)), drawn)
        return {**terms, "puzzle": self.weight * puzzle}
