"""An nnU-Net raw data set as a case table. Its dataset.json is read as plain data."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dfq_mm.data.cases import Case, CaseTable
from dfq_mm.data.errors import InputError
from dfq_mm.data.names import examples, fold, natural_key, printable
from dfq_mm.data.readers.damage import reading
from dfq_mm.data.readers.pictures import has_drawn_alpha
from dfq_mm.data.storage.formats import PICTURE_SUFFIXES, children
from dfq_mm.data.storage.records import check_version, load_object

REQUIRED = ("channel_names", "labels", "file_ending")
_PICTURES_LOOKED_AT = 20
_NAMING_SITES = (
    'Name them in its dataset.json, as in "dfq_mm": {"site_pattern": "^([^_]+)_"} or '
    '"dfq_mm": {"sites": {"CASE": "SITE"}}; `dfq-mm nnunet prepare --site-pattern` or `--sites` '
    "writes that."
)


@dataclass(frozen=True)
class RawCase:
    images: tuple[Path, ...]
    label: Path


def raw_description(folder: Path) -> dict[str, Any] | None:
    """The folder's dataset.json, if it is nnU-Net's."""
    description = load_object(folder / "dataset.json")
    return description if all(key in description for key in REQUIRED) else None


def raw_cases(folder: Path, description: dict[str, Any], part: str = "Tr") -> dict[str, RawCase]:
    """The cases of imagesTr or imagesTs, or those that dataset.json lists instead."""
    if part == "Tr" and "dataset" in description:
        return {
            name: RawCase(
                tuple(folder / os.path.expandvars(image) for image in files["images"]),
                folder / os.path.expandvars(files["label"]),
            )
            for name, files in description["dataset"].items()
        }
    ending = description["file_ending"]
    images = defaultdict(list)
    for path in sorted(folder.glob(f"images{part}/*")):
        if match := re.fullmatch(rf"([^.].*)_\d{{4}}{re.escape(ending)}", path.name):
            images[match[1]].append(path)
    return {
        name: RawCase(tuple(paths), folder / f"labels{part}" / f"{name}{ending}")
        for name, paths in images.items()
    }


def raw_labels(description: Mapping[str, Any]) -> dict[str, Any]:
    """The settings of a label scheme. A value is named after the smallest region that has it."""
    members = {
        name: [int(value) for value in (region if isinstance(region, list) else [region])]
        for name, region in description["labels"].items()
    }
    ignored = members.pop("ignore", [])
    members = {name: region for name, region in members.items() if any(region)}
    values = sorted({0, *(value for region in members.values() for value in region)})
    by_size = sorted(members.items(), key=lambda entry: (-len(entry[1]), entry[0]))
    names = {v: name + "_only" * (len(region) > 1) for name, region in by_size for v in region}
    names[0] = "background"
    uses = Counter(names.values())
    classes = [names[v] if uses[names[v]] == 1 else f"class_{v}" for v in values]
    structures = {name: [values.index(v) for v in region if v] for name, region in members.items()}
    # `dfq-mm nnunet prepare` records the structures that plain classes cannot express.
    origin = description.get("dfq_mm", {}).get("origin", {}).get("labels") or {}
    if len(origin.get("classes", ())) == len(classes):
        classes, structures = origin["classes"], origin["structures"]
    label_map = {v: i for i, v in enumerate(values)} | dict.fromkeys(ignored, "ignore")
    plain = not ignored and values == list(range(len(values)))
    return {"classes": classes, "structures": structures, "label_map": None if plain else label_map}


def _site_of(name: str, block: Mapping[str, Any]) -> str | None:
    if name in block.get("sites", {}):
        return str(block["sites"][name])
    match = re.search(block["site_pattern"], name) if block.get("site_pattern") else None
    return match["site" if "site" in match.re.groupindex else 1] if match else None


def _cases(root: Path, description: dict[str, Any], notes: list[str]) -> list[Case]:
    block = description.get("dfq_mm", {})
    check_version(block, root / "dataset.json")
    named = bool(block.get("sites") or block.get("site_pattern"))
    if not named:
        notes.append(f"{root.name} names no sites, so it is one site. {_NAMING_SITES}")
    cases, siteless = [], []
    for part, split in (("Tr", "train"), ("Ts", "test")):
        for name, files in raw_cases(root, description, part).items():
            site = _site_of(name, block) if named else printable(root.name)
            if part == "Ts" and not (site and files.label.is_file()):
                continue
            if not site:
                siteless.append(name)
                continue
            case = Case(
                site,
                str(block.get("case_names", {}).get(name, printable(name))),
                files.images[0],
                files.label,
                patient=str(block.get("patients", {}).get(name, "")),
                # The site that was held out lies in imagesTs whole, and is a site like any other.
                split=None if site == str(block.get("target_site")) else split,
                channels=files.images[1:],
            )
            cases.append(case)
    if siteless:
        raise InputError(f"{root} gives no site for {examples(siteless)}. {_NAMING_SITES}")
    return sorted(cases, key=lambda case: (natural_key(case.site), natural_key(case.name)))


def _check_fourth_channel(name: str, cases: list[Case]) -> None:
    """nnU-Net takes a picture's alpha as a channel. For everyone else it is transparency."""
    for case in cases[:_PICTURES_LOOKED_AT]:
        with reading(case.image):
            if has_drawn_alpha(case.image):
                raise InputError(
                    f"The channel {name} cannot be read: {case.image} stores it as alpha, which is "
                    "transparency. Save each channel as a grey file, CASE_0000 to CASE_0003."
                )


