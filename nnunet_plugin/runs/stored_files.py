"""Checking a run's files before nnU-Net opens them, since they may be someone else's.

nnU-Net (2.8 and earlier) imports and calls whatever its plans name, and unpickles its checkpoints
and each case's properties.
"""

import os
import pickle
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from more_itertools import always_iterable

from dfq_mm.inference.checkpoints import load_checkpoint
from nnunet_plugin import STOCK_TRAINER, TRAINERS
from nnunet_plugin.folders import Folders
from nnunet_plugin.models.plans import read_checked, refusal

_NUMPY_PARTS = ("dtype", "ndarray", "_reconstruct", "_frombuffer", "scalar")


def check_run(folders: Folders, methods: Any, *, cases: bool) -> None:
    """Refuse a run if continuing it would run code from its files.

    ``methods`` is the block's list as the command line gives it, which alone may name code.
    ``cases`` includes the preprocessed ones, which only training reads.
    """
    for path in _files(folders):
        suffix = path.suffix.lower()
        if suffix == ".pkl" and cases:
            _check_pickle(path)
        elif suffix == ".b2nd" and cases:
            _check_array(path)
        elif suffix == ".pth":
            _check_checkpoint(path, methods)
        elif path.name.lower().endswith(("plans.json", "dataset.json")):
            _check_methods(path, read_checked(path), methods)


def _files(folders: Folders) -> Iterator[Path]:
    """Linked folders are entered too, as nnU-Net would, but each only once."""
    entered: set[str] = set()
    for root in folders.environment().values():
        for folder, inner, names in os.walk(root, followlinks=True):
            if (real := os.path.realpath(folder)) in entered:
                inner.clear()
                continue
            entered.add(real)
            # A killed run may have left a half-written file under a hidden name.
            yield from (Path(folder, n) for n in names if not (n[0] == "." and n.endswith(".pth")))


class _ArraysOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        cores = ("core.multiarray", "_core.multiarray", "core.numeric", "_core.numeric")
        if name in _NUMPY_PARTS and module in (np.__name__, *(f"numpy.{core}" for core in cores)):
            return super().find_class(module, name)
        raise pickle.UnpicklingError(f"{module}.{name}")


def _check_pickle(path: Path) -> None:
    with path.open("rb") as file:
        try:
            _ArraysOnly(file).load()
        except Exception as error:  # A damaged pickle may raise anything.
            raise refusal(path, f"it is damaged or holds more than arrays ({error})") from None


def _check_array(path: Path) -> None:
    """``blosc2.open`` evaluates a stored expression or function; its low-level twin does not."""
    from blosc2 import blosc2_ext

    try:
        stored = blosc2_ext.open(str(path), "r", 0)
        plain = list(getattr(stored, "schunk", stored).meta.keys()) == ["b2nd"]
    except (RuntimeError, ValueError):
        plain = False
    if not plain:
        raise refusal(path, "it is damaged or holds more than an array")


def _check_checkpoint(path: Path, methods: Any) -> None:
    checkpoint = load_checkpoint(path)
    trainer = checkpoint.get("trainer_name") if isinstance(checkpoint, dict) else None
    if trainer not in (*TRAINERS, STOCK_TRAINER):
        raise refusal(path, f"it names the trainer {trainer!r}, which is not one of ours")
    _check_methods(path, checkpoint.get("init_args", {}).get("dataset_json", {}), methods)


def _check_methods(path: Path, description: Mapping[str, Any], asked: Any) -> None:
    stored = description.get("dfq_mm", {}).get("methods")
    if unasked := _dotted_names(stored) - _dotted_names(asked):
        raise refusal(path, f"it names the method {min(unasked)!r}, which this command does not")


def _dotted_names(methods: Any) -> set[str]:
    entries = always_iterable(methods, (str, Mapping))
    names = (str(entry.get("type") if isinstance(entry, Mapping) else entry) for entry in entries)
    return {name for name in names if not name.isidentifier()}
