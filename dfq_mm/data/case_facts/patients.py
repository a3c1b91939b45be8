"""Which cases are of one patient, going by ids, DICOM headers, names and pixels."""

import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import pairwise

from more_itertools import map_reduce
from scipy.cluster.hierarchy import DisjointSet

from dfq_mm.data.case_facts import patient_ids
from dfq_mm.data.case_facts.facts import Facts, read_facts
from dfq_mm.data.case_facts.lookalikes import (
    ImageHashes,
    copied_pairs,
    share_texture,
    similar_pairs,
)
from dfq_mm.data.cases import Case, CaseTable
from dfq_mm.data.names import natural_key, spelling
from dfq_mm.data.storage.formats import split_suffix
from dfq_mm.data.storage.once import kept

#: Fewer prefixes or folders than this in a site are more likely diagnoses or batches than patients.
_MANY = 5

#: An id for each case that has one.
Ids = dict[Case, str]
Pairs = list[tuple[int, int]]
#: A site and a patient of it.
Person = tuple[str, str]


@dataclass(frozen=True)
class Patients:
    """A table's cases, each with the ``patient`` that all of one person's cases at a site share.

    Attributes:
        facts: what each case's files hold.
        at_several_sites: for each (site, patient) who is also at another site, one of their pairs.
    """

    table: CaseTable
    facts: Mapping[Case, Facts] = field(default_factory=dict)
    at_several_sites: Mapping[Person, Person] = field(default_factory=dict)

    def person(self, case: Case) -> Person:
        """The same for all of one person's cases, at any site."""
        return self.at_several_sites.get((case.site, case.patient), (case.site, case.patient))


@lru_cache(maxsize=64)
def _image_pairs(images: tuple[ImageHashes, ...]) -> tuple[Pairs, Pairs]:
    """(copies, lookalikes). Remembered, since each of a run's datasets splits the table again."""
    readable = (index for index, image in enumerate(images) if image.digest)
    same = map_reduce(readable, lambda index: images[index].digest)
    copies = [pair for group in same.values() for pair in pairwise(group)]
    copies += copied_pairs([image.copy_hash for image in images])
    copies += copied_pairs([image.upright_hash for image in images])
    return copies, similar_pairs(images)


def copies_and_lookalikes(
    cases: Sequence[Case], facts: Mapping[Case, Facts]
) -> list[list[tuple[Case, Case]]]:
    """The pairs of cases that hold one image, and those that only look alike."""
    both_kinds = _image_pairs(tuple(facts[case].hashes for case in cases))
    return [[(cases[i], cases[j]) for i, j in pairs] for pairs in both_kinds]


def _real_ids(stated: Ids) -> Ids:
    """Of one site. An id that all its cases have is an anonymiser's."""
    ids = {c: spelling(text) for c, text in stated.items() if not patient_ids.is_placeholder(text)}
    return ids if len(ids) == 1 or len(set(ids.values())) > 1 else {}


def _part_of_names(cases: Sequence[Case], part: Callable[[str], str]) -> Ids:
    parts = {}
    for case in cases:
        stem = split_suffix(case.image)[0]
        # A case's name may be its file's after its class folder's, to be unique.
        first, second = (stem, case.name) if case.name.endswith(stem) else (case.name, stem)
        parts[case] = part(first) or part(second)
    return {case: spelling(text) for case, text in parts.items() if text}


def _plausible_ids(ids: Ids, least: int) -> Ids:
    """``ids``, unless they are fewer than ``least`` or look like kinds of case."""
    distinct = set(ids.values())
    of_class = map_reduce(ids, lambda case: case.label, ids.__getitem__).values()
    are_classes = all(len(set(texts)) == 1 for texts in of_class)
    few_words = len(distinct) < min(2 * _MANY, math.sqrt(len(ids))) and not _numbered(distinct)
    return {} if are_classes or few_words or len(distinct) < least else ids


def _numbered(texts: Iterable[str]) -> bool:
    return all(any(map(str.isdecimal, text)) for text in texts)


def _ids_in_names(cases: Sequence[Case]) -> Ids:
    """Of one site: the patient, where a name such as ``Case26_slice07`` leaves little doubt."""
    numbered = _part_of_names(cases, patient_ids.numbered_patient)
    pieces = _part_of_names(cases, patient_ids.name_without_piece)
    if len(set(numbered.values())) == 1:
        # The number in case_2021_001 is no patient's.
        numbered = {case: text for case, text in numbered.items() if case in pieces}
    pieces = {c: text for c, text in pieces.items() if c not in numbered}
    with_number = {c: text for c, text in pieces.items() if _numbered([text])}
    return numbered | (_plausible_ids(pieces, _MANY) or _plausible_ids(with_number, 2))


