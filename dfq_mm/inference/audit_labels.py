"""The truth for a folder's cases, and the scores of the model's own results against it."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from dfq_mm.data.cases import Case, CaseTable
from dfq_mm.data.errors import InputError
from dfq_mm.data.labels import IGNORE, LabelScheme
from dfq_mm.data.layouts import load_cases
from dfq_mm.data.names import as_spelt_in, examples
from dfq_mm.data.scans import read_case
from dfq_mm.inference.audit_sample import kept_mask
from dfq_mm.inference.decisions import DECISIONS, Decision, findings_of, read_decisions
from dfq_mm.inference.ledger import Entry, Ledger, scan_digest
from dfq_mm.inference.tuning.corrections import saved_corrections
from dfq_mm.metrics.protocols import get_protocol, score_structures

#: A score for each structure, or why there is none.
Scored = list[float] | str
_UNLABELLED = "it has no label"
_UNCHANGED = "its mask is only accepted, or was saved unchanged, which gives no Dice"
_HOW_FOR_MASKS = (
    "Save each true mask over its prediction, or beside it as NAME.seg.nrrd. Or give the labelled "
    "scans as --data-root."
)
_HOW_FOR_CLASSES = (
    f"Accept or reject each in review.html, and move the {DECISIONS} that it saves into the "
    "folder. Or give the labelled scans as --data-root."
)


def _cases_by_digest(ledger: Ledger, table: CaseTable) -> dict[str | None, Case]:
    """A data set's cases by their scans' content. A scan that was predicted is not read again."""
    at_path = {os.path.realpath(e.input): e.input_digest for e in ledger.entries.values()}
    found = {at_path[p]: c for c in table.cases if (p := os.path.realpath(c.image)) in at_path}
    if found.keys() < set(at_path.values()):
        copies = (case for case in table.cases if os.path.realpath(case.image) not in at_path)
        found = {scan_digest(read_case(case)): case for case in copies} | found
    if found.keys().isdisjoint(at_path.values()):
        raise InputError(f"No scan in {table.root} has been predicted into {ledger.root}.")
    return found


def _refuse_other_classes(table: CaseTable, classes: Sequence[str]) -> None:
    """Labels that name the model's classes otherwise, or number them, would all count as wrong."""
    labelled = as_spelt_in(classes, table.class_names)
    unknown, unused = set(labelled) - set(classes), set(classes) - set(labelled)
    if unknown and unused:
        raise InputError(
            f"{table.root} has the labels {examples(sorted(unknown))}, which the model does not "
            f"know, and no case of {examples(sorted(unused))}. Name the classes as the model does."
        )


class Labels:
    """From the data set at ``data_root``, or else from the folder's corrections and decisions.

    A reviewer who accepts a class says that it is right. One who accepts a mask says only that it
    will do, so it is no label here, unless it is empty.
    """

    def __init__(
        self, ledger: Ledger, data_root: Path | None, log: Callable[[str], object]
    ) -> None:
        self._ledger, self._from_data_set = ledger, data_root is not None
        self.segments = bool(ledger.mask_values)
        self.how_to_label = _HOW_FOR_MASKS if self.segments else _HOW_FOR_CLASSES
        self._scheme = self._truth_scheme = LabelScheme.from_dict(ledger.labels)
        self._scored: dict[Entry, Scored] = {}
        self._decisions = {} if data_root else read_decisions(ledger, log)
        self._cases: dict[str | None, Case] = {}
        if data_root:
            table = load_cases(data_root, self._scheme.classes)
            self._cases = _cases_by_digest(ledger, table)
            # nnU-Net's raw data sets number the classes in their own way.
            if tuple((table.stated_labels or {}).get("classes", ())) == self._scheme.classes:
                self._truth_scheme = LabelScheme.from_dict(table.stated_labels or {})
            if self._scheme.multi_label:
                findings = as_spelt_in(table.class_names, self._scheme.classes)
                self._truth_scheme = replace(self._scheme, classes=findings)
            elif not self.segments:
                _refuse_other_classes(table, self._scheme.classes)
        elif self.segments:
            corrections = saved_corrections(ledger, self._decisions, log).items()
            self._cases = {key: entry.as_case(mask=mask) for key, (entry, mask) in corrections}

    def lack(self, entry: Entry) -> str | None:
        """Why a case cannot be scored, if it cannot."""
        if entry not in self._scored:
            score = self._dice if self.segments else self._correctness
            decision = self._decisions.get(entry, Decision())
            self._scored[entry] = score(entry, self._cases.get(entry.input_digest), decision)
        return scored if isinstance(scored := self._scored[entry], str) else None

    def scores(self, entry: Entry) -> list[float]:
        """Of a case with no ``lack``. NaN stands for a structure that is in neither mask."""
        assert self.lack(entry) is None
        return list(map(float, self._scored[entry]))

    def _dice(self, entry: Entry, case: Case | None, decision: Decision) -> Scored:
        ledger, mask = self._ledger, self._ledger.root / str(entry.mask)
        if case is None and decision.accepted and mask.is_file():
            case = entry.as_case(mask=mask)
        if case is None or case.mask is None:
            return _UNLABELLED
        scan = read_case(case)
        if scan_digest(scan) != entry.input_digest:
            return f"{case.image} has changed since it was predicted"
        truth = self._truth_scheme.read(case, scan)
        if (predicted := kept_mask(ledger, entry)) is None:
            if not ledger.is_as_written(mask):
                return "its predicted mask is gone. Predict into this folder again; yours is kept"
            predicted = self._scheme.read(entry.as_case(mask=mask), scan)
        is_correction = not self._from_data_set or case.mask.resolve() == mask.resolve()
        if is_correction and predicted.any() and np.array_equal(predicted, truth):
            return _UNCHANGED
        scored = score_structures(predicted, truth, self._scheme.structures, get_protocol())
        return [scores["dice"] for scores in scored.values()]

    def _correctness(self, entry: Entry, case: Case | None, decision: Decision) -> Scored:
        """With several labels a case, every finding has to be right."""
        if decision.accepted or decision.rejected:
            return [float(decision.accepted)]
        if case is None or not (case.label or case.findings):
            return _UNLABELLED
        classes = self._scheme.classes
        if not self._scheme.multi_label:
            return [float(as_spelt_in(classes, [str(case.label)]) == (entry.label,))]
        truth = self._truth_scheme.target(case)
        if unknown := [name for name, state in zip(classes, truth, strict=True) if state == IGNORE]:
            return f"its label does not say whether it has {examples(unknown)}"
        called = replace(case, findings=findings_of(str(entry.label), self._ledger))
        return [float(np.array_equal(self._scheme.target(called), truth))]
