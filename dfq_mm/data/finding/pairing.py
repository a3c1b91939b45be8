"""Pairing images with their masks by name."""

import re
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace

from more_itertools import map_reduce

from dfq_mm.data.finding.listing import Entry
from dfq_mm.data.names import fold
from dfq_mm.data.storage.formats import is_picture


def _affix(words: str, endings: str = "") -> re.Pattern[str]:
    return re.compile(
        rf"(?:^|[-_. ])(?:{words}{endings})$|^(?:{words})(?:[-_. ]|(?=[0-9]))", re.IGNORECASE
    )


_MASK_AFFIX = _affix("segmentation|seg|masks?|labels?|gt")
# nnU-Net ends an image's name with the number of its channel.
_IMAGE_AFFIX = _affix("image|imaging|img|volume", "|(?<=_)0000")
_LITS = re.compile(r"(test-)?(?:volume|segmentation)-[0-9]+", re.IGNORECASE)


def without_mask_affix(stem: str) -> str:
    """``Case00`` for ``Case00_segmentation``, and ``0001`` for ``label0001``."""
    return _MASK_AFFIX.sub("", stem, count=1)


def without_image_affix(stem: str) -> str:
    """``liver_3`` for ``liver_3_0000``, and ``0001`` for ``img0001``."""
    return _IMAGE_AFFIX.sub("", stem, count=1)


@dataclass(frozen=True)
class Pairing:
    """Every image, with ``mask`` set if it has one; the masks left over; and the ambiguities."""

    images: list[Entry]
    spare_masks: list[Entry]
    problems: list[str]


def _mark_lits(entry: Entry) -> Entry:
    match = _LITS.fullmatch(entry.stem)
    if not match:
        return entry
    # LiTS numbers its cases throughout, and comes in batches that part images from their masks.
    split = "test" if match[1] else entry.split
    return replace(entry, benchmark="lits", folders=entry.folders[:1], inner=(), split=split)


def _place(entry: Entry, name_of: Callable[[str], str]) -> tuple[Hashable, ...]:
    return entry.split, entry.folders, tuple(map(fold, entry.inner)), fold(name_of(entry.stem))


def _slice_folders(masks: list[Entry]) -> list[Entry]:
    """Each folder inside a masks folder, taken as the slices of one volume's mask."""
    folders = {
        mask.path.parent: replace(
            mask, path=mask.path.parent, stem=mask.inner[-1], inner=mask.inner[:-1]
        )
        for mask in masks
        if mask.inner
    }
    return list(folders.values())


def _match(
    images: list[Entry],
    masks: list[Entry],
    image_key: Callable[[str], str],
    mask_key: Callable[[str], str],
    problems: list[str],
) -> dict[Entry, Entry]:
    by_key = map_reduce(masks, lambda mask: _place(mask, mask_key))
    pairs = {}
    for key, own_images in map_reduce(images, lambda image: _place(image, image_key)).items():
        own_masks = by_key.get(key, [])
        if len(own_images) == len(own_masks) == 1:
            pairs[own_images[0]] = own_masks[0]
        elif own_masks:
            paths = ", ".join(str(entry.path) for entry in own_images + own_masks)
            problems.append(f"these could pair in more than one way: {paths}")
    return pairs


def pair_masks(entries: list[Entry]) -> Pairing:
    """Pair by the same name first, then by the name without words such as ``_mask``."""
    images: list[Entry] = []
    masks: list[Entry] = []
    for entry in map(_mark_lits, entries):
        is_mask = entry.role == "mask" or (not entry.role and _MASK_AFFIX.search(entry.stem))
        (masks if is_mask else images).append(entry)

    problems: list[str] = []
    pairs: dict[Entry, Entry] = {}
    for image_key, mask_key in (
        (str, str),
        (str, without_mask_affix),
        (without_image_affix, without_mask_affix),
    ):
        single = [image for image in images if not image.mask and image not in pairs]
        pairs |= _match(single, masks, image_key, mask_key, problems)
        volumes = [image for image in single if image not in pairs and not is_picture(image.path)]
        if volumes:
            pairs |= _match(volumes, _slice_folders(masks), image_key, mask_key, problems)
        used = {mask.path for mask in pairs.values()}
        masks = [mask for mask in masks if mask.path not in used and mask.path.parent not in used]
    paired = [
        replace(image, mask=pairs[image].path) if image in pairs else image for image in images
    ]
    return Pairing(paired, masks, list(dict.fromkeys(problems)))
