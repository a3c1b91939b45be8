"""Knowing an image again by its content, from a mark that names no case, patient or file."""

from collections.abc import Iterable, Mapping

from dfq_mm.data.case_facts.facts import Facts
from dfq_mm.data.case_facts.lookalikes import COPY_HASH, copied_pairs
from dfq_mm.data.case_facts.patients import find_patients
from dfq_mm.data.cases import Case, CaseTable


def marks_of(facts: Mapping[Case, Facts]) -> set[str]:
    """For each image that can be read: its digest, its copy hash and its upright hash."""
    images = (case_facts.hashes for case_facts in facts.values())
    return {f"{i.digest}:{i.copy_hash}:{i.upright_hash}" for i in images if i.digest}


def digests_among(marks: Iterable[str]) -> tuple[str, ...]:
    """Marks that know only the very same pixels again, and hold nothing of how an image looks."""
    return tuple(sorted({mark.partition(":")[0] for mark in marks}))


def _with_copies(marked: Iterable[str], others: Iterable[str]) -> set[str]:
    """The ``marked`` hashes that are well formed, and those ``others`` that are of their images."""
    known = set(filter(COPY_HASH.fullmatch, marked))
    hashes = sorted(known.union(others))
    pairs = [{hashes[i], hashes[j]} for i, j in copied_pairs(hashes)]
    return known.union(*(pair for pair in pairs if pair & known))


def among_marks(facts: Mapping[Case, Facts], marks: Iterable[str]) -> list[Case]:
    """The cases whose image is one of those marked, or a copy of one."""
    fields = [f"{mark}::".split(":") for mark in marks]
    images = {case: case_facts.hashes for case, case_facts in facts.items()}
    digests = {mark[0] for mark in fields if mark[0]}
    copies = _with_copies((mark[1] for mark in fields), (i.copy_hash for i in images.values()))
    turned = _with_copies((mark[2] for mark in fields), (i.upright_hash for i in images.values()))
    return [
        case
        for case, image in images.items()
        if image.digest in digests or image.copy_hash in copies or image.upright_hash in turned
    ]


def of_marked_patients(table: CaseTable, marks: Iterable[str]) -> list[Case]:
    """The cases that are ``among_marks``, and all others of their patients."""
    patients = find_patients(table)
    people = set(map(patients.person, among_marks(patients.facts, marks)))
    return [case for case in patients.table.cases if patients.person(case) in people]
