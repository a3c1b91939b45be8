"""From a folder or a table to the case table."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from more_itertools import map_reduce

from dfq_mm.data.cases import Case, CaseTable, split_of_word
from dfq_mm.data.discovery.cases_csv import read_case_table
from dfq_mm.data.discovery.channels import common_channels
from dfq_mm.data.discovery.inputs import BESIDE_INPUT, find_scans
from dfq_mm.data.discovery.listing import COMMON_SUFFIXES, UNUSED, Entry, list_scans
from dfq_mm.data.discovery.nnunet_raw import REQUIRED, raw_description, read_raw_dataset
from dfq_mm.data.discovery.pairing import Pairing, pair_masks, without_image_affix
from dfq_mm.data.discovery.roles import guess_roles, names_masks
from dfq_mm.data.errors import InputError
from dfq_mm.data.names import (
    bullets,
    examples,
    fold,
    natural_key,
    printable,
    spelling,
    unique_names,
)
from dfq_mm.data.storage.formats import TABLE_SUFFIXES, children, is_volume_file, split_suffix
from dfq_mm.data.storage.once import kept
from dfq_mm.data.storage.tables import NoHeaderError

LAYOUTS = """\
  a table         cases.csv or cases.xlsx with the columns site, image, and mask or label
  folders         SITE/images/NAME.png and SITE/masks/NAME.png (any picture or volume format)
  side by side    SITE/Case00.nii.gz and SITE/Case00_segmentation.nii.gz (the prostate benchmark)
  channels        SITE/CASE/{t2,adc,label}.nii.gz, or images/NAME_0000.*, NAME_0001.* and so on
  nnU-Net         a raw data set, with its dataset.json
  fundus          SITE/{train,test}/ROIs/{image,mask}/NAME.png
  liver           CHAOS, 3D-IRCADb, BTCV and LiTS, each unzipped into a SITE folder
  classification  SITE/CLASS/NAME.png"""

_FEW_FOLDERS = 4
_PATIENT_FOLDER = re.compile(r"(patient|participant|subject|sub|case)[\W_]?[0-9]+", re.IGNORECASE)
_PROSTATE_MASK = re.compile(r"case[0-9]+_segmentation\.nii(\.gz)?", re.IGNORECASE)


def _name_by_folder(entry: Entry) -> Entry:
    """Name a case after its folder if the file's name says nothing, as in ``07/image.nii``."""
    if without_image_affix(entry.stem) or not (entry.inner or entry.folders):
        return entry
    if entry.inner:
        return replace(entry, stem=entry.inner[-1], inner=entry.inner[:-1])
    if entry.benchmark == "chaos-mr" and len(entry.folders) > 1:
        *folders, patient, sequence = entry.folders
        return replace(entry, stem=f"{patient}_{sequence}", folders=(*folders,), inner=(patient,))
    return replace(entry, stem=entry.folders[-1], folders=entry.folders[:-1])


def _by_site(root: Path, entries: list[Entry]) -> dict[str, list[Entry]]:
    """Entries by their first folder. Where there are no such folders, the root is the site."""
    sites = map_reduce(entries, lambda e: e.folders[0] if e.folders else printable(root.name))
    return {site: sites[site] for site in sorted(sites, key=natural_key)}


def _cases(site: str, entries: list[Entry], *, labelled: bool) -> list[Case]:
    names = unique_names(
        [
            [part for part in (e.split, *e.folders[1:], *e.inner, e.stem or e.path.name) if part]
            for e in entries
        ]
    )
    counts = Counter(names)
    cases = [
        Case(
            site,
            name if counts[name] == 1 else name + split_suffix(entry.path)[1].replace(".", "_"),
            entry.path,
            entry.mask,
            entry.folders[1] if labelled else None,
            # A folder inside an images or a class folder holds one patient's pictures.
            next(iter(entry.folders[2:] if labelled else entry.inner), ""),
            entry.split,
            entry.channels,
            further_masks=entry.further_masks,
        )
        for name, entry in zip(names, entries, strict=True)
    ]
    return sorted(cases, key=lambda case: natural_key(case.name))


def _left_out(root: Path, entries: list[Entry], why: str) -> list[str]:
    paths = [entry.path.relative_to(root) for entry in entries]
    return [f"Left out {why}: {examples(paths)}."] if paths else []


