"""Choosing among one site's patients so that no class is missed."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence, Set

from more_itertools import map_reduce

from dfq_mm.data.case_facts.facts import Facts
from dfq_mm.data.case_facts.patients import Patients, Person
from dfq_mm.data.cases import FINDING_JOINT, NO_FINDING, Case
from dfq_mm.data.names import spelling
from dfq_mm.data.storage.formats import is_jpeg
from dfq_mm.data.storage.records import digest

#: Masks with more values than this have soft edges, and not so many structures.
_MOST_STRUCTURES = 128


def _present(case: Case) -> tuple[str, ...]:
    return case.findings.present if case.findings else ()


def shuffled_patients(cases: Iterable[Case], seed: int, purpose: str) -> list[str]:
    """One site's patients in a random order, of which every start is balanced by class.

    The order comes from a hash of the names, so neither the rows' order, nor the other sites,
    nor NumPy's version changes it.
    """
    patients = map_reduce(cases, lambda case: (case.site, case.patient))
    cases_with = Counter(
        name for cases in patients.values() for case in cases for name in _present(case)
    )
    strata: dict[frozenset[str], list[tuple[str, str]]] = defaultdict(list)
    for (site, patient), members in patients.items():
        shuffle_key = digest([int(seed), purpose, site, patient], 64)
        kinds = [case.label or "" for case in members]
        if members[0].findings:
            # Most combinations of findings are one patient's, so the rarest finding stands for it.
            present = {name for case in members for name in _present(case)}
            kinds = sorted(present, key=lambda name: (cases_with[name], name))[:1]
        strata[frozenset(kinds)].append((shuffle_key, patient))
    places = [
        (rank / len(stratum), shuffle_key, patient)
        for stratum in strata.values()
        for rank, (shuffle_key, patient) in enumerate(sorted(stratum), 1)
    ]
    return [patient for *_, patient in sorted(places)]


def _classes_of(case: Case, facts: Facts) -> set[str]:
    if case.findings:
        # A finding is learnt and scored only with negative cases too.
        absent = case.findings.absent or ()
        negatives = {FINDING_JOINT + name for name in absent}
        return {*case.findings.present, *negatives} or {NO_FINDING}
    if case.mask is None:
        return {case.label} if case.label else set()
    if facts.segment_names:
        return {spelling(name) for names in facts.segment_names.values() for name in names}
    return _any_foreground(facts) if is_jpeg(case.mask) else set(map(str, facts.values))


def _any_foreground(facts: Facts) -> set[str]:
    return {"anything"} if len(facts.values) > 1 else set()


def classes_held(cases: Sequence[Case], patients: Patients) -> dict[str, set[str]]:
    """By patient of one site: their cases' classes, or the structures in their masks."""

    def by_patient(classes: Callable[[Case], set[str]]) -> dict[str, set[str]]:
        return map_reduce(cases, lambda case: case.patient, classes, lambda s: set().union(*s))

    held = by_patient(lambda case: _classes_of(case, patients.facts[case]))
    holders = Counter(name for names in held.values() for name in names)
    alone = sum(any(holders[name] == 1 for name in names) for names in held.values())
    # Where most patients have a value to themselves, the values are shades or serial numbers.
    if cases[0].mask and (len(holders) > _MOST_STRUCTURES or 2 * alone > len(held)):
        return by_patient(lambda case: _any_foreground(patients.facts[case]))
    return held


def classes_by_person(cases: Sequence[Case], patients: Patients) -> dict[Person, set[str]]:
    """``classes_held``, of cases from several sites."""
    held: dict[Person, set[str]] = defaultdict(set)
    for members in map_reduce(cases, lambda case: case.site).values():
        classes = classes_held(members, patients)
        for case in members:
            held[patients.person(case)] |= classes[case.patient]
    return held


def with_every_class(order: Sequence[str], held: Mapping[str, Set[str]], count: int) -> set[str]:
    """The first ``count`` of ``order``, amended so that each class is among them and the rest.

    A class that only one patient has stays with the rest.
    """
    left_over = Counter(name for patient in order for name in held[patient])
    chosen: set[str] = set()
    most = min(max(2 * count, len(order) // 3), len(order) - 1)

    def choose(candidates: Iterable[str], enough: int) -> None:
        for patient in candidates:
            if len(chosen) >= enough:
                return
            if patient not in chosen and all(left_over[name] > 1 for name in held[patient]):
                chosen.add(patient)
                left_over.subtract(held[patient])

    for name in sorted(left_over, key=lambda name: (left_over[name], name)):
        if not any(name in held[patient] for patient in chosen):
            choose((p for p in order if name in held[p]), min(len(chosen) + 1, most))
    choose(order, count)
    return chosen
