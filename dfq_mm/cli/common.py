"""What several commands declare or print alike."""

import argparse
from dataclasses import fields
from typing import Any, TypeVar

from rich.console import Console
from rich.text import Text

from dfq_mm.data.names import printable

T = TypeVar("T")

#: For ``add_argument``: any number of settings, after an option that may be repeated.
SETTINGS: dict[str, Any] = dict(nargs="+", action="extend", default=[], metavar="KEY=VALUE")


def from_arguments(kind: type[T], args: argparse.Namespace, **given: Any) -> T:
    """A dataclass whose fields are the arguments of the same names, unless ``given``."""
    values = vars(args) | given
    return kind(**{field.name: values[field.name] for field in fields(kind)})  # type: ignore[arg-type]


def console() -> Console:
    """One that prints names as they are, whatever markup they look like."""
    return Console(markup=False, highlight=False, emoji=False)


def say(text: str, style: str = "", *, heading: tuple[str, str] = ("", "")) -> None:
    """Print a line unbroken, so that a path in it can be copied. ``heading`` has its own style."""
    console().print(Text.assemble(heading, (printable(text), style)), soft_wrap=True)


def add_budget(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--budget",
        choices=["quick", "full"],
        help="for auto: minutes on two cores (default), or as much as the device allows",
    )
