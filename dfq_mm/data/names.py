"""Comparing, ordering and listing the names that users give to files, sites and cases."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from more_itertools import map_reduce


def fold(text: str) -> str:
    """``text`` for comparing names: macOS decomposes accents, and Windows ignores case."""
    return unicodedata.normalize("NFC", text).casefold()


def printable(text: object) -> str:
    """``text`` with escapes for the bytes that are not UTF-8, as in names from an old archive."""
    return str(text).encode("utf-8", "surrogateescape").decode("utf-8", "backslashreplace")


def squeeze(text: str) -> str:
    """The letters and digits of ``text``, so that "Image Path" equals "image_path"."""
    return re.sub(r"[\W_]+", "", fold(text))


def as_spelt_in(known: Sequence[str], names: Sequence[str]) -> tuple[str, ...]:
    """``names``, but each that only differs from a ``known`` one in its spelling becomes that."""
    unmatched = {spelling(name): name for name in known if name not in names}
    return tuple(name if name in known else unmatched.pop(spelling(name), name) for name in names)


def spelling(text: str) -> str:
    """What is left of a name without its case, width, accents, punctuation and leading zeros.

    ``Leeds.`` equals ``ＬＥＥＤＳ``, and ``P-007`` equals ``p7``. What may carry meaning stays:
    ``HER2+`` is not ``HER2-``, nor ``1.5T`` ``15T``.
    """
    plain = unicodedata.normalize("NFKD", text).casefold()
    plain = re.sub(r"[\u0300-\u036f\u00ad\u200b-\u200f\u2060\ufeff]", "", plain).strip()
    plain = re.sub(r"[\u2010-\u2015\u2212]", "-", plain)
    plain = re.sub(r"(?<![0-9.,])0+(?=[0-9])|(?<=^[0-9])\.0$|(?<=[0-9]{2})\.0$", "", plain)

    def joint(match: re.Match[str]) -> str:
        before, after = plain[match.start() - 1 : match.start()], plain[match.end() :][:1]
        if before.isdigit() and after.isdigit():
            return "."
        return "-" if "-" in match[0] and not (before and after) else ""

    return re.sub(r"""[-\s_.,;:/'"`‘’“”()]+""", joint, plain) or text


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


def grouped_notes(notes: Iterable[tuple[object, str]]) -> list[str]:
    """What the readers said, each with the files of which they said it."""
    files = map_reduce(notes, lambda note: note[1], lambda note: note[0])
    return [f"These {remark}: {examples(paths, 10)}." for remark, paths in files.items()]
