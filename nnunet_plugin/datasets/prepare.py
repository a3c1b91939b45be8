"""``dfq-mm nnunet prepare``: a raw data set whose plans never see the target site."""

import re
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from dfq_mm.data.case_facts.label_guess import guess_labels
from dfq_mm.data.cases import Case, CaseTable
from dfq_mm.data.checks import check_cases
from dfq_mm.data.discovery.nnunet_raw import raw_cases
from dfq_mm.data.errors import InputError
from dfq_mm.data.labels import LabelScheme
from dfq_mm.data.layouts import load_cases
from dfq_mm.data.names import examples, fold
from dfq_mm.data.splits import SPLIT_VERSION, Split, split_cases
from dfq_mm.data.storage.files import write_json
from nnunet_plugin.block import FORMAT_VERSION, KEY, Block, with_settings
from nnunet_plugin.datasets.existing import is_raw_dataset, read_description, read_sites
from nnunet_plugin.datasets.folds import (
    SPLITS,
    FoldCount,
    Folds,
    make_folds,
    replace_folds,
    review_folds,
)
from nnunet_plugin.datasets.groups import group_notes
from nnunet_plugin.datasets.raw_cases import CaseWriter, describe, identifiers
from nnunet_plugin.folders import Folders, new_folder, read_json

Description = dict[str, Any]


@dataclass(frozen=True)
class PrepareOptions:
    """The options of ``dfq-mm nnunet prepare``; ``settings`` holds each ``--set``."""

    dataset_id: int
    target_site: str | None = None
    settings: Sequence[str] = ()
    name: str | None = None
    folds: FoldCount = None
    split_seed: int = 0
    labels: LabelScheme | None = None
    regions: bool = False
    modality: str | None = None
    sites: Path | None = None
    site_pattern: str | None = None
    add: bool = False
    overwrite_splits: bool = False
    split_version: int | None = None


@dataclass(frozen=True)
class Prepared:
    folder: Path
    description: Description
    notes: list[str] = field(default_factory=list)

    def sites(self) -> dict[str, list[str]]:
        """The site of each case that has one, for imagesTr (``Tr``) and imagesTs (``Ts``)."""
        site_of = _parsed(self.description, self.folder).site_of
        return {
            part: list(filter(None, map(site_of, raw_cases(self.folder, self.description, part))))
            for part in ("Tr", "Ts")
        }


def prepare(data: Path | None, options: PrepareOptions, folders: Folders) -> Prepared:
    """Write a new raw data set from ``data``, or bring sites and settings to an existing one.

    ``data`` is a case table, another raw data set, or None for the existing one alone.
    """
    existing = folders.raw_dataset(options.dataset_id)
    if data is None or (existing and data.resolve() == existing.resolve()):
        if existing is None:
            raise InputError(
                f"{folders.raw} has no data set {options.dataset_id}. Give DATA to write one."
            )
        return _save(existing, *_without_target(existing, options), options, folders)
    if existing and options.add:
        return _add(load_cases(data), existing, options, folders)
    if is_raw_dataset(data):
        return _derive(data, _new_path(data, options, folders), options)

    table = load_cases(data)
    version = options.split_version or SPLIT_VERSION
    split = split_cases(table, options.target_site, seed=options.split_seed, version=version)
    block = _parsed(read_description(existing), existing) if existing else Block()
    labels = options.labels or known_labels(table, block.origin)
    origin = {
        "data_fingerprint": table.fingerprint(),
        "labels": labels.to_dict(),
        "regions": options.regions,
        "modality": options.modality,
    }
    if existing and block.origin == origin and block.target_site == split.target_site:
        return _save(existing, *_without_target(existing, options), options, folders)
    return _create(table, split, labels, origin, _new_path(table.root, options, folders), options)


def known_labels(table: CaseTable, origin: Mapping[str, Any]) -> LabelScheme:
    """The labels that this very table was read with before, if ``origin`` records that."""
    if origin.get("data_fingerprint") == table.fingerprint():
        return LabelScheme.from_dict(origin["labels"])
    return guess_labels(table)


