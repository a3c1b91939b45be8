"""Several labels a case in a user's table: a column for each finding, or a column of lists."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import lru_cache

from more_itertools import map_reduce

from dfq_mm.data.cases import FINDING_JOINT, Findings, means_no_finding
from dfq_mm.data.discovery.missing_cells import is_missing
from dfq_mm.data.names import examples, fold, spelling, squeeze

#: A column's cells, by line.
Column = Mapping[int, str]

#: The squeezed headings of a column of lists that is not called label, the preferred first.
LIST_HEADINGS = ("findinglabels", "findinglabel", "findings", "finding", "diagnosis")
_STATES: dict[str, bool | None] = {
    **dict.fromkeys(("1", "yes", "y", "true", "positive", "pos", "present"), True),
    **dict.fromkeys(("0", "no", "n", "false", "negative", "neg", "absent"), False),
    **dict.fromkeys(("-1", "u", "uncertain", "unknown", "unsure", "equivocal"), None),
}
# A heading with one of these words is about the patient, the picture or the data set.
_ORDINARY_WORD = re.compile(
    r"(?:patients?|subject|pt|is)?(?:age|sex|gender|male|female|race|ethnicity|smoker|smoking)"
    r"|sexe|sexo|geschlecht|viewposition|view|projection|laterality|portable"
    r"|id|index|idx|unnamed|number|num|count|fold|split|train|training|val|valid|validation|test"
    r"|include|included|exclude|excluded|consent|reviewed|verified|checked|visit|followup"
)
# These say so only alone: "Left" is a side, and "Left effusion" a finding.
_ORDINARY_HEADING = re.compile(
    r"(?:is|has)?(?:ap|pa|frontal|lateral|supine|erect|upright|left|right|side|position|contrast"
    r"|inpatient|outpatient|icu|quality|followup|study|series|slice|frame|batch|scanner|reader)+|mf|fm"
)
_QUOTED = re.compile(r"""'([^']*)'|"([^"]*)\"""")
_BRACKETS = re.compile(r"""[\[({]\s*(?:["'].*["'],?)?\s*[\])}]""")
_LIST_JOINT = r"\s*[;,]\s*"
#: These may also join the words of one class, as in benign/malignant, and so are not guessed at.
_DOUBTFUL_JOINTS = (r"\s*[;,/+&]\s*|\s+and\s+", r"\s+")


@lru_cache(maxsize=4096)
def _word(cell: str) -> str:
    """``1.0`` and ``1,00`` are ``1``, and whatever stands for nothing is ``unknown``."""
    if is_missing(cell):
        return "unknown"
    text = fold(cell).replace("\u2212", "-")
    with suppress(ValueError):
        # An accountant's format writes -1 as (1) or 1-.
        number = re.sub(r"^\((.+)\)$|^(.+)-$", r"-\1\2", text).replace(",", ".")
        return f"{float(number) + 0:g}"
    return text


def _is_ordinary(heading: str) -> bool:
    words = re.split(r"[\W_\d]+", fold(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", heading)))
    # Age-related macular degeneration is a finding.
    has_word = any(map(_ORDINARY_WORD.fullmatch, words)) and "related" not in words
    return has_word or not squeeze(heading) or bool(_ORDINARY_HEADING.fullmatch(squeeze(heading)))


def _is_finding(heading: str, cells: Column) -> bool:
    """Whether a column says yes or no, but for a slip or two."""
    words = Counter(map(_word, cells.values()))
    stated = sum(count for word, count in words.items() if _STATES.get(word) is not None)
    slips = [count for word, count in words.items() if word not in _STATES]
    few_slips = len(slips) < 3 and sum(slips) <= max(stated // 20, stated >= 4)
    return bool(stated) and few_slips and not _is_ordinary(heading)


def finding_columns(columns: Mapping[str, Column]) -> list[str]:
    """The headings of findings. ``No Finding`` is none, since it follows from the others."""
    return [
        heading
        for heading, cells in columns.items()
        if _is_finding(heading, cells) and not means_no_finding(heading)
    ]


def read_columns(columns: Mapping[str, Column], problems: list[str]) -> dict[int, Findings]:
    """Each line's findings, from a column for each."""
    states: dict[int, dict[bool | None, list[str]]] = {}
    for name, cells in columns.items():
        if FINDING_JOINT in name:
            problems.append(f"the finding {name!r} has a {FINDING_JOINT} in its name: rename it")
        for line, cell in cells.items():
            if (word := _word(cell)) not in _STATES:
                problems.append(
                    f"line {line} has {cell!r} under {name}: write 1 or 0, or leave it empty if it "
                    "is unknown. If that column is no finding, remove it"
                )
            states.setdefault(line, {}).setdefault(_STATES.get(word), []).append(name)
    return {
        line: Findings(tuple(sorted(names.get(True, ()))), tuple(sorted(names.get(False, ()))))
        for line, names in states.items()
    }


def _joined_by(joint: str, labels: set[str]) -> Iterator[str]:
    """The cells that join other cells' labels, or the same words in another order."""
    parts = {label: frozenset(re.split(joint, label.strip("[]"))) for label in labels}
    single = {part for words in parts.values() if len(words) == 1 for part in words}
    orders = Counter(parts.values())
    # Gleason's 3+4 and 4+3 are two classes.
    joined = (x for x in labels if len(parts[x]) > 1 and not re.fullmatch(r"\d ?\+ ?\d", x))
    return (label for label in joined if parts[label] <= single or orders[parts[label]] > 1)


def doubtful_lists(labels: set[str]) -> set[str]:
    """The cells that may be several labels or one."""
    return {label for joint in _DOUBTFUL_JOINTS for label in _joined_by(joint, labels)}


def list_joint(cells: Column) -> str | None:
    """The pattern between the findings in a cell, or None if each cell holds one class."""
    labels = {cell for cell in cells.values() if not is_missing(cell)}
    for label in labels:
        in_brackets = _BRACKETS.fullmatch(label) and len(_QUOTED.findall(label)) > 1
        if in_brackets or re.search(r"\S\s*\|\s*\S", label):
            return r"\s*\|\s*"
    return _LIST_JOINT if any(_joined_by(_LIST_JOINT, labels)) else None


def _names(cell: str, joint: str) -> list[str]:
    if _BRACKETS.fullmatch(cell):
        parts = ["".join(quoted) for quoted in _QUOTED.findall(cell)]
    else:
        parts = re.split(joint, cell.strip("[]") if joint == _LIST_JOINT else cell)
    return [name for part in parts if (name := part.strip())]


def read_lists(cells: Column, joint: str, problems: list[str]) -> dict[int, Findings]:
    """Each line's findings. Those that a cell does not list are absent, unless it is empty."""
    findings, first_line = {}, dict[str, int]()
    for line, cell in cells.items():
        if not means_no_finding(cell) and _word(cell) in ("unknown", "uncertain"):
            findings[line] = Findings((), ())
            continue
        names = _names(cell, joint)
        present = tuple(sorted({name for name in names if not means_no_finding(name)}))
        findings[line] = Findings(present, None)
        for name in present:
            first_line.setdefault(name, line)
    for alike in map_reduce(first_line, spelling).values():
        if len(alike) > 1:
            listed = " and ".join(f"{name!r} (line {first_line[name]})" for name in alike)
            problems.append(f"one finding is spelt {listed}: use one spelling")
    if missing := [name for name in first_line if is_missing(name)]:
        problems.append(
            f"line {first_line[missing[0]]} lists {examples(missing)} among its findings, which "
            "stands for a missing value: remove it"
        )
    return findings
