"""What the values in a mask file mean."""

import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

import numpy as np

from dfq_mm.data.cases import FINDING_JOINT, Case, CaseTable
from dfq_mm.data.errors import InputError
from dfq_mm.data.labels import maps
from dfq_mm.data.labels.codes import parse_codes
from dfq_mm.data.labels.maps import IGNORE, LabelMap, parse_label_map, plain_label_map
from dfq_mm.data.labels.naming import classes_of_values, parse_segments
from dfq_mm.data.names import fold
from dfq_mm.data.readers.segments import Segments
from dfq_mm.data.scans import Scan, read_annotation


def _parse_classes(classes: Any, multi_label: Any) -> tuple[str, ...]:
    if not isinstance(multi_label, bool):
        raise InputError(f"labels: multi_label is {multi_label!r}. Make it True or False.")
    least = 1 if multi_label else 2
    if isinstance(classes, str) or not isinstance(classes, Sequence) or len(classes) < least:
        raise InputError(
            f"labels: classes is {classes!r}. List at least two names, for masks the background "
            'first: classes=["background", "liver"]. A single finding needs multi_label=True.'
        )
    names = tuple(str(name) for name in classes)
    if len(set(names)) < len(names) or len(names) > IGNORE:
        raise InputError(f"labels: classes must be at most {IGNORE} different names: {names}.")
    if multi_label and (joined := [name for name in names if FINDING_JOINT in name]):
        raise InputError(f"labels: {joined[0]!r} is several findings. List each in classes once.")
    return names


def _parse_structures(structures: Any, classes: tuple[str, ...]) -> dict[str, tuple[int, ...]]:
    if not structures:
        return {name: (index,) for index, name in enumerate(classes) if index}
    if not isinstance(structures, Mapping):
        raise InputError("labels: write structures as a dict, such as dict(disc=[1, 2], cup=[2]).")
    parsed = {}
    for name, members in structures.items():
        listed = [members] if isinstance(members, str | numbers.Integral) else list(members or ())
        indices = [classes.index(member) if member in classes else member for member in listed]
        if not indices or any(index not in range(1, len(classes)) for index in indices):
            raise InputError(
                f"labels: structure {name!r} is {members!r}. List foreground classes, by index "
                f"(1 to {len(classes) - 1}) or by name ({', '.join(classes[1:])})."
            )
        parsed[str(name)] = tuple(int(index) for index in indices)  # type: ignore[call-overload]
    return parsed


