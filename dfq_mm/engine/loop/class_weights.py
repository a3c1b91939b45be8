"""Keeping a loss's class weights on the device.

The losses of mmpretrain 1.2 and mmsegmentation 1.2 hold them as a list, and send it to the device
in each call with ``new_tensor``. A step that copies from the host cannot be captured.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from dfq_mm.engine.host.tasks import overriding

_NAMES = ("class_weight", "pos_weight")


def _weights_of(loss: nn.Module) -> list[Any]:
    stated = (vars(loss).get(name) for name in _NAMES)
    return [weights for weights in stated if isinstance(weights, list | tuple | np.ndarray)]


class _SentOnce(TorchFunctionMode):
    """Answers ``new_tensor(weights)`` from the device, until the weights get other values."""

    def __init__(self, loss: nn.Module) -> None:
        super().__init__()
        self._loss = loss
        self._sent: dict[tuple[Any, ...], Tensor] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        sends = func is Tensor.new_tensor and not kwargs
        if not (sends and any(args[1] is weights for weights in _weights_of(self._loss))):
            return func(*args, **(kwargs or {}))
        like, weights = args
        key = like.device, like.dtype, np.asarray(weights, float).tobytes()
        if key not in self._sent:
            self._sent[key] = func(like, weights)
        return self._sent[key].clone()

    def call(self, forward: Any, *args: Any, **kwargs: Any) -> Any:
        with self:
            return forward(*args, **kwargs)


@contextmanager
def class_weights_on_device(model: nn.Module) -> Iterator[None]:
    """A context in which only the first call of a weighted loss copies from the host."""
    with ExitStack() as stack:
        for loss in filter(_weights_of, model.modules()):
            forward = partial(_SentOnce(loss).call, loss.forward)
            stack.enter_context(overriding(loss, "forward", forward))
        yield
