"""What spreadsheets and scripts write in a cell that has no value."""

import re
from collections import Counter
from collections.abc import Mapping

from dfq_mm.data.names import fold

Row = dict[str, str]

# Excel's errors in any language, such as #REF!, #NAME? and #NV, and LibreOffice's Err:502.
_ERROR = re.compile(r"#[^\s#]+[!?]|#[^\W\d]/[^\W\d]|#(?![a-f]{6}$)[^\W\d]{2,}|#{3,}|err:[0-9]{3}")
_NOTHING = (
    *("", "na", "n/a", "n.a.", "n.a", "#na", "<na>", "nan", "-nan", "nat", "null", "\\n", "none"),
    *("undefined", "(blank)", "(null)", "-", "--", "\u2013", "\u2014", "?", "??", "???", "."),
)
#: These are no patient's id, but may be a class or a site.
_NO_PATIENT = ("unknown", "missing", "anonymous", "anon", "anonymized", "anonymised")


def is_missing(cell: str) -> bool:
    """Whether a cell that should hold a path or a split holds nothing."""
    return fold(cell) in _NOTHING or bool(_ERROR.fullmatch(fold(cell)))


def _is_a_name(cell: str, others: set[str], rows: list[Row], column: str) -> bool:
    """Whether the rest of a table shows that ``NA``, ``None`` or ``-`` is meant as a name.

    Args:
        others: the column's ordinary values.
        rows: those that hold ``cell``.
    """
    if cell == "-":
        return "+" in others
    if fold(cell) not in ("na", "none"):
        return False
    if all(fold(cell) in re.split(r"[\W_]+", fold(row.get("image", ""))) for row in rows):
        return True
    if fold(cell) == "none":
        return column == "label" and not all(re.fullmatch(r"[-+.,0-9]+", text) for text in others)
    code = r"[A-Z]{2,5}" if column == "site" else r"[A-Z]{2}"
    among_codes = bool(others) and all(re.fullmatch(code, text) for text in others)
    if column == "patient":
        most_in_a_site = max(Counter(row.get("site") for row in rows).values())
        return cell == "NA" and (among_codes or most_in_a_site == 1)
    return cell == "NA" and among_codes


def missing_values(rows: Mapping[int, Row], column: str) -> set[str]:
    """The cells of the column site, label or patient that are not empty, and stand for nothing."""
    values = {row.get(column, "") for row in rows.values()} - {""}
    doubtful = {
        cell
        for cell in values
        if is_missing(cell) or (column == "patient" and fold(cell) in _NO_PATIENT)
    }
    return {
        cell
        for cell in doubtful
        for holders in [[row for row in rows.values() if row.get(column) == cell]]
        if not _is_a_name(cell, values - doubtful, holders, column)
    }
