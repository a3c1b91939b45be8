"""Finding the scans to predict on, and giving each a name of its own for its outputs."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from itertools import count
from pathlib import Path

from more_itertools import map_reduce

from dfq_mm.data.discovery.channels import channel_of, numbered_channels
from dfq_mm.data.discovery.listing import IMAGE_FOLDER, MASK_FOLDER
from dfq_mm.data.discovery.nnunet_raw import raw_description
from dfq_mm.data.discovery.pairing import without_image_affix, without_mask_affix
from dfq_mm.data.discovery.roles import mask_folders
from dfq_mm.data.names import examples, fold, natural_key, squeeze
from dfq_mm.data.storage import formats
from dfq_mm.data.storage.formats import SCAN_SUFFIXES, scan_stem

#: Ends the name of a mask that is written into a folder of inputs.
BESIDE_INPUT = "_pred"

# These also match the folders of CHAOS and 3D-IRCADb.
_IMAGE_FOLDER = re.compile(f"{IMAGE_FOLDER.pattern}|dicomanon|patientdicom")
_MASK_FOLDER = re.compile(f"(?:{MASK_FOLDER.pattern}|ground|labelled(?=dicom))(dicom)?")


@dataclass(frozen=True)
class FoundScans:
    """What a search found.

    Attributes:
        scans: each file or DICOM folder, with a relative stem that no other has.
        masks: the masks and mask folders that lay among the images, and were passed over.
        problems: a message for each path that is missing, unreadable or without scans, or
            that lacks one of its channels.
        unused: the other files that were passed over, being in no known format.
        channels: for each scan that has further channels in other files, those files.
    """

    scans: list[tuple[Path, str]] = field(default_factory=list)
    masks: list[Path] = field(default_factory=list)
    problems: dict[Path, str] = field(default_factory=dict)
    channels: dict[Path, tuple[Path, ...]] = field(default_factory=dict)
    unused: list[Path] = field(default_factory=list)

    def notes(self) -> list[str]:
        """What was passed over for its format."""
        note = f"Passed over, in no known format: {examples(self.unused, 10)}."
        return [note] if self.unused else []


class Names:
    """Hands out names that differ even on a file system that ignores case and accents' form."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = set(map(fold, taken))

    def claim(self, stem: str, suffix: str = "") -> str:
        """``stem + suffix``, or if that is taken ``stem-2 + suffix``, and so on."""
        names = (f"{stem}-{number}{suffix}" if number > 1 else stem + suffix for number in count(1))
        name = next(name for name in names if fold(name) not in self._taken)
        self._taken.add(fold(name))
        return name


def find_scans(
    inputs: Sequence[str | Path], skip: Sequence[Path] = (), channel_names: Sequence[str] = ()
) -> FoundScans:
    """Take files and DICOM folders as they are, and search other folders to any depth.

    Stems mirror the searched folders. Where two would be the same, they gain their parents'
    names, or else their suffixes. The search does not enter the folders in ``skip``.

    With several ``channel_names``, ``CASE/{t2,adc}``, ``CASE_{t2,adc}`` and ``CASE_{0000,0001}``
    are each one scan. For a model whose channels have no names, give ``numbered_channels(count)``.
    Otherwise only an nnU-Net data set's files are grouped, as numbers may well be cases' own.
    """
    search = FoundScans()
    inside: dict[Path, list[Path]] = {}
    for root in dict.fromkeys(map(Path, inputs)):
        if not os.path.exists(root):
            search.problems[root] = f"{root} does not exist. Check the path."
        elif not root.is_dir():
            inside[root] = [root]
        elif scans := _search(root, frozenset(map(os.path.realpath, skip)), search):
            inside[root] = scans
        else:
            search.problems.setdefault(
                root, f"{root} holds no scans. Use {', '.join(SCAN_SUFFIXES)} or DICOM."
            )

    searched = [root for root, scans in inside.items() if scans != [root]]
    unnamed = searched if len(searched) == 1 else []
    prefixes = _root_names([root for root in inside if root not in unnamed])
    stems: dict[Path, tuple[Path, str]] = {}
    for root, scans in inside.items():
        for scan in scans:
            parts = list(prefixes.get(root, ()))
            if scan != root:
                parts += [*scan.relative_to(root).parts[:-1], scan_stem(scan)]
            stems.setdefault(_location(scan), (scan, "/".join(parts) or scan_stem(scan)))

    cases = _group_channels(list(stems.values()), channel_names, search)
    uses, names = Counter(fold(stem) for _, stem in cases), Names()
    for scan, stem in cases:
        if uses[fold(stem)] > 1:
            stem += _suffix_as_word(scan)
        search.scans.append((scan, names.claim(stem)))
    return search


