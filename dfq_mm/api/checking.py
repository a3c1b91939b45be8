"""``dfq_mm.check``."""

import filecmp
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from dfq_mm.api.arguments import api_function
from dfq_mm.api.data_report import DataReport
from dfq_mm.api.labels import read_labels
from dfq_mm.data.cases import CaseTable
from dfq_mm.data.checks import CheckReport, check_cases, check_scans
from dfq_mm.data.discovery.inputs import find_scans
from dfq_mm.data.errors import InputError
from dfq_mm.data.labels import LabelScheme
from dfq_mm.data.layouts import UnknownLayoutError, load_cases, unlabelled_cases
from dfq_mm.data.storage.cache import cache_root
from dfq_mm.data.storage.once import reading_once
from dfq_mm.data.storage.records import digest
from dfq_mm.data.storage.shelf import Shelf
from dfq_mm.display import with_progress


@api_function
@reading_once()
def check(
    data: str | Path,
    *,
    labels: Mapping[str, Any] | str | Path | None = None,
    config: str | Path | None = None,
    checkpoint: str | Path | None = None,
    sheet: str | Path | bool = True,
) -> DataReport:
    """Describe a data set by site, and list its problems.

    Faults in the cases are returned in the report's ``errors``. Its ``raise_errors()`` raises them.

    Args:
        data: the data set's folder, or its cases.csv
        labels: what the masks' values mean, such as {"classes": ["background", "liver"],
            "label_map": {"6": 1, "other": 0}}, or a JSON file (default: from the layout and masks)
        config: take the labels from this training config
        checkpoint: compare the scans, which need no masks, with this model's training data
        sheet: a .png or .pdf file for the contact sheet. True puts it in the cache folder, and
            False draws none
    """
    if not isinstance(sheet, bool) and Path(sheet).suffix.lower() not in (".png", ".pdf"):
        raise InputError(f"--sheet {sheet} needs a file name that ends in .png or .pdf.")
    if checkpoint:
        table, report = _compare_with_model(Path(data), Path(checkpoint))
    else:
        table, report = _check_data_set(Path(data), read_labels(labels, config))
    cached = cache_root() / "sheets" / f"{digest(Path(data).absolute(), 8)}.png"
    path = (cached if sheet is True else Path(sheet)) if sheet else None
    try:
        notes = _save_sheet(path, table, report.labels, keep_earlier=path != cached) if path else []
    except OSError as error:
        path = None
        notes = [f"The contact sheet was not saved ({error}). Choose a place with --sheet."]
    return DataReport(**vars(_with_warnings(report, *notes)), table=table, sheet=path)


def _with_warnings(report: CheckReport, *warnings: str) -> CheckReport:
    return replace(report, warnings=(*report.warnings, *warnings))


def _check_data_set(data: Path, labels: LabelScheme | None) -> tuple[CaseTable, CheckReport]:
    try:
        table = load_cases(data)
    except UnknownLayoutError as error:
        if not find_scans([data]).scans:
            raise
        table = unlabelled_cases(data)
        note = f"These scans can be predicted on, but not trained on. {error}"
        return table, _with_warnings(check_scans(table, with_progress), note)
    return table, check_cases(table, labels, progress=with_progress)


def _compare_with_model(data: Path, checkpoint: Path) -> tuple[CaseTable, CheckReport]:
    from dfq_mm.inference.flags import case_flags, unchecked
    from dfq_mm.inference.models import load_model

    model = load_model(checkpoint)
    table = unlabelled_cases(data, model.channel_names)
    report = check_scans(table, with_progress)
    flags_by_case = {case: case_flags(model, case) for case in with_progress(table.cases)}
    notes = [f"{case.name}: {'; '.join(flags)}." for case, flags in flags_by_case.items() if flags]
    if notes:
        notes.append(f"{len(notes)} of {len(table.cases)} scans are unlike the training data.")
    # No masks are made here, so the checks are those of a classifier.
    if missing := unchecked(model.reference, "classification"):
        notes.append(f"This model does not record enough to check {', '.join(missing)}.")
    return table, _with_warnings(report, *notes)


def _save_sheet(
    sheet: Path, table: CaseTable, labels: LabelScheme | None, *, keep_earlier: bool
) -> list[str]:
    """Draw the contact sheet. The notes that are returned say where an earlier file went."""
    from dfq_mm.data.checks.contact_sheet import write_contact_sheet

    if not (keep_earlier and sheet.exists()):
        write_contact_sheet(sheet, table, labels)
        return []
    files = (path for case in table.cases for path in (*case.images, case.mask) if path)
    if any(path.exists() and sheet.samefile(path) for path in files):
        raise InputError(f"--sheet {sheet} is part of the data set. Choose another name.")
    shelf = Shelf(sheet.parent)
    with shelf.replacing(sheet) as temporary:
        write_contact_sheet(temporary, table, labels)
        # A folder of earlier files would be read as a site or a class.
        among_data = sheet.resolve().is_relative_to(table.root.resolve())
        if among_data and not filecmp.cmp(sheet, temporary, shallow=False):
            raise InputError(f"--sheet {sheet} exists. Remove it, or choose another name.")
    return [f"The earlier {sheet.name} is in {shelf.folder}."] if shelf.folder else []
