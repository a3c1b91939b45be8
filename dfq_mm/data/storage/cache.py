"""The cache folder, and remembering what was learnt from a file until the file changes."""

import hashlib
import json
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import platformdirs

from dfq_mm import __version__
from dfq_mm.data.errors import InputError
from dfq_mm.data.storage.files import write_text
from dfq_mm.data.storage.formats import source_files
from dfq_mm.data.storage.records import digest, load_object

_WRITER = {"format_version": 1, "package": __version__}


def cache_root() -> Path:
    """``$DFQ_MM_CACHE``, or the user's cache folder. Data folders are often read-only or shared."""
    chosen = os.environ.get("DFQ_MM_CACHE") or platformdirs.user_cache_path("dfq-mm")
    return Path(chosen).expanduser().absolute()


def file_stamp(paths: Sequence[Path]) -> str:
    files = [(file.name, file.stat()) for path in paths for file in source_files(path)]
    # The change time catches a file replaced by a copy that keeps its size and date.
    return digest([(name, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for name, s in files], 24)


def content_digest(path: Path) -> str:
    """A digest of the bytes of every file behind an image or a mask."""
    hashed = hashlib.sha256()
    try:
        for file in sorted(source_files(path)):
            with file.open("rb") as stream:
                while block := stream.read(1 << 20):
                    hashed.update(block)
    except OSError as error:
        raise InputError(
            f"{path} cannot be read ({error.strerror}). `dfq-mm check` lists all such files."
        ) from error
    return hashed.hexdigest()[:24]


class FileMemo:
    """JSON values computed from one data set's files, kept in the user's cache folder.

    Use it in a ``with`` block, which saves on the way out. It is only an economy: a cache that
    is damaged, read-only or overwritten by another process costs time and nothing else.
    """

    def __init__(self, purpose: str, root: Path) -> None:
        self._path = cache_root() / purpose / f"{digest(os.path.abspath(root), 24)}.json"
        self._entries = self._load()
        self._fresh: dict[str, Any] = {}

    def _load(self) -> dict[str, Any]:
        saved = load_object(self._path)
        entries = saved.pop("entries", None)
        return entries if saved == _WRITER and isinstance(entries, dict) else {}

    def get(
        self, paths: Sequence[Path], compute: Callable[[], Any], settings: object = None
    ) -> Any:
        """What ``compute`` returned for these files and settings, computed now if need be."""
        try:
            stamp = file_stamp(paths)
        except (OSError, InputError):
            return compute()
        key = digest([paths, settings], 24)
        entry = self._entries.get(key)
        if entry is None or entry[0] != stamp:
            entry = self._entries[key] = self._fresh[key] = [stamp, compute()]
        return entry[1]

    def has_read(self, paths: Sequence[Path], settings: object = None) -> bool:
        """Whether it has a value for these files and settings, even if they have changed since."""
        return digest([paths, settings], 24) in self._entries

    def __enter__(self) -> "FileMemo":
        return self

    def __exit__(self, *exception: object) -> None:
        if self._fresh:
            # Read again, to keep what a parallel run on other sites has added meanwhile.
            saved = {**_WRITER, "entries": self._load() | self._fresh}
            with suppress(OSError):
                write_text(self._path, json.dumps(saved, separators=(",", ":")))