def _group_channels(
    scans: list[tuple[Path, str]], channel_names: Sequence[str], search: FoundScans
) -> list[tuple[Path, str]]:
    """``scans`` with each case's channels as one, under the case's own stem."""

    @cache
    def names_in(folder: Path) -> Sequence[str]:
        if len(channel_names) < 2 and folder.name in ("imagesTr", "imagesTs"):
            stated = (raw_description(folder.parent) or {}).get("channel_names")
            return numbered_channels(len(stated)) if isinstance(stated, dict) else ()
        return channel_names

    groups: dict[tuple[Path, str], list[tuple[int, Path]]] = defaultdict(list)
    for scan, _ in scans:
        names = names_in(folder := _location(scan).parent)
        if len(names) > 1 and (channel := channel_of(scan_stem(scan), names)):
            groups[folder, channel[0]].append((channel[1], scan))

    stems = dict(scans)
    for (folder, case), group in groups.items():
        places, paths = zip(*sorted(group), strict=True)
        names = names_in(folder)
        # A numbered file on its own may be in colour, or hold all the channels.
        if len(paths) == 1 and re.search("_[0-9]{4}$", scan_stem(paths[0])):
            continue
        parents = stems[paths[0]].split("/")[:-1]
        for path in paths[1:]:
            del stems[path]
        if places == tuple(range(len(names))):
            stems[paths[0]] = "/".join(filter(None, [*parents, case])) or folder.name
            search.channels[paths[0]] = paths[1:]
        else:
            del stems[paths[0]]
            search.problems[paths[0]] = (
                f"{examples(paths, 8)}: a case needs one file for each of the channels "
                f"{', '.join(names)}. Add the missing ones, or move the spare ones out."
            )
    # In CASE/{t2,adc,label}, the mask's name is that of no image.
    folders = {_location(path).parent for path in search.channels}
    for path in [path for path in stems if path not in search.channels]:
        stem, folder = scan_stem(path), _location(path).parent
        case = without_mask_affix(stem).removesuffix(BESIDE_INPUT)
        if folder in folders and case != stem and (folder, case) in groups:
            search.masks.append(path)
            del stems[path]
    return list(stems.items())


def _location(path: Path) -> Path:
    """Absolute, but a link keeps its own name: data stores name their real files by a hash."""
    return path.resolve() if path.name in ("", "..") else path.parent.resolve() / path.name


def _suffix_as_word(path: Path) -> str:
    return path.name.removeprefix(scan_stem(path)).replace(".", "_") if path.suffix else ""


def _root_names(roots: list[Path]) -> dict[Path, tuple[str, ...]]:
    """Each path's stem, after as few of its parents as tell it from the others."""
    parents = {root: _location(root).parts[1:-1] for root in roots}
    names: dict[Path, tuple[str, ...]] = {root: (scan_stem(root),) for root in roots}
    for _ in range(max(map(len, parents.values()), default=0)):
        for group in map_reduce(names, lambda root: fold("/".join(names[root]))).values():
            if len({parents[root] for root in group}) > 1:
                for root in group:
                    names[root] = (*parents[root][-len(names[root]) :], names[root][-1])
    return names


def _search(folder: Path, skipped: frozenset[str], search: FoundScans) -> list[Path]:
    try:
        folders, files = (sorted(paths, key=natural_key) for paths in formats.children(folder))
    except OSError as error:
        search.problems[folder] = f"{folder} cannot be read: {error.strerror}. Check its owner."
        return []

    scans = [file for file in files if formats.split_suffix(file)[1] in SCAN_SUFFIXES]
    slices = [file for file in files if formats.is_dicom_file(file)]
    search.unused.extend(formats.unused_files(files, scans + slices))
    if slices:
        from dfq_mm.data.readers.dicom.annotations import is_annotation
        from dfq_mm.data.readers.dicom.series import are_separate_images

        if all(map(is_annotation, slices)):
            search.masks.extend(slices)
        else:
            scans += slices if are_separate_images(slices) else [folder]
    # Skipping the folders that we came through ends a loop of symbolic links.
    skipped |= {os.path.realpath(folder)}
    folders = [child for child in folders if os.path.realpath(child) not in skipped]
    masks = _masks_among(scans, folders)
    search.masks.extend(sorted(masks))
    scans = [scan for scan in scans if scan not in masks]
    for child in folders:
        if child not in masks:
            scans += _search(child, skipped, search)
    return scans


def _masks_among(scans: list[Path], folders: list[Path]) -> set[Path]:
    """A name alone does not make a mask: its image, or a folder of images, must lie beside it."""
    stems = {path: fold(scan_stem(path)) for path in scans + folders}
    owners = defaultdict(set)
    for path, stem in stems.items():
        for name in (stem, without_image_affix(stem), stem + fold(_suffix_as_word(path))):
            owners[name].add(path)
    masks = set()
    for scan in scans:
        for image_stem in (without_mask_affix(stems[scan]), stems[scan].removesuffix(BESIDE_INPUT)):
            if image_stem != stems[scan] and owners[image_stem] - {scan}:
                masks.add(scan)
    words = {folder: squeeze(stems[folder]) for folder in folders}
    if any(map(_IMAGE_FOLDER.fullmatch, words.values())):
        masks |= {folder for folder, word in words.items() if _MASK_FOLDER.fullmatch(word)}
    # A folder that cannot be read is reported when the search enters it.
    with suppress(OSError):
        masks |= {*mask_folders(folders, masks)}
    return masks
