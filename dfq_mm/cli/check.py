"""``dfq-mm check``: describe a data set by site, and list its problems."""

import argparse
import filecmp
import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from rich import box
from rich.table import Table

from dfq_mm.cli.common import console, say
from dfq_mm.cli.data_options import add_data_arguments, read_labels, with_progress
from dfq_mm.data.cases import CaseTable
from dfq_mm.data.checks import CheckReport, check_cases, check_scans
from dfq_mm.data.discovery.inputs import find_scans
from dfq_mm.data.errors import InputError
from dfq_mm.data.labels.maps import list_values
from dfq_mm.data.layouts import UnknownLayoutError, load_cases, unlabelled_cases
from dfq_mm.data.storage.cache import cache_root
from dfq_mm.data.storage.records import digest
from dfq_mm.data.storage.shelf import Shelf

_MOST_SHOWN = 50


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_data_arguments(parser)
    parser.add_argument(
        "--checkpoint",
        type=Path,
        help="compare the scans, which need no masks, with this model's training data",
    )
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument(
        "--all", action="store_true", help=f"print every error, not just the first {_MOST_SHOWN}"
    )
    sheet = parser.add_mutually_exclusive_group()
    sheet.add_argument(
        "--sheet",
        type=Path,
        metavar="FILE",
        help="where to save the contact sheet, as .png or .pdf (default: in the cache folder; "
        "with --json, nowhere)",
    )
    sheet.add_argument("--no-sheet", action="store_true", help="draw no contact sheet")


def _range(low: float, high: float, *, joint: str = "–") -> str:
    texts = (str(end) if isinstance(end, int) else f"{end:.4g}" for end in (low, high))
    return joint.join(dict.fromkeys(texts))


def _extent(span: Mapping[str, Sequence[float]] | None) -> str:
    if span is None:
        return "unknown"
    axes = zip(span["min"][::-1], span["max"][::-1], strict=True)
    return " × ".join(_range(round(low, 2), round(high, 2)) for low, high in axes)


def _counts(counts: Mapping[str, int]) -> list[str]:
    return [f"{count} {name}" for name, count in counts.items()]


def _sites_table(sites: Mapping[str, Mapping[str, Any]], task: str) -> Table:
    spaced, masked = any(site["spacing"] for site in sites.values()), task == "segmentation"
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    titles = ["Site", "Cases", "Size", *["Spacing (mm)"] * spaced, "Intensity"]
    for title in (*titles, "Mask values" if masked else "Classes"):
        table.add_column(title, overflow="fold")
    for name, site in sites.items():
        patients = {"patients": site["patients"]} if site["patients"] < site["cases"] else {}
        intensity = _range(*site["intensity"], joint=" to ") if site["intensity"] else "unknown"
        cells = [
            [name],
            [str(site["cases"]), *_counts(patients | site["splits"])],
            [_extent(site["shape"])],
            *[[_extent(site["spacing"])]] * spaced,
            [
                intensity,
                *site["pixel_types"],
                *(f"{n} channels" for n in site["channels"] if n > 1),
            ],
            [list_values(site["label_values"])] if masked else _counts(site["classes"]),
        ]
        table.add_row(*map("\n".join, cells))
    return table


def _print_report(table: CaseTable, report: CheckReport, sheet: Path | None, most: int) -> None:
    say(f"{table.root} (layout: {table.layout}; cases: {len(table.cases):,})")
    if report.sites:
        console().print(_sites_table(report.sites, table.task))
    if table.channel_names:
        say(f"Channels: {', '.join(table.channel_names)}")
    if report.labels and table.task == "segmentation":
        say(f"Labels: {json.dumps(report.labels.to_dict(), ensure_ascii=False)}")
    if sheet:
        say(f"Contact sheet: {sheet}")
    for warning in report.warnings:
        say(warning, heading=("warning: ", "yellow"))
    for error in report.errors[:most]:
        say(error, heading=("error: ", "bold red"))
    rest = f" The first {most} are shown; --all shows all." if len(report.errors) > most else ""
    say(f"Errors: {len(report.errors)}. Warnings: {len(report.warnings)}.{rest}")


