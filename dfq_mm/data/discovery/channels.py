"""Which files are the channels of one case, told from their names."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from dfq_mm.data.errors import InputError
from dfq_mm.data.names import examples, natural_key, squeeze

_NUMBERED = re.compile(r"(.+)_([0-9]{4})")
# The first channel gives the grid, and masks are drawn on the sharpest.
_FIRST = re.compile(r"ct|t2w?")
_LAST = re.compile(r"adc|dwi?|hbv|b[0-9]+|ktrans|pet|pt|suv")


def numbered_channels(count: int) -> tuple[str, ...]:
    """The names of channels that have only nnU-Net's numbers: ``0000``, ``0001`` and so on."""
    return tuple(f"{index:04d}" for index in range(count))


def check_channel_order(taken: Sequence[str], names: Sequence[str], source: object) -> None:
    """Refuse the channels that a model takes, if ``source`` has them in another order."""
    if tuple(names) != tuple(taken) and sorted(names) == sorted(taken):
        raise InputError(
            f"the model takes the channels {', '.join(taken)}, and {source} has them as "
            f"{', '.join(names)}. Put the table's columns in the model's order."
        )


def in_order(names: Sequence[str]) -> list[str]:
    """CT and T2 first, diffusion and PET last, and otherwise natural order."""
    return sorted(
        names, key=lambda n: (not _FIRST.fullmatch(n), bool(_LAST.fullmatch(n)), natural_key(n))
    )


def common_channels(root: Path, names: Mapping[tuple[str, ...], list[str]]) -> tuple[str, ...]:
    """The one list of channels among ``names``, which gives the cases that have each list."""
    if all(len(channels) < 2 for channels in names):
        return ()
    if len(names) > 1:
        kinds = [
            f"{' + '.join(channels) or 'one file'} in {examples(cases)}"
            for channels, cases in names.items()
        ]
        raise InputError(
            f"The cases in {root} differ in their channels: {'; '.join(kinds[:8])}. Give each the "
            "same files, or list them in a cases.csv with a column for each channel."
        )
    return next(iter(names))


def channel_of(stem: str, names: Sequence[str]) -> tuple[str, int] | None:
    """The case and the place among ``names`` of ``adc``, ``case_adc`` or ``case_0001``."""
    starts = [0, *(match.end() for match in re.finditer(r"[-_. ]+", stem))]
    squeezed = [squeeze(name) for name in names]
    for start in starts:
        if squeezed.count(ending := squeeze(stem[start:])) == 1:
            return stem[:start].rstrip("-_. "), squeezed.index(ending)
    match = _NUMBERED.fullmatch(stem)
    return (match[1], int(match[2])) if match else None
