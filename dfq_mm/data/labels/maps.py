"""The rules that turn a mask's stored values into class indices, and back."""

import itertools
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from dfq_mm.data.errors import InputError
from dfq_mm.data.readers.mask_values import (
    COLOUR_BASE,
    distinct_values,
    is_colour,
    nearest_within_drift,
    runs,
)
from dfq_mm.data.readers.segments import Annotation
from dfq_mm.data.storage.formats import is_jpeg

IGNORE = 255
LabelMap = str | Mapping[Any, Any] | None

_WHITE = (255, 65535)
FUNDUS_DISC, FUNDUS_CUP = 200, 50


def value_text(value: int) -> str:
    """A stored value as a config spells it: a number, or a colour such as ``#ff0000``."""
    return f"#{value - COLOUR_BASE:06x}" if is_colour(value) else str(value)


def _parse_value(key: object, where: str) -> int:
    if re.fullmatch(r"-?[0-9]+", str(key)):
        return int(str(key))
    if re.fullmatch(r"#[0-9a-fA-F]{6}", str(key)):
        red, green, blue = bytes.fromhex(str(key)[1:])
        return red if red == green == blue else COLOUR_BASE + int(str(key)[1:], 16)
    raise InputError(
        f'labels: {where} has the key {key!r}. Keys are stored values, colours such as "#ff0000", '
        'or "other". The names of segments go in segments.'
    )


def list_values(values: Iterable[int], most: int = 8) -> str:
    """Values for a message, shortened in the middle."""
    texts = [value_text(value) for value in values]
    return ", ".join(texts if len(texts) <= most else [*texts[: most - 2], "...", texts[-1]])


def parse_target(key: object, target: Any, classes: tuple[str, ...], where: str) -> int | str:
    """The class index, or "ignore", that a config sends ``key`` to."""
    if target == "ignore":
        return "ignore"
    if target not in classes and target not in range(len(classes)):
        raise InputError(
            f"labels: {where} sends {key} to {target!r}. Use a class index (0 to "
            f'{len(classes) - 1}), a class name ({", ".join(classes)}) or "ignore".'
        )
    return classes.index(target) if target in classes else int(target)


def parse_label_map(label_map: Any, classes: tuple[str, ...], where: str) -> LabelMap:
    """Check a config's label map. A mapping gets integer keys, and class indices or "ignore"."""
    if label_map is None:
        return None
    if label_map in ("binary", "fundus"):
        needed = 2 if label_map == "binary" else 3
        if len(classes) != needed:
            raise InputError(
                f"labels: {where}={label_map!r} gives {needed} classes with the background, but "
                f"classes names {len(classes)}. Change one of them."
            )
        return str(label_map)
    if not isinstance(label_map, Mapping) or not label_map:
        raise InputError(
            f'labels: {where} is {label_map!r}. Use None, "binary", "fundus", or a dict from '
            'stored value to class, such as {6: 1, "other": 0}.'
        )
    parsed: dict[int | str, int | str] = {}
    for value, target in label_map.items():
        target = parse_target(value, target, classes, where)
        parsed[value if value == "other" else _parse_value(value, where)] = target
    return parsed


def plain_label_map(label_map: LabelMap) -> Any:
    """A parsed label map with text keys, as JSON needs."""
    if isinstance(label_map, Mapping):
        return {v if v == "other" else value_text(v): target for v, target in label_map.items()}
    return label_map


def _decode_fundus(stored: np.ndarray, source: Path) -> np.ndarray:
    if stored.min() < 0 or stored.max() > 255:
        raise InputError(
            f"{source} holds {list_values(distinct_values(stored))}, and the fundus rule expects "
            "the greys 255 background, 128 rim and 0 cup. List its values in label_map."
        )
    classes = (stored <= FUNDUS_DISC).astype(np.uint8) + (stored <= FUNDUS_CUP)
    # No cup reaches all four corners: this is a 0/1/2 mask, or one with a black background.
    if (classes[np.ix_(*([0, -1] for _ in classes.shape))] == 2).all():
        raise InputError(
            f"{source} has a background of {int(stored.flat[0])} (its values are "
            f"{list_values(distinct_values(stored))}), which the fundus rule would read as cup: "
            "it expects 255 background, 128 rim and 0 cup. Set label_map=None for 0/1/2 masks, "
            "or list the values, as in label_map={0: 0, 128: 1, 255: 2}."
        )
    return classes


