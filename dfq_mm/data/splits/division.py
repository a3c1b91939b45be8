"""Dividing each site of a table by patient."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from more_itertools import map_reduce

from dfq_mm.data.case_facts.patients import Patients, Person, find_patients
from dfq_mm.data.cases import SPLITS, Case, CaseTable
from dfq_mm.data.errors import check_choice
from dfq_mm.data.names import natural_key
from dfq_mm.data.splits.balance import (
    classes_by_person,
    classes_held,
    shuffled_patients,
    with_every_class,
)
from dfq_mm.data.storage.records import digest

#: Version 1 goes by the table's patients alone, and heeds neither rare classes nor other sites.
#: A run keeps the version that it began with.
SPLIT_VERSION = 2

Parts = tuple[list[Case], list[Case], list[Case]]


def _marked_parts(cases: Sequence[Case]) -> dict[Case, str]:
    """Each case's part. An unmarked row goes where its patient's marked rows are."""
    marked = {case.patient: case.split for case in cases if case.split}
    return {case: case.split or marked.get(case.patient, "train") for case in cases}


class Divider:
    """Divides the sites of one table."""

    def __init__(self, table: CaseTable, seed: int, version: int) -> None:
        check_choice("split_version", version, (1, SPLIT_VERSION))
        self.seed, self.first_version = seed, version == 1
        if self.first_version:
            cases = (
                replace(case, patient=case.placeholder or case.patient) for case in table.cases
            )
            self.patients = Patients(replace(table, cases=tuple(cases)))
        else:
            self.patients = find_patients(table)
        marks = map_reduce(table.cases, lambda c: (c.site, c.patient), lambda c: c.split, set)
        #: The table itself puts these cases' patients in two parts, which the check refuses.
        self.conflicting = {c for c in table.cases if len(marks[c.site, c.patient] - {None}) > 1}

    def site(self, site: str, val_fraction: float, test_fraction: float) -> Parts:
        cases = sorted(self.patients.table.of_site(site), key=lambda case: natural_key(case.name))
        parts = _marked_parts(cases)
        fitted = [c for c in cases if parts[c] != "test" and c not in self.conflicting]
        for members in map_reduce(fitted, lambda case: case.patient).values():
            mostly_val = 2 * sum(parts[case] == "val" for case in members) > len(members)
            parts |= dict.fromkeys(members, "val" if mostly_val else "train")
        train, val, test = ([case for case in cases if parts[case] == part] for part in SPLITS)
        if not test:
            train, test = self.set_aside(train, test_fraction, "test")
        if not val:
            train, val = self.set_aside(train, val_fraction, "val")
        return train, val, test

    def set_aside(
        self, cases: list[Case], fraction: float, purpose: str
    ) -> tuple[list[Case], list[Case]]:
        """(remaining, set aside) of one site: some of each, if it can spare a patient."""
        if not (fraction and cases):
            return cases, []
        order = shuffled_patients(cases, self.seed, purpose)
        count = min(max(1, round(fraction * len(order))), len(order) - 1)
        aside = set(order[:count])
        if not self.first_version:
            sizes, site = Counter(case.patient for case in cases), cases[0].site
            # A site's test cases must not depend on the other sites, which a test may lack.
            shared = self.patients.at_several_sites if purpose == "val" else {}
            largest = max(2 * fraction, 1 / 3) * len(cases)
            order.sort(key=lambda patient: ((site, patient) in shared, sizes[patient] > largest))
            chosen = with_every_class(order, classes_held(cases, self.patients), count)
            # A score needs cases, even at the cost of a class.
            aside = chosen or (set(order[:count]) if purpose == "test" else set())
        remaining = [case for case in cases if case.patient not in aside]
        return remaining, [case for case in cases if case.patient in aside]

    def scored(self, site: str, test_fraction: float) -> tuple[Case, ...]:
        train, val, test = self.site(site, 0, test_fraction)
        return tuple(test or sorted(train + val, key=lambda case: natural_key(case.name)))

    def across_sites(
        self, train: list[Case], val: list[Case], may_add: bool
    ) -> tuple[list[Case], list[Case]]:
        """(train, val), amended for what no site shows by itself.

        A patient of two sites gets one part. If ``may_add``, validation gains a patient for each
        class that several sites have once each.
        """
        if self.first_version:
            return train, val
        person = self.patients.person
        held = classes_by_person(train + val, self.patients)
        at_site = map_reduce(train, lambda case: case.site, person, set)

        def can_spare(who: Person) -> bool:
            return all(people - validated - {who} for people in at_site.values())

        set_aside = {person(case) for case in val if case not in self.conflicting}
        validated = set_aside.difference(*at_site.values())
        for who in sorted(set_aside - validated):
            validated |= {who} if can_spare(who) else set()
        in_training = Counter(name for who in held.keys() - validated for name in held[who])
        lacking = (
            in_training.keys() - {name for who in validated for name in held[who]}
            if may_add
            else set()
        )
        wanted = [who for who in held if held[who] & lacking]
        for who in sorted(wanted, key=lambda who: digest([self.seed, who], 64)):
            spare = all(in_training[name] > 1 for name in held[who]) and can_spare(who)
            if spare and held[who] & lacking and 3 * len(validated) < len(held):
                validated.add(who)
                in_training.subtract(held[who])
                lacking -= held[who]
        stays = self.conflicting.intersection(val)
        chosen = stays | {case for case in train + val if person(case) in validated}
        return [c for c in train + val if c not in chosen], [c for c in val + train if c in chosen]
