"""The folder that predictions go to.

A file there is replaced only if it is provably ours, unchanged, and for the same scan. Any other of
ours is moved under ``previous``, or keeps its name if it is another scan's. So does a stranger's.
"""

import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path

import numpy as np

from dfq_mm.data.discovery.inputs import BESIDE_INPUT, FoundScans, Names
from dfq_mm.data.discovery.manifests import RECORD
from dfq_mm.data.errors import InputError
from dfq_mm.data.labels import LabelScheme
from dfq_mm.data.names import examples, fold
from dfq_mm.data.scans import (
    Scan,
    mask_suffix,
    read_mask,
    write_dicom_seg,
    write_mask,
    write_volume,
)
from dfq_mm.data.storage.files import atomic_path
from dfq_mm.data.storage.formats import source_files, split_suffix
from dfq_mm.data.storage.shelf import PREVIOUS
from dfq_mm.inference.earlier_scans import EarlierScans
from dfq_mm.inference.ledger import JOURNAL, Entry, Ledger, scan_digest
from dfq_mm.inference.running_table import (
    CLASS_TABLE,
    INPUT,
    REVIEW_PAGE,
    REVIEW_TABLE,
    Row,
    merged,
    read_earlier_rows,
)

_PROBABILITIES, _OVERLAYS, _DICOM, _SLICER = "probabilities", "overlays", "dicom-seg", "slicer"
_OVERLAY_SLICES = 3
# Of the foreground: another device's rounding changes less of a mask than this.
_ROUNDING_SHARE = 0.02


