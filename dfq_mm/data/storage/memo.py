"""Remembering what was learnt from a file until the file changes."""

import hashlib
import json
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from dfq_mm import __version__
from dfq_mm.data.errors import InputError
from dfq_mm.data.storage.cache_dir import cache_root
from dfq_mm.data.storage.files import write_text
from dfq_mm.data.storage.formats import source_files

FORMAT_VERSION = 1


def _digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:24]


def _stamp(paths: Sequence[Path]) -> str:
    files = [(file.name, file.stat()) for path in paths for file in source_files(path)]
    # The change time catches a file replaced by a copy that keeps its size and date.
    return _digest([(name, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for name, s in files])


def content_digest(path: Path) -> str:
    """A digest of the bytes of every file behind an image or a mask."""
    digest = hashlib.sha256()
    try:
        for file in sorted(source_files(path)):
            with file.open("rb") as stream:
                while block := stream.read(1 << 20):
                    digest.update(block)
    except OSError as error:
        raise InputError(
            f"{path} cannot be read ({error.strerror}). `dfq-mm check` lists all such files."
        ) from error
    return digest.hexdigest()[:24]


class FileMemo:
    """JSON values computed from one data set's files, kept in the user's cache folder.

    Use it in a ``with`` block, which saves on the way out. It is only an economy: a cache that
    is damaged, read-only or overwritten by another process costs time and nothing else.
    """

    def __init__(self, purpose: str, root: Path) -> None:
        self._path = cache_root() / purpose / f"{_digest(os.path.abspath(root))}.json"
        self._entries = self._load()
        self._fresh: dict[str, Any] = {}

    def _load(self) -> dict[str, Any]:
        with suppress(OSError, ValueError, KeyError, TypeError):
            saved = json.loads(self._path.read_bytes())
            if (saved["format_version"], saved["package"]) == (FORMAT_VERSION, __version__):
                return dict(saved["entries"])
        return {}

    def get(
        self, paths: Sequence[Path], compute: Callable[[], Any], settings: object = None
    ) -> Any:
        """What ``compute`` returned for these files and settings, computed now if need be."""
        try:
            stamp = _stamp(paths)
        except (OSError, InputError):
            return compute()
        key = _digest([[str(path) for path in paths], settings])
        entry = self._entries.get(key)
        if entry is None or entry[0] != stamp:
            entry = self._entries[key] = self._fresh[key] = [stamp, compute()]
        return entry[1]

    def __enter__(self) -> "FileMemo":
        return self

    def __exit__(self, *exception: object) -> None:
        if self._fresh:
            # Read again, to keep what a parallel run on other sites has added meanwhile.
            entries = self._load() | self._fresh
            saved = {"format_version": FORMAT_VERSION, "package": __version__, "entries": entries}
            with suppress(OSError):
                write_text(self._path, json.dumps(saved, separators=(",", ":")))