def _likely_groups(cases: Sequence[Case]) -> list[Ids]:
    """Of one site: prefixes and folders that are too many, or so named, to be anything else."""
    root = CaseTable.of(cases).root
    folders = {case: os.path.abspath(case.image.parent).removeprefix(str(root)) for case in cases}
    prefixes = _part_of_names(cases, patient_ids.name_without_counter)
    named = {case: patient_ids.numbered_patient(f"{path}/") for case, path in folders.items()}
    named = {case: text for case, text in named.items() if text}
    return [
        _plausible_ids(prefixes, _MANY),
        _plausible_ids(folders, _MANY),
        _plausible_ids(named, 2),
    ]


def _site_ids(cases: Sequence[Case], facts: Mapping[Case, Facts], stated: bool) -> dict[str, Ids]:
    """Of one site, by their kind. ``stated``: whether a patient named as its case is meant so."""
    in_table = {
        case: spelling(case.patient) for case in cases if stated or case.patient != case.name
    }
    named = _ids_in_names([case for case in cases if case.patient == case.name])
    return {
        "patient": in_table | named,
        "person": _real_ids({case: case.person_id for case in cases}),
        **{
            key: _real_ids({case: facts[case].dicom_ids.get(key, "") for case in cases})
            for key in ("PatientID", "StudyInstanceUID")
        },
    }


def _site_patients(
    cases: Sequence[Case], facts: Mapping[Case, Facts], ids: Mapping[str, Ids]
) -> Ids:
    """Each case's patient, which is the first that any case of its group had."""
    unnamed = [case for case in cases if case.patient == case.name and case not in ids["patient"]]
    known = {case: spelling(case.patient) for case in cases} | ids["patient"]
    copies, lookalikes = copies_and_lookalikes(cases, facts)
    groups = DisjointSet(cases)
    for keys in (known, *ids.values(), *_likely_groups(unnamed)):
        for group in map_reduce(keys, keys.__getitem__).values():
            for pair in pairwise(group):
                groups.merge(*pair)
    for pair in copies:
        groups.merge(*pair)
    # Looking alike proves little, so a chain of lookalikes may not take over a site.
    largest = min(max(4, len(cases) // 4), len(cases) // 2)
    for first, second in lookalikes:
        if len(groups.subset(first)) + len(groups.subset(second)) <= largest:
            groups.merge(first, second)
    return {
        case: patient
        for group in groups.subsets()
        for patient in [min((case.patient for case in group), key=natural_key)]
        for case in group
    }


def _links_between_sites(
    table: CaseTable, facts: Mapping[Case, Facts], ids: Mapping[str, Mapping[str, Ids]]
) -> Iterator[tuple[Case, Case]]:
    for kind in next(iter(ids.values())):
        holder = {
            site: {text: c for c, text in by_kind[kind].items()} for site, by_kind in ids.items()
        }
        for text, a, b in patient_ids.ids_at_two_sites({s: h.keys() for s, h in holder.items()}):
            # Sites with the very same subfolders, such as 40x and 100x, sort their cases by them.
            are_folders = kind == "patient" and not table.states_patients
            are_folders &= not re.search(r"[0-9]{5}", text)
            if not (are_folders and holder[a].keys() == holder[b].keys()):
                yield holder[a][text], holder[b][text]
    copies, lookalikes = copies_and_lookalikes(table.cases, facts)
    yield from copies
    yield from (p for p in lookalikes if share_texture(*(facts[case].hashes for case in p)))


def find_patients(table: CaseTable) -> Patients:
    """Group a table's cases by person. Each file is read once, and then only when it changes.

    The groups within a site depend on that site's cases alone.
    """
    # Equal tables may differ in their patients. Keeping the table keeps its id unique.
    found = kept("patients")
    if id(table) not in found:
        found[id(table)] = table, _group_by_person(table) if table.cases else Patients(table)
    return found[id(table)][1]


def _group_by_person(table: CaseTable) -> Patients:
    facts = read_facts(table.root, table.cases, masks=table.task == "segmentation")
    ordered = sorted(table.cases, key=lambda case: (case.site, natural_key(case.name)))
    sites = map_reduce(ordered, lambda case: case.site)
    ids = {site: _site_ids(cases, facts, table.states_patients) for site, cases in sites.items()}
    grouped = {
        case: replace(case, patient=patient)
        for site, cases in sites.items()
        for case, patient in _site_patients(cases, facts, ids[site]).items()
    }
    people = DisjointSet()
    for pair in _links_between_sites(replace(table, cases=(*ordered,)), facts, ids):
        first, second = ((case.site, grouped[case].patient) for case in pair)
        if first[0] != second[0]:
            people.add(first)
            people.add(second)
            people.merge(first, second)
    return Patients(
        replace(table, cases=tuple(grouped[case] for case in table.cases)),
        facts,
        {patient: min(person) for person in people.subsets() for patient in person},
    )
