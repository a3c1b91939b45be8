"""The cells of an Excel or OpenDocument workbook as text. No formula or macro is run."""

import inspect
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from dfq_mm.data.errors import InputError

MAX_CELLS = 20_000_000
_ODS = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"
#: The row and column of a merged cell's first and last corner.
Span = tuple[tuple[int, int], tuple[int, int]]


def _text(value: object) -> str:
    """A workbook holds the id 7 as 7.0."""
    return str(int(value)) if isinstance(value, float) and value.is_integer() else str(value)


def _merged_in_open_document(path: Path, sheet: str) -> Iterator[Span]:
    """calamine finds only Excel's merged cells."""
    with zipfile.ZipFile(path) as archive:
        tables = ElementTree.fromstring(archive.read("content.xml")).iter(f"{_ODS}table")
    for table in (table for table in tables if table.get(f"{_ODS}name") == sheet):
        top = 0
        for row in table.iter(f"{_ODS}table-row"):
            left = 0
            for cell in row:
                if (height := int(cell.get(f"{_ODS}number-rows-spanned", 1))) > 1:
                    yield (top, left), (top + height - 1, left)
                left += int(cell.get(f"{_ODS}number-columns-repeated", 1))
            top += int(row.get(f"{_ODS}number-rows-repeated", 1))


def _rows(sheet: Any, merged: Iterable[Span]) -> list[list[str]]:
    rows = [[_text(value) for value in row] for row in sheet.to_python(skip_empty_area=False)]
    # A site or a patient that is merged down over several rows is that of each.
    for (top, left), (bottom, _) in merged:
        for row in rows[top + 1 : bottom + 1]:
            row[left : left + 1] = rows[top][left : left + 1]
    return rows


def read_workbook(path: Path, most_bytes: int, most_rows: int) -> dict[str, list[list[str]]]:
    """The rows of each sheet that has any, the hidden sheets last."""
    from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

    too_large = InputError(
        f"{path} is too large: a workbook may unpack to {most_bytes >> 20} MiB, and a sheet may "
        f"span {MAX_CELLS:,} cells. Remove unused sheets and columns, or list fewer cases."
    )
    try:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                if sum(part.file_size for part in archive.infolist()) > most_bytes:
                    raise too_large
        with path.open("rb") as file:
            book = CalamineWorkbook.from_filelike(file)
        sheets = {}
        for about in sorted(
            book.sheets_metadata, key=lambda s: s.visible != SheetVisibleEnum.Visible
        ):
            is_excel = path.suffix.lower() != ".ods"
            # The releases for Python 3.10 lack this option, and always load them.
            has_option = "load_merged_cells" in inspect.signature(book.get_sheet_by_name).parameters
            options = {"load_merged_cells": is_excel} if has_option else {}
            sheet = book.get_sheet_by_name(about.name, **options)
            if sheet.end is not None:
                height, width = (index + 1 for index in sheet.end)
                if height > most_rows or height * width > MAX_CELLS:
                    raise too_large
                merged = (
                    sheet.merged_cell_ranges or ()
                    if is_excel
                    else _merged_in_open_document(path, about.name)
                )
                sheets[about.name] = _rows(sheet, merged)
    except (CalamineError, zipfile.BadZipFile, ElementTree.ParseError, KeyError) as error:
        raise InputError(
            f"{path} cannot be read: it is damaged, has a password or is no workbook ({error}). "
            'Save it again, or as "CSV UTF-8".'
        ) from error
    return sheets
