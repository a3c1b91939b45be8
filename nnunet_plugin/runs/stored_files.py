"""Checking a run's files before nnU-Net opens them, since they may be someone else's.

nnU-Net (2.8 and earlier) imports and calls whatever its plans name, and unpickles its checkpoints
and each case's properties.
"""

import importlib
import os
import pickle
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from dfq_mm.data.errors import InputError
from nnunet_plugin import STOCK_TRAINER, TRAINERS
from nnunet_plugin.checkpoints import load_checkpoint
from nnunet_plugin.folders import Folders, read_json

_NETWORKS = ("dynamic_network_architectures.architectures.",)
_LAYERS = ("torch.nn.", "dynamic_network_architectures.building_blocks.")
# nnU-Net takes any name that one of a package's modules holds, even one that it only imports.
_PACKAGE_OF_KEY = {
    "image_reader_writer": "imageio",
    "overwrite_image_reader_writer": "imageio",
    "label_manager": "utilities.label_handling",
    "preprocessor_name": "preprocessing",
    "normalization_schemes": "preprocessing.normalization",
    "resampling_fn_data": "preprocessing.resampling",
    "resampling_fn_seg": "preprocessing.resampling",
    "resampling_fn_probabilities": "preprocessing.resampling",
}
# As paths, these would lead nnU-Net to files that have not been checked.
_FILE_NAME_KEYS = (
    "dataset_name",
    "plans_name",
    "data_identifier",
    "previous_stage",
    "next_stage",
    "file_ending",
)
_NUMPY_PARTS = ("dtype", "ndarray", "_reconstruct", "_frombuffer", "scalar")


def read_checked(path: Path) -> Any:
    """A plans file or a dataset.json that names nothing but nnU-Net's own parts."""
    content = read_json(path)
    try:
        sections = (content, *content.get("configurations", {}).values())
        foreign = [name for section in sections for name in _foreign_names(section)]
    except (AttributeError, KeyError, TypeError) as error:
        raise InputError(f"{path} is not as nnU-Net writes it ({error}). Copy it again.") from None
    if foreign:
        raise _refusal(path, f"it names {foreign[0]!r}, which is not one of nnU-Net's own parts")
    return content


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


def _refusal(path: Path, reason: str) -> InputError:
    return InputError(
        f"{path} is refused: {reason}. Opening it could run code; if you trust it, use nnU-Net's "
        "own commands."
    )


def _items(value: Any) -> list[Any]:
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple | Mapping) else [value]


def _foreign_names(section: Mapping[str, Any]) -> Iterator[Any]:
    for key in _FILE_NAME_KEYS:
        yield from (n for n in _items(section.get(key)) if n == ".." or set(str(n)) & set("/\\:"))
    for key, package in _PACKAGE_OF_KEY.items():
        yield from (name for name in _items(section.get(key)) if not _is_own(name, package))
    if "architecture" in section:
        network = section["architecture"]
        if not _is_module(network["network_class_name"], _NETWORKS):
            yield network["network_class_name"]
        layers = (network["arch_kwargs"].get(key) for key in network["_kw_requires_import"])
        yield from (name for name in layers if name is not None and not _is_module(name, _LAYERS))


def _is_own(name: Any, package: str) -> bool:
    from nnunetv2.utilities.find_class_by_name import recursive_find_python_class

    module = importlib.import_module(f"nnunetv2.{package}")
    found = recursive_find_python_class(module.__path__[0], str(name), module.__name__)
    return str(getattr(found, "__module__", "")).startswith(f"{module.__name__}.")


def _is_module(name: Any, packages: tuple[str, ...]) -> bool:
    if not str(name).startswith(packages):
        return False
    module, _, attribute = name.rpartition(".")
    try:
        found = getattr(importlib.import_module(module), attribute, None)
    except ImportError:
        return False
    return isinstance(found, type) and issubclass(found, nn.Module)


def _files(folders: Folders) -> Iterator[Path]:
    """Linked folders are entered too, as nnU-Net would, but each only once."""
    seen: set[str] = set()
    for root in folders.environment().values():
        for folder, inner, names in os.walk(root, followlinks=True):
            if (real := os.path.realpath(folder)) in seen:
                inner.clear()
                continue
            seen.add(real)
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
            raise _refusal(path, f"it is damaged or holds more than arrays ({error})") from None


def _check_array(path: Path) -> None:
    """``blosc2.open`` evaluates a stored expression or function; its low-level twin does not."""
    from blosc2 import blosc2_ext

    try:
        stored = blosc2_ext.open(str(path), "r", 0)
        plain = list(getattr(stored, "schunk", stored).meta.keys()) == ["b2nd"]
    except (RuntimeError, ValueError):
        plain = False
    if not plain:
        raise _refusal(path, "it is damaged or holds more than an array")


def _check_checkpoint(path: Path, methods: Any) -> None:
    checkpoint = load_checkpoint(path)
    trainer = checkpoint.get("trainer_name") if isinstance(checkpoint, dict) else None
    if trainer not in (*TRAINERS, STOCK_TRAINER):
        raise _refusal(path, f"it names the trainer {trainer!r}, which is not one of ours")
    _check_methods(path, checkpoint.get("init_args", {}).get("dataset_json", {}), methods)


def _check_methods(path: Path, description: Mapping[str, Any], asked: Any) -> None:
    stored = description.get("dfq_mm", {}).get("methods")
    if unasked := _dotted_names(stored) - _dotted_names(asked):
        raise _refusal(path, f"it names the method {min(unasked)!r}, which this command does not")


def _dotted_names(methods: Any) -> set[str]:
    entries = [methods] if isinstance(methods, Mapping) else _items(methods)
    names = (str(entry.get("type") if isinstance(entry, Mapping) else entry) for entry in entries)
    return {name for name in names if not name.isidentifier()}