def _new_path(data: Path, options: PrepareOptions, folders: Folders) -> Path:
    if taken := folders.with_id(options.dataset_id):
        raise InputError(
            f"{taken[0]} already has the number {options.dataset_id}, with other data, labels or "
            "target site. Choose another --dataset-id, or put new source sites in with --add."
        )
    name = options.name or re.sub(r"^Dataset\d+_", "", data.resolve().name)
    name = re.sub(r"[^A-Za-z0-9]+", "_", name).strip("_") or "Sites"
    return folders.raw / f"Dataset{options.dataset_id:03d}_{name}"


def _parsed(description: Description, folder: Path) -> Block:
    return Block.parse(description.get(KEY, {}), f"the {KEY} block of {folder / 'dataset.json'}")


def _with_cases(block: Description, names: dict[Case, str]) -> Description:
    """``block`` with the site, name and patient of further cases."""
    added = {
        "sites": {name: case.site for case, name in names.items()},
        "case_names": {name: case.name for case, name in names.items()},
        "patients": {name: case.patient for case, name in names.items()},
    }
    return {**block, **{key: {**block.get(key, {}), **new} for key, new in added.items()}}


def _checked(table: CaseTable, labels: LabelScheme, split: Split) -> list[str]:
    report = check_cases(table, labels, split, task="segmentation", min_max=False)
    report.raise_errors()
    return list(report.warnings)


def _create(
    table: CaseTable,
    split: Split,
    labels: LabelScheme,
    origin: Description,
    path: Path,
    options: PrepareOptions,
) -> Prepared:
    if options.sites or options.site_pattern:
        raise InputError(f"{table.root} names its sites. Leave out --sites and --site-pattern.")
    sources = split.train + split.val
    names = identifiers(sources + split.test)
    start = {"format_version": FORMAT_VERSION, "target_site": split.target_site, "origin": origin}
    block = _with_cases(with_settings(start, options.settings), names)
    notes = _checked(table, labels, split)
    folds = make_folds(
        {case: names[case] for case in sources}, options.folds, options.split_seed, split
    )
    description = {
        **describe(
            sources,
            split.test,
            labels,
            regions=options.regions,
            modality=options.modality,
            channel_names=table.channel_names,
        ),
        "numTraining": len(sources),
        KEY: block,
    }
    with new_folder(path) as folder:
        writer = CaseWriter(folder, description, labels)
        for part, cases in (("Tr", sources), ("Ts", split.test)):
            for case in cases:
                writer.write(case, names[case], part)
        write_json(folder / SPLITS, folds)
        write_json(folder / "dataset.json", description)
    notes += writer.notes()
    if len(split.source_sites) == 1:
        notes += group_notes(table.root, sources)
    if split.target_site is None:
        notes.append("There is no --target-site, so every site is trained on.")
    return Prepared(path, description, notes)


def _cases_of(folder: Path, description: Description, part: str) -> list[Case]:
    """Those of imagesTr or imagesTs that have a site."""
    block = _parsed(description, folder)
    return [
        Case(site, name, files.images[0], mask, patient=str(block.patients.get(name, name)))
        for name, files in sorted(raw_cases(folder, description, part).items())
        if (site := block.site_of(name))
        for mask in [files.label if files.label.is_file() else None]
    ]


def _also_at_target(cases: Sequence[Case], folder: Path, description: Description) -> set[Case]:
    """The source cases among ``cases`` whose patients are at the data set's target site too."""
    target = _parsed(description, folder).target_site
    unseen = (case for case in _cases_of(folder, description, "Ts") if case.site == target)
    table = CaseTable(folder, "nnunet", (*cases, *unseen))
    if target not in table.sites or len(table.sites) < 2:
        return set()
    return set(split_cases(table, target, val_fraction=0).left_out)


def _left_out_notes(cases: set[Case]) -> list[str]:
    listed = examples(sorted(case.name for case in cases), 8)
    return [f"Left out, since their patients are at the target site: {listed}."] if cases else []


