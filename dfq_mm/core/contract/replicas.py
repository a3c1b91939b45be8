"""Weights that each site trains for itself, and batches with a block from each site."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor, nn

from dfq_mm.core.contract.net import Net
from dfq_mm.core.episodes.fast_weights import call_with

Result = TypeVar("Result")


class Replica(nn.ParameterList):
    """A copy of a module's trained parameters. As a method's attribute it is optimised."""

    def __init__(self, module: nn.Module) -> None:
        originals = [parameter for parameter in module.parameters() if parameter.requires_grad]
        super().__init__(parameter.detach().clone() for parameter in originals)
        self._module, self.originals = (module,), originals

    def weights(self) -> dict[Tensor, Tensor]:
        """The copies, by the parameters that they stand for."""
        return dict(zip(self.originals, self, strict=True))

    def run(self, function: Callable[[], Result], *, own_buffers: bool = False) -> Result:
        """Call ``function`` while the module has these weights. See ``call_with``."""
        return call_with(*self._module, self.weights(), function, own_buffers=own_buffers)


def site_blocks(net: Net, sites: Tensor) -> tuple[Tensor, Tensor]:
    """For a batch from ``MixedTasks.of_every_site``, two sets of places ``[sites, samples]``.

    Row k of the first holds site k's samples, and of the second those of a random other site.
    """
    by_site = sites.argsort(stable=True).view(net.sites, -1)
    shift = torch.randint(1, net.sites, (), device=sites.device)
    return by_site, by_site[(torch.arange(net.sites, device=sites.device) + shift) % net.sites]
