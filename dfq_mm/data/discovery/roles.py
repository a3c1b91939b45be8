"""Telling images from masks at sites where the usual names pair nothing.

Without this, ``train_images/`` beside ``train_masks/`` would pass for two classes.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import numpy as np
from more_itertools import map_reduce

from dfq_mm.data.cases import split_of_word
from dfq_mm.data.discovery.listing import Entry, list_files
from dfq_mm.data.discovery.manifests import RECORD
from dfq_mm.data.discovery.pairing import without_image_affix, without_mask_affix
from dfq_mm.data.errors import InputError
from dfq_mm.data.names import examples, fold
from dfq_mm.data.scans import read_scan
from dfq_mm.data.storage.formats import scan_stem

# Not "seg" or "label", which classes are called too, as in seg_neutrophil and label_0.
_MASKS = re.compile(
    r"\b(?:masks?|segmentations?|annotations?|labels|ground ?truths?|ann dir|gt$|manual$)\b"
)
# Neither scans nor their true masks: a model's output, a field of view, or a picture to look at.
_DERIVED = re.compile(
    r"\b(?:pred|pseudo|auto|output|result|infer|fov|overlay|preview|thumb|outline|contour)"
)
_MASK_VALUES, _SAMPLED_VALUES = 8, 100_000


@lru_cache(maxsize=4096)
def _words(name: str) -> str:
    """``isic training ground truth`` for ``ISIC2018_Training_GroundTruth``."""
    return " ".join(re.findall(r"[^\W\d_]+", fold(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))))


def names_masks(name: str) -> bool:
    """Whether a folder of that name holds masks."""
    return bool(_MASKS.search(_words(name))) and not _DERIVED.search(_words(name))


def _is_an_image(path: Path) -> bool:
    """Whether it clearly is no mask. A few values fill most of a mask, even of a JPEG."""
    try:
        values = read_scan(path).array.ravel(order="K")
    except InputError:
        return False
    counts = np.unique(values[:: values.size // _SAMPLED_VALUES + 1], return_counts=True)[1]
    return bool(2 * np.sort(counts)[-_MASK_VALUES:].sum() < counts.sum())


def _holds_images(files: Sequence[Path]) -> bool:
    """A site may be called GT too, and a class with_annotations."""
    return any(map(_is_an_image, {files[0], files[-1]}))


def mask_folders(folders: list[Path], known: set[Path]) -> Iterator[Path]:
    """Those named for masks, other than ``known``, whose files mostly have an image in another."""
    named = [folder for folder in folders if names_masks(folder.name)]
    if not (doubtful := [folder for folder in named if folder not in known]):
        return
    others = (file for f in folders if f not in named for file in list_files(f))
    images = {fold(without_image_affix(scan_stem(file))) for file in others}
    for folder in doubtful:
        files = [*list_files(folder)]
        masks = {fold(without_mask_affix(scan_stem(file))) for file in files}
        if 2 * len(masks & images) > len(masks) and not _holds_images(files):
            yield folder


def _with_role(entry: Entry, depth: int, role: str) -> Entry:
    """The entry as if its folder at that depth were called images or masks."""
    if entry.role:
        return entry
    splits = [*filter(None, map(split_of_word, _words(entry.folders[depth]).split()))]
    return replace(
        entry,
        role=role,
        folders=entry.folders[:depth],
        inner=entry.folders[depth + 1 :],
        split=splits[0] if len(splits) == 1 else entry.split,
    )


def _mask_depth(entry: Entry) -> int | None:
    """How many folders lie above the entry's folder of masks, if it is in one."""
    if entry.role:
        return len(entry.folders) if entry.role == "mask" else None
    return next((i for i, name in enumerate(entry.folders) if names_masks(name)), None)


def _was_predicted(mask: Entry) -> bool:
    """Whether it lies in an output folder of ``dfq-mm predict``, whatever that is called."""
    folders = mask.path.parents[: len(mask.inner) + 1]
    return any((folder / RECORD).exists() for folder in folders)


def _folder_pairs(entries: list[Entry], problems: list[str]) -> Iterator[tuple[Entry, Entry]]:
    """The entries of each folder of masks, and of the one beside it with those masks' names."""
    masks: dict[tuple[str, ...], dict[Entry, Entry]] = defaultdict(dict)
    for entry in entries:
        if (depth := _mask_depth(entry)) is not None:
            masks[entry.folders[: depth + 1]][entry] = _with_role(entry, depth, "mask")
    # By the folder above, then by their own. An entry's folders lack images/ and train/.
    images: dict[tuple[str, ...], dict[str, dict[Entry, Entry]]] = {
        mask.folders: defaultdict(dict) for folder in masks.values() for mask in folder.values()
    }
    for entry in (entry for entry in entries if images and _mask_depth(entry) is None):
        if (entry.role or entry.split) and entry.folders in images:
            images[entry.folders]["images"][entry] = replace(entry, role="image")
        for depth, name in enumerate(() if entry.role else entry.folders):
            if entry.folders[:depth] in images and not _DERIVED.search(_words(name)):
                images[entry.folders[:depth]][name][entry] = _with_role(entry, depth, "image")
    for folder in masks.values():
        if any(map(_was_predicted, folder.values())):
            continue
        places = {mask.place(without_mask_affix(mask.stem)) for mask in folder.values()}
        first = next(iter(folder.values()))
        fitting = {
            name: beside
            for name, beside in images[first.folders].items()
            if 2 * len(places & {e.place(without_image_affix(e.stem)) for e in beside.values()})
            > len(places)
        }
        if not fitting or _holds_images([mask.path for mask in folder]):
            continue
        if len(fitting) > 1:
            problems.append(
                f"the masks in {first.path.parent} could be those of {examples([*fitting])}"
            )
        else:
            yield from (folder | fitting.popitem()[1]).items()


def _lone_masks(entries: list[Entry]) -> Iterator[tuple[Entry, Entry]]:
    """``CASE/prostate_mask.nii`` as ``CASE/mask.nii``, if most of a site's folders have one."""
    folders = map_reduce((e for e in entries if not e.role and e.folders), lambda e: e.path.parent)
    for site in map_reduce(folders.values(), lambda files: files[0].folders[0]).values():
        lone = []
        for files in site:
            masks = [e for e in files if without_mask_affix(e.stem) != e.stem]
            if len(masks) == 1 < len(files) and masks[0].folders[1:]:
                lone += [mask for mask in masks if not _DERIVED.search(_words(mask.stem))]
        if 2 * len(lone) > len(site):
            yield from ((mask, replace(mask, stem="mask")) for mask in lone)


def guess_roles(entries: list[Entry], problems: list[str]) -> dict[Entry, Entry]:
    """Some of ``entries``, each with what it would be under the usual names."""
    return dict(_lone_masks(entries)) | dict(_folder_pairs(entries, problems))