def _with_options(folder: Path, options: PrepareOptions) -> tuple[Description, list[Case]]:
    """An existing data set's dataset.json after the options, and its training cases by site."""
    description = read_description(folder)
    training = sorted(raw_cases(folder, description))
    if not training:
        raise InputError(f"{folder} has no {description['file_ending']} images in imagesTr.")
    block = description.get(KEY, {})
    if not isinstance(block, dict):
        _parsed(description, folder)
    block = {"format_version": FORMAT_VERSION, **block}
    if options.site_pattern:
        block["site_pattern"] = options.site_pattern
    if options.sites:
        sites, patients = read_sites(options.sites, set(training))
        block["sites"] = {**block.get("sites", {}), **sites}
        block["patients"] = {**block.get("patients", {}), **patients}
    description[KEY] = with_settings(block, options.settings)
    parsed = _parsed(description, folder)
    replaces_folds = options.overwrite_splits or options.folds == "sites"
    if not (parsed.names_sites or options.target_site or options.add or replaces_folds):
        return description, []
    parsed.sites_of(training, str(folder / "dataset.json"))
    cases = _cases_of(folder, description, "Tr")
    if options.target_site:
        table = CaseTable(folder, "nnunet", (*cases, *_cases_of(folder, description, "Ts")))
        description[KEY]["target_site"] = table.find_site(options.target_site)
    return description, cases


def _without_target(folder: Path, options: PrepareOptions) -> tuple[Description, list[Case]]:
    """As ``_with_options``, for a data set that stays where it is and so must lack the target."""
    description, cases = _with_options(folder, options)
    target = description[KEY].get("target_site")
    seen = [case.name for case in cases if case.site == str(target)]
    # A data set that was written from a table has been through this when it was split.
    if not (seen or description[KEY].get("origin")):
        seen = sorted(case.name for case in _also_at_target(cases, folder, description))
    if seen:
        raise InputError(
            f"{folder} trains on {examples(seen)} of the target site {target} or of its patients, "
            "and planning would see them. Give that folder as DATA, with a new --dataset-id, to "
            "copy it without them."
        )
    return description, cases


def _check_replaceable(folds: Folds, path: Path, dataset: Path, folders: Folders) -> None:
    """Folds that share a patient are mended unasked only where that loses nothing."""
    has_trained = folders.results and any((folders.results / dataset.name).glob("*/fold_*/*.pth"))
    if has_trained or not all(fold["train"] for fold in folds):
        raise InputError(
            f"a fold of {path} trains on patients that it validates on, which flatters its score. "
            "Pass --overwrite-splits for folds by patient. A fold that has begun cannot be "
            "continued with those, so finish it first."
        )


def _save(
    folder: Path,
    description: Description,
    cases: Sequence[Case],
    options: PrepareOptions,
    folders: Folders,
) -> Prepared:
    notes: list[str] = []
    if not cases:
        files = raw_cases(folder, description).items()
        notes += group_notes(folder, [Case("", name, case.images[0]) for name, case in files])
    present = folders.copies(folder, SPLITS)
    if cases and present and not options.overwrite_splits and options.folds != "sites":
        folds, notes = review_folds(present[-1], cases)
        if folds != read_json(present[-1]):
            _check_replaceable(folds, present[-1], folder, folders)
            notes += replace_folds(present, folds)
    elif cases:
        folds = make_folds({case: case.name for case in cases}, options.folds, options.split_seed)
        notes = replace_folds(sorted({folder / SPLITS, *present}), folds)
        # nnU-Net copies the splits only when it plans, and makes its own if they are not there.
        for planned in folders.copies(folder, "dataset.json")[1:]:
            write_json(planned.with_name(SPLITS), folds)
    write_json(folder / "dataset.json", description)
    # Trainers read the copy that planning made.
    for planned in folders.copies(folder, "dataset.json")[1:]:
        write_json(planned, {**read_json(planned), KEY: description[KEY]})
    return Prepared(folder, description, notes)


