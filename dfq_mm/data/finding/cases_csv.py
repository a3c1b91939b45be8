"""Reading a user's ``cases.csv``, however a spreadsheet saved it."""

import csv
import io
import itertools
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from charset_normalizer import from_bytes

from dfq_mm.data.cases import MAX_CASES, Case, CaseTable, split_of_word
from dfq_mm.data.errors import InputError
from dfq_mm.data.names import bullets, examples, fold, natural_key, squeeze, unique_names
from dfq_mm.data.storage.csv_text import unescape_cell
from dfq_mm.data.storage.formats import PICTURE_SUFFIXES, VOLUME_SUFFIXES, split_suffix

MAX_TABLE_BYTES = 256 * 2**20
_HEADER_WITHIN = 50
_LEGACY = "cp1252"
_ENCODINGS = ["utf_8", "utf_16", _LEGACY]
# Each column's own name, then what else people call it, in order of preference.
_COLUMNS = {
    "site": ("site", "domain", "centre", "center", "hospital", "institution"),
    "image": ("image", "img", "scan", "file", "path"),
    "mask": ("mask", "segmentation", "seg"),
    "label": ("label", "class"),
    "case": ("case",),
    "patient": ("patient", "subject"),
    "split": ("split", "subset", "partition"),
}
_ENDINGS = ("", "s", "path", "file", "filename", "filepath", "name", "id")
_NOTHING = ("", "na", "n/a", "#n/a", "nan", "none", "null", "-")
_AUTOCORRECTED = str.maketrans("‘’“”–—", "''\"\"--")

Row = dict[str, str]


def read_text(path: Path, notes: list[str] | None = None) -> str:
    """The text of a table that a user saved, within the limits on its size."""
    if path.stat().st_size > MAX_TABLE_BYTES:
        raise InputError(
            f"{path} is over {MAX_TABLE_BYTES >> 20} MiB, the limit for a case table. "
            "Remove unused columns, or list fewer cases."
        )
    raw = path.read_bytes()
    if raw.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise InputError(f'{path} is a workbook or an archive. Save the table as "CSV UTF-8".')
    # A few accented letters are too little to tell one code page from another, so only the
    # encodings that spreadsheets write by default are on offer.
    matches = from_bytes(raw, cp_isolation=_ENCODINGS, threshold=10, preemptive_behaviour=False)
    # Almost any bytes are valid Windows-1252, and valid Unicode is no accident.
    match = min(matches, key=lambda match: _LEGACY in match.could_be_from_charset, default=None)
    if match is None:
        raise InputError(f'{path} is not text in a known encoding. Save it as "CSV UTF-8".')
    text = str(match)
    if notes is not None and match.encoding == _LEGACY and not text.isascii():
        notes.append(
            f'{path.name} was read as Windows-1252. If names look wrong, save it as "CSV UTF-8".'
        )
    if max(text.count("\n"), text.count("\r")) > MAX_CASES + _HEADER_WITHIN:
        raise InputError(f"{path} has over {MAX_CASES:,} rows, the limit. List fewer cases.")
    return text


