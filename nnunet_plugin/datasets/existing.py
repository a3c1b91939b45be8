"""Reading a raw data set that the user already has, and the table that names its sites."""

import re
from pathlib import Path
from typing import Any

from dfq_mm.data.discovery.cases_csv import missing_problems, spelling_problems
from dfq_mm.data.discovery.missing_cells import missing_values
from dfq_mm.data.discovery.nnunet_raw import REQUIRED
from dfq_mm.data.errors import InputError
from dfq_mm.data.names import bullets, examples
from dfq_mm.data.storage.formats import scan_stem
from dfq_mm.data.storage.tables import read_sheet
from nnunet_plugin.folders import read_json


def is_raw_dataset(folder: Path) -> bool:
    path = folder / "dataset.json"
    content = read_json(path) if path.is_file() else None
    return isinstance(content, dict) and all(key in content for key in REQUIRED)


def read_description(folder: Path) -> dict[str, Any]:
    if not is_raw_dataset(folder):
        raise InputError(
            f"{folder} has no dataset.json with {', '.join(REQUIRED)}. Add one, or choose another "
            "--dataset-id."
        )
    return read_json(folder / "dataset.json")


def _case_of(cell: str, known: set[str]) -> str:
    """A table may name a case by its mask's or its image's file."""
    stem = scan_stem(Path(cell.replace("\\", "/")))
    names = (cell, stem, re.sub("_[0-9]{4}$", "", stem))
    return next((name for name in names if name in known), cell)


def read_sites(path: Path, known: set[str]) -> tuple[dict[str, str], dict[str, str]]:
    """The sites and the patients, by case, from a CSV with the columns case, site[, patient]."""
    if not path.is_file():
        raise InputError(f"--sites: {path} is not a file. Check the path.")
    spellings = {column: [column] for column in ("case", "site", "patient")}
    sheet = read_sheet(path, spellings, ("case", "site"), "Add one.")
    sites: dict[str, str] = {}
    patients = {}
    rows = {line: sheet.named(cells) for line, cells in sheet.lines.items()}
    if problems := missing_problems(rows, "site") + spelling_problems(rows):
        raise InputError(f"{path} cannot be used as it is:{bullets(problems)}")
    no_patient = {"", *missing_values(rows, "patient")}
    for line, row in rows.items():
        case, site = _case_of(row["case"], known), row["site"]
        if not case or not site:
            raise InputError(f"{path}, line {line}, lacks a case or a site. Fill it in.")
        if sites.setdefault(case, site) != site:
            raise InputError(f"{path} puts {case} at both {sites[case]} and {site}. Keep one row.")
        if row.get("patient", "") not in no_patient:
            patients[case] = row["patient"]
    if not known & set(sites):
        raise InputError(
            f"{path} names none of the data set's cases. Write them as nnU-Net does, without "
            f"channel or ending: {examples(sorted(known))}."
        )
    return sites, patients