def _usable(root: Path, entries: list[Entry], spare: list[Entry], notes: list[str]) -> list[Entry]:
    """A site's images, without the parts that have no masks at all, such as a hidden test set."""
    # Masks that pair with nothing are misnamed, not absent: their images stay, to be reported.
    annotated = {entry.split for entry in entries if entry.mask} | {mask.split for mask in spare}
    bare = [entry for entry in entries if entry.split not in annotated]
    notes += _left_out(root, bare, "a folder of images for which no masks were found")
    entries = [entry for entry in entries if entry.split in annotated]
    usual = {split_suffix(entry.path)[1] for entry in entries if entry.mask} | COMMON_SUFFIXES
    odd = {
        e
        for e in entries
        if not e.mask and split_suffix(e.path)[1] not in usual and e.path.is_file()
    }
    notes += _left_out(
        root, [e for e in entries if e in odd], "files of another format, with no mask"
    )
    entries = [entry for entry in entries if entry not in odd]
    mr = [entry for entry in entries if entry.benchmark == "chaos-mr"]
    if mr and any(entry.benchmark == "chaos" for entry in entries):
        notes += _left_out(root, mr, "CHAOS's MR scans, which need a site folder of their own")
        return [entry for entry in entries if entry.benchmark != "chaos-mr"]
    return entries


def _patient_folder_notes(sites: dict[str, list[Entry]]) -> list[str]:
    """A split takes a site's folders for patients only if there are many: a few may be batches."""
    shared = []
    for site_entries in sites.values():
        sizes = Counter(
            entry.folders for entry in site_entries if entry.folders[1:] and not entry.inner
        )
        if 1 < len(sizes) <= _FEW_FOLDERS:
            shared += ["/".join(folders) for folders, size in sizes.items() if size > 1]
    note = (
        f"Folders such as {examples(shared)} count as patients only if they are named so, as in "
        "patient7. If each is one patient, rename them or say so in a cases.csv."
    )
    return [note] if shared else []


def _empty_folders(root: Path, entries: list[Entry]) -> list[str]:
    used = {entry.path.parts[len(root.parts)] for entry in entries}
    empty = [folder.name for folder in children(root)[0] if folder.name not in used]
    note = f"Left out folders with no scans (archives must be unzipped first): {examples(empty)}."
    return [note] if empty else []


def _layout_name(entries: list[Entry]) -> str:
    masked = [(entry, entry.mask.name) for entry in entries if entry.mask]
    if all(entry.benchmark == "fundus" for entry, _ in masked):
        return "fundus"
    if all(not entry.role and _PROSTATE_MASK.fullmatch(name) for entry, name in masked):
        return "prostate"
    if any(entry.benchmark in ("chaos", "ircad", "lits") for entry, _ in masked):
        return "liver"
    return "folders"


def _in_class_folders(annotated: list[Entry]) -> bool:
    """Whether these are a classification set's series, which came with their structure sets."""
    if not all(entry.linked and entry.folders[1:] and not entry.role for entry in annotated):
        return False
    sizes = Counter(entry.folders[:2] for entry in annotated)
    return len({name for _, name in sizes}) > 1 and min(sizes.values()) > 1


def _paired(entries: list[Entry]) -> Pairing:
    """By the usual names, and at a site where those pair nothing, by looser ones."""
    pairing, problems = pair_masks(entries), list[str]()
    done = {image.folders[:1] for image in pairing.images if image.mask}
    rest = [entry for entry in entries if entry.folders[:1] not in done and () not in done]
    if guessed := guess_roles(rest, problems):
        pairing = pair_masks([guessed.get(entry, entry) for entry in entries])
    return replace(pairing, problems=[*pairing.problems, *problems])


def _doubtful_patient_notes(used: list[Entry]) -> list[str]:
    """In ``images/Leeds/`` or ``images/benign/``, a site or a class is where a patient belongs."""
    sizes = Counter(entry.inner[0] for entry in used if entry.inner)
    numbered = any(re.search("[0-9]", name) for name in sizes)
    if numbered and any(entry.folders for entry in used):
        return []
    note = (
        f"Each of the folders {examples([*sizes])} counts as one patient. If they are sites or "
        "classes, arrange the files as SITE/images/NAME, or list them in a cases.csv."
    )
    return [note] if 1 < len(sizes) < min(sizes.values()) else []


