"""Showing a result on a terminal and in a notebook, from one description of it."""

import base64
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from rich.table import Table
from rich.text import Text

from dfq_mm.data.names import printable

T = TypeVar("T")
#: A line of text, a table, or a PNG file, which only a notebook shows.
Block = str | Table | Path


def console() -> Console:
    """One that prints names as they are, whatever markup they look like."""
    return Console(markup=False, highlight=False, emoji=False, force_jupyter=False)


def say(text: str, style: str = "") -> None:
    """Print a line unbroken, so that a path in it can be copied."""
    line = Text(printable(text), style)
    line.highlight_regex("^warning:", "yellow")
    line.highlight_regex("^error:", "bold red")
    console().print(line, soft_wrap=True)


def warn(messages: Iterable[str]) -> None:
    """Print warnings at once, since a script may never look at its result."""
    for message in messages:
        print(f"warning: {printable(message)}", file=sys.stderr)


@contextmanager
def progress_bar(title: str) -> Iterator[Callable[[int, int], None]]:
    """Gives a function of the items done and in all. A terminal gets a bar, and a log nothing."""
    if (screen := Console(stderr=True)).is_jupyter:
        # rich's bar needs ipywidgets there. A notebook writes over a line after a carriage return.
        yield lambda done, total: print(f"\r{title} {done}/{total}", end="")
        print("\r".ljust(len(title) + 20), end="\r")
        return
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    bar = Progress(*columns, console=screen, transient=True, disable=not screen.is_interactive)
    with bar:
        task = bar.add_task(title, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


def with_progress(items: Sequence[T]) -> Iterator[T]:
    with progress_bar("Reading") as show:
        for done, item in enumerate(items):
            show(done, len(items))
            yield item


class Displayed(ABC):
    """A result that prints itself, and that a notebook shows as HTML."""

    @abstractmethod
    def blocks(self) -> Iterator[Block]:
        """What there is to show, in order."""

    def show(self) -> None:
        """Print what the command prints."""
        for block in self.blocks():
            if isinstance(block, Table):
                console().print(block)
            elif isinstance(block, str):
                say(block)

    def _repr_html_(self) -> str:
        from jinja2 import Environment, PackageLoader

        templates = Environment(
            loader=PackageLoader("dfq_mm", "."), autoescape=True, finalize=printable
        )
        return templates.get_template("display.html.j2").render(
            blocks=self.blocks(), zip=zip, b64encode=base64.b64encode
        )
