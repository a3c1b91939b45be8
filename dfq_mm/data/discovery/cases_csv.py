"""Reading a user's ``cases.csv`` or workbook, however a spreadsheet saved it."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path

from more_itertools import map_reduce

from dfq_mm.data.cases import Case, CaseTable, Findings, findings_text, split_of_word
from dfq_mm.data.discovery import finding_cells
from dfq_mm.data.discovery.missing_cells import Row, is_missing, missing_values
from dfq_mm.data.errors import InputError
from dfq_mm.data.names import bullets, examples, fold, natural_key, spelling, squeeze, unique_names
from dfq_mm.data.readers.limits import MAX_CHANNELS
from dfq_mm.data.storage.formats import DICOM_SUFFIXES, SCAN_SUFFIXES, split_suffix
from dfq_mm.data.storage.tables import SEPARATORS, Sheet, read_sheet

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
SPELLINGS: dict[str, list[str]] = {
    c: [word + end for word in words for end in _ENDINGS] for c, words in _COLUMNS.items()
}
_PERSON = ("patient", "subject", "participant", "person", "pat", "pt", "nhs", "medicalrecord")
# Numbers that tell people apart, but that no result may show.
SPELLINGS["person"] = [
    *("mrn", "pid", "participant", "person", "participantid", "personid", "patid", "ptid"),
    *(word + end for word in _PERSON for end in ("no", "nr", "num", "number", "code")),
]
_FINDING = "finding "
_EXAMPLE = (
    "A case table starts like this, with label in place of mask for classification:\n"
    "  site,image,mask\n  Leeds,leeds/001.nii.gz,leeds/001_mask.nii.gz"
)
# A column for one of several channels: image_t2, "T2 image", image2 or channel_2.
_CHANNEL = re.compile(
    r"(?:image|img|scan|channel)(?:[\W_]+|(?=[0-9]))(.+?)(?:[\W_]+(?:path|file))?"
    r"|(.+?)[\W_]+(?:image|img|scan|channel)(?:[\W_]+(?:path|file))?",
    re.IGNORECASE,
)
_PATIENT = re.compile(r"\b(?:mrn|pid|(?:pat|pt|patient|person|lesion)[\W_]*(?:id|no|num|code))")
# Pairs of start and length as on Kaggle, a polygon's corners, or COCO's counts.
_RUN_LENGTHS = re.compile(
    r"[\[( ]*[0-9.]+(?:[][(),; ]+[0-9.]+)+[]) ]*|\{.*[\"']counts[\"']\s*:.*\}"
)


def _channel_columns(sheet: Sheet, root: Path) -> dict[int, str]:
    """The name of each channel, by its column. Beside a plain image column only numbers count."""
    plain = sheet.columns.get("image")
    channels = {} if plain is None else {plain: "1"}
    for index, heading in enumerate(sheet.header):
        match = _CHANNEL.fullmatch(heading)
        if match is None or index in sheet.columns.values():
            continue
        name = fold(match[1] or match[2])
        cells = (cells[index] for cells in sheet.lines.values() if any(cells[index : index + 1]))
        holds_files = any(_is_scan(cell) or _is_dicom(cell, root) for cell in cells)
        if holds_files and (plain is None or name.isdecimal()):
            channels[index] = name
    numbered = all(name.isdecimal() for name in channels.values())
    if numbered and plain is not None and len(channels) > 1:
        channels[plain] = str(min(int(n[:9]) for i, n in channels.items() if i != plain) - 1)
    order = sorted(channels, key=lambda i: (i != plain, natural_key(channels[i] * numbered), i))
    return {index: channels[index] for index in order}


def _is_dicom(cell: str, root: Path) -> bool:
    return split_suffix(cell)[1] in DICOM_SUFFIXES or os.path.isdir(_locate(cell, root))


def _is_a_case(cells: list[str], header: list[str]) -> bool:
    return cells != header and not (cells[0].startswith("#") and not any(cells[1:]))


def _label_columns(sheet: Sheet, path: Path) -> dict[str, int]:
    """For a table with no column mask or label: a column of lists, or one for each finding."""
    lines = {line: cells for line, cells in sheet.lines.items() if _is_a_case(cells, sheet.header)}
    places = {h: i for i, h in enumerate(sheet.header) if i not in sheet.columns.values()}
    spare = {
        heading: {line: "".join(cells[i : i + 1]) for line, cells in lines.items()}
        for heading, i in places.items()
    }
    findings = finding_cells.finding_columns(spare)
    for heading in (h for name in finding_cells.LIST_HEADINGS for h in spare if squeeze(h) == name):
        # Beside columns of findings, one that lists none is likely a report's free text.
        if not findings or finding_cells.list_joint(spare[heading]):
            return {"label": places[heading]}
    if not findings:
        raise InputError(
            f"{path} needs a column mask (segmentation) or label (classification), or a column of "
            f"1 and 0 for each finding. Its header is: {', '.join(sheet.header)[:200]}."
        )
    return {_FINDING + heading: places[heading] for heading in findings}


def _read_rows(
    path: Path, problems: list[str], notes: list[str]
) -> tuple[dict[int, Row], tuple[str, ...]]:
    """The rows, by the line on which each starts, and the names of their channels.

    A row has its first channel under "image", the others under "image NAME", and the cell of each
    finding's column under "finding NAME".
    """
    sheet = read_sheet(path, SPELLINGS, ("site", "image"), _EXAMPLE, {"image": _CHANNEL})
    header, columns = sheet.header, sheet.columns
    channels = _channel_columns(sheet, path.parent)
    if sheet.lines and not 0 < len(channels) <= MAX_CHANNELS:
        raise InputError(
            f"{path} has {len(channels)} columns of image files, and needs 1 to {MAX_CHANNELS}. "
            f"Its header is: {', '.join(header)[:200]}. {_EXAMPLE}"
        )
    for place, (index, name) in enumerate(channels.items()):
        columns[f"image {name}" if place else "image"] = index
    notes += sheet.notes
    if "mask" not in columns and "label" not in columns:
        columns |= _label_columns(sheet, path)
    for column, index in columns.items():
        # The findings HER2+ and HER2- squeeze to the same.
        names = list(map(spelling if column.startswith(_FINDING) else squeeze, header))
        if names.count(names[index]) > 1:
            problems.append(f"two columns are called {header[index]!r}: rename or remove one")
    rows = {}
    for line, cells in sheet.lines.items():
        if not _is_a_case(cells, header):
            continue
        row = sheet.named(cells)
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
        spare_images = [h for h in unused if _CHANNEL.fullmatch(h) and squeeze(h)[-2:] != "id"]
        if len(channels) == 1 and spare_images:
            notes[-1] += " For several channels, name each one's column, as in image_t2,image_adc."
        ids = [heading for heading in unused if _PATIENT.search(fold(heading))]
        if ids and columns.keys().isdisjoint(("patient", "person")):
            notes[-1] += (
                f" If {ids[0]} says whose case it is, call it patient, so that no patient is "
                "both trained on and scored."
            )
    return rows, tuple(channels.values()) if len(channels) > 1 else ()


def _swallows_rows(cells: list[str], width: int) -> bool:
    """Whether a cell, such as a note that opens a quote, holds what look like further rows."""
    lines = (line for cell in cells for line in cell.splitlines()[1:])
    return any(max(map(line.count, SEPARATORS)) >= width - 1 and "." in line for line in lines)


def _is_scan(cell: str) -> bool:
    return split_suffix(Path(cell))[1] in SCAN_SUFFIXES


def _locate(cell: str, root: Path) -> Path:
    relative = os.path.expanduser(cell.replace("\\", "/"))
    path = os.path.join(root, relative)
    # A table typed on one system may spell accents otherwise than the file system does.
    if not path.isascii() and not os.path.exists(path):
        forms = (os.path.join(root, unicodedata.normalize(f, relative)) for f in ("NFC", "NFD"))
        path = next(filter(os.path.exists, forms), path)
    return Path(path)


def _image_columns(row: Row) -> list[str]:
    return ["image", *(column for column in row if column.startswith("image "))]


def _row_problems(row: Row) -> Iterator[str]:
    images = _image_columns(row)
    empty = [] if row["site"] else ["site"]
    if empty := empty + [column for column in images if is_missing(row[column])]:
        yield f"has no {' and no '.join(empty)}: fill it in, or delete the row"
    for column in (*images, "mask"):
        if os.name != "nt" and re.match(r"[A-Za-z]:[\\/]", row.get(column, "")):
            yield f"has the Windows path {row[column]}: write it relative to the table's folder"
    split = row.get("split", "")
    if not is_missing(split) and not split_of_word(split):
        yield f"has the split {split!r}: write train, val or test, or leave it empty"
    for column in ("case", "patient"):
        if re.fullmatch(r"[0-9][.,][0-9]+E\+[0-9]+", row.get(column, "")):
            yield (
                f"has the {column} {row[column]}, a long number that a spreadsheet has rounded: "
                "format the column as text and enter it again"
            )


def missing_problems(rows: dict[int, Row], column: str) -> list[str]:
    """For the column site or label: its cells that stand for a missing value."""
    return [
        f"{_lines_with(rows, column, {cell})} the {column} {cell!r}, which stands for a missing "
        f"value: fill it in or delete the row, or if it is a {column}'s name, spell that out"
        for cell in sorted(missing_values(rows, column))
    ]


def _column_problems(rows: dict[int, Row], root: Path, classifies: bool) -> Iterator[str]:
    """One problem for each kind of cell, which is usually in many rows."""
    for column in ("site", "label") if classifies else ("site",):
        yield from missing_problems(rows, column)
    labels = {row["label"] for row in rows.values() if classifies and row.get("label")}
    if joined := finding_cells.doubtful_lists({label for label in labels if not is_missing(label)}):
        yield (
            f"{_lines_with(rows, 'label', joined)} several labels in one cell, such as "
            f"{min(joined)!r}: put | between a case's findings, or if this is one class, give it "
            "a name of its own"
        )
    cells = {row.get("mask", "") for row in rows.values()}
    if runs := {c for c in cells if _RUN_LENGTHS.fullmatch(c) and not os.path.exists(root / c)}:
        yield (
            f"{_lines_with(rows, 'mask', runs)} a run-length encoded mask or a polygon, which "
            "cannot be read: save each mask as a picture, such as a PNG, and give its path"
        )


def _lines_with(rows: dict[int, Row], column: str, cells: set[str]) -> str:
    lines = [line for line, row in rows.items() if row.get(column) in cells]
    return f"line {lines[0]} has" if len(lines) == 1 else f"lines {examples(lines)} have"


def spelling_problems(
    rows: dict[int, Row], columns: tuple[str, ...] = ("site", "label")
) -> list[str]:
    """Sites and labels that are spelt in two ways. Two encodings of an accent are made one."""
    problems = []
    for column in columns:
        forms: dict[str, str] = {}
        lines: dict[str, int] = {}
        for line, row in rows.items():
            if text := row.get(column):
                row[column] = forms.setdefault(unicodedata.normalize("NFC", text), text)
                lines.setdefault(row[column], line)
        for alike in map_reduce(lines, spelling).values():
            if len(alike) > 1:
                listed = " and ".join(f"{text!r} (line {lines[text]})" for text in alike)
                problems.append(f"one {column} is spelt {listed}: use one spelling")
    return problems


def _take_findings(
    rows: dict[int, Row], problems: list[str], notes: list[str]
) -> dict[int, Findings]:
    """Each line's findings, if a case may have several. Its label becomes a caption."""
    cells = {
        column: {line: row[column] for line, row in rows.items()}
        for column in next(iter(rows.values()), ())
    }
    columns = {c.removeprefix(_FINDING): cells[c] for c in cells if c.startswith(_FINDING)}
    if columns:
        findings = finding_cells.read_columns(columns, problems)
        notes.append(
            f"These columns are taken as findings, with a blank or -1 as unknown: "
            f"{examples([*columns], 30)}. Remove any that is none."
        )
    elif joint := finding_cells.list_joint(cells.get("label", {})):
        findings = finding_cells.read_lists(cells["label"], joint, problems)
    else:
        return {}
    for line, stated in findings.items():
        caption, cell = findings_text(stated.present), rows[line].get("label", "")
        if not stated.present and cell[:1].isalpha():
            caption = cell
        elif not stated.present and len(stated.absent or ()) < len(columns):
            caption = "none known"
        rows[line]["label"] = "" if stated.is_unknown else caption
    return findings