def _sheet_path(args: argparse.Namespace, table: CaseTable) -> Path | None:
    if args.sheet is None:
        key = digest(args.data.absolute(), 8)
        wanted = not (args.json or args.no_sheet)
        return cache_root() / "sheets" / f"{key}.png" if wanted else None
    if args.sheet.suffix.lower() not in (".png", ".pdf"):
        raise InputError(f"--sheet {args.sheet} needs a file name that ends in .png or .pdf.")
    files = (path for case in table.cases for path in (*case.images, case.mask) if path)
    if args.sheet.exists() and any(path.exists() and args.sheet.samefile(path) for path in files):
        raise InputError(f"--sheet {args.sheet} is part of the data set. Choose another name.")
    return args.sheet


def _compared(args: argparse.Namespace) -> tuple[CaseTable, CheckReport]:
    from dfq_mm.inference.comparing import compare
    from dfq_mm.inference.flags import unchecked
    from dfq_mm.inference.models import load_model

    model = load_model(args.checkpoint)
    table = unlabelled_cases(args.data, model.channel_names)
    report = check_scans(table, with_progress)
    flagged = {
        case: flags for case, flags in compare(model, with_progress(table.cases)).items() if flags
    }
    notes = [f"{case.name}: {'; '.join(flags)}." for case, flags in flagged.items()]
    if flagged:
        notes.append(f"{len(flagged)} of {len(table.cases)} scans are unlike the training data.")
    if missing := unchecked(model.reference, "classification"):
        notes.append(f"This model does not record enough to check {', '.join(missing)}.")
    return table, replace(report, warnings=(*report.warnings, *notes))


def _checked(args: argparse.Namespace) -> tuple[CaseTable, CheckReport]:
    try:
        table = load_cases(args.data)
    except UnknownLayoutError as error:
        if not find_scans([args.data]).scans:
            raise
        table = unlabelled_cases(args.data)
        report = check_scans(table, with_progress)
        note = f"These scans can be predicted on, but not trained on. {error}"
        return table, replace(report, warnings=(*report.warnings, note))
    return table, check_cases(table, read_labels(args), progress=with_progress)


def _save_sheet(sheet: Path, table: CaseTable, report: CheckReport, *, named: bool) -> list[str]:
    """A file that the user ``named`` is kept, and the notes say where."""
    from dfq_mm.data.checks.contact_sheet import write_contact_sheet

    if not (named and sheet.exists()):
        write_contact_sheet(sheet, table, report.labels)
        return []
    shelf = Shelf(sheet.parent)
    with shelf.replacing(sheet) as temporary:
        write_contact_sheet(temporary, table, report.labels)
        # A folder of earlier files would be read as a site or a class.
        among_data = sheet.resolve().is_relative_to(table.root.resolve())
        if among_data and not filecmp.cmp(sheet, temporary, shallow=False):
            raise InputError(f"--sheet {sheet} exists. Remove it, or choose another name.")
    return [f"The earlier {sheet.name} is in {shelf.folder}."] if shelf.folder else []


def _check(args: argparse.Namespace) -> tuple[CaseTable, CheckReport, Path | None]:
    table, report = _compared(args) if args.checkpoint else _checked(args)
    sheet = _sheet_path(args, table)
    try:
        notes = _save_sheet(sheet, table, report, named=bool(args.sheet)) if sheet else []
    except OSError as error:
        sheet = None
        notes = [f"The contact sheet was not saved ({error}). Choose a place with --sheet."]
    return table, replace(report, warnings=(*report.warnings, *notes)), sheet


def run(args: argparse.Namespace) -> int:
    try:
        table, report, sheet = _check(args)
    except (InputError, PermissionError) as error:
        if args.json:
            print(json.dumps(CheckReport({}, (str(error),)).to_dict(), indent=2))
        raise
    if args.json:
        about = {"layout": table.layout, "task": table.task, "channel_names": table.channel_names}
        print(json.dumps(report.to_dict() | about, indent=2))
    else:
        _print_report(table, report, sheet, len(report.errors) if args.all else _MOST_SHOWN)
    return 2 if report.errors else 0
