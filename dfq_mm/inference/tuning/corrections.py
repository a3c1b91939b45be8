"""The labels in a folder of predictions: what was corrected or accepted, each with its scan."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from more_itertools import map_reduce

from dfq_mm.data.cases import Case, CaseTable
from dfq_mm.data.discovery.inputs import Names
from dfq_mm.data.discovery.manifests import RECORD
from dfq_mm.data.errors import InputError
from dfq_mm.data.labels import LabelScheme
from dfq_mm.data.layouts import UnknownLayoutError, load_cases
from dfq_mm.data.names import bullets, examples
from dfq_mm.data.scans import read_mask, read_scan
from dfq_mm.inference.decisions import (
    DECISIONS,
    Decision,
    decision_tables,
    findings_of,
    read_decisions,
)
from dfq_mm.inference.ledger import JOURNAL, Entry, Ledger, prediction_id

_LAYOUT = "predictions"
_FIND_AGAIN = "Put the scan back, or predict on it into this folder from where it is now."


def new_cases(
    root: Path, log: Callable[[str], object] = lambda line: None, classes: Sequence[str] = ()
) -> CaseTable:
    """A data set, or of a folder of predictions the cases that were corrected or accepted.

    ``classes`` are the model's, as ``load_cases`` takes them.
    """
    if (root / RECORD).is_file():
        ledger = Ledger(root)
        if ledger.corrections or any(entry.mask for entry in ledger.entries.values()):
            return corrected_cases(ledger, log)
        if not decision_tables(root):
            with suppress(UnknownLayoutError):  # A classifier's results may lie in a data set.
                return load_cases(root, classes)
        return decided_classes(ledger, log)
    return load_cases(root, classes)


def cases_to_score(
    table: CaseTable, cases: Sequence[Case], log: Callable[[str], object]
) -> list[Case]:
    """Of the cases of ``new_cases``, those whose scores would not flatter the model."""
    if table.layout != _LAYOUT:
        return list(cases)
    ledger = Ledger(table.root)
    if not any(case.mask for case in cases):
        decisions = read_decisions(ledger).items()
        if wrong := [e.name for e, said in decisions if said.rejected and not said.label]:
            log(
                f"Nothing is scored, since {examples(wrong)} were rejected with no correct class, "
                "and the rest alone would flatter the model. Choose their classes in review.html."
            )
        return [] if wrong else list(cases)
    entries = (*ledger.corrections, *ledger.entries.values())
    of_scan = map_reduce((e for e in entries if e.prediction), lambda entry: Path(entry.input))
    return [
        case
        for case in cases
        if case.mask
        and not ledger.is_as_written(case.mask)
        and not any(_is_the_prediction(ledger, e, case.mask) for e in of_scan.get(case.image, ()))
    ]


def _doubt(entry: Entry, mask: Path | str, *, beside: bool) -> str | None:
    """Why a correction cannot be paired with its entry's scan, if it cannot."""
    if beside and entry.shared_with:
        return (
            f"{mask} could be for {entry.shared_with} or for {entry.input}, whose predictions had "
            "one name. Predict on its scan into a new folder, and move it there."
        )
    if not Path(entry.input).exists():
        return f"{mask} is for {entry.input}, which is missing. {_FIND_AGAIN}"
    if entry.input_digest and entry.read_digest() != entry.input_digest:
        return f"{mask} is for another scan than the one now at {entry.input}. {_FIND_AGAIN}"
    return None


def _note_unknown_masks(ledger: Ledger, log: Callable[[str], object]) -> None:
    masks = (entry.mask for entry in ledger.entries.values() if entry.mask)
    if unknown := [mask for mask in masks if not ledger.digests.get(mask)]:
        log(
            f"Without its hidden {JOURNAL}, {ledger.root} does not show whether "
            f"{examples(unknown)} were corrected. Predict into it again with the same model, "
            "which finds and keeps the corrections."
        )


def _is_the_prediction(ledger: Ledger, entry: Entry, mask: Path) -> bool:
    """Whether a mask was only saved again. 3D Slicer names its segments, or numbers them from 1."""
    with suppress(InputError):
        scan, labels = read_scan(entry.input, entry.channels), LabelScheme.from_dict(ledger.labels)
        with suppress(InputError):
            classes = labels.read(entry.as_case(mask=mask), scan)
            stored = labels.encode(classes, picture=not scan.is_volume)
            if prediction_id(entry, stored) == entry.prediction:
                return True
        if mask.name.endswith(".seg.nrrd"):
            values = ledger.mask_values.get("volume" if scan.is_volume else "picture", [0])
            stored = np.take(values, read_mask(mask, scan), mode="clip")
            return prediction_id(entry, stored) == entry.prediction
    return False


