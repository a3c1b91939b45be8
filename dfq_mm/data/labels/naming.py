"""The classes of a mask whose segments have names."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

from dfq_mm.data.errors import InputError
from dfq_mm.data.labels.maps import IGNORE, parse_target
from dfq_mm.data.names import examples, spelling
from dfq_mm.data.readers.segments import Segments, overlap_error


class Labels(Protocol):
    """The parts of a ``LabelScheme`` that give names their classes."""

    @property
    def classes(self) -> Any: ...
    @property
    def structures(self) -> Any: ...
    @property
    def segments(self) -> Any: ...
    @property
    def label_map(self) -> Any: ...


def parse_segments(segments: Any, classes: tuple[str, ...]) -> dict[str, int | str]:
    """Check a config's ``segments``. Each name gets a class index or "ignore"."""
    if not isinstance(segments or {}, Mapping):
        raise InputError('labels: write segments as a dict, such as {"GTV-1": 1, "other": 0}.')
    return {
        str(name): parse_target(name, target, classes, "segments")
        for name, target in (segments or {}).items()
    }


def _class_of_name(labels: Labels) -> dict[str, int]:
    """By spelling. A structure's name stands for the class that no structure within it has."""
    classes = {}
    for name, members in labels.structures.items():
        inner = (other for other in labels.structures.values() if {*other} < {*members})
        if len(outermost := set(members).difference(*inner)) == 1:
            classes[spelling(name)] = outermost.pop()
    classes |= {spelling(name): index for index, name in enumerate(labels.classes)}
    for name, target in labels.segments.items():
        classes[spelling(name)] = IGNORE if target == "ignore" else int(target)
    return classes


def class_of_segment(labels: Labels, name: str) -> int | None:
    """The class that a segment's name stands for, or ``IGNORE``; None if it is unknown."""
    known = _class_of_name(labels)
    return known.get(spelling(name), known["other"] if "other" in labels.segments else None)


def _on_top(labels: Labels, classes: dict[str, int]) -> int | None:
    """The class of a voxel that these segments cover, if the labels say."""
    drawn = {name: index for name, index in classes.items() if index}
    indices = set(drawn.values())
    if len(indices) < 2 or IGNORE in indices:
        return max(indices, default=0)
    order = [spelling(name) for name in labels.segments]
    if all(spelling(name) in order for name in drawn):
        return drawn[max(drawn, key=lambda name: order.index(spelling(name)))]
    holders = {i: {n for n, members in labels.structures.items() if i in members} for i in indices}
    for index in indices:
        if all(holders[other] and holders[other] < holders[index] for other in indices - {index}):
            return index
    return None


def classes_of_values(labels: Labels, segments: Segments, source: Path) -> dict[int, int] | None:
    """The class of each value, by its segments' names; None if the values themselves decide."""
    known = _class_of_name(labels)
    rest = known["other"] if "other" in labels.segments else None
    names = [*dict.fromkeys(name for cover in segments.names.values() for name in cover)]
    class_of = {name: c for name in names if (c := known.get(spelling(name), rest)) is not None}
    unknown = [name for name in names if name not in class_of]
    if not labels.segments:
        as_numbered = all(class_of.get(cover[0], v) == v for v, cover in segments.names.items())
        # Where every name and number agree on a class, a label map has nothing to settle.
        if segments.stored and (bool(unknown) if as_numbered else labels.label_map is not None):
            return None
        # Among several, one is often the body's outline.
        takes_any = labels.label_map == "binary" or labels.classes[1:] == ("foreground",)
        if takes_any and not class_of and len(names) == 1:
            return dict.fromkeys(segments.names, 1)
    if unknown:
        raise InputError(
            f"{source} has the segment{'s' * (len(unknown) > 1)} {examples(unknown, 8)}, which the "
            f"labels ({', '.join(labels.classes)}) do not know. Give each a class in the labels' "
            f'segments, such as {{{unknown[0]!r}: 1, "other": 0}}.'
        )
    classes = {}
    for value, cover in segments.names.items():
        if (index := _on_top(labels, {name: class_of[name] for name in cover})) is None:
            raise overlap_error(source, tuple(name for name in cover if class_of[name]))
        classes[value] = index
    return classes
