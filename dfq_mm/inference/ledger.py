"""Which scan each file in a folder of predictions is for, and whether someone has changed it.

All of it is in ``predictions.json``, by content, so a folder may be copied, moved or touched. The
hidden journal only holds what has happened since that was written, in case the run is killed.
"""

import hashlib
import json
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import numpy as np
from more_itertools import map_reduce

from dfq_mm.data.cases import Case
from dfq_mm.data.discovery.manifests import RECORD
from dfq_mm.data.errors import InputError
from dfq_mm.data.names import printable
from dfq_mm.data.scans import Scan, read_scan
from dfq_mm.data.storage.cache import content_digest
from dfq_mm.data.storage.files import write_json, write_text
from dfq_mm.data.storage.formats import source_files, split_suffix
from dfq_mm.data.storage.records import read_record
from dfq_mm.data.storage.shelf import PREVIOUS, Shelf
from dfq_mm.inference.migrations import upgraded_record

JOURNAL = ".written.jsonl"
#: Holds each mask as it was predicted.
ORIGINALS = ".audit"
#: The site of a folder's scans as cases.
SITE = "corrected"
FILE_KINDS = ("mask", "probability_map", "overlay", "dicom_seg", "seg_nrrd")
#: What ``prediction_id`` gives. Its letter keeps a spreadsheet from taking it for a number.
PREDICTION_ID = "p[0-9a-f]{16}"
# 3D Slicer saves over a mask, or beside it under one of these.
_SLICER_ENDINGS = (".seg.nrrd", "-label.nrrd", "-label.nii.gz", ".seg.nii.gz")


def scan_digest(scan: Scan) -> str:
    """Of the pixels and their place, which survive renaming, anonymising and saving again."""
    affine = None if scan.grid is None else (scan.grid.affine.round(2) + 0.0).tolist()
    hashed = hashlib.sha256(repr((scan.array.shape, affine)).encode())
    for channel in (scan.array, *scan.others):
        for plane in channel if scan.is_volume else [channel]:
            hashed.update(np.ascontiguousarray(plane, np.float32).data)
    return hashed.hexdigest()[:24]


def prediction_id(entry: "Entry", result: np.ndarray | str) -> str:
    """A digest of an entry's scan and its class, or its mask's stored values."""
    hashed = hashlib.sha256(ascii((entry.name, entry.input_digest)).encode())
    if isinstance(result, str):
        hashed.update(ascii(result).encode())
    else:
        hashed.update(np.ascontiguousarray(result, np.min_scalar_type(result.max())).data)
    return "p" + hashed.hexdigest()[:16]


@dataclass(eq=False)
class Entry:
    """A scan, and its files relative to the folder.

    Attributes:
        input: an absolute path, as are the further ``channels``.
        input_digest: its ``scan_digest``, where that was recorded.
        name: the stem of its files, which no other scan in the folder has.
        wanted_name: the stem that it would have in an empty folder.
        listed_as: its cell in the tables' ``input`` column.
        shared_with: another scan whose mask had the same name.
        prediction: the ``prediction_id`` of its result, by which a decision names that.
        label: a classifier's result.
        confidence, patient: as the review found them.
        audit_key: its place in the audit's random order, from 0 to 1.
        drawn: whether it has been put forward for the audit.
        seen: whether the model has learnt from its patient.
        superseded: the digests of its scan's corrections that were saved before the latest.
    """

    input: str
    name: str
    wanted_name: str
    channels: Sequence[str] = ()
    input_digest: str | None = None
    listed_as: str = ""
    mask: str | None = None
    probability_map: str | None = None
    overlay: str | None = None
    dicom_seg: str | None = None
    seg_nrrd: str | None = None
    shared_with: str | None = None
    prediction: str | None = None
    label: str | None = None
    confidence: float | None = None
    patient: str = ""
    audit_key: float | None = None
    drawn: bool = False
    seen: bool = False
    superseded: Sequence[str] = ()

    @classmethod
    def from_row(cls, row: Mapping[str, Any]) -> "Entry":
        return cls(**{key.name: row[key.name] for key in fields(cls) if key.name in row})

    def to_row(self) -> dict[str, Any]:
        always: tuple[str, ...] = ("channels", *FILE_KINDS) if self.mask else ()
        always += ("confidence",) if self.confidence == 0 else ()
        return {key: value for key, value in vars(self).items() if value or key in always}

    @property
    def files(self) -> list[str]:
        return [name for kind in FILE_KINDS if (name := getattr(self, kind))]

    @property
    def scan(self) -> str:
        """What tells its scan from others."""
        return self.input_digest or self.input

    def supersedes(self, correction: Path) -> bool:
        with suppress(InputError):
            return bool(self.superseded) and content_digest(correction) in self.superseded
        return False

    def as_case(self, name: str = "", **label: Any) -> Case:
        """Its scan, with a ``mask``, a ``label`` or ``findings``."""
        channels = tuple(map(Path, self.channels))
        return Case(SITE, name or self.name, Path(self.input), channels=channels, **label)

    def read_digest(self) -> str | None:
        """Of the scan that lies at ``input`` now, if there is one."""
        with suppress(InputError):
            return scan_digest(read_scan(self.input, self.channels))
        return None


