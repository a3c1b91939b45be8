"""The folder that predictions go to. Nothing in it replaces an input or another output."""

import os
import tempfile
from collections.abc import Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from dfq_mm.data.errors import InputError
from dfq_mm.data.finding.inputs import BESIDE_INPUT, FoundScans, Names
from dfq_mm.data.names import printable
from dfq_mm.data.scans import Scan, mask_suffix, write_dicom_seg, write_mask, write_volume
from dfq_mm.data.storage.files import atomic_path
from dfq_mm.data.storage.formats import source_files, split_suffix
from dfq_mm.data.storage.records import read_record
from dfq_mm.inference.journal import PREVIOUS, Journal

RECORD = "predictions.json"
_PROBABILITIES, _OVERLAYS, _DICOM = "probabilities", "overlays", "dicom-seg"
_OVERLAY_SLICES = 3


def own_folders(out: Path) -> list[Path]:
    """The folders that a search for inputs must not enter, or it would find earlier outputs."""
    return [out, *(out / name for name in (_PROBABILITIES, _OVERLAYS, _DICOM, PREVIOUS))]


def rows_of(record: Mapping[str, Any]) -> list[dict[str, Any]]:
    """A record's row for each mask in its folder, whichever run wrote it."""
    rows = (*record.get("earlier_outputs", ()), *record.get("outputs", ()))
    return list({row["mask"]: row for row in rows}.values())


def check_writable(root: Path) -> None:
    try:
        root.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=root).close()
    except OSError as error:
        raise InputError(
            f"Cannot write to the folder {root}: {error.strerror}. Choose another --out."
        ) from error


class OutputFolder:
    """Writes each input's results under ``root``, by the stem that the search gave it.

    ``model`` stands for the weights and the settings. Another model's files are moved aside first.
    """

    def __init__(self, root: Path, found: FoundScans, model: str) -> None:
        self.root = root
        self._stems = dict(found.scans)
        inputs = chain(self._stems, *found.channels.values())
        files = {name for path in inputs for name in _real_names(path)}
        self._input_folders = set(map(os.path.dirname, files))
        # A mask that was passed over is safe too, unless it is a prediction from an earlier run.
        masks = [mask for mask in found.masks if f"{BESIDE_INPUT}." not in mask.name]
        kept = files.union(*map(_real_names, masks))
        self._names, self.journal = Names(kept), Journal(root)
        self.record = self.claim("predictions", ".json")
        earlier = read_record(self.record)
        #: The record's rows for masks that this model left here before.
        self.earlier_rows = rows_of(earlier) if earlier.get("model") == model else []
        if not self.record.exists():
            self._refuse_to_replace_others_files()
        elif earlier.get("model") != model:
            # Version 0.1.0 kept no journal.
            rows = [*earlier.get("outputs", ()), earlier]
            keys = ("mask", "probability_map", "overlay", "table")
            names = [*self.journal.digests, *(row.get(key) for row in rows for key in keys)]
            paths = [root / name for name in names if name]
            ours = [path for path in paths if os.path.realpath(path) not in kept]
            self.journal.shelve([*ours, self.record] if ours else [])
            self.journal.clear()

    def _refuse_to_replace_others_files(self) -> None:
        """A folder that no prediction has gone to may be where the true masks are kept."""
        for path in self._stems:
            for suffix in {split_suffix(path)[1], ".png", ".nii.gz"}:
                existing = self.root / (self._mask_stem(path) + suffix)
                if os.path.isfile(existing):
                    raise InputError(
                        f"{existing} could be replaced, and is no earlier prediction: there is "
                        f"no {self.record.name} in {self.root}. Choose another --out."
                    )

    def _mask_stem(self, path: Path) -> str:
        stem = self._stems[path]
        beside = os.path.realpath((self.root / f"{stem}_").parent) in self._input_folders
        return stem + BESIDE_INPUT if beside else stem

    def claim(self, stem: str, suffix: str) -> Path:
        """A path for a new output."""
        wanted = self.root / (stem + suffix)
        folder = os.path.realpath(wanted.parent)
        name = wanted.name.removesuffix(suffix)
        claimed = self._names.claim(os.path.join(folder, name), suffix)
        return wanted.with_name(os.path.basename(claimed))

    def relative(self, path: Path | None) -> str | None:
        return None if path is None else printable(path.relative_to(self.root).as_posix())

    def name_of(self, scan: Scan) -> str:
        return self._stems[scan.path]

    def new(self, stem: str, suffix: str) -> Path:
        """``claim``, for a file that is about to be written. A corrected mask is moved aside."""
        path = self.claim(stem, suffix)
        self.journal.shelve([path] if self.journal.is_edited(path) else [])
        self.journal.note(path, written=False)
        return path

    def write_mask(self, scan: Scan, stored: np.ndarray) -> Path:
        path = self.new(self._mask_stem(scan.path), mask_suffix(scan))
        write_mask(path, stored, scan)
        for file in source_files(path):
            self.journal.note(file, written=True)
        return path

    def write_dicom_seg(self, scan: Scan, classes: np.ndarray, names: Sequence[str]) -> Path:
        path = self.new(f"{_DICOM}/{self._stems[scan.path]}", ".dcm")
        write_dicom_seg(path, classes, scan, names)
        return path

    def write_probabilities(self, scan: Scan, maps: np.ndarray) -> Path:
        """Write ``[K, *scan.shape]``: a picture's as ``.npy``, a volume's as 4D NIfTI."""
        suffix = ".nii.gz" if scan.is_volume else ".npy"
        path = self.new(f"{_PROBABILITIES}/{self._stems[scan.path]}", suffix)
        if scan.is_volume:
            write_volume(path, maps, scan)
        else:
            with atomic_path(path) as temporary:
                np.save(temporary, maps)
        return path

    def write_overlay(
        self, scan: Scan, classes: np.ndarray, structures: Mapping[str, Sequence[int]]
    ) -> Path:
        from dfq_mm.data.overlays import draw_contours

        stem = self._stems[scan.path]
        side = int(np.clip(max(scan.shape[-2:]), 384, 1024))
        picture = draw_contours(
            scan, structures, classes, caption=stem, side=side, slices=_OVERLAY_SLICES
        )
        path = self.new(f"{_OVERLAYS}/{stem}", ".png")
        with atomic_path(path) as temporary:
            picture.save(temporary)
        return path


def _real_names(path: Path) -> set[str]:
    """Every name under which an input's files could be replaced: a link's, and its target's."""
    try:
        files = source_files(path)
    except OSError:
        files = [path]
    return {
        name
        for file in files
        for name in (os.path.realpath(file), os.path.join(os.path.realpath(file.parent), file.name))
    }
