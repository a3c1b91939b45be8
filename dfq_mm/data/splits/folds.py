"""Folds of a cross-validation by patient."""

from collections import Counter
from collections.abc import Sequence

from more_itertools import map_reduce

from dfq_mm.data.case_facts.patients import Patients, Person, find_patients
from dfq_mm.data.cases import Case, CaseTable
from dfq_mm.data.errors import InputError
from dfq_mm.data.names import natural_key
from dfq_mm.data.splits.balance import classes_by_person, classes_held, shuffled_patients

Fold = tuple[tuple[Case, ...], tuple[Case, ...]]


def _ordered_people(patients: Patients, seed: int) -> tuple[list[Person], set[Person]]:
    """The people by site and then by their rarest class, and those who alone have either."""
    order, indispensable = [], set()
    sites = map_reduce(patients.table.cases, lambda case: case.site)
    for site in sorted(sites, key=natural_key):
        person = {case.patient: patients.person(case) for case in sites[site]}
        classes = classes_held(sites[site], patients)
        counts = Counter(name for names in classes.values() for name in names)
        rarest = {p: sorted((counts[name], name) for name in classes[p]) for p in person}
        shuffled = shuffled_patients(sites[site], seed, "folds")
        order += [person[patient] for patient in sorted(shuffled, key=rarest.__getitem__)]
        if len(set(person.values())) == 1:
            indispensable |= set(person.values())
    held = classes_by_person(patients.table.cases, patients)
    holders = Counter(name for names in held.values() for name in names)
    indispensable |= {who for who in held if any(holders[name] == 1 for name in held[who])}
    return list(dict.fromkeys(order)), indispensable


def _folds_of(patients: Patients, people: Sequence[Person], folds: int) -> list[Fold]:
    fold_of = {who: place % folds for place, who in enumerate(people)}
    ordered = sorted(patients.table.cases, key=lambda c: (natural_key(c.site), natural_key(c.name)))
    return [
        (
            tuple(case for case in ordered if fold_of.get(patients.person(case)) != index),
            tuple(case for case in ordered if fold_of.get(patients.person(case)) == index),
        )
        for index in range(folds)
    ]


def patient_folds(
    cases: Sequence[Case], folds: int, seed: int = 0, *, or_fewer: bool = False
) -> list[Fold]:
    """(train, val) for each fold of a cross-validation by patient, balanced by site and class.

    Patients are those of ``find_patients``. Every site and class is in every training part, so
    the only patient of one is never validated on. With ``or_fewer``, too few patients give fewer
    folds, or none.
    """
    if folds < 2:
        raise InputError(f"Cross-validation needs at least 2 folds, not {folds}.")
    patients = find_patients(CaseTable.of(cases))
    people, indispensable = _ordered_people(patients, seed)
    spare = [who for who in people if who not in indispensable]
    if len(spare) < folds and not or_fewer:
        raise InputError(
            f"{folds} folds need {folds} patients to validate on, and the source sites can spare "
            f"{len(spare)}. Ask for fewer folds, or add cases."
        )
    return _folds_of(patients, spare, min(folds, len(spare))) if len(spare) > 1 else []


def held_out_parts(cases: Sequence[Case], most: int) -> list[tuple[Case, ...]]:
    """All of ``cases``, in up to ``most`` parts by patient; none if there would be only one."""
    patients = find_patients(CaseTable.of(cases))
    people, _ = _ordered_people(patients, 0)
    count = min(most, len(people))
    return [held_out for _, held_out in _folds_of(patients, people, count)] if count > 1 else []
