"""What the cache holds, and keeping that within a limit."""

import os
import re
import time
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pydantic import ByteSize, TypeAdapter, ValidationError

from dfq_mm.data.errors import InputError
from dfq_mm.data.storage.cache import cache_root
from dfq_mm.data.storage.files import TEMPORARY

LIMIT_VARIABLE, _DEFAULT_LIMIT = "DFQ_MM_CACHE_LIMIT", "20GB"
# The cache's folder may be one with other things in it, so only files of these names are ours.
_KINDS = {
    "prepared cases": ("prepared-v*/*/*.npy", r"[0-9a-f]{32}\.npy"),
    "facts about files": ("surveys/*.json", r"[0-9a-f]{24}\.json"),
    "digests of files": ("digests/*.json", r"[0-9a-f]{24}\.json"),
    "contact sheets": ("sheets/*.png", r"[0-9a-f]{8}\.png"),
}
_ABANDONED_SECONDS = 3600


@dataclass(frozen=True)
class CacheEntry:
    """A file of the cache, its bytes, and when it was last used."""

    path: Path
    kind: str
    size: int
    used: float


def cache_limit() -> int | None:
    """In bytes, from ``$DFQ_MM_CACHE_LIMIT``; None for no limit."""
    text = os.environ.get(LIMIT_VARIABLE, "").strip() or _DEFAULT_LIMIT
    try:
        return None if text.lower() == "none" else int(TypeAdapter(ByteSize).validate_python(text))
    except ValidationError:
        raise InputError(
            f"{LIMIT_VARIABLE} is {text!r}. Give a size such as 500MB or 50GB, or none."
        ) from None


def size_text(size: int) -> str:
    return ByteSize(size).human_readable(decimal=True, separator=" ")


def cache_entries() -> list[CacheEntry]:
    """The least recently used first. A file that is still being written is not among them."""
    entries = []
    for kind, (pattern, name) in _KINDS.items():
        for path in cache_root().glob(pattern):
            # Another process may remove one at any moment.
            with suppress(OSError):
                if match := re.fullmatch(f"({TEMPORARY})?{name}", path.name):
                    status = path.stat()
                    if not match[1] or time.time() - status.st_mtime > _ABANDONED_SECONDS:
                        used = max(status.st_atime, status.st_mtime)
                        entries.append(CacheEntry(path, kind, status.st_size, used))
    return sorted(entries, key=lambda entry: entry.used)


def mark_used(path: Path) -> None:
    """Many file systems do not record reading by themselves."""
    with suppress(OSError):
        os.utime(path, ns=(time.time_ns(), path.stat().st_mtime_ns))


def remove_entries(entries: Iterable[CacheEntry]) -> int:
    """Returns the bytes freed. In a shared cache, some files may not be ours to remove."""
    freed = 0
    for entry in entries:
        with suppress(OSError):
            entry.path.unlink()
            freed += entry.size
    return freed


def trim_cache(limit: int, in_use: Collection[Path] = ()) -> int:
    """Remove the least recently used files until the rest fit, and return the bytes left."""
    entries = cache_entries()
    size = sum(entry.size for entry in entries)
    for entry in entries:
        if size > limit and entry.path not in in_use:
            size -= remove_entries([entry])
    return size
