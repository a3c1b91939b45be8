"""A checkpoint's record of the images that its weights were trained or chosen on."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import product
from typing import Any

from dfq_mm.data.case_facts.facts import Facts, read_facts
from dfq_mm.data.case_facts.patients import find_patients
from dfq_mm.data.case_facts.seen import among_marks, marks_of
from dfq_mm.data.cases import Case, CaseTable
from dfq_mm.data.errors import InputError
from dfq_mm.data.layouts import load_cases
from dfq_mm.data.names import spelling
from dfq_mm.data.splits import Split
from dfq_mm.data.storage.cache import content_digest
from dfq_mm.engine.checkpoints.saved_config import DATA_RECORD, SEEN, dataset_block, sites_seen
from dfq_mm.engine.datasets.multi_site import SplitSettings

#: For each site, its number of ``cases`` and a ``digest`` of their rows and files.
DataRecord = Mapping[str, Mapping[str, Any]]


def describe_data(table: CaseTable, split: Split) -> DataRecord:
    """Of the sites that a run uses. It names no case, since checkpoints are passed on."""
    used = {case.site for case in (*split.train, *split.val, *split.test)}
    tables = {site: replace(table, cases=table.of_site(site)) for site in sorted(used)}
    return {site: {"cases": len(t.cases), "digest": t.fingerprint()} for site, t in tables.items()}


def _facts(table: CaseTable) -> dict[Case, Facts]:
    return read_facts(table.root, table.cases, masks=table.task == "segmentation")


def seen_marks(meta: Mapping[str, Any], *tables: CaseTable) -> list[str]:
    """What to save as ``meta[SEEN]`` once these weights have been trained on ``tables`` too."""
    marks = set(meta[SEEN]) if SEEN in meta else _marks_from_data(meta)
    return sorted(marks.union(*(marks_of(_facts(table)) for table in tables)))


def seen_cases(meta: Mapping[str, Any], table: CaseTable) -> list[Case]:
    """The cases that a checkpoint has seen, in any format and under any name, and all others of
    their patients."""
    patients = find_patients(table)
    seen = {*among_marks(patients.facts, seen_marks(meta))}
    if SEEN not in meta:
        seen.update(_copied_sources(meta, table))
    # Version 0.2.0 recorded the digests of the files that it fine-tuned on.
    if tuned_on := set(meta.get("dfq_mm_tuned_on", ())):
        seen.update(case for case in table.cases if content_digest(case.image) in tuned_on)
    people = {patients.person(case) for case in patients.table.cases if case in seen}
    return [case for case in patients.table.cases if patients.person(case) in people]


def site_was_seen(meta: Mapping[str, Any], table: CaseTable, site: str | None) -> bool:
    """Whether a checkpoint was trained on a site of this name, or on a patient of this one."""
    if site is None:
        return False
    if spelling(site) in map(spelling, sites_seen(meta)):
        return True
    return any(case.site == site for case in seen_cases(meta, table))


def _is_source(meta: Mapping[str, Any], source: str, table: CaseTable, site: str) -> bool:
    """Whether a site's rows and files are those that the checkpoint's run had as ``source``."""
    record, cases = meta[DATA_RECORD].get(source, {}), table.of_site(site)
    renamed = replace(table, cases=tuple(replace(case, site=source) for case in cases))
    return len(cases) == record.get("cases") and renamed.fingerprint() == record.get("digest")


def _marks_from_data(meta: Mapping[str, Any]) -> set[str]:
    """For a checkpoint with no record: those of its training data, if that is where it was."""
    with suppress(InputError, OSError):
        settings = SplitSettings.among(dataset_block(meta).get("data", {}))
        split = settings.apply(table := load_cases(settings.data_root))
        sites = set(split.source_sites) & set(sites_seen(meta))
        if DATA_RECORD in meta:
            sites = {site for site in sites if _is_source(meta, site, table, site)}
        cases = tuple(case for case in split.train + split.val if case.site in sites)
        return marks_of(_facts(replace(table, cases=cases)))
    return set()


def _copied_sources(meta: Mapping[str, Any], table: CaseTable) -> Iterator[Case]:
    """For a checkpoint with no record: the cases of each site that is a source, renamed."""
    for source, site in product(sites_seen(meta) if DATA_RECORD in meta else (), table.sites):
        if _is_source(meta, source, table, site):
            yield from table.of_site(site)
