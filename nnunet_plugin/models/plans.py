"""Reading plans that may be someone else's. nnU-Net (2.8 and earlier) calls whatever they name."""

import importlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from more_itertools import always_iterable
from torch import nn

from dfq_mm.data.errors import InputError
from nnunet_plugin.folders import read_json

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


def read_checked(path: Path) -> Any:
    """A plans file or a dataset.json that names nothing but nnU-Net's own parts."""
    return checked(read_json(path), path)


def checked(content: Any, path: Path) -> Any:
    """As ``read_checked``, for what has been read from ``path``."""
    try:
        sections = (content, *content.get("configurations", {}).values())
        foreign = [name for section in sections for name in _foreign_names(section)]
    except (AttributeError, KeyError, TypeError) as error:
        raise InputError(f"{path} is not as nnU-Net writes it ({error}). Copy it again.") from None
    if foreign:
        raise refusal(path, f"it names {foreign[0]!r}, which is not one of nnU-Net's own parts")
    return content


def refusal(path: Path, reason: str) -> InputError:
    return InputError(
        f"{path} is refused: {reason}. Opening it could run code; if you trust it, use nnU-Net's "
        "own commands."
    )


def _foreign_names(section: Mapping[str, Any]) -> Iterator[Any]:
    for key in _FILE_NAME_KEYS:
        names = always_iterable(section.get(key))
        yield from (name for name in names if name == ".." or set(str(name)) & set("/\\:"))
    for key, package in _PACKAGE_OF_KEY.items():
        yield from (n for n in always_iterable(section.get(key)) if not _is_part_of(n, package))
    if "architecture" in section:
        network = section["architecture"]
        if not _is_module(network["network_class_name"], _NETWORKS):
            yield network["network_class_name"]
        layers = (network["arch_kwargs"].get(key) for key in network["_kw_requires_import"])
        yield from (name for name in layers if name is not None and not _is_module(name, _LAYERS))


def _is_part_of(name: Any, package: str) -> bool:
    from nnunetv2.utilities.find_class_by_name import recursive_find_python_class

    module = importlib.import_module(f"nnunetv2.{package}")
    resolved = recursive_find_python_class(module.__path__[0], str(name), module.__name__)
    return str(getattr(resolved, "__module__", "")).startswith(f"{module.__name__}.")


def _is_module(name: Any, packages: tuple[str, ...]) -> bool:
    if not str(name).startswith(packages):
        return False
    module, _, attribute = name.rpartition(".")
    try:
        resolved = getattr(importlib.import_module(module), attribute, None)
    except ImportError:
        return False
    return isinstance(resolved, type) and issubclass(resolved, nn.Module)
