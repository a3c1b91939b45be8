"""Pairing images with their masks by name."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from more_itertools import map_reduce

from dfq_mm.data.discovery.channels import in_order
from dfq_mm.data.discovery.dicom_links import linked_masks
from dfq_mm.data.discovery.further_masks import MASK_WORDS, further_masks
from dfq_mm.data.discovery.listing import Entry, Place
from dfq_mm.data.names import examples, fold
from dfq_mm.data.readers.limits import MAX_CHANNELS
from dfq_mm.data.storage.formats import children, is_picture, is_volume_file


def _affix(words: str, endings: str = "") -> re.Pattern[str]:
    return re.compile(
        rf"(?:^|[-_. ])(?:{words}{endings})$|^(?:{words})(?:[-_. ]|(?=[0-9]))", re.IGNORECASE
    )


# 3D Slicer adds ".seg" to whatever the name is.
_MASK_AFFIX = _affix(rf"(?:{MASK_WORDS})(?:\.seg)?")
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


def _place(entry: Entry, name_of: Callable[[str], str]) -> Place:
    return entry.place(name_of(entry.stem))


def _paths(entries: list[Entry]) -> tuple[Path, ...]:
    return tuple(entry.path for entry in entries)


def _slice_folders(masks: list[Entry]) -> list[Entry]:
    """Each folder inside a masks folder, taken as one mask: its slices, or its organs."""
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
    for key, rival_images in map_reduce(images, lambda image: _place(image, image_key)).items():
        rival_masks = by_key.get(key, [])
        if len(rival_images) == len(rival_masks) == 1:
            pairs[rival_images[0]] = rival_masks[0]
        elif rival_masks:
            paths = ", ".join(str(entry.path) for entry in rival_images + rival_masks)
            problems.append(f"these could pair in more than one way: {paths}")
    return pairs


def _owners(image: Entry) -> Iterator[tuple[Entry, str]]:
    """Each case that the image may be a channel of, with the channel's name."""
    for match in re.finditer(r"[-_. ]+(?=.)", image.stem):
        yield replace(image, stem=image.stem[: match.start()]), image.stem[match.end() :]
    yield replace(image, stem=""), without_image_affix(image.stem)
    if image.inner:
        yield replace(image, stem=image.inner[-1], inner=image.inner[:-1]), image.stem


def _with_channels(images: list[Entry], masks: list[Entry]) -> dict[Entry, list[Entry]]:
    """Cases whose images add a channel to the name of a mask, with the entries that they use up.

    That is ``07/{t2,adc,label}``, ``07_{t2,adc,seg}``, or ``07_0000`` and ``07_0001``.
    """
    by_key = map_reduce(masks, lambda mask: _place(mask, without_mask_affix))
    groups: dict[Entry, list[tuple[str, Entry, Entry]]] = defaultdict(list)
    for image in images if masks else ():
        owners = [(case, name) for case, name in _owners(image) if _place(case, str) in by_key]
        if owners:
            case, name = max(owners, key=lambda owner: len(owner[0].stem))
            if len(case_masks := by_key[_place(case, str)]) == 1:
                groups[case_masks[0]].append((fold(name), case, image))
    cases = {}
    for mask, group in groups.items():
        named = {name: image for name, _, image in group}
        # A picture beside volumes is a preview, and many files are not one case's channels.
        alike = len({is_picture(image.path) for image in named.values()}) == 1
        if alike and len(named) == len(group) <= MAX_CHANNELS:
            names = in_order(list(named))
            first, *further = (named[name].path for name in names)
            case = replace(group[0][1], path=first, mask=mask.path)
            if further:
                case = replace(case, channels=tuple(further), channel_names=tuple(names))
            cases[case] = [mask, *named.values()]
    # Among the many pictures of a classification set, a few may be named so by chance.
    pictures = {image for image in images if is_picture(image.path) and not image.role}
    covered = {entry for used in cases.values() for entry in used}
    if 2 * len(covered & pictures) <= len(pictures):
        return {case: used for case, used in cases.items() if used[1] not in pictures}
    return cases


