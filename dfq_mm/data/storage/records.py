"""The JSON files that we define: reading them, their versions, digests and differences."""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from dfq_mm.data.errors import InputError
from dfq_mm.data.storage.files import write_json


def load_object(path: Path) -> dict[str, Any]:
    """A JSON object, or an empty one if the file is missing or damaged."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return content if isinstance(content, dict) else {}


def check_version(record: Mapping[str, Any], source: object, newest: int = 1) -> None:
    """Refuse a record whose ``format_version`` is beyond the ``newest`` that can be read."""
    version = record.get("format_version")
    if isinstance(version, int) and version > newest:
        raise InputError(f"{source} was written by a newer dfq-mm. Upgrade to read it.")


def read_record(path: Path) -> dict[str, Any]:
    """What :func:`write_record` wrote, or nothing if the file is missing or damaged."""
    check_version(record := load_object(path), path)
    return record


def write_record(path: Path, content: Mapping[str, Any]) -> None:
    write_json(path, {"format_version": 1, **content})


def digest(content: object, length: int, *, sort_keys: bool = False) -> str:
    """The first ``length`` hexadecimal digits of the SHA-256 of JSON-like data."""
    text = json.dumps(content, default=str, sort_keys=sort_keys)
    return hashlib.sha256(text.encode()).hexdigest()[:length]


def folder_name(text: str | None, *, distinct: bool = False) -> str:
    """``text`` as one safe path component; if ``distinct``, in ASCII and shared by no other text.

    None is the target of a run on every site. Earlier runs are found again by these names, so
    neither rule may change.
    """
    text = text or "all-sites"
    if not distinct:
        return re.sub(r"[^\w-]+", "-", text).strip("-") or "site"
    safe = re.sub(r"[^A-Za-z0-9_.-]+", "-", text)[:80].strip(".-")
    return text if safe == text else f"{safe or 'name'}-{digest(text, 6)}"


def paired_settings(
    old: Any, new: Any, key: str = "", *, ignored: tuple[str, ...] = (), absent: Any = None
) -> Iterator[tuple[str, Any, Any]]:
    """Each dotted key of two nested mappings with both values, but for the ``ignored`` prefixes."""
    if not (isinstance(old, Mapping) and isinstance(new, Mapping)):
        yield key, old, new
        return
    for name in {**old, **new}:
        if not str(name).startswith(ignored):
            inner = (old.get(name, absent), new.get(name, absent), f"{key}.{name}".lstrip("."))
            yield from paired_settings(*inner, ignored=ignored, absent=absent)