def output_folders(out: Path) -> list[Path]:
    """The folders that a search for inputs must not enter, or it would find earlier outputs."""
    return [out, *(out / name for name in (_PROBABILITIES, _OVERLAYS, _DICOM, _SLICER, PREVIOUS))]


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

    def __init__(self, root: Path, search: FoundScans, model: str) -> None:
        self.root, self.ledger = root, Ledger(root)
        self._search, self._stems = search, dict(search.scans)
        inputs = chain(self._stems, *search.channels.values())
        files = {name for path in inputs for name in _real_names(path)}
        self._input_folders = set(map(os.path.dirname, files))
        # A mask that was passed over is safe too, unless it is a prediction from an earlier run.
        masks = [mask for mask in search.masks if f"{BESIDE_INPUT}." not in mask.name]
        self._inputs = files.union(*map(_real_names, masks))
        self._paths = Names(self._inputs)
        self._renamed: list[str] = []
        self._notes: list[str] = []
        self._table_was_edited = False
        self._known_by_path_alone: set[Entry] = set()
        # The tables' earlier ``input`` cells: of scans predicted again, and of scans that are gone.
        self._now_listed_as: dict[str, str] = {}
        self._unlisted: set[str] = set()
        if not (root / RECORD).exists():
            self._refuse_to_mix_with_others_masks()
        self._pin_corrected_scans()
        self.ledger.note_order_of_corrections()
        self._continues = self.ledger.model == model
        if not self._continues:
            self._shelve_other_model()
        self._earlier = EarlierScans(self.ledger)

    def _refuse_to_mix_with_others_masks(self) -> None:
        """A folder that no prediction has gone to may be where the true masks are kept."""
        for path, stem in self._stems.items():
            for suffix in {split_suffix(path)[1], ".png", ".nii.gz"}:
                existing = self.root / (self._mask_stem(stem) + suffix)
                if os.path.isfile(existing):
                    raise InputError(
                        f"{existing} could be replaced, and is no earlier prediction: there is "
                        f"no {RECORD} in {self.root}. Choose another --out."
                    )

    def _pin_corrected_scans(self) -> None:
        """A correction whose scan is known by its path alone is tied to that scan's content."""
        ledger = self.ledger
        for entry in ledger.entries.values():
            if entry.shared_with and not ledger.saved_beside(entry):
                entry.shared_with = None
            if not entry.input_digest and (ledger.saved_beside(entry) or ledger.edited_mask(entry)):
                entry.input_digest = entry.read_digest()

    def _is_input(self, path: Path) -> bool:
        return os.path.realpath(path) in self._inputs

    def _shelve(self, path: Path) -> Path | None:
        return None if self._is_input(path) else self.ledger.shelve(path)

    def _shelve_other_model(self) -> None:
        ledger, knew_scans = self.ledger, bool(self.ledger.model or self.ledger.entries)
        for entry in list(ledger.entries.values()):
            self._retire(entry, free_name=False)
        tables = (REVIEW_TABLE, REVIEW_PAGE, CLASS_TABLE) if knew_scans else ()
        for name in (*ledger.digests, *tables):
            self._shelve(self.root / name)
        if ledger.shelf.folder or not knew_scans:
            ledger.shelve(self.root / RECORD)
        if ledger.shelf.folder:
            ledger.shelve(self.root / JOURNAL)
        ledger.entries.clear()
        ledger.digests.clear()
        ledger.unpredicted.clear()

    def _retire(self, entry: Entry, *, free_name: bool) -> None:
        """Move a scan's files aside, and note where its corrections are."""
        edited, beside = self.ledger.edited_mask(entry), self.ledger.saved_beside(entry)
        moved = {self.root / name: self._shelve(self.root / name) for name in entry.files}
        moved |= {path: self._shelve(path) for path in beside if free_name and path not in moved}
        if edited:
            self.ledger.note_correction(entry, moved[edited] or edited)
        if beside:
            self.ledger.note_correction(entry, moved.get(beside[0]) or beside[0], beside=True)

    def enter(self, scan: Scan) -> Entry:
        """The entry of a scan that is about to get its results: its earlier one, or a new one."""
        wanted, digest, earlier = self._stems[scan.path], scan_digest(scan), self._earlier
        place = os.path.realpath(scan.path)
        at_this_path = earlier.at_path.pop(place, [])
        for gone in [e for e in at_this_path if e.input_digest not in (None, digest)]:
            if earlier.take(gone):
                self._retire(gone, free_name=True)
                self.ledger.remove(gone)
                earlier.release(gone)
                self._unlisted.update(filter(None, [gone.listed_as]))
            at_this_path.remove(gone)
        same = [*at_this_path, *earlier.by_content[digest, fold(wanted)]]
        named = (e for e in same if fold(e.wanted_name) == fold(wanted) and earlier.take(e))
        entry = next(named, None) or Entry("", earlier.new_name(wanted, digest), wanted)
        if entry.files and not entry.input_digest:
            self._known_by_path_alone.add(entry)
        entry.input_digest = digest

        channels = [str(path.absolute()) for path in self._search.channels.get(scan.path, ())]
        for known in (entry, *earlier.corrections[digest]):
            known.input, known.channels = str(scan.path.absolute()), channels
        before = [e.listed_as for e in (entry, *at_this_path) if e.listed_as]
        entry.listed_as = earlier.new_listing(scan.path, before)
        self._now_listed_as |= dict.fromkeys(before, entry.listed_as)
        self.ledger.note_entry(entry)
        return entry

    def _mask_stem(self, stem: str) -> str:
        beside = os.path.realpath((self.root / f"{stem}_").parent) in self._input_folders
        return stem + BESIDE_INPUT if beside else stem

    def _free_path(self, stem: str, suffix: str, *, mask: bool) -> Path:
        """One that is no input's, no other scan's, and holds no file of someone else."""
        while True:
            wanted = self.root / (stem + suffix)
            real = os.path.join(os.path.realpath(wanted.parent), wanted.name.removesuffix(suffix))
            path = wanted.with_name(os.path.basename(self._paths.claim(real, suffix)))
            name = self.ledger.name_of(path)
            ours = name in self.ledger.digests or not os.path.lexists(path)
            if ours and fold(name) not in self._earlier.files:
                return path
            if mask and not stem.endswith(BESIDE_INPUT):
                stem += BESIDE_INPUT

    def _path_of(self, entry: Entry, kind: str, stem: str, suffix: str) -> Path:
        name = getattr(entry, kind)
        if name and not self._is_input(self.root / name):
            return self.root / name
        return self._free_path(stem, suffix, mask=kind == "mask")

    @contextmanager
    def _writing(self, path: Path) -> Iterator[None]:
        """Noted first as unknown, so that a kill leaves no file that looks corrected."""
        self.ledger.note_file(path, written=False)
        yield
        self.ledger.note_file(path, written=True)

    @contextmanager
    def _extra(self, entry: Entry, kind: str, folder: str, suffix: str) -> Iterator[Path]:
        path = self._path_of(entry, kind, f"{folder}/{entry.name}", suffix)
        if path.is_file() and not (getattr(entry, kind) and self.ledger.is_as_written(path)):
            self._shelve(path)
        with self._writing(path):
            yield path
        setattr(entry, kind, self.ledger.name_of(path))
        self.ledger.note_entry(entry)

    def write_mask(
        self, entry: Entry, scan: Scan, stored: np.ndarray, earlier_forms: Iterable[np.ndarray]
    ) -> Path:
        """``earlier_forms`` are what earlier versions may have written in place of ``stored``."""
        suffix = mask_suffix(scan)
        path = self._path_of(entry, "mask", self._mask_stem(entry.name), suffix)
        name = self.ledger.name_of(path)
        if path.is_file():
            self._make_way_for_mask(entry, path, scan, chain([stored], earlier_forms))
        if name != self._mask_stem(entry.wanted_name) + split_suffix(path)[1]:
            self._renamed.append(f"{path} for {scan.path}")
            if entry.mask is None and entry.name == entry.wanted_name:
                self._note_drawn_mask(entry, self.root / (entry.name + suffix), scan)
        entry.mask = name
        self.ledger.note_entry(entry)
        with self._writing(path):
            write_mask(path, stored, scan)
        return path

    def _note_drawn_mask(self, entry: Entry, path: Path, scan: Scan) -> None:
        """A user's mask under the name of a scan's first prediction is that scan's correction."""
        name = self.ledger.name_of(path)
        is_ours = name in self.ledger.digests or fold(name) in self._earlier.files
        is_paired = any(correction.mask == name for correction in self.ledger.corrections)
        if self._mask_stem(entry.name) == entry.name and not (is_ours or is_paired):
            with suppress(InputError):
                read_mask(path, scan)
                self.ledger.note_correction(entry, path)

    def _make_way_for_mask(
        self, entry: Entry, path: Path, scan: Scan, forms: Iterable[np.ndarray]
    ) -> None:
        is_its_mask = entry.mask == self.ledger.name_of(path)
        as_written = self.ledger.is_as_written(path)
        if as_written and is_its_mask and entry not in self._known_by_path_alone:
            return
        # Where a digest is lacking, only the model can tell: it predicts what it did before.
        changed = 1.0 if as_written is False else _changed_share(path, scan, forms)
        moved = self._shelve(path) if changed else None
        if moved and is_its_mask and not as_written and changed > _ROUNDING_SHARE:
            self.ledger.note_correction(entry, moved)

    def write_dicom_seg(
        self, entry: Entry, scan: Scan, classes: np.ndarray, labels: LabelScheme
    ) -> Path:
        with self._extra(entry, "dicom_seg", _DICOM, ".dcm") as path:
            write_dicom_seg(path, classes, scan, labels.classes, labels.codes)
        return path

    def write_seg_nrrd(
        self, entry: Entry, scan: Scan, classes: np.ndarray, labels: LabelScheme
    ) -> Path:
        from dfq_mm.data.slicer import write_seg_nrrd

        edited = self.ledger.edited_mask(entry, "seg_nrrd")
        if edited and (moved := self._shelve(edited)):
            self.ledger.note_correction(entry, moved)
        with self._extra(entry, "seg_nrrd", _SLICER, ".seg.nrrd") as path:
            write_seg_nrrd(path, classes, scan, labels)
        return path

    def write_probabilities(self, entry: Entry, scan: Scan, maps: np.ndarray) -> Path:
        """Write ``[K, *scan.shape]``: a picture's as ``.npy``, a volume's as 4D NIfTI."""
        suffix = ".nii.gz" if scan.is_volume else ".npy"
        with self._extra(entry, "probability_map", _PROBABILITIES, suffix) as path:
            if scan.is_volume:
                write_volume(path, maps, scan)
            else:
                with atomic_path(path) as temporary:
                    np.save(temporary, maps)
        return path

    def write_overlay(
        self, entry: Entry, scan: Scan, classes: np.ndarray, structures: Mapping[str, Sequence[int]]
    ) -> Path:
        from dfq_mm.data.overlays import draw_contours

        side = int(np.clip(max(scan.shape[-2:]), 384, 1024))
        picture = draw_contours(
            scan, structures, classes, caption=entry.name, side=side, slices=_OVERLAY_SLICES
        )
        with self._extra(entry, "overlay", _OVERLAYS, ".png") as path, atomic_path(path) as file:
            picture.save(file)
        return path

    def with_earlier_rows(self, table: str, header: Sequence[str], new: Sequence[Row]) -> list[Row]:
        """This run's rows of a table, with their notes, after those of the earlier batches."""
        path = self.root / table
        earlier = read_earlier_rows(path, header) if self._continues else []
        if self._continues and not self.ledger.is_as_written(path):
            self._table_was_edited = True
            if path.is_file() and not earlier:
                self._notes.append(
                    f"{path} starts anew, since no rows could be read from it. Keep its column "
                    f'{INPUT}, and save it as "CSV UTF-8".'
                )
        current = [row for row in earlier if row.cells[INPUT] not in self._unlisted]
        return merged(current, new, self._now_listed_as)

    @contextmanager
    def rewriting(self, name: str) -> Iterator[Path]:
        """A table or a page. One that was edited, or that may lose cases, is kept."""
        path = self.root / name
        may_lose_rows = self._unlisted or self._table_was_edited
        if path.is_file() and (may_lose_rows or not self.ledger.is_as_written(path)):
            with self._writing(path), self.ledger.shelf.replacing(path) as temporary:
                yield temporary
        else:
            with self._writing(path):
                yield path

    def shelve_outdated_review(self) -> None:
        """For a run that writes no review: the earlier one may describe scans that are gone."""
        for name in (REVIEW_TABLE, REVIEW_PAGE) if self._unlisted else ():
            self._shelve(self.root / name)

    def notes(self) -> list[str]:
        note = "These masks' usual names belong to other scans or files, which are kept"
        return [f"{note}: {examples(self._renamed, 10)}."] * bool(self._renamed) + self._notes


def _changed_share(path: Path, scan: Scan, forms: Iterable[np.ndarray]) -> float:
    """The pixels in which a file differs from the nearest mask, as a share of the foreground."""
    with suppress(InputError):
        on_disk = read_mask(path, scan)
        return min(
            float(np.sum(on_disk != mask) / (np.sum(mask != np.median(mask)) or 1))
            for mask in forms
        )
    return 1.0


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
