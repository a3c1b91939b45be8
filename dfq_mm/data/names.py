"""Comparing, ordering and listing the names that users give to files, sites and cases."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from pathlib import Path


def fold(text: str) -> str:
    """``text`` for comparing names: macOS decomposes accents, and Windows ignores case."""
    return unicodedata.normalize("NFC", text).casefold()


def printable(text: object) -> str:
    """``text`` with escapes for the bytes that are not UTF-8, as in names from an old archive."""
    return str(text).encode("utf-8", "surrogateescape").decode("utf-8", "backslashreplace")


def squeeze(text: str) -> str:
    """The letters and digits of ``text``, so that "Image Path" equals "image_path"."""
    return re.sub(r"[\W_]+", "", fold(text))


def natural_key(name: str | Path) -> tuple[list[str | int], str]:
    """A sort key that puts Case2 before Case10, for a name or a file."""
    # A DICOM UID's numbers count whole. Other text may be too long to convert in one piece.
    text, digits = (name, 18) if isinstance(name, str) else (name.name, 255)
    parts = re.split(rf"([0-9]{{1,{digits}}})", fold(text))
    return [int(part) if i % 2 else part for i, part in enumerate(parts)], text


def unique_names(candidates: Sequence[Sequence[str]]) -> list[str]:
    """A name for each path, given as its parts: the last part, and as many more as it needs."""
    names = [parts[-1] for parts in candidates]
    for depth in range(2, max(map(len, candidates), default=0) + 1):
        counts = Counter(map(fold, names))
        if len(counts) == len(names):
            break
        names = [
            "_".join(parts[-depth:]) if counts[fold(name)] > 1 else name
            for name, parts in zip(names, candidates, strict=True)
        ]
    return names


def bullets(lines: Sequence[str], most: int = 20) -> str:
    """Problems as an indented list, for the end of a message."""
    more = [f"and {len(lines) - most} more"] if len(lines) > most else []
    return "".join(f"\n  - {line}" for line in [*lines[:most], *more])


def examples(things: Sequence[object], most: int = 3) -> str:
    """The first few of ``things``, and how many more there are."""
    more = f" and {len(things) - most} more" if len(things) > most else ""
    return ", ".join(map(str, things[:most])) + more