def _accepted_masks(
    ledger: Ledger, decisions: Mapping[Entry, Decision], log: Callable[[str], object]
) -> list[tuple[Entry, Path]]:
    masks = []
    for entry in ledger.entries.values():
        if entry.mask and entry in decisions and decisions[entry].accepted:
            if ledger.is_as_written(mask := ledger.root / entry.mask):
                masks.append((entry, mask))
            elif not (ledger.edited_mask(entry) or ledger.saved_beside(entry)):
                log(f"Not used: {mask} was accepted, but is missing or was never finished.")
    return masks


def _raise_doubts(doubts: list[str | None]) -> None:
    if problems := list(filter(None, doubts)):
        raise InputError(f"Some labels cannot be paired with their scans:{bullets(problems)}")


def saved_corrections(
    ledger: Ledger, decisions: Mapping[Entry, Decision], log: Callable[[str], object]
) -> dict[str, tuple[Entry, Path]]:
    """By scan, the latest correction: beside its mask, over it, or of an earlier prediction.

    Raises:
        InputError: one that is in place has lost its scan.
    """
    latest: dict[str, tuple[Entry, Path]] = {}

    def use(entry: Entry, mask: Path) -> None:
        rejected = entry in decisions and decisions[entry].rejected
        if rejected and _is_the_prediction(ledger, entry, mask):
            log(f"Not used: {mask} is still the mask that was rejected.")
        elif entry.scan not in latest or not latest[entry.scan][0].supersedes(mask):
            latest[entry.scan] = entry, mask

    for entry in ledger.corrections:
        if (mask := ledger.root / str(entry.mask)).is_file():
            if doubt := _doubt(entry, mask, beside=True):
                log(f"Not used: {doubt}")
            else:
                use(entry, mask)
    in_place = ledger.saved_in_place()
    _raise_doubts(
        [
            _doubt(e, mask, beside=mask in ledger.saved_beside(e))
            for e, mask in dict(in_place).items()
        ]
    )
    for entry, mask in in_place:
        use(entry, mask)
    return latest


def corrected_cases(ledger: Ledger, log: Callable[[str], object]) -> CaseTable:
    """Each scan with its correction, or else with its predicted mask if that was accepted.

    Raises:
        InputError: there is none, or one that is in place has lost its scan.
    """
    decisions = read_decisions(ledger, log)
    latest = saved_corrections(ledger, decisions, log)
    corrected, doubts = len(latest), []
    for entry, mask in _accepted_masks(ledger, decisions, log):
        if entry.scan not in latest:
            doubts.append(_doubt(entry, mask, beside=False))
            latest[entry.scan] = entry, mask
    _raise_doubts(doubts)
    _note_unknown_masks(ledger, log)
    if not latest:
        raise InputError(
            f"No usable mask in {ledger.root} has changed since it was predicted, or is accepted. "
            "Save a corrected one over it, or beside it as NAME.seg.nrrd. Or accept some in "
            f"review.html, and move the {DECISIONS} that it saves into this folder."
        )
    if decisions:
        accepted = len(latest) - corrected
        log(f"Corrected masks: {corrected}. Accepted, to train on but not to score: {accepted}.")
    names, pairs = Names(), sorted(latest.values(), key=lambda pair: pair[0].name)
    cases = (entry.as_case(names.claim(entry.name), mask=mask) for entry, mask in pairs)
    return CaseTable(ledger.root, _LAYOUT, tuple(cases))


def decided_classes(ledger: Ledger, log: Callable[[str], object]) -> CaseTable:
    """A classifier's cases whose result was accepted, or was rejected for another."""
    decisions = read_decisions(ledger, log)
    labels = {entry: decision.label for entry, decision in decisions.items() if decision.label}
    _raise_doubts([_doubt(entry, f"The label {labels[entry]}", beside=False) for entry in labels])
    if not labels:
        raise InputError(
            f"No prediction in {ledger.root} is accepted, or rejected with the right label. Decide "
            f"on some in review.html, and move the {DECISIONS} that it saves into this folder."
        )
    names = Names()
    cases = (
        entry.as_case(names.claim(entry.name), label=label, findings=findings_of(label, ledger))
        for entry, label in sorted(labels.items(), key=lambda pair: pair[0].name)
    )
    return CaseTable(ledger.root, _LAYOUT, tuple(cases))
