"""Listing the scans under a folder, with what their folders' names say about them."""

import itertools
import os
import re
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from dfq_mm.data.cases import split_of_word
from dfq_mm.data.errors import InputError
from dfq_mm.data.names import fold, printable, squeeze
from dfq_mm.data.storage import formats
from dfq_mm.data.storage.formats import children, split_suffix

MAX_SCANS = 2_000_000
#: The role of a file or a folder that is passed over.
UNUSED = "unused"
COMMON_SUFFIXES = frozenset(
    formats.COMMON_PICTURE_SUFFIXES + formats.VOLUME_SUFFIXES + formats.DICOM_SUFFIXES
)
IMAGE_FOLDER = re.compile(r"(?:image|img|scan|volume)s?(tr|ts)?")
MASK_FOLDER = re.compile(r"(?:mask|label|segmentation|seg|annotation|gt|groundtruth)s?(tr|ts)?")

Place = tuple[Hashable, ...]


@dataclass(frozen=True)
class Entry:
    """A scan file or a DICOM folder, or a folder on the way to one."""

    path: Path
    stem: str = ""
    folders: tuple[str, ...] = ()  # from the root down, without those that name a role or a split
    inner: tuple[str, ...] = ()  # the folders inside an images or a masks folder
    role: str | None = None  # "image" or "mask", if a folder's name says so; or UNUSED
    split: str | None = None
    benchmark: str | None = None
    mask: Path | None = None  # where a benchmark's layout fixes it
    channels: tuple[Path, ...] = ()  # further files, after ``path``
    channel_names: tuple[str, ...] = ()
    linked: bool = False  # whether only DICOM's references tie ``mask`` to it
    further_masks: tuple[Path, ...] = ()

    def place(self, stem: str | None = None) -> Place:
        """What an image shares with its mask, under this entry's name or another."""
        name = self.stem if stem is None else stem
        return self.split, self.folders, tuple(map(fold, self.inner)), fold(name)


def _subfolder(folder: Path | None, name: str) -> Path | None:
    folders = children(folder)[0] if folder else []
    return next((path for path in folders if squeeze(path.name) == name), None)


def _liver_case(here: Entry, named: dict[str, Path]) -> Entry | None:
    """The case, if ``here`` is one patient's folder of CHAOS or 3D-IRCADb."""
    if image := named.get("dicomanon"):
        is_mr = squeeze(here.path.name) in ("t1dual", "t2spir")
        image = _subfolder(image, "inphase") or image
        benchmark = "chaos-mr" if is_mr else "chaos"
        return replace(here, path=image, benchmark=benchmark, mask=named.get("ground"))
    if image := named.get("patientdicom"):
        # Unzipping often nests each folder in another of the same name.
        masks = named.get("masksdicom")
        mask = _subfolder(_subfolder(masks, "masksdicom") or masks, "liver")
        image = _subfolder(image, "patientdicom") or image
        return replace(here, path=image, benchmark="ircad", mask=mask)
    return None


def _drive_cases(here: Entry, named: dict[str, Path]) -> list[Entry]:
    """DRIVE keeps its vessels in 1st_manual. Its folder called mask holds the field of view."""
    if not {"images", "1stmanual"} <= named.keys():
        return []
    drawn = {file.name.partition("_")[0]: file for file in children(named["1stmanual"])[1]}
    return [
        replace(
            here,
            path=file,
            stem=file.stem,
            role="image",
            mask=drawn.get(file.stem.partition("_")[0]),
        )
        for file in filter(formats.is_picture, children(named["images"])[1])
    ]


def _unused(paths: Sequence[Path], used: Sequence[Path | None]) -> Iterator[Entry]:
    """Those of ``paths`` that neither are among those ``used`` nor hold one."""
    needed = {path for scan in used if scan for path in (scan, *scan.parents[:3])} if paths else ()
    return (Entry(path, role=UNUSED) for path in formats.unused_files(paths, needed))


