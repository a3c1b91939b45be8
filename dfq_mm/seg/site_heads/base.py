"""What the heads that recognise a site share."""

from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from dfq_mm.core import Net
from dfq_mm.data.errors import InputError
from dfq_mm.seg.fusion_head import FusionHead
from dfq_mm.seg.unet_head import UNetHead

Head = TypeVar("Head", bound="SiteHead")


class SiteHead(UNetHead):
    """A decoder with room for ``max_sites`` source sites, of which training marks those in use.

    Args:
        decoder: ``"unet"`` is ``UNetHead``'s, and ``"linear"`` is ``FusionHead``'s.
        max_sites: so that one config serves any split of a data set.
        **options: ``UNetHead``'s.
    """

    in_use: Tensor
    _taught = False

    def __init__(self, *, decoder: str = "unet", max_sites: int = 8, **options: Any) -> None:
        if decoder not in ("unet", "linear"):
            raise ValueError(f"decoder must be 'unet' or 'linear', not {decoder!r}")
        self._decoder = UNetHead if decoder == "unet" else FusionHead
        super().__init__(**options)
        self.max_sites = max_sites
        self.register_buffer("in_use", torch.ones(max_sites, dtype=torch.bool))

    def _build_fusion(self) -> None:
        self._decoder._build_fusion(self)

    def fuse(self, stages: Sequence[Tensor]) -> Tensor:
        return self._decoder.fuse(self, stages)

    def among_sites(self, logits: Tensor) -> Tensor:
        """Logits ``[B, max_sites]`` in which the unused sites have no chance."""
        return logits.float().masked_fill(~self.in_use, -1e9)

    def loss(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        if self.training and not self._taught:
            name = type(self).__name__
            raise InputError(
                f"{name} has to be told each sample's site. Train it with train_cfg = "
                f"dict(type='SiteTrainLoop', methods=['{name.removesuffix('Head')}'])."
            )
        return super().loss(*args, **kwargs)

    @classmethod
    def taught_in(cls: type[Head], net: Net) -> Head:
        """The network's head of this class, made ready for the run's sites."""
        head = next((module for module in net.module.modules() if isinstance(module, cls)), None)
        if head is None:
            raise ValueError(f"it needs mmsegmentation's model.decode_head.type={cls.__name__}")
        if net.sites > head.max_sites:
            raise ValueError(f"there are {net.sites} source sites. Raise the head's max_sites")
        head.in_use.copy_(torch.arange(head.max_sites) < net.sites)
        head._taught = True
        return head
