"""splits_final.json: folds by patient, or one for each source site."""

import itertools
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

from dfq_mm.data.case_facts.patients import find_patients
from dfq_mm.data.cases import Case, CaseTable
from dfq_mm.data.errors import InputError
from dfq_mm.data.names import examples
from dfq_mm.data.splits import Fold, Split, patient_folds, split_cases
from dfq_mm.data.storage.files import write_json
from nnunet_plugin.folders import read_json

SPLITS = "splits_final.json"
Folds = list[dict[str, list[str]]]
FoldCount = int | Literal["sites"] | None
_USUAL_FOLDS = 5


def _site_folds(cases: Sequence[Case]) -> list[tuple[tuple[Case, ...], tuple[Case, ...]]]:
    """Each source site in turn is the validation part, as unseen as a target site."""
    table = CaseTable.of(replace(case, split=None) for case in cases)
    if len(table.sites) < 2:
        raise InputError(
            "--folds sites leaves out one source site in each fold, so it needs two or more. Name "
            "the sites, or give a number of folds."
        )
    original = dict(zip(table.cases, cases, strict=True))
    splits = (split_cases(table, site, val_fraction=0) for site in table.sites)
    return [
        (
            tuple(original[case] for case in split.train),
            tuple(original[case] for case in split.test),
        )
        for split in splits
    ]


def make_folds(
    names: dict[Case, str], count: FoldCount, seed: int, split: Split | None = None
) -> Folds:
    """``count`` folds of the cases, under their ``names``.

    One fold is the split that every other dfq-mm command makes: ``split``, if it is given. It is
    the default where the case table marks validation rows; otherwise that is five, or as many as
    the patients allow.
    """
    cases = tuple(names)
    marked = any(case.split == "val" for case in cases)
    parts: list[Fold] = []
    if count == "sites":
        parts = _site_folds(cases)
    elif count is None and not marked:
        parts = patient_folds(cases, _USUAL_FOLDS, seed, or_fewer=True)
    elif count is not None and count != 1:
        parts = patient_folds(cases, count, seed)
    if not parts:
        split = split or split_cases(CaseTable.of(cases), None, seed=seed)
        if not split.val:
            raise InputError("every source site has one patient, so none can be validated on.")
        parts = [(split.train, split.val)]
    return [
        {"train": sorted(names[case] for case in train), "val": sorted(names[case] for case in val)}
        for train, val in parts
    ]


def replace_folds(paths: Sequence[Path], folds: Folds) -> list[str]:
    """Write ``folds`` to each path, keeping a copy of what was there. Returns notes."""
    notes = []
    for path in paths:
        if path.is_file() and read_json(path) != folds:
            names = (path.with_suffix(f".{number}.bak") for number in itertools.count(1))
            copy = next(name for name in names if not name.exists())
            shutil.copyfile(path, copy)
            notes.append(f"The earlier splits are in {copy}. Models trained on them stay theirs.")
        write_json(path, folds)
    return notes


def review_folds(path: Path, cases: Sequence[Case]) -> tuple[Folds, list[str]]:
    """The user's own folds, none of which trains on a patient that it validates on, and notes.

    Each case is named by its nnU-Net identifier.
    """
    stored = read_json(path)
    notes = [f"Kept the folds of {path}; --overwrite-splits replaces them."]
    patients = find_patients(CaseTable.of(cases))
    by_name = {case.name: case for case in patients.table.cases}
    try:
        folds = [
            [[by_name[name] for name in fold[part] if name in by_name] for part in ("train", "val")]
            for fold in stored
        ]
    except (KeyError, TypeError) as error:
        raise InputError(
            f"{path} is not a list of folds with train and val. Correct it, or pass "
            "--overwrite-splits."
        ) from error
    sites = {case.site for case in cases}
    by_site = sorted(sorted({case.site for case in val}) for _, val in folds) == [
        [site] for site in sorted(sites)
    ]
    for number, (train, val) in enumerate(folds):
        if not by_site and (lacking := sorted(sites - {case.site for case in train})):
            notes.append(f"Its fold {number} trains on no case of {examples(lacking)}.")
        validated_on = set(map(patients.person, val))
        if leaked := [case.name for case in train if patients.person(case) in validated_on]:
            remaining = [name for name in stored[number]["train"] if name not in leaked]
            stored[number] = {**stored[number], "train": remaining}
            notes.append(f"Fold {number} leaves out {examples(leaked)}, whose patients are in val.")
    listed = {case for fold in folds for part in fold for case in part}
    if unused := [case.name for case in cases if case not in listed]:
        notes.append(f"No fold of it has {examples(unused)}, so only fold 'all' trains on them.")
    return stored, notes
