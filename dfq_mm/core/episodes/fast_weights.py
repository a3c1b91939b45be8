"""Running a network with other weights, or through its DDP wrapper, without changing it."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import TypeVar
from unittest.mock import patch

from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.parallel import DistributedDataParallel

Result = TypeVar("Result")


class _Caller(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, function: Callable[[], Result]) -> Result:
        return function()


def call_with(
    network: nn.Module,
    fast_weights: Mapping[Tensor, Tensor],
    function: Callable[[], Result],
    *,
    own_buffers: bool = False,
) -> Result:
    """Call ``function`` while each parameter in ``fast_weights`` is replaced by its fast weight.

    Without ``own_buffers`` the network works on copies of its buffers, so BatchNorm's running
    statistics stay as they were.
    """
    caller = _Caller(network)
    stand_ins: dict[str, Tensor] = {}
    # torch 2.x's tie_weights=True swaps a module that has several names once for each name, and
    # then "restores" the fast weights. So each module is named once here, and tying is off.
    for prefix, module in caller.named_modules():
        for name, parameter in module.named_parameters(prefix, False, remove_duplicate=False):
            if parameter in fast_weights:
                stand_ins[name] = fast_weights[parameter]
        for name, buffer in () if own_buffers else module.named_buffers(prefix, recurse=False):
            stand_ins[name] = buffer.clone()
    return functional_call(caller, stand_ins, (function,), tie_weights=False)


def run_through(model: nn.Module, function: Callable[[], Result]) -> Result:
    """Run ``function`` as the forward pass of a DDP wrapper; without one, just call it.

    DDP averages only the gradients of what its own forward returned. An episode makes several
    passes through ``model.module``, so the whole episode has to count as one forward.
    """
    if not isinstance(model, DistributedDataParallel):
        return function()

    def forward(_placeholder: object) -> Result:
        patched.close()
        return function()

    with ExitStack() as patched:
        patched.enter_context(patch.object(model.module, "forward", forward))
        # With device_ids, DDP cannot scatter a call that has no arguments.
        return model(0)
