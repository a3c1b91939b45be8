"""Named segments, which may overlap, as one array of values."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from dfq_mm.data.errors import InputError
from dfq_mm.data.names import examples, spelling

MAX_SEGMENTS = 1000
_MOST_COMBINATIONS = 2**16


@dataclass(frozen=True)
class Segments:
    """The names of the segments that cover the voxels of each value; several where they overlap."""

    names: Mapping[int, tuple[str, ...]] = field(default_factory=dict)
    #: Whether the values are those of the file's own label map, and not just a numbering.
    stored: bool = False

    def around(self, name: str) -> set[str]:
        """The other segments that hold all of this one."""
        covers = [set(names) for names in self.names.values() if name in names]
        return set.intersection(*covers) - {name}

    def innermost(self, value: int) -> str | None:
        """The one segment at ``value`` that lies inside all the others there."""
        names = set(self.names[value])
        inner = [name for name in names if self.around(name) | {name} == names]
        return inner[0] if len(inner) == 1 or len(names) == 1 else None


@dataclass(frozen=True, eq=False)
class Annotation:
    """A mask's values, with the names that its file gives them and notes as a scan has."""

    values: np.ndarray
    segments: Segments = field(default_factory=Segments)
    notes: tuple[tuple[Path, str], ...] = ()
    #: Where the values are a palette's indices, the colour of each as 0xRRGGBB.
    palette: Mapping[int, int] = field(default_factory=dict)
    #: The values as a viewer shows them, where ``values`` has undone smoothing or an inversion.
    literal: np.ndarray | None = None

    def moved(self, move: Callable[[np.ndarray], np.ndarray]) -> "Annotation":
        """This mask with its voxels rearranged."""
        literal = None if self.literal is None else move(self.literal)
        return replace(self, values=move(self.values), literal=literal)


def overlap_error(source: Path, names: tuple[str, ...]) -> InputError:
    first, second = names[:2]
    return InputError(
        f"The segments {examples(names, 6)} overlap in {source}, and a voxel has one class. If one "
        "lies inside the other, say so in the labels' structures. Or list them in the labels' "
        f"segments, where the later one wins and 0 drops one: {{{first!r}: 1, {second!r}: 2}}."
    )


class Canvas:
    """Takes segments a piece at a time, so that a hundred organs need one array."""

    def __init__(self, shape: tuple[int, ...], source: Path) -> None:
        self._source = source
        self._values = np.zeros(shape, np.uint16)
        self._covers: dict[frozenset[str], int] = {frozenset(): 0}
        self._spelt: dict[str, str] = {}
        self._numbers: dict[str, int] = {}
        #: By name, the voxels that were painted, and how many of them had that name already.
        self.painted: Counter[str] = Counter()
        self.repainted: Counter[str] = Counter()

    def paint(
        self, name: str, number: int, inside: np.ndarray, region: tuple[slice, ...] = ()
    ) -> None:
        """Add the voxels ``inside`` of ``region``. A segment keeps its ``number`` if it can."""
        name = self._spelt.setdefault(spelling(name), name)
        if name not in self._numbers:
            taken = {0, *self._numbers.values()}
            self._numbers[name] = max(taken) + 1 if number in taken else number
        view, covers = self._values[region], list(self._covers)
        under, lookup = view[inside], np.zeros(len(covers), int)
        counts = np.bincount(under)
        self.painted[name] += len(under)
        for value in np.flatnonzero(counts):
            self.repainted[name] += int(counts[value]) * (name in covers[value])
            lookup[value] = self._covers.setdefault(covers[value] | {name}, len(self._covers))
        if len(self._numbers) > MAX_SEGMENTS or len(self._covers) > _MOST_COMBINATIONS:
            raise InputError(
                f"{self._source} has over {MAX_SEGMENTS:,} segments, or too many that overlap. "
                "Save those that are needed as one label map."
            )
        view[inside] = lookup[under]

    def finish(self) -> tuple[np.ndarray, Segments]:
        """Each voxel has the number of its innermost segment, or a spare one if there is none."""
        present = np.zeros(len(self._covers), bool)
        for plane in self._values:
            present[plane] = True
        segments = Segments(
            {
                value: tuple(sorted(cover, key=self._numbers.__getitem__))
                for cover, value in self._covers.items()
                if value and present[value]
            }
        )
        lookup, spare = np.zeros(len(present), int), max(self._numbers.values(), default=0)
        for value in segments.names:
            name = segments.innermost(value)
            spare += name is None
            lookup[value] = spare if name is None else self._numbers[name]
        names = {int(lookup[value]): cover_names for value, cover_names in segments.names.items()}
        values = lookup.astype(np.uint8 if lookup.max() <= 255 else np.int32)[self._values]
        return values, Segments(dict(sorted(names.items())))
