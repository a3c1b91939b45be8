"""Checking a call's arguments against their annotations, as argparse checks a command's."""

import inspect
import os
import re
import reprlib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import wraps
from pathlib import Path
from typing import Any, ParamSpec, TypeVar, get_args, get_origin

from pydantic import TypeAdapter, ValidationError

from dfq_mm.api.mistakes import plain_errors
from dfq_mm.data.errors import InputError

P = ParamSpec("P")
R = TypeVar("R")


def annotation_parts(annotation: Any) -> list[Any]:
    """Every type and literal value within an annotation, such as ``Sequence`` and ``str``."""
    nested = (part for member in get_args(annotation) for part in annotation_parts(member))
    return [get_origin(annotation) or annotation, *nested]


def _expand_home(value: Any) -> Any:
    """As a shell would, so that ``out="~/masks"`` makes no folder called ``~``."""
    if isinstance(value, list):
        return [*map(_expand_home, value)]
    return os.path.expanduser(value) if isinstance(value, str | os.PathLike) else value


def _validated(parameter: inspect.Parameter, value: Any) -> Any:
    parts = annotation_parts(parameter.annotation)
    if Sequence in parts and isinstance(value, Iterable) and not isinstance(value, str | Mapping):
        value = list(value)
    try:
        adapter = TypeAdapter(parameter.annotation)
        return adapter.validate_python(_expand_home(value) if Path in parts else value)
    except ValidationError:
        choices = " or ".join(repr(part) for part in parts if isinstance(part, str))
        expected = choices or re.sub(r"\w+\.", "", inspect.formatannotation(parameter.annotation))
        message = f"{parameter.name} must be {expected}, not {reprlib.repr(value)}."
        raise InputError(message) from None


def _with_keywords(message: str, keywords: Collection[str]) -> str:
    """Name an option such as ``--work-dir`` by its keyword, except within a quoted command."""

    def renamed(match: re.Match[str]) -> str:
        keyword = match[0].removeprefix("--").replace("-", "_")
        return f"`{keyword}`" if keyword in keywords else match[0]

    return re.sub(r"`.*?`|(?<!\S)--[a-z-]+", renamed, message)


def api_function(function: Callable[P, R]) -> Callable[P, R]:
    """Make a wrong argument, and each other mistake of the user's, an ``InputError``."""
    signature = inspect.signature(function)

    @wraps(function)
    def checked(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            call = signature.bind(*args, **kwargs)
        except TypeError as error:
            names = ", ".join(signature.parameters)
            raise InputError(f"{function.__name__}: {error}. It takes {names}.") from None
        for name, value in call.arguments.items():
            call.arguments[name] = _validated(signature.parameters[name], value)
        try:
            with plain_errors():
                return function(*call.args, **call.kwargs)
        except InputError as error:
            error.args = (_with_keywords(str(error), signature.parameters),)
            raise

    return checked
