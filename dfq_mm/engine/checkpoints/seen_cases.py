"""A checkpoint's record of the images that its weights were trained or chosen on."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from dfq_mm.data.case_facts.facts import read_facts
from dfq_mm.data.case_facts.patients import find_patients
from dfq_mm.data.case_facts.seen import among_marks, marks_of
from dfq_mm.data.cases import Case, CaseTable
from dfq_mm.data.names import spelling
from dfq_mm.data.splits import Split
from dfq_mm.engine.checkpoints.migrations import unmarked_seen_cases, unrecorded_marks
from dfq_mm.engine.checkpoints.saved_config import SEEN, sites_seen

#: For each site, its number of ``cases`` and a ``digest`` of their rows and files.
DataRecord = Mapping[str, Mapping[str, Any]]


def describe_data(table: CaseTable, split: Split) -> DataRecord:
    """Of the sites that a run uses. It names no case, since checkpoints are passed on."""
    used = {case.site for case in (*split.train, *split.val, *split.test)}
    tables = {site: replace(table, cases=table.of_site(site)) for site in sorted(used)}
    return {site: {"cases": len(t.cases), "digest": t.fingerprint()} for site, t in tables.items()}


def seen_marks(meta: Mapping[str, Any], *tables: CaseTable) -> list[str]:
    """What to save as ``meta[SEEN]`` once these weights have been trained on ``tables`` too."""
    marks = set(meta[SEEN]) if SEEN in meta else unrecorded_marks(meta)
    facts = (read_facts(t.root, t.cases, masks=t.task == "segmentation") for t in tables)
    return sorted(marks.union(*map(marks_of, facts)))


def seen_cases(meta: Mapping[str, Any], table: CaseTable) -> list[Case]:
    """The cases that a checkpoint has seen, in any format and under any name, and all others of
    their patients."""
    patients = find_patients(table)
    seen = {*among_marks(patients.facts, seen_marks(meta)), *unmarked_seen_cases(meta, table)}
    people = {patients.person(case) for case in patients.table.cases if case in seen}
    return [case for case in patients.table.cases if patients.person(case) in people]


def site_was_seen(meta: Mapping[str, Any], table: CaseTable, site: str | None) -> bool:
    """Whether a checkpoint was trained on a site of this name, or on a patient of this one."""
    if site is None:
        return False
    if spelling(site) in map(spelling, sites_seen(meta)):
        return True
    return any(case.site == site for case in seen_cases(meta, table))
