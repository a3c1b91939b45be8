"""Noticing that the Python objects which a recorded step was made from have changed."""

from collections import deque
from collections.abc import Iterator, Mapping
from functools import partial
from logging import Logger
from numbers import Number
from operator import is_
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from mmengine.logging import MessageHub
from mmengine.optim import OptimWrapper
from mmengine.runner import BaseLoop, Runner
from torch import Tensor

from dfq_mm.core.contract.hooks import Hooked
from dfq_mm.core.methods.swad import SWAD

# Code, and parts that move on between steps without changing what a step computes.
_NOT_FOLLOWED = (
    *(type, FunctionType, ModuleType, Logger, MessageHub),
    *(Runner, BaseLoop, OptimWrapper, torch.optim.Optimizer, Hooked, SWAD),
)
_TABLES_OF_A_MODULE = ("_modules", "_parameters", "_buffers")


def _dotted(name: str, key: object) -> str:
    is_name = isinstance(key, str | int) and key not in _TABLES_OF_A_MODULE
    return f"{name}.{key}" if is_name else name


def _items(container: Any) -> dict[Any, Any]:
    return container if isinstance(container, dict) else dict(enumerate(container))


def _same(first: Any, second: Any) -> bool:
    if isinstance(first, tuple) and isinstance(second, tuple):
        return len(first) == len(second) and all(map(_same, first, second))
    values = isinstance(first, Number | str) and isinstance(second, Number | str)
    return first is second or (values and first == second)


class StepState:
    """What a recording freezes of ``parts``: every attribute and item that they lead to.

    That covers settings, modes, forward hooks, and which tensors are used and trained. It leaves
    out what a replay reads afresh: learning rates, and the values of tensors on ``device``.
    """

    def __init__(self, parts: Mapping[str, Any], device: torch.device) -> None:
        self._parts, self._device = dict(parts), device
        self._containers: list[tuple[str, Any, dict[Any, Any]]] = []
        self._arrays: list[tuple[str, Any, Any]] = []
        # Holding the objects keeps their ids from being used again.
        self._seen: dict[int, Any] = {}
        for name, part in parts.items():
            self._keep(name, part)

    def _facts(self, array: Tensor | np.ndarray) -> Any:
        if isinstance(array, np.ndarray):
            return array.tobytes()
        # A kernel takes a tensor of the host as a plain number.
        version = None if array.device == self._device else array._version
        return array.data_ptr(), array.requires_grad, len(array._backward_hooks or ()), version

    def _keep(self, name: str, value: Any) -> None:
        if id(value) in self._seen or isinstance(value, _NOT_FOLLOWED):
            return
        self._seen[id(value)] = value
        if isinstance(value, Tensor | np.ndarray):
            self._arrays.append((name, value, self._facts(value)))
        elif isinstance(value, dict | list | set | deque | tuple):
            items = dict(_items(value))
            self._containers.append((name, value, items))
            for key, item in items.items():
                self._keep(_dotted(name, key), item)
        elif isinstance(value, partial):
            self._keep(name, (value.func, value.args, value.keywords))
        elif isinstance(value, MethodType):
            self._keep(name, value.__self__)
        elif isinstance(getattr(value, "__dict__", None), dict):
            self._keep(name, vars(value))

    def changes(self, parts: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
        """The name and the earlier value of each thing that differs."""
        for name, part in self._parts.items():
            if not _same(parts[name], part):
                yield name, part
        for name, container, old in self._containers:
            if len(container) != len(old):
                yield name, old
            elif old and not all(map(is_, (items := _items(container)).values(), old.values())):
                for key, value in old.items():
                    is_rate = key == "lr" and "params" in old
                    if not is_rate and not _same(items.get(key), value):
                        yield _dotted(name, key), value
        for name, array, facts in self._arrays:
            if self._facts(array) != facts:
                yield name, array