def _organ_folders(images: list[Entry], masks: list[Entry]) -> dict[Entry, list[Entry]]:
    """``CASE/ct.nii.gz`` with ``CASE/segmentations/``, which holds a file for each organ."""
    by_folder = map_reduce(images, lambda image: (image.split, image.folders))
    inside = (mask for mask in masks if mask.role and not mask.inner and mask.folders)
    cases = {}
    for folder, organs in map_reduce(inside, lambda mask: mask.path.parent).items():
        beside = by_folder.get((organs[0].split, organs[0].folders), [])
        whole = len(organs) == sum(map(is_volume_file, children(folder)[1]))
        # In the first folder down, one image with misnamed masks is more likely a small site.
        is_case = len(organs[0].folders) > 1 or (
            len(organs) > 1 and not any(i.role for i in beside)
        )
        if len(beside) == 1 and whole and is_case:
            cases[replace(beside[0], stem="", mask=folder)] = [*organs, beside[0]]
    return cases


def _linked(
    images: list[Entry], masks: list[Entry], problems: list[str]
) -> dict[Entry, list[Entry]]:
    by_path = {entry.path: entry for entry in (*images, *masks)}
    links = linked_masks(images, masks)
    uses = Counter(path for annotations in links.values() for path in annotations)
    cases = {}
    for image, annotations in links.items():
        if len(annotations) > 1 or uses[annotations[0]] > 1:
            problems.append(
                f"these could pair in more than one way: {examples([image.path, *annotations], 8)}"
            )
        cases[replace(image, mask=annotations[0], linked=True)] = [
            image,
            *filter(None, map(by_path.get, annotations)),
        ]
    return cases


def _scattered_organs(images: list[Entry], masks: list[Entry]) -> Iterator[str]:
    """``masks/07_liver`` and ``masks/liver/07`` are organs that no one path stands for."""
    by_key = {_place(image, without_image_affix): image for image in images if masks}
    organs = defaultdict(list)
    for mask in masks:
        owners = [case for case, _ in _owners(mask)] + [replace(mask, inner=mask.inner[:-1])]
        keys = (_place(case, without_mask_affix) for case in owners)
        if image := next((by_key[key] for key in keys if key in by_key), None):
            organs[image].append(mask.path)
    for image, paths in organs.items():
        if len(paths) > 1:
            yield (
                f"{examples(paths, 8)} are all masks of {image.path}: if each is an organ, put "
                f"them in a folder masks/{image.stem}/, or merge them into one label map"
            )


def pair_masks(entries: list[Entry]) -> Pairing:
    """Pair by the same name, then by the name without words such as ``_mask``, then otherwise."""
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
        single = [image for image in single if image not in pairs]
        if single:
            pairs |= _match(single, _slice_folders(masks), image_key, mask_key, problems)
        used = {mask.path for mask in pairs.values()}
        masks = [mask for mask in masks if mask.path not in used and mask.path.parent not in used]
    unpaired = [entry for entry in (*images, *masks) if entry not in pairs]
    lesions, doubtful = further_masks(images, pairs, unpaired)
    problems += [
        f"{image.path} has further masks, {examples(_paths(further), 8)}: merge "
        f"them into one label map or, if each is an organ, put them in a folder masks/{image.stem}/"
        for image, further in doubtful.items()
    ]
    extra = set().union(*lesions.values(), *doubtful.values())
    images, masks = ([e for e in entries if e not in extra] for entries in (images, masks))
    # A lone NAME_0000 has found its mask by now, and may yet have further channels.
    numbered = {
        image: mask
        for image, mask in pairs.items()
        if image.stem.endswith("_0000") and "_0000" not in mask.stem
    }
    single = [i for i in images if not i.mask and (i not in pairs or i in numbered)]
    grouped = _with_channels(single, [*masks, *numbered.values()])
    grouped = {
        case: members
        for case, members in grouped.items()
        if case.channels or members[1] not in pairs
    }
    taken = {entry for members in grouped.values() for entry in members}

    def leftover(entries: list[Entry]) -> list[Entry]:
        return [e for e in entries if not e.mask and e not in pairs and e not in taken]

    for find in (partial(_linked, problems=problems), _organ_folders):
        grouped |= find(leftover(images), leftover(masks))
        taken = {entry for members in grouped.values() for entry in members}
    problems += _scattered_organs(leftover(images), leftover(masks))
    paired = [
        replace(image, mask=pairs[image].path, further_masks=_paths(lesions.get(image, [])))
        if image in pairs
        else image
        for image in images
        if image not in taken
    ]
    return Pairing([*paired, *grouped], leftover(masks), list(dict.fromkeys(problems)))