def read_records(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not blank, with the line on which it starts."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    line = 1
    for record in reader:
        cells = [unescape_cell(cell.strip().strip("\ufeff\u200b")) for cell in record]
        if any(cells):
            yield line, cells
        line = reader.line_num + 1


def _find_columns(header: list[str]) -> dict[str, int]:
    names = [squeeze(cell) for cell in header]
    columns = {}
    for column, words in _COLUMNS.items():
        spellings = (word + ending for word in words for ending in _ENDINGS)
        if name := next((spelling for spelling in spellings if spelling in names), None):
            columns[column] = names.index(name)
    return columns


def _find_header(path: Path, text: str) -> tuple[list[str], Iterator[tuple[int, list[str]]]]:
    """The header's cells and the rows below it. The separator is the one that reveals a header."""
    nearest: list[str] = []
    for delimiter in ",;\t|":
        rows = read_records(text, delimiter)
        for _, cells in itertools.islice(rows, _HEADER_WITHIN):
            columns = _find_columns(cells)
            if "site" in columns and "image" in columns:
                return cells, rows
            if len(columns) > len(_find_columns(nearest)):
                nearest = cells
    found = f" Its header is: {', '.join(nearest)[:200]}." if nearest else ""
    raise InputError(
        f"{path} has no header row with the columns site and image.{found} A case table starts "
        "like this, with label in place of mask for classification:\n"
        "  site,image,mask\n  Leeds,leeds/001.nii.gz,leeds/001_mask.nii.gz"
    )


def _read_rows(path: Path, problems: list[str], notes: list[str]) -> dict[int, Row]:
    """The rows, by the line on which each starts."""
    header, lines = _find_header(path, read_text(path, notes))
    columns = _find_columns(header)
    if "mask" not in columns and "label" not in columns:
        raise InputError(
            f"{path} needs a column mask (segmentation) or label (classification). Its header "
            f"is: {', '.join(header)[:200]}."
        )
    names = [squeeze(cell) for cell in header]
    for index in columns.values():
        if names.count(names[index]) > 1:
            problems.append(f"two columns are called {header[index]!r}: rename or remove one")
    rows = {}
    for line, cells in lines:
        if cells == header or (cells[0].startswith("#") and not any(cells[1:])):
            continue
        row = {name: cells[i] if i < len(cells) else "" for name, i in columns.items()}
        if any(cells[len(header) :]):
            problems.append(
                f"line {line} has more cells than the header: put quotes around a cell that "
                "contains the separator"
            )
        elif any("\n" in cell or "\r" in cell for cell in row.values()):
            problems.append(f'line {line} has a line break in a cell: look for an unclosed "')
        elif any("\0" in cell for cell in row.values()):
            problems.append(f'line {line} is not text: save the table as "CSV UTF-8"')
        else:
            rows[line] = row
        if _swallows_rows(cells, len(header)):
            problems.append(f'line {line} runs on into the next rows: look for an unclosed "')
    if unused := [cell for i, cell in enumerate(header) if cell and i not in columns.values()]:
        notes.append(f"Columns of {path.name} that are not used: {examples(unused, 8)}.")
    return rows


def _swallows_rows(cells: list[str], width: int) -> bool:
    """Whether a cell, such as a note that opens a quote, holds what look like further rows."""
    lines = (line for cell in cells for line in cell.splitlines()[1:])
    return any(max(map(line.count, ",;\t|")) >= width - 1 and "." in line for line in lines)


def _is_scan(cell: str) -> bool:
    return split_suffix(Path(cell))[1] in (*PICTURE_SUFFIXES, *VOLUME_SUFFIXES)


def _locate(cell: str, root: Path) -> Path:
    relative = os.path.expanduser(cell.replace("\\", "/"))
    path = os.path.join(root, relative)
    # A table typed on one system may spell accents otherwise than the file system does.
    if not path.isascii() and not os.path.exists(path):
        forms = (os.path.join(root, unicodedata.normalize(f, relative)) for f in ("NFC", "NFD"))
        path = next(filter(os.path.exists, forms), path)
    return Path(path)


def _row_problems(row: Row) -> Iterator[str]:
    if empty := [column for column in ("site", "image") if not row[column]]:
        yield f"has no {' and no '.join(empty)}: fill it in, or delete the row"
    for column in ("image", "mask"):
        if os.name != "nt" and re.match(r"[A-Za-z]:[\\/]", row.get(column, "")):
            yield f"has the Windows path {row[column]}: write it relative to the table's folder"
    split = row.get("split", "")
    if fold(split) not in _NOTHING and not split_of_word(split):
        yield f"has the split {split!r}: write train, val or test, or leave it empty"
    for column in ("case", "patient"):
        if re.fullmatch(r"[0-9][.,][0-9]+E\+[0-9]+", row.get(column, "")):
            yield (
                f"has the {column} {row[column]}, a long number that a spreadsheet has rounded: "
                "format the column as text and enter it again"
            )


def _spelling_problems(rows: dict[int, Row]) -> Iterator[str]:
    for column in ("site", "label"):
        spellings: dict[str, dict[str, int]] = defaultdict(dict)
        for line, row in rows.items():
            text = row.get(column, "")
            spellings[" ".join(fold(text).translate(_AUTOCORRECTED).split())].setdefault(text, line)
        for lines in spellings.values():
            if len(lines) > 1:
                listed = " and ".join(f"{text!r} (line {line})" for text, line in lines.items())
                yield f"one {column} is spelt {listed}: use one spelling"


def _site_cases(site: str, rows: dict[int, Row], root: Path, problems: list[str]) -> list[Case]:
    paths = [Path(row["image"].replace("\\", "/")) for row in rows.values()]
    stems = unique_names(
        [(*p.parent.parts, split_suffix(p)[0] if _is_scan(p.name) else p.name) for p in paths]
    )
    cases = []
    first_line: dict[str, int] = {}
    for (line, row), stem in zip(rows.items(), stems, strict=True):
        name = row.get("case") or stem
        if first_line.setdefault(name, line) != line:
            problems.append(
                f"lines {first_line[name]} and {line} are both case {name!r} of {site}: delete "
                "one, or give them different names in the column case"
            )
        mask = row.get("mask", "")
        cases.append(
            Case(
                site,
                name,
                _locate(row["image"], root),
                None if fold(mask) in _NOTHING else _locate(mask, root),
                row.get("label") or None,
                row.get("patient", ""),
                split_of_word(row.get("split", "")),
            )
        )
    return sorted(cases, key=lambda case: natural_key(case.name))


def read_case_table(path: Path) -> CaseTable:
    """The table in the file ``path``, whose own folder is the start of relative paths."""
    problems: list[str] = []
    notes: list[str] = []
    try:
        rows = _read_rows(path, problems, notes)
    except csv.Error as error:
        raise InputError(f'{path} is not a CSV table ({error}). Look for an unclosed ".') from error
    # MONAI and the Medical Segmentation Decathlon call a mask file the label.
    if any(_is_scan(row.get("label", "")) and "mask" not in row for row in rows.values()):
        for row in rows.values():
            row["mask"] = row.pop("label")

    by_site: dict[str, dict[int, Row]] = defaultdict(dict)
    for line, row in rows.items():
        own = [f"line {line} {problem}" for problem in _row_problems(row)]
        problems += own
        if not own:
            by_site[row["site"]][line] = row
    problems += _spelling_problems(rows)
    cases = [
        case
        for site in sorted(by_site, key=natural_key)
        for case in _site_cases(site, by_site[site], path.parent, problems)
    ]
    if problems:
        raise InputError(f"{path} cannot be used as it is:{bullets(problems)}")
    if not cases:
        raise InputError(f"{path} has a header and no cases. Add a row for each image.")
    return CaseTable(path.parent, "csv", tuple(cases), tuple(notes))
