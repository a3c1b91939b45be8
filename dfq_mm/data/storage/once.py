"""Reading a data set once for a whole run, whose many parts each ask for it."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

_KEPT: ContextVar[dict[str, dict[Any, Any]]] = ContextVar("what has been read")


@contextmanager
def reading_once() -> Iterator[None]:
    """A context in which a data set stays as it was first read. An inner one shares the outer's."""
    token = _KEPT.set(_KEPT.get({}))
    try:
        yield
    finally:
        _KEPT.reset(token)


def kept(purpose: str) -> dict[Any, Any]:
    """A dict that lasts until ``reading_once`` ends. Outside that context it is a new one."""
    return _KEPT.get({}).setdefault(purpose, {})