class Ledger:
    """What a folder's record and journal say. Making one changes nothing on disk.

    Attributes:
        model: the digest of the model whose predictions the folder holds.
        classes, multi_label, mask_values: its classes, whether they are findings, and what a
            ``picture``'s or a ``volume``'s mask stores for each.
        labels: the settings of its ``LabelScheme``.
        calibrated: whether its confidences are expected scores, and not only a ranking.
        entries: by name, the latest last.
        corrections: those of predictions that have since been replaced. Each is a ``mask``.
        digests: of each file as it was written, or None if that is not known.
        unpredicted: the inputs that failed in any of this model's runs, and have no result since.
    """

    def __init__(self, root: Path) -> None:
        self.root, self.shelf = root, Shelf(root)
        for link in filter(Path.is_symlink, (root / JOURNAL, root / PREVIOUS, root / ORIGINALS)):
            raise InputError(f"{link} is a link, which could lead files elsewhere. Remove it.")
        record, events = read_record(root / RECORD), self._read_journal()
        self.entries: dict[str, Entry] = {}
        self.corrections: list[Entry] = []
        self.digests: dict[str, str | None] = {}
        try:
            # Other tools use this file name too.
            stored = _map_text(record, _from_printable) if "dfq_mm" in record else {}
            record = dict(upgraded_record(stored, events, root))
            self.model: str | None = record.get("model")
            self._note_model(record)
            rows = (*record.get("earlier_outputs", ()), *record.get("outputs", ()))
            self._apply({**record, "entries": rows})
            for event in (event for event in events if isinstance(event, dict)):
                self._apply(event)
            self.unpredicted = list(map(os.fspath, record.get("unpredicted", ())))
            self._follow_move(record.get("folder"))
        except (KeyError, TypeError, AttributeError, ValueError) as error:
            raise InputError(
                f"{root / RECORD} is not as dfq-mm wrote it ({error!r}). Restore it, or remove it."
            ) from error

    def _note_model(self, about: Mapping[str, Any]) -> None:
        self.classes: list[str] = list(about.get("classes", ()))
        self.labels: dict[str, Any] = dict(about.get("labels", {}))
        self.multi_label, self.calibrated = "thresholds" in about, bool(about.get("calibrated"))
        self.mask_values: dict[str, list[int]] = dict(about.get("mask_values", {}))

    def _read_journal(self) -> list[Any]:
        events = []
        with suppress(FileNotFoundError):
            for line in (self.root / JOURNAL).read_bytes().splitlines():
                with suppress(ValueError):  # A kill may have cut it short.
                    events.append(json.loads(line))
        return events

    def _apply(self, event: Mapping[str, Any]) -> None:
        entries, corrections = (
            [Entry.from_row(row) for row in event.get(key, ())]
            for key in ("entries", "corrections")
        )
        files = (name for entry in entries + corrections for name in entry.files)
        for name in (*files, *event.get("digests", ())):
            if os.path.isabs(name) or ".." in Path(name).parts:
                raise ValueError(f"{name} lies outside the folder")
        for name in (*event.get("removed", ()), *(entry.name for entry in entries)):
            self.entries.pop(name, None)
        self.entries |= {entry.name: entry for entry in entries}
        self.corrections += corrections
        self.digests |= event.get("digests", {})

    def _follow_move(self, written_in: str | None) -> None:
        """Find the scans that were moved together with the folder. Their digests confirm it."""
        here = os.path.abspath(self.root)
        if written_in in (None, here):
            return

        def moved(path: str) -> str:
            with suppress(ValueError):  # Windows has no relative path to another drive.
                there = os.path.normpath(os.path.join(here, os.path.relpath(path, written_in)))
                return there if os.path.exists(there) and not os.path.exists(path) else path
            return path

        for entry in (*self.entries.values(), *self.corrections):
            entry.input, entry.channels = moved(entry.input), list(map(moved, entry.channels))
        self.unpredicted = list(map(moved, self.unpredicted))

    def _log(self, **event: Any) -> None:
        with (self.root / JOURNAL).open("a") as file:
            file.write("\n" + json.dumps(event))

    def name_of(self, path: Path) -> str:
        return path.relative_to(self.root).as_posix()

    def note_entry(self, entry: Entry) -> None:
        self.entries.pop(entry.name, None)
        self.entries[entry.name] = entry
        self._log(entries=[entry.to_row()])

    def note_result(self, entry: Entry, result: np.ndarray | str) -> None:
        """Called before a mask is written, so that no earlier decision can apply to it."""
        entry.prediction = prediction_id(entry, result)
        entry.label = result if isinstance(result, str) else None
        self.note_entry(entry)

    def note_file(self, path: Path, *, written: bool) -> None:
        digests = {self.name_of(path): content_digest(path) if written else None}
        self.digests |= digests
        self._log(digests=digests)

    def note_correction(self, entry: Entry, path: Path, *, beside: bool = False) -> None:
        """One that was saved ``beside`` a mask is as uncertain as that mask's name."""
        correction = replace(
            entry, probability_map=None, overlay=None, dicom_seg=None, seg_nrrd=None
        )
        correction.mask = self.name_of(path)
        correction.shared_with = entry.shared_with if beside else None
        self.corrections.append(correction)
        self._log(corrections=[correction.to_row()])

    def remove(self, entry: Entry) -> None:
        del self.entries[entry.name]
        self._log(removed=[entry.name])

    def is_as_written(self, path: Path) -> bool | None:
        """Whether an existing file still has the bytes that we gave it; None if not known."""
        if (written := self.digests.get(self.name_of(path))) is None:
            return None
        with suppress(InputError):
            return content_digest(path) == written
        return False

    def edited_mask(self, entry: Entry, kind: str = "mask") -> Path | None:
        path = self.root / (getattr(entry, kind) or "")
        return path if path.is_file() and self.is_as_written(path) is False else None

    def saved_beside(self, entry: Entry) -> list[Path]:
        """The corrections beside an entry's mask or over its ``seg_nrrd``, the latest first."""
        if not entry.mask:
            return []
        mask = self.root / entry.mask
        stems = (mask.name, split_suffix(mask)[0])
        paths = (mask.with_name(stem + end) for end in _SLICER_ENDINGS for stem in stems)
        saved = [p for p in paths if os.path.isfile(p) and self.name_of(p) not in self.digests]
        saved += filter(None, [self.edited_mask(entry, "seg_nrrd")])
        return sorted(saved, key=os.path.getmtime, reverse=True)

    def saved_in_place(self) -> list[tuple[Entry, Path]]:
        """The corrections over and beside the entries' masks, in the order of their saving."""
        saved = (
            (entry, path)
            for entry in self.entries.values()
            for path in filter(None, [self.edited_mask(entry), *self.saved_beside(entry)[::-1]])
        )
        return sorted(saved, key=lambda pair: os.path.getmtime(pair[1]))

    def note_order_of_corrections(self) -> None:
        """Called before any is moved aside, after which one that stays would seem the latest."""
        for saved in map_reduce(self.saved_in_place(), lambda pair: pair[0].scan).values():
            with suppress(InputError):
                superseded = [content_digest(path) for _, path in saved[:-1]]
                for entry, _ in saved:
                    entry.superseded = superseded

    def shelve(self, path: Path) -> Path | None:
        """Move a file under ``previous``, with any detached voxels, and return its new path."""
        if not path.is_file():
            return None
        moved = {file: self.shelf.move(file) for file in source_files(path)}
        self.digests.pop(self.name_of(path), None)
        return moved[path]

    def _note_failures(self, failed: Iterable[Mapping[str, str]]) -> None:
        """A mistyped path is no case, and an input that has failed may have been mended."""
        inputs = [*self.unpredicted, *filter(os.path.exists, (row["input"] for row in failed))]
        done = {os.path.realpath(e.input) for e in self.entries.values() if e.prediction}
        by_file = {os.path.realpath(path): path for path in inputs}
        self.unpredicted = [path for file, path in by_file.items() if file not in done]

    def save(self, about: Mapping[str, Any], latest: Iterable[Entry]) -> None:
        """Write the record: ``about`` the run, whose own results are the ``latest``."""
        self._note_model(about)
        self._note_failures(about.get("failed", ()))
        outputs = dict.fromkeys(latest)
        record = {
            **about,
            "folder": os.path.abspath(self.root),
            "earlier_outputs": [e.to_row() for e in self.entries.values() if e not in outputs],
            "outputs": [entry.to_row() for entry in outputs],
            "corrections": [correction.to_row() for correction in self.corrections],
            "unpredicted": self.unpredicted,
            "digests": self.digests,
        }
        write_json(self.root / RECORD, _map_text(record, printable))
        write_text(self.root / JOURNAL, "")


def _from_printable(text: str) -> str:
    """Undo ``printable``. On Windows a backslash divides a path, and every name is text."""
    if os.name == "nt" or "\\x" not in text:
        return text
    return re.sub(r"\\x([89a-f][0-9a-f])", lambda byte: chr(0xDC00 + int(byte[1], 16)), text)


def _map_text(content: Any, change: Callable[[str], str]) -> Any:
    if isinstance(content, dict):
        return {change(key): _map_text(value, change) for key, value in content.items()}
    if isinstance(content, list | tuple):
        return [_map_text(item, change) for item in content]
    return change(content) if isinstance(content, str) else content
