"""Finding out, on any device, whether some code could be recorded once and replayed."""

import random
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from mmengine.logging import MessageHub
from torch.utils._python_dispatch import TorchDispatchMode

from dfq_mm.engine.host.tasks import overriding

_aten = torch.ops.aten
_READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_INDEXING = {_aten.index.Tensor, _aten.index_put.default, _aten.index_put_.default}


def _host_generators() -> tuple[Any, ...]:
    _, keys, position, *_ = np.random.get_state()
    return random.getstate(), np.asarray(keys).tobytes(), position


class SyncProbe(TorchDispatchMode):
    """Runs code as usual, and notes in ``obstacle`` the first thing that a replay would get wrong.

    That is an operation whose result the host reads or whose shape depends on values, a copy from
    or to the host, a random number drawn outside the device, or a look at the run's progress.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device
        self.obstacle: str | None = None

    def __enter__(self) -> Any:
        self._generators, self._undo = _host_generators(), ExitStack()
        hub = MessageHub.get_current_instance()
        stock = hub.get_info

        def get_info(key: str, *args: Any, **kwargs: Any) -> Any:
            self.obstacle = self.obstacle or f"it reads {key!r} from the message hub"
            return stock(key, *args, **kwargs)

        self._undo.enter_context(overriding(hub, "get_info", get_info))
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        self._undo.close()
        if self.obstacle is None and _host_generators() != self._generators:
            self.obstacle = "it draws random numbers from Python or numpy"

    def _fault(self, func: Any, args: Any, result: Any) -> str | None:
        if func in _INDEXING:
            masks = [i for i in args[1] if i is not None and i.dtype in (torch.bool, torch.uint8)]
            return "it indexes with a mask" if masks else None
        if _READS_VALUES & set(func.tags):
            return f"it waits for a tensor's values in {func}"
        if func is _aten.lift_fresh.default and result.dim() and result.device == self.device:
            return "it sends Python numbers to the device"
        if func in (_aten._to_copy.default, _aten.copy_.default):
            source = args[0] if func is _aten._to_copy.default else args[1]
            if torch.is_tensor(source) and source.device != result.device:
                return "it copies between the host and the device"
        drawn = torch.Tag.nondeterministic_seeded in func.tags and torch.is_tensor(result)
        if drawn and result.device.type != self.device.type:
            return f"it draws random numbers on the host in {func}"
        return None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.obstacle = self.obstacle or self._fault(func, args, result)
        return result
