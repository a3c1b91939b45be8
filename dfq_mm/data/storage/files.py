"""Writing files so that a reader never sees half of one."""

import json
import os
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from dfq_mm.data.errors import InputError
from dfq_mm.data.storage.space import lack_of_room, try_to_grow

#: What ``atomic_path`` puts before a file's name.
TEMPORARY = r"\.[0-9a-f]{8}\."


@contextmanager
def atomic_path(path: str | Path) -> Iterator[Path]:
    """Yield a temporary name beside ``path``, and rename it to ``path`` if the block succeeds.

    The temporary name ends as ``path`` does, for writers that choose a format by the suffix.
    However a writer reports a full disk, it leaves here as an ``OSError`` that names ``path``.
    """
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{uuid.uuid4().hex[:8]}.{path.name}")
    try:
        yield temporary
        os.replace(temporary, path)
    except InputError:
        raise
    except Exception as error:
        if full := lack_of_room(error) or try_to_grow(temporary):
            raise OSError(full.errno, full.strerror, str(path)) from error
        raise
    finally:
        temporary.unlink(missing_ok=True)


def remove_half_written(folder: Path, pattern: str) -> None:
    """Remove what kills left of files with names like ``pattern``. Hold the folder's lock."""
    for path in folder.glob(f".*.{pattern}"):
        if re.match(TEMPORARY, path.name):
            with suppress(OSError):
                path.unlink()


def write_text(path: str | Path, text: str) -> None:
    """Write UTF-8 text atomically, with its line ends as they are."""
    with atomic_path(path) as temporary:
        temporary.write_bytes(text.encode("utf-8"))


def write_json(path: str | Path, content: Any) -> None:
    """Write standard JSON atomically. NaN is refused, since other readers cannot parse it."""
    write_text(path, json.dumps(content, indent=2, ensure_ascii=False, allow_nan=False) + "\n")
