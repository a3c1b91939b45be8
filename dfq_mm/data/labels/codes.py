"""The coded concepts, such as SNOMED CT's, by which a DICOM SEG says what each class is."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from dfq_mm.data.errors import InputError

_EXAMPLE = '{"liver": {"type": ["10200004", "SCT", "Liver"]}}'
# The lengths of DICOM's Code Value (as a long one), Coding Scheme Designator and Code Meaning.
_LENGTHS = (64, 16, 64)


class Code(NamedTuple):
    """A concept's value in a coding scheme, and its meaning in words."""

    value: str
    scheme: str
    meaning: str


@dataclass(frozen=True)
class SegmentCode:
    """A segment's Segmented Property Type, and its Category if one was given."""

    type: Code
    category: Code | None = None

    def to_dict(self) -> dict[str, list[str]]:
        return {key: list(code) for key, code in vars(self).items() if code}


def _parse_code(code: Any, where: str) -> Code:
    listed = isinstance(code, Sequence) and not isinstance(code, str)
    parts = [str(part).strip() for part in code if isinstance(part, str | int)] if listed else []
    if len(parts) != len(_LENGTHS) or not all(
        re.fullmatch(rf"[^\\\x00-\x1f]{{1,{length}}}", part)
        for part, length in zip(parts, _LENGTHS, strict=True)
    ):
        raise InputError(
            f"labels: {where} is {code!r}. Give a value, a coding scheme and a meaning, of at most "
            f"64, 16 and 64 characters and with no backslash, as in {_EXAMPLE}."
        )
    return Code(*parts)


def parse_codes(codes: Any, classes: tuple[str, ...]) -> dict[str, SegmentCode]:
    """Check a config's ``codes``, which gives classes a ``type`` and optionally a ``category``."""
    if not isinstance(codes or {}, Mapping):
        raise InputError(f"labels: write codes as a dict, such as {_EXAMPLE}.")
    parsed = {}
    for name, given in (codes or {}).items():
        if str(name) not in classes[1:]:
            raise InputError(
                f"labels: codes names {name!r}. Use a foreground class: {', '.join(classes[1:])}."
            )
        entry = given.to_dict() if isinstance(given, SegmentCode) else given
        if not isinstance(entry, Mapping) or {*entry} - {"category"} != {"type"}:
            raise InputError(
                f"labels: codes[{name!r}] is {given!r}. Give a type and optionally a category, as "
                f"in {_EXAMPLE}."
            )
        parsed[str(name)] = SegmentCode(
            **{key: _parse_code(code, f"codes[{name!r}][{key!r}]") for key, code in entry.items()}
        )
    return parsed
