"""Finding, opening and amending checkpoint files."""

import functools
import logging
import re
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from mmengine.logging import print_log
from mmengine.runner import CheckpointLoader

from dfq_mm.data.errors import InputError
from dfq_mm.data.storage.files import atomic_path


def read_checkpoint(path: str | Path, device: str = "cpu") -> dict[str, Any]:
    """Open a checkpoint in today's format, without running anything in it.

    On the ``"meta"`` device its tensors take no memory.
    """
    if not Path(path).is_file():
        raise InputError(
            f"there is no checkpoint file {path}. A run leaves best.pth in its folder."
        )
    checkpoint = CheckpointLoader.load_checkpoint(str(Path(path).resolve()), device, "silent")
    if not isinstance(checkpoint, dict) or "state_dict" not in checkpoint:
        raise InputError(f"{path} is not an mmengine checkpoint: it has no state_dict.")
    checkpoint.setdefault("meta", {})
    return checkpoint


def amend_checkpoint(checkpoint: Path, meta: Mapping[str, Any]) -> None:
    """Add to what a checkpoint says of itself."""
    content = read_checkpoint(checkpoint)
    content["meta"].update(meta)
    with atomic_path(checkpoint) as temporary:
        torch.save(content, temporary)


def is_whole(checkpoint: Path) -> bool:
    """Whether a checkpoint is there and has its checksums, which torch.load does not look at."""
    if not checkpoint.is_file():
        return False
    stat = checkpoint.stat()
    return _has_its_checksums(checkpoint.absolute(), stat.st_size, stat.st_mtime_ns)


@functools.lru_cache
def _has_its_checksums(checkpoint: Path, *_size_and_time: int) -> bool:
    with checkpoint.open("rb") as file:
        try:
            whole = zipfile.ZipFile(file).testzip() is None
        except (zipfile.BadZipFile, EOFError, OSError, ValueError, NotImplementedError):
            whole = False
    if not whole:
        print_log(f"{checkpoint} is damaged, and is passed over.", "current", logging.WARNING)
    return whole


def latest_checkpoint(folder: str | Path) -> Path | None:
    """The furthest whole periodic checkpoint. ``last_checkpoint`` goes stale when a folder moves.

    Raises:
        InputError: There are some, and all are damaged.
    """
    by_number = {
        int(match[1]): path
        for path in Path(folder).glob("*.pth")
        if (match := re.fullmatch(r"(?:iter|epoch)_(\d+)\.pth", path.name))
    }
    newest_first = [by_number[number] for number in sorted(by_number, reverse=True)]
    whole = next(filter(is_whole, newest_first), None)
    if by_number and whole is None:
        raise InputError(
            f"every checkpoint to resume from in {folder} is damaged: "
            f"{', '.join(path.name for path in newest_first)}. Copy one there again, or delete "
            "them to train from the start."
        )
    return whole
