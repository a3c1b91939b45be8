"""Checking settings against their annotations, with messages that name the key."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from difflib import get_close_matches
from typing import Annotated, Any, TypeVar

from pydantic import Field, ValidationError, validate_call

Function = TypeVar("Function", bound=Callable[..., Any])
Share = Annotated[float, Field(ge=0, le=1)]
Count = Annotated[int, Field(strict=True, ge=1)]


def checked(function: Function) -> Function:
    """Make a call fail with a ``ValueError`` unless its arguments fit their annotations."""
    return validate_call(function, config={"allow_inf_nan": False})  # type: ignore[call-overload]


def keys_of(kind: type) -> list[str] | None:
    """The arguments of a class, or ``None`` if it takes any."""
    arguments = inspect.signature(kind).parameters
    return None if any(a.kind is a.VAR_KEYWORD for a in arguments.values()) else list(arguments)


def check_keys(
    keys: Iterable[str], valid: Sequence[str], prefix: str = "", also_near: Sequence[str] = ()
) -> None:
    """Refuse an unknown key, with the nearest of those that are ``valid`` or ``also_near``."""
    for key in (key for key in keys if key not in valid):
        close = get_close_matches(str(key), [*valid, *also_near], 1)
        hint = f"Did you mean {prefix}{close[0]}? " if close else ""
        raise ValueError(f"unknown key {prefix}{key}. {hint}The keys are: {', '.join(valid)}")


def explain(error: Exception, prefix: str = "") -> str:
    """An error in one line, without pydantic's links and type codes."""
    if not isinstance(error, ValidationError):
        return f"{prefix.rstrip('.')}: " * bool(prefix) + str(error).rstrip(".")
    first = error.errors()[0]
    if first["type"] == "value_error":
        return str(first["ctx"]["error"]).rstrip(".")
    expected = first["msg"].removeprefix("Input ")
    return (
        f"{prefix}{first['loc'][0]} is {first['input']!r}, but {expected[0].lower()}{expected[1:]}"
    )