def _site_cases(
    site: str,
    rows: dict[int, Row],
    root: Path,
    no_patient: set[str],
    findings: Mapping[int, Findings],
    problems: list[str],
) -> list[Case]:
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
        mask, patient, person = (row.get(column, "") for column in ("mask", "patient", "person"))
        cases.append(
            Case(
                site,
                name,
                _locate(row["image"], root),
                None if is_missing(mask) else _locate(mask, root),
                row.get("label") or None,
                "" if patient in no_patient else patient,
                split_of_word(row.get("split", "")),
                tuple(_locate(row[column], root) for column in _image_columns(row)[1:]),
                placeholder=patient if patient in no_patient else "",
                findings=findings.get(line),
                person_id="" if is_missing(person) else person,
            )
        )
    return sorted(cases, key=lambda case: natural_key(case.name))


def read_case_table(path: Path) -> CaseTable:
    """The table in the file ``path``, whose own folder is the start of relative paths."""
    problems: list[str] = []
    notes: list[str] = []
    rows, channel_names = _read_rows(path, problems, notes)
    # MONAI and the Medical Segmentation Decathlon call a mask file the label.
    labels = (row["label"] for row in rows.values() if "label" in row and "mask" not in row)
    if any(_is_scan(label) or split_suffix(label)[1] in DICOM_SUFFIXES for label in labels):
        for row in rows.values():
            row["mask"] = row.pop("label")

    classifies = all(is_missing(row.get("mask", "")) for row in rows.values())
    if not classifies and any(row.get("label") for row in rows.values()):
        notes.append(
            f"{path.name} has masks, so its labels are not used. To classify, remove the masks' "
            "column."
        )
    findings = _take_findings(rows, problems, notes) if classifies else {}
    problems += _column_problems(rows, path.parent, classifies and not findings)
    problems += spelling_problems(rows, ("site",) if findings else ("site", "label"))
    if no_patient := missing_values(rows, "patient"):
        notes.append(
            f"In {path.name}, {_lines_with(rows, 'patient', no_patient)} "
            f"{examples(sorted(no_patient))} in place of a patient, which counts as an empty cell."
        )
    by_site: dict[str, dict[int, Row]] = defaultdict(dict)
    for line, row in rows.items():
        row_problems = [f"line {line} {problem}" for problem in _row_problems(row)]
        problems += row_problems
        if not row_problems:
            by_site[row["site"]][line] = row
    cases = [
        case
        for site in sorted(by_site, key=natural_key)
        for case in _site_cases(site, by_site[site], path.parent, no_patient, findings, problems)
    ]
    if problems:
        raise InputError(f"{path} cannot be used as it is:{bullets(problems)}")
    if not cases:
        raise InputError(f"{path} has a header and no cases. Add a row for each image.")
    stated = any(row.get("patient") not in (None, "", *no_patient) for row in rows.values())
    return CaseTable(
        path.parent, "csv", tuple(cases), tuple(notes), channel_names, states_patients=stated
    )
