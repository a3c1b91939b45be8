"""A table with a row for each scan, to which each batch adds, and in which users write notes."""

import math
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dfq_mm.data.errors import InputError
from dfq_mm.data.names import squeeze
from dfq_mm.data.storage.tables import read_sheet, write_csv

INPUT = "input"
REVIEW_TABLE, REVIEW_PAGE, CLASS_TABLE = "review.csv", "review.html", "predictions.csv"

#: A user's column by its place and its heading, which may be empty or repeated.
_Column = tuple[int, str]


@dataclass(eq=False)
class Row:
    """``cells`` are in our columns, and ``notes`` in the user's."""

    cells: dict[str, Any]
    notes: dict[_Column, str] = field(default_factory=dict)

    def number(self, heading: str) -> float | None:
        """Our numbers have no thousands separator, so a comma is a spreadsheet's decimal mark."""
        with suppress(ValueError):
            number = float(str(self.cells.get(heading)).replace(",", "."))
            return number if math.isfinite(number) else None
        return None


def read_earlier_rows(path: Path, header: Sequence[str]) -> list[Row]:
    """The rows of a table of ours, however it was saved since; none if its header is gone."""
    try:
        sheet = read_sheet(path, {INPUT: [INPUT]}, [INPUT], "")
    except (InputError, OSError):
        return []
    width = max(map(len, (sheet.header, *sheet.lines.values())))
    others = dict(enumerate([*sheet.header, *[""] * (width - len(sheet.header))]))
    places: dict[str, int] = {}
    # Exact headings first, since those of the classes HER2+ and HER2- squeeze to the same.
    for spelt in (str, squeeze):
        for heading in (heading for heading in header if heading not in places):
            if matches := [place for place in others if spelt(others[place]) == spelt(heading)]:
                places[heading] = matches[0]
                del others[matches[0]]
    rows = []
    for line in sheet.lines.values():
        cells = dict(enumerate(line))
        notes = {column: cells.get(column[0], "") for column in others.items()}
        rows.append(Row({name: cells.get(places.get(name, -1), "") for name in header}, notes))
    return rows


def merged(
    earlier: Sequence[Row], new: Sequence[Row], now_listed_as: Mapping[str, str]
) -> list[Row]:
    """The earlier rows and then the new. A scan that is in both keeps only its notes.

    ``now_listed_as`` maps earlier ``input`` cells to the new ones of the same scans.
    """
    by_input, unreplaced = {row.cells[INPUT].strip(): row for row in new}, []
    for row in earlier:
        listed = now_listed_as.get(row.cells[INPUT], row.cells[INPUT])
        # A second row of one scan is the user's own, and stays.
        if again := by_input.pop(listed.strip(), None):
            again.notes = row.notes
        else:
            unreplaced.append(row)
    return [*unreplaced, *new]


def write_rows(
    path: Path, header: Sequence[str], rows: Sequence[Row], numeric: Collection[str]
) -> None:
    """Our columns, of which the ``numeric`` get a decimal point throughout, then the user's."""
    notes = (note for row in rows for note in row.notes.items())
    columns = sorted({column for column, text in notes if text or column[1]})

    def cell(row: Row, heading: str) -> object:
        number = row.number(heading) if heading in numeric else None
        return row.cells.get(heading) if number is None else number

    write_csv(
        path,
        [*header, *(heading for _, heading in columns)],
        ([*(cell(row, name) for name in header), *map(row.notes.get, columns)] for row in rows),
    )