def _segmentation_table(root: Path, entries: list[Entry]) -> CaseTable | None:
    pairing = _paired(entries)
    if _in_class_folders([image for image in pairing.images if image.mask]):
        return None
    if pairing.problems:
        raise InputError(
            f"Images and masks in {root} do not pair one to one. Remove the spare files, or list "
            f"the pairs in a cases.csv:{bullets(pairing.problems)}"
        )
    if not any(image.mask for image in pairing.images):
        return None
    notes: list[str] = []
    spare = _by_site(root, pairing.spare_masks)
    sites = {
        site: _usable(root, site_entries, spare.get(site, []), notes)
        for site, site_entries in _by_site(
            root, [_name_by_folder(e) for e in pairing.images]
        ).items()
    }
    notes += _left_out(
        root, pairing.spare_masks, "masks that have no image"
    ) + _patient_folder_notes(sites)
    cases = [
        case
        for site, site_entries in sites.items()
        for case in _cases(site, site_entries, labelled=False)
    ]
    used = [entry for site_entries in sites.values() for entry in site_entries]
    channels = map_reduce(
        (entry for entry in used if entry.mask),
        lambda entry: entry.channel_names,
        lambda entry: str(entry.path.relative_to(root)),
    )
    names = common_channels(root, channels)
    notes += _doubtful_patient_notes(used)
    return CaseTable(root, _layout_name(used), tuple(cases), tuple(notes), names)


def _lacks_site_folders(root: Path, entries: list[Entry], classes: Sequence[str]) -> bool:
    """Whether the first folders are classes, as in train/CLASS/NAME, or by their names."""
    first, second = (
        {spelling(name) for e in entries for name in e.folders[n : n + 1]} for n in (0, 1)
    )
    known = set(map(spelling, classes))
    splits = {split_of_word(e.path.parts[len(root.parts)]) for e in entries}
    in_splits = {len(e.folders) for e in entries} == {1} and "train" in splits
    return in_splits or bool(first & known and not second & known)


def _are_patient_folders(folders: set[tuple[str, ...]]) -> bool:
    """Of (site, folder) pairs. A few that every site has, such as sub1 and sub2, are classes."""
    sites, names = map(set, zip(*folders, strict=True))
    like_classes = len(names) <= _FEW_FOLDERS and len(folders) == len(sites) * len(names)
    return all(map(_PATIENT_FOLDER.fullmatch, names)) and not like_classes


def _classification_table(
    root: Path, entries: list[Entry], classes: Sequence[str]
) -> CaseTable | None:
    if _lacks_site_folders(root, entries, classes):
        entries = [replace(e, folders=(printable(root.name), *e.folders)) for e in entries]
    inside = [entry for entry in entries if len(entry.folders) >= 2]
    if any(e.role or e.benchmark for e in entries) or len({e.folders[1] for e in inside}) < 2:
        return None
    if _are_patient_folders({entry.folders[:2] for entry in inside}):
        return None
    outside = [entry for entry in entries if len(entry.folders) < 2]
    notes = _left_out(root, outside, "images that are in no class folder")
    stems = map_reduce(inside, lambda e: e.folders[:2], lambda e: fold(e.stem), frozenset)
    (shared, *others) = set(stems.values())
    if not others and all(re.fullmatch(r"[a-z]\D+[12]?|t[12]\D*", stem) for stem in shared):
        notes.append(
            f"Every class folder holds {examples(sorted(shared), 8)}. If the folders are cases and "
            "not classes, call each one's mask label, or put its organs in a folder masks."
        )
    if masks := sorted(filter(names_masks, {name for _, name in stems})):
        notes.append(
            f"Each of {examples(masks)} is taken as a class. If they hold masks, give each its "
            "image's name, or list the pairs in a cases.csv."
        )
    sites = _by_site(root, inside)
    cases = [
        case
        for site, site_entries in sites.items()
        for case in _cases(site, site_entries, labelled=True)
    ]
    return CaseTable(root, "classes", tuple(cases), tuple(notes))


def _passed_over(root: Path, paths: list[Path]) -> list[str]:
    """Some files of each kind, so that a lone one is not lost among many."""
    kinds = map_reduce(
        paths, lambda p: split_suffix(p)[1], lambda p: printable(p.relative_to(root))
    )
    listed = "; ".join(examples(names, 5) for names in kinds.values())
    note = (
        f"Passed over what is in no known format, or has no place in the layout: {listed[:2000]}."
    )
    if kinds.keys() & {*TABLE_SUFFIXES}:
        note += " A table is used if it is called cases.csv or cases.xlsx, or is given by its path."
    return [note] if paths else []