def _channel_names(root: Path, description: dict[str, Any], cases: list[Case]) -> tuple[str, ...]:
    stated = description["channel_names"]
    names = tuple(str(stated[key]) for key in sorted(stated, key=natural_key))
    pictures = description["file_ending"].lower() in PICTURE_SUFFIXES
    if pictures and len(names) in (3, 4) and not any(case.channels for case in cases):
        if len(names) == 4 and fold(names[3]) not in ("a", "alpha"):
            _check_fourth_channel(names[3], cases)
        return ()  # Colour, in one file.
    if odd := [case.image.name for case in cases if 1 + len(case.channels) != len(names)]:
        raise InputError(
            f"{root / 'dataset.json'} names the channels {', '.join(names)}, but there is not one "
            f"file for each beside {examples(odd)}. Add or remove files, or correct channel_names."
        )
    return names


def read_raw_dataset(root: Path, description: dict[str, Any]) -> CaseTable:
    """The cases of imagesTr, and those of imagesTs that have a mask."""
    notes: list[str] = []
    try:
        cases = _cases(root, description, notes)
        names, labels = _channel_names(root, description, cases), raw_labels(description)
    except InputError:
        raise
    except (LookupError, TypeError, ValueError, OverflowError, AttributeError, re.error) as error:
        raise InputError(
            f"{root / 'dataset.json'} is not as nnU-Net and dfq-mm describe it ({error!r}). Check "
            "its channel_names, labels and dfq_mm block."
        ) from error
    if not cases:
        raise InputError(
            f"{root} has no imagesTr/CASE_0000{description['file_ending']}. Name the images so, "
            "or correct file_ending in its dataset.json."
        )
    used = {path for case in cases for path in (*case.images, case.mask)}
    folders = [root / name for name in ("imagesTr", "labelsTr", "imagesTs", "labelsTs")]
    files = [file for folder in folders if folder.is_dir() for file in children(folder)[1]]
    if spare := [file.relative_to(root) for file in files if file not in used]:
        notes.append(f"Left out files with no image, no mask or no site: {examples(spare)}.")
    return CaseTable(root, "nnunet", tuple(cases), tuple(notes), names, labels)
