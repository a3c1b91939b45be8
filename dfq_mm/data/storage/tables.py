"""Tables: our CSV, safe in a spreadsheet and read back exactly, and the user's, however saved."""

import csv
import io
import itertools
import math
import numbers
import re
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

from dfq_mm.data.errors import InputError
from dfq_mm.data.names import examples, squeeze
from dfq_mm.data.storage.files import write_text
from dfq_mm.data.storage.formats import WORKBOOK_SUFFIXES
from dfq_mm.data.storage.workbooks import read_workbook

MAX_BYTES, MAX_ROWS = 256 * 2**20, 1_000_000
SEPARATORS = ",;\t|"
_ENCODINGS = ("utf-8", "windows-1252", "latin-1")  # after any that a byte-order mark names
_TITLE_ROWS, _HEADER_WITHIN = 50, 1000
# Where the list separator is a semicolon or a tab, those start a new cell unless quoted.
_QUOTED = ";\t\r\n"
# A leading apostrophe makes a spreadsheet take the cell as text. Text that only looks escaped is
# escaped too, which keeps the rule invertible and leaves names like 's-Hertogenbosch alone.
_FORMULA = re.compile(r"'*(?:[\t\r\n]|\s*[=+\-@＝＋－＠])")


def _escaped(value: object) -> object:
    if isinstance(value, numbers.Real):
        return "" if math.isnan(value) else str(value)
    return f"'{value}" if _FORMULA.match(str(value)) else value


def _unescaped(text: str) -> str:
    return text[1:] if text.startswith("'") and _FORMULA.match(text) else text


def write_csv(path: str | Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Write a UTF-8 table atomically. ``None`` and NaN become empty cells."""
    lines: list[str] = []
    # The writer quotes each cell that holds a character of its line terminator.
    writer = csv.writer(SimpleNamespace(write=lines.append), lineterminator=_QUOTED)
    writer.writerows(map(_escaped, row) for row in (header, *rows))
    write_text(path, "".join(line.removesuffix(_QUOTED) + "\n" for line in lines))


def read_own_csv(path: str | Path) -> list[dict[str, str]]:
    """The rows of a file that :func:`write_csv` wrote, each by column name."""
    try:
        text = Path(path).read_bytes().decode("utf-8-sig")
        lines = [line for line in csv.reader(io.StringIO(text, newline="")) if line]
        header, *rows = ([_unescaped(cell) for cell in line] for line in lines)
        return [dict(zip(header, row, strict=True)) for row in rows]
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from error
    except (ValueError, csv.Error) as error:
        raise InputError(
            f"{path} is not as dfq-mm wrote it. Restore it, or run the command that made it again."
        ) from error


class NoHeaderError(InputError):
    """A table is not of the kind that was asked for."""


@dataclass(frozen=True)
class Sheet:
    """A user's table: the place of each known column, and each row by the line where it starts."""

    header: list[str]
    columns: dict[str, int]
    lines: dict[int, list[str]]
    notes: list[str]

    def named(self, cells: list[str]) -> dict[str, str]:
        """A row's cells in the known columns."""
        return {name: cells[i] if i < len(cells) else "" for name, i in self.columns.items()}


def read_sheet(
    path: Path,
    spellings: Mapping[str, Sequence[str]],
    required: Sequence[str],
    example: str,
    stand_ins: Mapping[str, re.Pattern[str]] | None = None,
) -> Sheet:
    """Read a table from its header on. The separator, or the sheet, is the one with a header.

    Args:
        spellings: for each column, the squeezed headings that stand for it, the preferred first.
        required: the columns that make a row the header.
        example: ends the message if there is no such row.
        stand_ins: other headings that will do for a required column, and are left to the caller.
    """
    nearest: tuple[int, list[str]] = (0, [])
    try:
        for rows, notes in _readings(path):
            for _, cells in itertools.islice(rows, _HEADER_WITHIN):
                places = {squeeze(cell): index for index, cell in enumerate(cells)}
                columns = {
                    column: places[heading]
                    for column, headings in spellings.items()
                    if (heading := next(filter(places.__contains__, headings), None))
                }
                others = {c for c, p in (stand_ins or {}).items() if any(map(p.fullmatch, cells))}
                if columns.keys() | others >= set(required):
                    return Sheet(cells, columns, dict(rows), notes)
                if len(columns) > nearest[0]:
                    nearest = len(columns), cells
    except csv.Error as error:
        raise InputError(
            f'{path} is not a CSV table ({error}). Look for an unclosed ", or for a run-length '
            "encoded mask, which must be saved as a picture."
        ) from error
    seen = f" Its header is: {', '.join(nearest[1])[:200]}." if nearest[0] else ""
    raise NoHeaderError(
        f"{path} has no header row with the columns {' and '.join(required)}.{seen} {example}"
    )


def _readings(path: Path) -> Iterator[tuple[Iterator[tuple[int, list[str]]], list[str]]]:
    """The rows under each separator or of each sheet, with notes on taking those."""
    if path.stat().st_size > MAX_BYTES:
        raise InputError(
            f"{path} is over {MAX_BYTES >> 20} MiB, the limit for a case table. "
            "Remove unused columns, or list fewer cases."
        )
    if path.suffix.lower() in WORKBOOK_SUFFIXES or zipfile.is_zipfile(path):
        sheets = read_workbook(path, MAX_BYTES, MAX_ROWS + _TITLE_ROWS)
        for name, rows in sheets.items():
            others = [other for other in sheets if other != name]
            note = f"The sheet {name} of {path.name} is used, and not {examples(others, 8)}."
            yield _filled(enumerate(rows, 1)), [note] if others else []
        return
    from bs4 import UnicodeDammit

    decoded = UnicodeDammit(path.read_bytes() or b"\n", user_encodings=_ENCODINGS)
    text, encoding = decoded.unicode_markup or "", str(decoded.original_encoding).title()
    if max(text.count("\n"), text.count("\r")) > MAX_ROWS + _TITLE_ROWS:
        raise InputError(f"{path} has over {MAX_ROWS:,} rows, the limit. List fewer cases.")
    note = f'{path.name} was read as {encoding}. If names look wrong, save it as "CSV UTF-8".'
    for separator in SEPARATORS:
        yield _filled(_read_rows(text, separator)), [] if encoding.startswith("Utf") else [note]


def _filled(rows: Iterable[tuple[int, list[str]]]) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not blank, with their cells trimmed."""
    for line, record in rows:
        cells = [_unescaped(cell.strip().strip("\ufeff\u200b")) for cell in record]
        if any(cells):
            yield line, cells


def _read_rows(text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    """Each row, with the line on which it starts."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    line = 1
    for record in reader:
        yield line, record
        line = reader.line_num + 1