def _table_in(root: Path) -> CaseTable | None:
    """The first table called cases. One that is no CSV may also be about something else."""
    files = sorted(children(root)[1], reverse=True)
    tables = [f for suffix in TABLE_SUFFIXES for f in files if fold(f.name) == f"cases{suffix}"]
    for path in tables:
        try:
            table = read_case_table(path)
        except NoHeaderError:
            if path.suffix.lower() == ".csv":
                raise
            continue
        rivals = [other.name for other in tables if other != path]
        notes = [f"{path.name} is used, and not {examples(rivals)}."] if rivals else []
        return replace(table, notes=(*table.notes, *notes))
    return None


class UnknownLayoutError(InputError):
    """A folder holds no image with a mask or a class."""


def unlabelled_cases(data: Path, channel_names: Sequence[str] = ()) -> CaseTable:
    """The scans that ``predict`` would find, as one site."""
    search = find_scans([data], channel_names=channel_names)
    if not search.scans:
        raise InputError("\n".join(search.problems.values()))
    site = printable(data.resolve().name)
    cases = (
        Case(site, n, path, channels=search.channels.get(path, ())) for path, n in search.scans
    )
    notes = (*search.problems.values(), *search.notes())
    return CaseTable(data, "unlabelled", tuple(cases), notes)


def _unrecognised(root: Path, entries: list[Entry], unused: list[Path]) -> InputError:
    if entries:
        paths = [entry.path.relative_to(root) for entry in entries]
        contents = f"It holds {examples(paths)}, but no image with a mask or in a class folder."
        if masks := [entry.path.relative_to(root) for entry in entries if entry.role == "mask"]:
            contents = (
                f"Its masks, such as {printable(masks[0])}, pair with no image. Give each its "
                "image's name, or list the pairs in a cases.csv."
            )
        elif {(len(entry.folders), entry.role) for entry in entries} == {(1, None)}:
            contents += " If its folders are classes, put them in one folder for their site."
    else:
        contents = "It holds no pictures or volumes (archives must be unzipped first)."
    contents = " ".join([contents, *_passed_over(root, unused)])
    return UnknownLayoutError(
        f"{root} is not in a known layout. {contents} The layouts are:\n{LAYOUTS}"
    )


def load_cases(data: str | Path, classes: Sequence[str] = ()) -> CaseTable:
    """The cases of a data set, from its folder or its table.

    With a classifier's ``classes``, a folder that holds ``CLASS/NAME`` is one site.

    Raises:
        InputError: ``data`` is missing, is in no known layout, or is ambiguous.
    """
    path, tables = Path(os.path.abspath(os.path.expanduser(data))), kept("tables")
    if (key := (path, *classes)) not in tables:
        tables[key] = _find_cases(path, classes)
    return tables[key]


def _find_cases(path: Path, classes: Sequence[str]) -> CaseTable:
    if not path.exists():
        raise InputError(
            f"{path} does not exist. Give a folder in one of these layouts:\n{LAYOUTS}"
        )
    if not path.is_dir():
        if is_volume_file(path):
            raise InputError(f"{path} is one scan. Give the data set's folder or its cases.csv.")
        return read_case_table(path)
    if table := _table_in(path):
        return table
    if description := raw_description(path):
        return read_raw_dataset(path, description)
    listed = list_scans(path)
    unused = [entry.path for entry in listed if entry.role == UNUSED]
    # `dfq-mm predict` ends a mask's name so when it writes among the images.
    entries = [e for e in listed if e.role != UNUSED and not e.stem.endswith(BESIDE_INPUT)]
    table = _segmentation_table(path, entries) or _classification_table(path, entries, classes)
    if table is None:
        raise _unrecognised(path, entries, unused)
    notes = (*table.notes, *_empty_folders(path, entries), *_passed_over(path, unused))
    if (path / "dataset.json").exists() and (path / "imagesTr").exists():
        notes += (
            f"dataset.json is not used, so {path.name} is one site with unnamed classes. To be "
            f"read as nnU-Net's, it must be valid JSON with {', '.join(REQUIRED)}.",
        )
    return replace(table, notes=notes)
