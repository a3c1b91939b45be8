"""CSV files that we write: safe to open in a spreadsheet, and read back exactly."""

import csv
import io
import math
import numbers
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from dfq_mm.data.errors import InputError
from dfq_mm.data.storage.files import write_text

# A leading apostrophe makes a spreadsheet take the cell as text. Text that only looks escaped is
# escaped too, which keeps the rule invertible and leaves names like 's-Hertogenbosch alone.
_FORMULA = re.compile(r"'*(?:[\t\r\n]|\s*[=+\-@＝＋－＠])")


def escape_cell(text: str) -> str:
    """``text`` in a form that no spreadsheet evaluates."""
    return f"'{text}" if _FORMULA.match(text) else text


def unescape_cell(text: str) -> str:
    """The inverse of :func:`escape_cell`."""
    return text[1:] if text.startswith("'") and _FORMULA.match(text) else text


def _cell(value: object) -> str:
    if value is None:
        return ""
    if isinstance(value, numbers.Real):
        return "" if math.isnan(value) else str(value)
    text = escape_cell(str(value))
    # Where the list separator is a semicolon or a tab, those start a new cell unless quoted.
    if re.search(r'[",;\t\r\n]', text):
        return '"' + text.replace('"', '""') + '"'
    return text


def write_csv(path: str | Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Write a UTF-8 table atomically. ``None`` and NaN become empty cells."""
    lines = (",".join(map(_cell, row)) or '""' for row in (header, *rows))
    write_text(path, "".join(f"{line}\n" for line in lines))


def read_own_csv(path: str | Path) -> list[dict[str, str]]:
    """The rows of a file that :func:`write_csv` wrote, each by column name."""
    try:
        text = Path(path).read_bytes().decode("utf-8-sig")
        lines = [line for line in csv.reader(io.StringIO(text, newline="")) if line]
        header, *rows = ([unescape_cell(cell) for cell in line] for line in lines)
        return [dict(zip(header, row, strict=True)) for row in rows]
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from error
    except (ValueError, csv.Error) as error:
        raise InputError(
            f"{path} is not as dfq-mm wrote it. Restore it, or run the command that made it again."
        ) from error
