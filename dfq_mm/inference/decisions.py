"""``decisions.csv``: which predictions a reviewer has accepted or rejected.

A row names its prediction by a digest of the scan and of the mask or class, so it can never apply
to a different result for that scan.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from dfq_mm.data.cases import FINDING_JOINT, Findings, findings_text, means_no_finding
from dfq_mm.data.errors import InputError
from dfq_mm.data.names import bullets, examples, fold, spelling, squeeze
from dfq_mm.data.storage.formats import WORKBOOK_SUFFIXES
from dfq_mm.data.storage.tables import NoHeaderError, read_sheet
from dfq_mm.inference.ledger import PREDICTION_ID, Entry, Ledger

DECISIONS = "decisions.csv"
ACCEPT, REJECT, UNDECIDED = "accept", "reject", "undecided"
#: What may be typed for each verdict, squeezed.
VERDICT_OF_WORD = {
    **dict.fromkeys((ACCEPT, "accepted", "a", "yes", "y", "ok", "true"), ACCEPT),
    **dict.fromkeys((REJECT, "rejected", "r", "no", "n", "false"), REJECT),
    UNDECIDED: UNDECIDED,
}
_HEADINGS = {
    "input": ["input"],
    "decision": ["decision", "decisions"],
    "label": ["label", "labels"],
    "note": ["note", "notes"],
    "prediction": ["prediction"],
}
_SAVE_AGAIN = "Save the table from review.html, and keep its columns."


@dataclass(frozen=True)
class Decision:
    """What a reviewer said of one prediction.

    Attributes:
        verdict: ``ACCEPT``, ``REJECT``, ``UNDECIDED`` where one was withdrawn, or empty.
        label: for a classifier the true class, or findings joined by ``|``, where that is known:
            the prediction if it was accepted, or what the reviewer gave in its place.
    """

    verdict: str = ""
    label: str = ""
    note: str = ""

    @property
    def accepted(self) -> bool:
        return self.verdict == ACCEPT

    @property
    def rejected(self) -> bool:
        return self.verdict == REJECT


def decision_tables(root: Path) -> list[Path]:
    """Also ``decisions (1).csv``, as a browser names a second download, and workbooks."""
    suffixes = (".csv", ".tsv", ".txt", *WORKBOOK_SUFFIXES)
    named = (path for path in root.iterdir() if fold(path.name).startswith(Path(DECISIONS).stem))
    return sorted(path for path in named if path.suffix.lower() in suffixes and path.is_file())


def read_decisions(
    ledger: Ledger, log: Callable[[str], object] = lambda line: None
) -> dict[Entry, Decision]:
    """The decisions on the predictions that a folder holds, and on those of its ``corrections``.

    Rows about any other prediction are left out, and ``log`` is told.

    Raises:
        InputError: a row cannot be understood, or two rows disagree.
    """
    entries = [*ledger.corrections, *ledger.entries.values()]
    by_id = {entry.prediction: entry for entry in entries if entry.prediction}
    decisions: dict[str, Decision] = {}
    decided_at: dict[str, str] = {}
    problems, outdated = [], []
    for place, row in _rows(ledger.root, log):
        key = row["prediction"].lower()
        try:
            decision = _decision(row, by_id.get(key), ledger)
        except InputError as error:
            problems.append(f"{place}: {error}")
            continue
        if key not in by_id:
            outdated += [row.get("input") or place] * (decision.accepted or decision.rejected)
            continue
        earlier = decisions.get(key, decision)
        if (
            earlier.verdict
            and decision.verdict
            and replace(earlier, note=decision.note) != decision
        ):
            name = by_id[key].name
            problems.append(f"{decided_at[key]} and {place} disagree about {name}. Remove one.")
        if decision.verdict:
            decided_at[key] = place
        notes = dict.fromkeys(filter(None, (earlier.note, decision.note)))
        decisions[key] = replace(decision if decision.verdict else earlier, note="\n".join(notes))
    if problems:
        raise InputError(f"The decisions in {ledger.root} cannot be used:{bullets(problems)}")
    if outdated:
        log(
            f"Not used: the decisions on {examples(outdated)}, which were about other predictions "
            f"than those now in {ledger.root}."
        )
    return {
        entry: decisions[entry.prediction] for entry in entries if entry.prediction in decisions
    }


def _rows(root: Path, log: Callable[[str], object]) -> Iterator[tuple[str, dict[str, str]]]:
    for path in decision_tables(root):
        try:
            sheet = read_sheet(path, _HEADINGS, ["decision", "prediction"], _SAVE_AGAIN)
        except NoHeaderError as error:
            if path.name == DECISIONS:
                raise
            log(f"Not used: {error}")
            continue
        for line, cells in sheet.lines.items():
            if list(map(squeeze, cells)) != list(map(squeeze, sheet.header)):
                yield f"{path.name}, line {line}", sheet.named(cells)


def _decision(row: Mapping[str, str], entry: Entry | None, ledger: Ledger) -> Decision:
    word, label, note = row["decision"], row.get("label", ""), row.get("note", "")
    verdict = VERDICT_OF_WORD.get(spelling(word), "")
    if not verdict and word.strip("-–— "):
        raise InputError(
            f"the decision is {word!r}. Write {ACCEPT} or {REJECT}, or leave it empty."
        )
    if (verdict or label) and not re.fullmatch(PREDICTION_ID, row["prediction"].lower()):
        raise InputError(f"its cell under prediction is missing or changed. {_SAVE_AGAIN}")
    if entry is None or entry.label is None or verdict == UNDECIDED:
        return Decision(verdict, note=note)
    label = _known_label(label, ledger) if label else ""
    if verdict == ACCEPT and label not in ("", entry.label):
        raise InputError(f"it accepts {entry.label}, but its label is {label}. Change either.")
    if verdict == ACCEPT or (label == entry.label and not verdict):
        return Decision(ACCEPT, entry.label, note)
    return Decision(REJECT if label else verdict, "" if label == entry.label else label, note)


def _known_label(text: str, ledger: Ledger) -> str:
    """As the model spells it."""

    def known(name: str) -> str:
        for spelt in (str, fold, spelling):
            if len(same := [c for c in ledger.classes if spelt(c) == spelt(name)]) == 1:
                return same[0]
        raise InputError(f"the label is {name!r}. Choose from: {', '.join(ledger.classes)}.")

    if not ledger.multi_label or text in ledger.classes:
        return known(text)
    names = [] if means_no_finding(text) else re.split(r"[|;]" if "|" in text else r"[,;]", text)
    present = {known(name.strip()) for name in names if name.strip()}
    return findings_text(name for name in ledger.classes if name in present)


def findings_of(label: str, ledger: Ledger) -> Findings | None:
    """A decision's ``label`` as a case's findings; None if the model picks one class."""
    if not ledger.multi_label:
        return None
    present = tuple(name for name in ledger.classes if name in label.split(FINDING_JOINT))
    return Findings(present, tuple(name for name in ledger.classes if name not in present))
