"""What ``check`` and ``score`` have in common: saying what mask values mean, and progress."""

import argparse
import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TypeVar

from rich.console import Console
from rich.progress import track

from dfq_mm.data.errors import InputError
from dfq_mm.data.labels import LabelScheme

T = TypeVar("T")


def add_data_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", type=Path, help="the data set's folder, or its cases.csv")
    labels = parser.add_mutually_exclusive_group()
    labels.add_argument(
        "--labels",
        metavar="JSON",
        help='what the masks\' values mean, as JSON or a JSON file: {"classes": ["background", '
        '"liver"], "label_map": {"6": 1, "other": 0}} (default: from the layout and the masks)',
    )
    labels.add_argument("--config", help="take the labels from a training config")


def read_labels(args: argparse.Namespace) -> LabelScheme | None:
    """The scheme that ``--labels`` or ``--config`` gives, if either does."""
    if args.config:
        from dfq_mm.engine.datasets.data_block import data_settings
        from dfq_mm.engine.run.configs import load_config

        data = data_settings(load_config(args.config)) or {}
        if "labels" not in data:
            raise InputError(f"--config {args.config} sets no data.labels. Use --labels instead.")
        return LabelScheme.from_dict(data["labels"])
    if args.labels is None:
        return None
    try:
        inline = args.labels.lstrip().startswith("{")
        settings = json.loads(args.labels if inline else Path(args.labels).read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(
            f"--labels is neither JSON nor a JSON file ({error}). For example: --labels "
            '\'{"classes": ["background", "liver"], "label_map": "binary"}\''
        ) from error
    return LabelScheme.from_dict(settings)


def with_progress(items: Sequence[T]) -> Iterable[T]:
    """A progress bar on a terminal, and silence in a log."""
    console = Console(stderr=True)
    return (
        track(items, "Reading", console=console, transient=True) if console.is_terminal else items
    )