@dataclass(frozen=True)
class LabelScheme:
    """The classes of a data set, how its masks store them, and which structures are scored.

    Attributes:
        classes: The names; for segmentation the first is the background.
        label_map: ``None`` if the stored values are class indices (with two classes, 0/255 too);
            ``"binary"`` if every value but 0 is class 1; ``"fundus"``; or a mapping from stored
            value to class index, class name or ``"ignore"``, with ``"other"`` for the rest.
        structures: The classes that make up each scored structure. By default, one for each
            foreground class.
        site_label_maps: A label map for each site that departs from ``label_map``.
        segments: For masks with named segments: the class of each name that is no class's or
            structure's own, with ``"other"`` for the rest. Where two overlap, the later wins.
        codes: For a DICOM SEG: by class name, the coded ``type`` and optionally ``category``, each
            as ``[value, scheme, meaning]``.
        multi_label: For classification: the classes are findings, each present, absent or unknown
            in a case whatever the others are.
    """

    classes: tuple[str, ...]
    label_map: LabelMap = None
    structures: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    site_label_maps: Mapping[str, LabelMap] = field(default_factory=dict)
    segments: Mapping[str, int | str] = field(default_factory=dict)
    codes: Mapping[str, Mapping[str, Sequence[str]]] = field(default_factory=dict)
    multi_label: bool = False

    def __post_init__(self) -> None:
        classes = _parse_classes(self.classes, self.multi_label)
        if not isinstance(self.site_label_maps or {}, Mapping):
            raise InputError(
                'labels: write site_label_maps as a dict, such as dict(BTCV={6: 1, "other": 0}).'
            )
        by_site = {
            str(site): parse_label_map(label_map, classes, f"site_label_maps[{site!r}]")
            for site, label_map in (self.site_label_maps or {}).items()
        }
        object.__setattr__(self, "classes", classes)
        object.__setattr__(self, "label_map", parse_label_map(self.label_map, classes, "label_map"))
        structures = {} if self.multi_label else _parse_structures(self.structures, classes)
        object.__setattr__(self, "structures", structures)
        object.__setattr__(self, "site_label_maps", by_site)
        object.__setattr__(self, "segments", parse_segments(self.segments, classes))
        object.__setattr__(self, "codes", parse_codes(self.codes, classes))

    @classmethod
    def from_dict(cls, settings: Mapping[str, Any]) -> "LabelScheme":
        """The scheme that a config or a checkpoint describes."""
        if not isinstance(settings, Mapping) or "classes" not in settings:
            raise InputError('labels needs classes, as in dict(classes=["background", "liver"]).')
        keys = [setting.name for setting in fields(cls)]
        if unknown := [key for key in settings if key not in keys]:
            raise InputError(f"labels has no setting {unknown[0]!r}. It has: {', '.join(keys)}.")
        return cls(**settings)

    def to_dict(self) -> dict[str, Any]:
        """Plain data with text keys, which :meth:`from_dict` turns back into this scheme."""
        optional = {
            "site_label_maps": {s: plain_label_map(m) for s, m in self.site_label_maps.items()},
            "segments": dict(self.segments),
            "codes": {name: dict(code) for name, code in self.codes.items()},
            "multi_label": self.multi_label,
        }
        return {
            "classes": list(self.classes),
            "label_map": plain_label_map(self.label_map),
            "structures": {name: list(members) for name, members in self.structures.items()},
        } | {key: setting for key, setting in optional.items() if setting}

    def suiting(self, table: CaseTable) -> "LabelScheme":
        """For a table with several labels a case, the classes are findings, said so or not."""
        return replace(self, multi_label=True) if table.multi_label else self

    def target(self, case: Case) -> np.ndarray:
        """What a classifier is to answer: its class's index, or 1, 0 or ``IGNORE`` by finding."""
        if not self.multi_label:
            return np.array(self.classes.index(str(case.label)), np.int64)
        states = map(case.stated_findings.has, self.classes)
        return np.array([IGNORE if state is None else state for state in states], np.int64)

    def for_site(self, site: str) -> "LabelScheme":
        """The scheme by which one site's masks are read."""
        if not self.site_label_maps:
            return self
        folded = {fold(name): label_map for name, label_map in self.site_label_maps.items()}
        label_map = self.site_label_maps.get(site, folded.get(fold(site), self.label_map))
        return replace(self, label_map=label_map, site_label_maps={})

    def decode(
        self, stored: np.ndarray, source: Path, segments: Segments | None = None
    ) -> np.ndarray:
        """The uint8 class indices, or ``IGNORE``, of the values stored in the file ``source``.

        Raises:
            InputError: The file holds a value or a segment that the labels do not know, or
                segments that overlap in a way that they do not settle.
        """
        if self.site_label_maps:
            raise TypeError("These labels differ by site: decode with labels.for_site(site).")
        if segments and segments.stored and not (segments.names or np.any(stored)):
            return np.zeros(np.shape(stored), np.uint8)  # Whatever class the label map gives to 0.
        if segments and segments.names and (named := classes_of_values(self, segments, source)):
            lookup = np.zeros(max(named) + 1, np.uint8)
            lookup[list(named)] = list(named.values())
            return lookup[stored]
        return maps.decode_values(stored, self.label_map, self.classes, source)

    def read(self, case: Case, scan: Scan) -> np.ndarray:
        """The decoded mask of a case, aligned with its ``scan``."""
        return self.read_noted(case, scan)[0]

    def read_noted(self, case: Case, scan: Scan) -> tuple[np.ndarray, Sequence[tuple[Path, str]]]:
        """``read``, and what the reader noted."""
        if case.mask is None:
            raise InputError(f"{case.image} has no mask. Give it one, or leave the case out.")
        mask = read_annotation(case.mask, scan, case.further_masks)
        scheme = self.for_site(case.site)
        stored = maps.values_to_decode(mask, scheme.label_map, len(self.classes))
        return scheme.decode(stored, case.mask, mask.segments), mask.notes

    def encode(self, classes: np.ndarray, *, picture: bool) -> np.ndarray:
        """The values to store for class indices, in the data set's own convention.

        Where that leaves a choice, a two-class picture is 0/255, so that a viewer shows it.
        """
        values = maps.stored_values(self.label_map, len(self.classes), picture)
        dtype = np.result_type(*(np.min_scalar_type(value) for value in values.values()))
        lookup = np.full(256, values[0], dtype)
        lookup[list(values)] = list(values.values())
        return lookup[np.asarray(classes, np.uint8)]


FUNDUS = LabelScheme(("background", "rim", "cup"), "fundus", {"disc": (1, 2), "cup": (2,)})
