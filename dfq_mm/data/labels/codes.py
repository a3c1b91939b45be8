"""The coded concepts, such as SNOMED CT's, by which a DICOM SEG says what each class is."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from dfq_mm.data.errors import InputError

_EXAMPLE = '{"liver": {"type": ["10200004", "SCT", "Liver"]}}'
# The lengths of DICOM's Code Value (as a long one), Coding Scheme Designator and Code Meaning.
_LENGTHS = (64, 16, 64)


def _parse_code(code: Any, where: str) -> list[str]:
    listed = isinstance(code, Sequence) and not isinstance(code, str)
    parts = [str(part).strip() for part in code if isinstance(part, str | int)] if listed else []
    patterns = [rf"[^\\\x00-\x1f]{{1,{length}}}" for length in _LENGTHS]
    if len(parts) != len(patterns) or not all(map(re.fullmatch, patterns, parts)):
        raise InputError(
            f"labels: {where} is {code!r}. Give a value, a coding scheme and a meaning, of at most "
            f"64, 16 and 64 characters and with no backslash, as in {_EXAMPLE}."
        )
    return parts


def parse_codes(codes: Any, classes: tuple[str, ...]) -> dict[str, dict[str, list[str]]]:
    """Check a config's ``codes``, which gives classes a ``type`` and optionally a ``category``."""
    if not isinstance(codes or {}, Mapping):
        raise InputError(f"labels: write codes as a dict, such as {_EXAMPLE}.")
    parsed = {}
    for name, entry in (codes or {}).items():
        if str(name) not in classes[1:]:
            raise InputError(
                f"labels: codes names {name!r}. Use a foreground class: {', '.join(classes[1:])}."
            )
        if not isinstance(entry, Mapping) or {*entry} - {"category"} != {"type"}:
            raise InputError(
                f"labels: codes[{name!r}] is {entry!r}. Give a type and optionally a category, as "
                f"in {_EXAMPLE}."
            )
        parsed[str(name)] = {
            key: _parse_code(code, f"codes[{name!r}][{key!r}]") for key, code in entry.items()
        }
    return parsed
