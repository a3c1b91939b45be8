"""What several commands declare alike."""

import argparse
import inspect
import os
import re
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any, Literal, TypeVar

from dfq_mm.api.arguments import annotation_parts

T = TypeVar("T")

#: For ``add_argument``: any number of settings, after an option that may be repeated.
SETTINGS: dict[str, Any] = dict(nargs="+", action="extend", default=[], metavar="KEY=VALUE")
# Options whose own names Python reserves.
_FLAGS = {"others": "--with"}


def add_options(
    parser: argparse._ActionsContainer,
    function: Callable[..., object],
    *names: str,
    positional: Collection[str] = (),
) -> None:
    """Declare the named parameters of an API function, or all, with the help in its docstring."""
    parameters = inspect.signature(function).parameters
    helps = dict(re.findall(r"^    (\w+): (.*(?:\n {8}.*)*)", inspect.getdoc(function) or "", re.M))
    for name in names or parameters:
        default, parts = parameters[name].default, annotation_parts(parameters[name].annotation)
        settings: dict[str, Any] = {"help": helps.get(name, "").replace("%", "%%")}
        if Path in parts:
            settings["type"] = os.path.expanduser  # A shell leaves the ~ of --out=~/masks.
        if bool in parts:
            settings["action"] = (
                "store_true" if default is False else argparse.BooleanOptionalAction
            )
        elif Literal in parts:
            settings["choices"] = [part for part in parts if isinstance(part, str)]
        elif int in parts:
            settings |= {"type": int, "metavar": "N"}
        elif Sequence in parts:
            # One --site takes one word, so that it may come before the positional arguments.
            settings |= (
                {"action": "append"} if name == "site" else {"action": "extend", "nargs": "+"}
            )
        if name in positional:
            parser.add_argument(name, **settings)
            continue
        if default and type(default) in (int, str):
            settings["help"] += f" (default: {default})"
        if default is inspect.Parameter.empty:
            settings["required"] = True
        else:
            settings["default"] = [] if default == () else default
        parser.add_argument(_FLAGS.get(name, f"--{name.replace('_', '-')}"), dest=name, **settings)


def call(function: Callable[..., T], args: argparse.Namespace, **overrides: Any) -> T:
    """Call a function or a dataclass with the arguments that have its parameters' names."""
    names = inspect.signature(function).parameters.keys() & vars(args)
    # An API function's wrapper would check the arguments again, and word its errors for Python.
    unwrapped: Callable[..., T] = inspect.unwrap(function)
    return unwrapped(**{name: getattr(args, name) for name in names} | overrides)