def is_ink(value: int) -> bool:
    """Whether a value is white or a colour, as a painted two-class mask's foreground is."""
    return value in _WHITE or value >= COLOUR_BASE


def _class_of_value(values: list[int], label_map: LabelMap, count: int) -> dict[int, int]:
    """The class of each value that the map knows."""
    if isinstance(label_map, Mapping):
        targets = {v: label_map.get(v, label_map.get("other") if v else 0) for v in values}
        return {v: IGNORE if t == "ignore" else t for v, t in targets.items() if t is not None}
    if label_map == "binary":
        return {value: int(value != 0) for value in values}
    foreground = [value for value in values if value]
    # Beside a 1, a 255 may as well mean "ignore", so it counts as foreground only on its own.
    if count == 2 and len(foreground) == 1 and is_ink(foreground[0]):
        return {value: int(value > 0) for value in values}
    return {value: value for value in values if 0 <= value < count}


def _class_of_jpeg_value(values: list[int], label_map: LabelMap, count: int) -> dict[int, int]:
    """JPEG gives a colour back only roughly, so a value counts as a known one that is close."""
    listed = [key for key in label_map if key != "other"] if isinstance(label_map, Mapping) else []
    original = {value: nearest_within_drift(value, [0, *(listed or [255])]) for value in values}
    if count == 2 and not listed and len({*original.values()} - {0}) == 1:
        label_map = "binary"
    known = _class_of_value(sorted({*original.values()}), label_map, count)
    return {value: known[original[value]] for value in values if original[value] in known}


def values_to_decode(mask: Annotation, label_map: LabelMap, count: int) -> np.ndarray:
    """The reader's values; or the file's literal ones, if the map is plainly written for those."""
    if mask.literal is None or label_map == "binary":
        return mask.values
    if label_map == "fundus":
        return mask.literal if 0 <= mask.literal.min() <= mask.literal.max() <= 255 else mask.values
    listed = label_map if isinstance(label_map, Mapping) else {i: i for i in range(count)}
    keeps_background = mask.literal.flat[0] == mask.values.flat[0] or 0 in map(listed.get, _WHITE)
    complete = {*distinct_values(mask.literal)} <= {0, *listed}
    return mask.literal if keeps_background and complete else mask.values


def decode_values(
    stored: np.ndarray, label_map: LabelMap, classes: tuple[str, ...], source: Path
) -> np.ndarray:
    """Apply a parsed label map to the contents of the file ``source``."""
    stored = np.asarray(stored)
    if stored.dtype == bool:
        stored = stored.astype(np.uint8)
    if label_map == "fundus":
        return _decode_fundus(stored, source)
    # By runs of one value, since a pass for each of a hundred organs takes seconds.
    run_values, lengths = runs(stored)
    values = [int(value) for value in np.unique(run_values)]
    class_of = _class_of_jpeg_value if is_jpeg(source) else _class_of_value
    known = class_of(values, label_map, len(classes))
    unknown = [value for value in values if value not in known]
    if unknown:
        key = value_text(unknown[0]) if unknown[0] < COLOUR_BASE else f'"{value_text(unknown[0])}"'
        raise InputError(
            f"{source} holds the value{'s' * (len(unknown) > 1)} {list_values(unknown)}, which the "
            f"labels ({', '.join(classes)}) do not know. Give each stored value a class or "
            f'"ignore" in label_map, such as {{{key}: 1, "other": 0}}.'
        )
    indices = np.array([known[value] for value in values], np.uint8)
    return np.repeat(indices[np.searchsorted(values, run_values)], lengths).reshape(stored.shape)


def stored_values(label_map: LabelMap, count: int, picture: bool) -> dict[int, int]:
    """The value to store for each class, and for ``IGNORE`` if the map has one for it."""
    if label_map == "fundus":
        return {0: 255, 1: 128, 2: 0}
    if not isinstance(label_map, Mapping):
        return {0: 0, 1: 255} if count == 2 and picture else {i: i for i in range(count)}
    unlisted = (value for value in itertools.count(1) if value not in label_map)
    pairs = {0: 0} | {value: t for value, t in label_map.items() if value != "other"}
    if "other" in label_map:
        pairs[next(unlisted)] = label_map["other"]
    values: dict[int, int] = {}
    for value in sorted(pairs):
        values.setdefault(IGNORE if pairs[value] == "ignore" else pairs[value], value)
    # A class that no stored value stands for still needs a value of its own.
    return values | {index: next(unlisted) for index in range(count) if index not in values}
