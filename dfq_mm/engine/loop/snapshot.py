"""Taking a step on trial, and then putting back whatever it changed."""

import random
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import is_dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor


def _put_back(tensor: Tensor, values: Tensor, gradient: Tensor | None) -> None:
    # In place, since a recording holds addresses. An expanded constant could not be written to.
    if not torch.equal(tensor.data.cpu(), values):
        tensor.data.copy_(values)
    if tensor.is_leaf:
        tensor.grad = gradient


def _identities(container: Any) -> list[int]:
    values = container.values() if isinstance(container, dict) else ()
    return [*map(id, container), *map(id, values)]


def _refill(container: Any, content: Any) -> None:
    # Some containers cannot be changed at all.
    if _identities(container) != _identities(content):
        container.clear()
        (container.update if isinstance(container, dict | set) else container.extend)(content)


def _remember(value: Any, undo: ExitStack, seen: set[int]) -> None:
    if id(value) in seen:
        return
    seen.add(id(value))
    parts: Any = ()
    if isinstance(value, Tensor):
        parts = [value.grad if value.is_leaf else None]
        undo.callback(_put_back, value, value.data.to("cpu", copy=True), *parts)
    elif isinstance(value, torch.Generator | np.random.RandomState):
        undo.callback(value.set_state, value.get_state())  # type: ignore[arg-type]
    elif isinstance(value, dict):
        parts = value.values()
        undo.callback(_refill, value, dict(value))
    elif isinstance(value, list | set | deque):
        parts = value
        undo.callback(_refill, value, list(value))
    elif isinstance(value, tuple):
        parts = value
    elif isinstance(value, torch.nn.Module | torch.optim.Optimizer) or is_dataclass(value):
        parts = [] if isinstance(value, type) else [getattr(value, "__dict__", None)]
    for part in parts:
        _remember(part, undo, seen)


@contextmanager
def leaving_no_trace(device: torch.device, *owners: Any) -> Iterator[None]:
    """A context after which the random generators and the ``owners`` are as they were.

    An owner is a module or an optimiser. That covers all its attributes, whether or not they are in
    its ``state_dict``, and what they hold in containers, dataclasses, modules and optimisers.
    """
    with ExitStack() as undo:
        undo.enter_context(torch.random.fork_rng([device] if device.type == "cuda" else []))
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        _remember(owners, undo, set())
        yield
