"""nnU-Net's three folders, and reading and creating what lies in them."""

import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dfq_mm.data.errors import InputError

_VARIABLES = ("nnUNet_raw", "nnUNet_preprocessed", "nnUNet_results")


@dataclass(frozen=True)
class Folders:
    raw: Path
    preprocessed: Path | None = None
    results: Path | None = None

    @classmethod
    def from_environment(cls) -> "Folders":
        raw, preprocessed, results = (
            Path(os.environ[name]) if os.environ.get(name) else None for name in _VARIABLES
        )
        if raw is None:
            raise InputError(
                "the variable nnUNet_raw is not set. Set it to the folder for nnU-Net's raw data "
                "sets, and nnUNet_preprocessed and nnUNet_results to two others."
            )
        return cls(raw, preprocessed, results)

    @classmethod
    def under(cls, root: Path) -> "Folders":
        return cls(*(root / name for name in _VARIABLES))

    def environment(self) -> dict[str, str]:
        paths = (self.raw, self.preprocessed, self.results)
        return {name: str(path) for name, path in zip(_VARIABLES, paths, strict=True) if path}

    def with_id(self, dataset_id: int) -> list[Path]:
        """Every raw, preprocessed or results folder that has this number."""
        if not 1 <= dataset_id <= 999:
            raise InputError(f"--dataset-id is {dataset_id}; nnU-Net takes 1 to 999.")
        return [
            path
            for root in (self.raw, self.preprocessed, self.results)
            if root is not None
            for path in sorted(root.glob(f"Dataset{dataset_id:03d}*"))
            if path.is_dir()
        ]

    def raw_dataset(self, dataset_id: int) -> Path | None:
        matches = sorted({path for path in self.with_id(dataset_id) if path.parent == self.raw})
        if len(matches) > 1:
            raise InputError(
                f"{matches[0]} and {matches[1]} have the same number. Give one of them another."
            )
        return matches[0] if matches else None

    def copies(self, dataset: Path, name: str) -> list[Path]:
        """The existing files of that name in a raw data set and in its preprocessed folder."""
        folders = [dataset, *([self.preprocessed / dataset.name] if self.preprocessed else [])]
        return [folder / name for folder in folders if (folder / name).is_file()]


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except FileNotFoundError as error:
        raise InputError(f"{path} is missing. Check the folder's name.") from error
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON ({error}). Correct it.") from error


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yield a temporary folder that takes the name ``path``, absent or empty, on success."""
    temporary = path.with_name(f".{uuid.uuid4().hex[:8]}.{path.name}")
    temporary.mkdir(parents=True)
    try:
        yield temporary
        if path.exists():
            path.rmdir()
        temporary.rename(path)
    finally:
        shutil.rmtree(temporary, ignore_errors=True)
