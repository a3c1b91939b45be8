"""Which slice of a DICOM series each file of a mask belongs to, when the file has no position."""

import re
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

from more_itertools import ilen, longest_common_prefix

from dfq_mm.data.errors import InputError
from dfq_mm.data.names import fold, natural_key
from dfq_mm.data.readers.images import Scan, grid_of
from dfq_mm.data.storage.formats import scan_stem

# A DICOM UID, a hash or a GUID.
_IDENTIFIER = re.compile(r"[0-9]+(?:\.[0-9]+){4,}|[0-9a-f]{16,}|[0-9a-f]{8}(?:-[0-9a-f]{4}){3}")


def _varying_parts(names: Sequence[str]) -> list[str]:
    start = ilen(longest_common_prefix(names))
    end = ilen(longest_common_prefix([name[start:][::-1] for name in names]))
    return [name[start : len(name) - end] for name in names]


def _by_name(masks: Sequence[str], slices: Sequence[str]) -> list[int] | None:
    """Each mask's slice, if all are named after theirs, with anything before and after it."""
    place = {part: index for index, part in enumerate(_varying_parts(slices))}
    matches = [place.get(part, -1) for part in _varying_parts(masks)]
    named = all(slices[index] in mask for index, mask in zip(matches, masks, strict=True))
    return matches if named and sorted(matches) == [*range(len(slices))] else None


def _are_identifiers(names: Sequence[str]) -> bool:
    """Whether it is an identifier that orders these names, and not a counter beside it."""
    start = ilen(longest_common_prefix(names))
    spans = ([match.span() for match in _IDENTIFIER.finditer(name)] for name in names)
    return all(any(first <= start < last for first, last in in_name) for in_name in spans)


def _are_consecutive(names: Sequence[str]) -> bool:
    numbers = [int(part) for part in _varying_parts(names) if part.isdecimal()]
    return len(numbers) == len(names) == max(numbers) - min(numbers) + 1


def _rising(numbers: Sequence[int]) -> bool:
    return all(first < second for first, second in pairwise(numbers))


def in_name_order(frames: Sequence[Any]) -> list[int]:
    """The places of a series' ``Frame``s, sorted by their files' names."""
    return sorted(range(len(frames)), key=lambda i: (natural_key(frames[i].file), frames[i].index))


def slices_of(files: Sequence[Path], like: Scan) -> list[int]:
    """The stored slice of ``like`` for each of a mask's ``files``, which are in name order.

    Raises:
        InputError: The names neither match those of the slices nor count them.
    """
    frames, masks = grid_of(like).frames, [fold(scan_stem(file)) for file in files]
    names = [fold(scan_stem(frame.file)) for frame in frames]
    if len(files) == 1:
        return [0]
    for known in (names, [frame.uid for frame in frames]) if frames else ():
        if all(known) and (matches := _by_name(masks, known)):
            return matches
    order, settled = in_name_order(frames) or list(range(len(files))), True
    if len(set(names)) > 1:
        in_space = (_rising(order) or _rising(order[::-1])) and not _are_identifiers(names)
        settled = in_space or _rising([frames[index].instance for index in order])
    if len(set(masks)) > 1 and _are_identifiers(masks) and not _are_consecutive(masks):
        unordered = files
    elif not settled:
        unordered = [frames[index].file for index in order]
    else:
        return order
    remedy = "Name each mask after its DICOM file" if frames else "Number them in the slices' order"
    raise InputError(
        f"The masks in {files[0].parent} cannot be paired with the slices of {like.path}: names "
        f"such as {unordered[0].name} do not give the slices' order. {remedy}, or save the mask as "
        "one NIfTI file."
    )