def _add(table: CaseTable, folder: Path, options: PrepareOptions, folders: Folders) -> Prepared:
    description, cases = _without_target(folder, options)
    block = _parsed(description, folder)
    if "dataset" in description:
        raise InputError(
            f"{folder / 'dataset.json'} lists its files itself. Add the cases to that list, or "
            "give that folder as DATA with a new --dataset-id first."
        )
    channels = list(description["channel_names"].values())
    order, new_order = [*map(fold, channels)], [*map(fold, table.channel_names)]
    if order != new_order and set(order) == set(new_order):
        raise InputError(
            f"{table.root} has the channels {', '.join(table.channel_names)} and {folder} has "
            f"{', '.join(channels)}. List them in that order in a cases.csv."
        )
    labels = options.labels or guess_labels(table)
    known = {
        int(value)
        for name, values in description["labels"].items()
        for value in (values if isinstance(values, list) else [values])
        if name != "ignore"
    }
    if len(known) != len(labels.classes):
        raise InputError(
            f"{table.root} has {len(labels.classes)} classes and {folder} has {len(known)}. Say "
            "how the new masks map to the data set's labels with --labels."
        )
    held = {(case.site, block.case_names.get(case.name, case.name)) for case in cases}
    split = split_cases(table, None)
    new = tuple(
        case
        for case in split.train + split.val
        if (case.site, case.name) not in held and case.site != block.target_site
    )
    shared = _also_at_target((*cases, *new), folder, description)
    new = tuple(case for case in new if case not in shared)
    notes = _checked(table, labels, Split(new, (), (), split.source_sites, None)) if new else []
    notes += _left_out_notes(shared)
    taken = [*raw_cases(folder, description), *raw_cases(folder, description, "Ts")]
    names = identifiers(new, taken)
    description[KEY] = {**_with_cases(description[KEY], names), "origin": {}}
    description["numTraining"] = len(cases) + len(new)
    cases += [replace(case, name=names[case], split=None) for case in new]

    # Nothing enters the data set until every case has been read and written.
    with TemporaryDirectory(dir=folder, prefix=".") as staging:
        writer = CaseWriter(Path(staging), description, labels)
        for case in new:
            writer.write(case, names[case], "Tr")
        notes += writer.notes() + _save(folder, description, cases, options, folders).notes
        for path in Path(staging).glob("*/*"):
            path.replace(folder / path.relative_to(staging))
    notes.append(f"Added {len(new)} cases. Run nnUNetv2_plan_and_preprocess with --clean.")
    return Prepared(folder, description, notes)


def _derive(source: Path, path: Path, options: PrepareOptions) -> Prepared:
    """Copy a raw data set, with the target site's cases moved to imagesTs and labelsTs."""
    description, cases = _with_options(source, options)
    block = _parsed(description, source)
    if not cases:
        block.sites_of(raw_cases(source, description), str(source / "dataset.json"))
    shared = _also_at_target(cases, source, description)
    sources = [case for case in cases if case.site != block.target_site and case not in shared]
    if not sources:
        raise InputError(f"{source} has only the target site, so nothing is left to train on.")
    files = {**raw_cases(source, description, "Ts"), **raw_cases(source, description)}
    parts = {case.name: "Tr" for case in sources} | {
        name: "Ts"
        for name in files
        if block.target_site and block.site_of(name) == block.target_site
    }
    folds = make_folds({case: case.name for case in sources}, options.folds, options.split_seed)
    description.pop("dataset", None)
    description[KEY].pop("origin", None)
    description["numTraining"] = len(sources)
    ending = description["file_ending"]
    with new_folder(path) as folder:
        for name, part in parts.items():
            copies = {
                f"images{part}/{name}_{channel:04d}{ending}": image
                for channel, image in enumerate(files[name].images)
            }
            if part == "Tr" or files[name].label.is_file():
                copies[f"labels{part}/{name}{ending}"] = files[name].label
            for copy, original in copies.items():
                if not original.is_file():
                    raise InputError(f"{original} is missing. Restore it, or remove the case.")
                (folder / copy).parent.mkdir(exist_ok=True)
                shutil.copyfile(original, folder / copy)
                # Tiff3DIO keeps the spacing in a file beside the image.
                if (spacing := original.with_name(f"{name}.json")).is_file():
                    shutil.copyfile(spacing, (folder / copy).with_name(spacing.name))
        write_json(folder / SPLITS, folds)
        write_json(folder / "dataset.json", description)
    return Prepared(path, description, _left_out_notes(shared))