def _enter(here: Entry, folder: Path, *, roles: bool, splits: bool) -> Entry:
    name = squeeze(folder.name)
    here = replace(here, path=folder)
    for role, pattern in (("image", IMAGE_FOLDER), ("mask", MASK_FOLDER)):
        if roles and (match := pattern.fullmatch(name)):
            split = {"tr": "train", "ts": "test"}.get(match[1], here.split)
            return replace(
                here, role=role, split=split, folders=here.folders + here.inner, inner=()
            )
    if splits and split_of_word(name):
        return replace(here, split=split_of_word(name))
    if here.role:
        return replace(here, inner=(*here.inner, printable(folder.name)))
    return replace(here, folders=(*here.folders, printable(folder.name)))


def _walk(here: Entry, above: tuple[str, ...]) -> Iterator[Entry]:
    real = os.path.realpath(here.path)
    if real in above:  # a link to one of its own parents
        return
    folders, files = children(here.path)
    named = {squeeze(folder.name): folder for folder in folders}
    if above and "rois" in named:
        # The fundus benchmark keeps the whole photographs beside the crops that it uses.
        yield from _walk(replace(here, path=named["rois"], benchmark="fundus"), (*above, real))
        yield from _unused(folders + files, [named["rois"]])
        return
    if cases := [*filter(None, [_liver_case(here, named)]), *_drive_cases(here, named)]:
        yield from cases
        yield from _unused(folders + files, [path for c in cases for path in (c.path, c.mask)])
        return
    scans = _scan_files(files)
    yield from (replace(here, path=file, stem=printable(split_suffix(file)[0])) for file in scans)
    yield from (Entry(file, role=UNUSED) for file in formats.unused_files(files, scans))
    # At the top, a folder is a site, even one called GT or Test, unless its neighbours disagree.
    roles = bool(above) or all(any(map(p.fullmatch, named)) for p in (IMAGE_FOLDER, MASK_FOLDER))
    splits = bool(above) or all(map(split_of_word, named))
    for folder in folders:
        inside = _enter(here, folder, roles=roles, splits=splits)
        if (inside.folders, inside.inner) != (here.folders, here.inner) and _is_series(folder):
            yield replace(here, path=folder, stem=printable(folder.name))
        else:
            yield from _walk(inside, (*above, real))


def _scan_files(files: list[Path]) -> list[Path]:
    """A GIF or the like beside a scan of the same name is a preview, and no second scan."""
    parts = {file: split_suffix(file) for file in files}
    common = {stem for stem, suffix in parts.values() if suffix in COMMON_SUFFIXES}
    return [
        file
        for file, (stem, suffix) in parts.items()
        if suffix in COMMON_SUFFIXES or (stem not in common and suffix in formats.SCAN_SUFFIXES)
    ]


def _is_series(folder: Path) -> bool:
    # A DICOMDIR or a stray slice does not make a series of a folder that holds other folders.
    if not formats.is_dicom_folder(folder) or children(folder)[0]:
        return False
    from dfq_mm.data.readers.dicom.series import are_separate_images

    return not are_separate_images(formats.slice_files(folder))


def list_scans(root: Path) -> list[Entry]:
    """Every scan under ``root`` in name order, and what is unused. Links are followed."""
    entries = list(itertools.islice(_walk(Entry(root), ()), MAX_SCANS + 1))
    if len(entries) > MAX_SCANS:
        raise InputError(
            f"{root} holds over {MAX_SCANS:,} scans, the limit. Give the data set's own folder, "
            "or list the cases to use in a cases.csv."
        )
    return entries


def list_files(folder: Path, above: tuple[str, ...] = ()) -> Iterator[Path]:
    """Every scan file under ``folder``, whatever the folders are called."""
    real = os.path.realpath(folder)
    if real not in above:
        folders, files = children(folder)
        yield from _scan_files(files)
        for child in folders:
            yield from list_files(child, (*above, real))
