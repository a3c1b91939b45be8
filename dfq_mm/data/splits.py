"""Dividing cases into training, validation and test parts, always by patient."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from operator import itemgetter

from more_itertools import map_reduce

from dfq_mm.data.cases import SPLITS, Case, CaseTable
from dfq_mm.data.errors import InputError, check_choice
from dfq_mm.data.names import examples, natural_key
from dfq_mm.data.storage.formats import is_jpeg
from dfq_mm.data.storage.records import digest
from dfq_mm.data.survey.patients import Patients, Person, find_patients

#: Version 1 goes by the table's patients alone, and heeds neither rare classes nor other sites.
#: A run keeps the version that it began with.
SPLIT_VERSION = 2

_INTRA_SITE_TEST_FRACTION = 0.3
#: Masks with more values than this have soft edges, and not so many structures.
_MOST_STRUCTURES = 128

Parts = tuple[list[Case], list[Case], list[Case]]
Fold = tuple[tuple[Case, ...], tuple[Case, ...]]


@dataclass(frozen=True)
class Split:
    """The cases of one run. ``train`` and ``val`` come from the source sites.

    ``left_out`` are the sources' cases whose patients are at the target site too.
    """

    train: tuple[Case, ...]
    val: tuple[Case, ...]
    test: tuple[Case, ...]
    source_sites: tuple[str, ...]
    target_site: str | None
    left_out: tuple[Case, ...] = ()


def _shuffled_patients(cases: Iterable[Case], seed: int, purpose: str) -> list[str]:
    """One site's patients in a random order, of which every start is balanced by class.

    The order comes from a hash of the names, so neither the rows' order, nor the other sites,
    nor NumPy's version changes it.
    """
    patients = map_reduce(cases, lambda case: (case.site, case.patient))
    strata: dict[frozenset[str], list[tuple[str, str]]] = defaultdict(list)
    for (site, patient), members in patients.items():
        lot = digest([int(seed), purpose, site, patient], 64)
        strata[frozenset(case.label or "" for case in members)].append((lot, patient))
    places = [
        (rank / len(stratum), lot, patient)
        for stratum in strata.values()
        for rank, (lot, patient) in enumerate(sorted(stratum), 1)
    ]
    return [patient for *_, patient in sorted(places)]


def _classes_held(cases: Sequence[Case], patients: Patients) -> dict[str, set[str]]:
    """By patient of one site: their cases' classes, or the structures in their masks."""
    facts = patients.facts
    holders = map_reduce(
        ((v, c.patient) for c in cases for v in facts[c].values), itemgetter(0), itemgetter(1), set
    )
    alone = {patient for found in holders.values() if len(found) == 1 for patient in found}
    # Where most patients have a value to themselves, the values are shades or serial numbers.
    soft = len(holders) > _MOST_STRUCTURES or 2 * len(alone) > len({c.patient for c in cases})
    held: dict[str, set[str]] = defaultdict(set)
    for case in cases:
        values, segments = facts[case].values, facts[case].segment_names.values()
        if case.mask is None:
            classes = [case.label] if case.label else []
        elif segments:
            classes = [name for names in segments for name in names]
        elif soft or is_jpeg(case.mask):
            classes = ["any"] * (len(values) > 1)
        else:
            classes = [*map(str, values)]
        held[case.patient].update(classes)
    return held


def _with_every_class(order: Sequence[str], held: Mapping[str, Set[str]], count: int) -> set[str]:
    """The first ``count`` of ``order``, amended so that each class is among them and the rest.

    A class that only one patient has stays with the rest.
    """
    rest = Counter(name for patient in order for name in held[patient])
    chosen: set[str] = set()
    most = min(max(2 * count, len(order) // 3), len(order) - 1)

    def choose(candidates: Iterable[str], enough: int) -> None:
        for patient in candidates:
            if len(chosen) >= enough:
                return
            if patient not in chosen and all(rest[name] > 1 for name in held[patient]):
                chosen.add(patient)
                rest.subtract(held[patient])

    for name in sorted(rest, key=lambda name: (rest[name], name)):
        if not any(name in held[patient] for patient in chosen):
            choose((p for p in order if name in held[p]), min(len(chosen) + 1, most))
    choose(order, count)
    return chosen


def _unmarked_follow(cases: Sequence[Case]) -> dict[Case, str]:
    """Each case's part. An unmarked row goes where its patient's marked rows are."""
    marked = {case.patient: case.split for case in cases if case.split}
    return {case: case.split or marked.get(case.patient, "train") for case in cases}


class _Divider:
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
        parts = _unmarked_follow(cases)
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
        """(kept, set aside) of one site: some of each, if it can spare a patient."""
        if not (fraction and cases):
            return cases, []
        order = _shuffled_patients(cases, self.seed, purpose)
        count = min(max(1, round(fraction * len(order))), len(order) - 1)
        aside = set(order[:count])
        if not self.first_version:
            sizes, site = Counter(case.patient for case in cases), cases[0].site
            # A site's test cases must not depend on the other sites, which a test may lack.
            shared = self.patients.at_several_sites if purpose == "val" else {}
            largest = max(2 * fraction, 1 / 3) * len(cases)
            order.sort(key=lambda patient: ((site, patient) in shared, sizes[patient] > largest))
            chosen = _with_every_class(order, _classes_held(cases, self.patients), count)
            # A score needs cases, even at the cost of a class.
            aside = chosen or (set(order[:count]) if purpose == "test" else set())
        return [c for c in cases if c.patient not in aside], [
            c for c in cases if c.patient in aside
        ]

    def scored(self, site: str, test_fraction: float) -> tuple[Case, ...]:
        train, val, test = self.site(site, 0, test_fraction)
        return tuple(test or sorted(train + val, key=lambda case: natural_key(case.name)))

    def across_sites(
        self, train: list[Case], val: list[Case], draws: bool
    ) -> tuple[list[Case], list[Case]]:
        """(train, val), amended for what no site shows by itself.

        A patient of two sites gets one part. If ``draws``, validation gains a patient for each
        class that several sites have once each.
        """
        if self.first_version:
            return train, val
        person = self.patients.person
        held: dict[Person, set[str]] = defaultdict(set)
        for cases in map_reduce(train + val, lambda case: case.site).values():
            classes = _classes_held(cases, self.patients)
            for case in cases:
                held[person(case)] |= classes[case.patient]
        at_site = map_reduce(train, lambda case: case.site, person, set)

        def can_spare(who: Person) -> bool:
            return all(people - validated - {who} for people in at_site.values())

        drawn = {person(case) for case in val if case not in self.conflicting}
        validated = drawn.difference(*at_site.values())
        for who in sorted(drawn - validated):
            validated |= {who} if can_spare(who) else set()
        rest = Counter(name for who in held.keys() - validated for name in held[who])
        lacking = (
            rest.keys() - {name for who in validated for name in held[who]} if draws else set()
        )
        wanted = [who for who in held if held[who] & lacking]
        for who in sorted(wanted, key=lambda who: digest([self.seed, who], 64)):
            spare = all(rest[name] > 1 for name in held[who]) and can_spare(who)
            if spare and held[who] & lacking and 3 * len(validated) < len(held):
                validated.add(who)
                rest.subtract(held[who])
                lacking -= held[who]
        stays = self.conflicting.intersection(val)
        chosen = stays | {case for case in train + val if person(case) in validated}
        return [c for c in train + val if c not in chosen], [c for c in val + train if c in chosen]


def _check_fraction(name: str, value: float) -> None:
    if not isinstance(value, int | float) or not 0 <= value < 1:
        raise InputError(f"{name} is {value!r}. Give a share from 0 to below 1, such as 0.2.")


def scored_cases(
    table: CaseTable,
    site: str,
    *,
    test_fraction: float = 0.0,
    seed: int = 0,
    version: int = SPLIT_VERSION,
) -> tuple[Case, ...]:
    """The cases on which ``site`` is scored as the target: its test rows, else all of them."""
    _check_fraction("test_fraction", test_fraction)
    alone = replace(table, cases=table.of_site(site))
    return _Divider(alone, seed, version).scored(site, test_fraction)


def _choose_sources(
    table: CaseTable, target: str | None, named: Sequence[str] | None, intra_site: bool
) -> list[str]:
    if intra_site:
        if target is None:
            raise InputError("Training within one site needs that site: give --target-site.")
        return [target]
    if named is None:
        return [site for site in table.sites if site != target]
    chosen = {table.find_site(site) for site in ([named] if isinstance(named, str) else named)}
    if target in chosen:
        raise InputError(
            f"{target} is both the target site and one of source_sites. Take it out of "
            "source_sites, or set intra_site=True to train and score within it."
        )
    return [site for site in table.sites if site in chosen]


def split_cases(
    table: CaseTable,
    target_site: str | None,
    *,
    source_sites: Sequence[str] | None = None,
    val_fraction: float = 0.1,
    test_fraction: float = 0.0,
    intra_site: bool = False,
    seed: int = 0,
    version: int = SPLIT_VERSION,
) -> Split:
    """Hold out ``target_site`` and divide each source site by patient.

    Rows marked ``val`` are a site's validation cases; a site with none gives ``val_fraction`` of
    its training patients. A site with no rows marked ``test`` sets ``test_fraction`` of its
    patients aside as such. The sources' test rows are unused, and the target is scored on its
    test rows, or on all its rows if it has none. With ``intra_site`` the target is the only
    source. With no target, nothing is scored.

    Patients are those of ``find_patients``. One who is at the target site is left out of the
    sources. Each class that two patients have is in both training and validation.
    """
    _check_fraction("val_fraction", val_fraction)
    _check_fraction("test_fraction", test_fraction)
    target = None if target_site is None else table.find_site(target_site)
    if intra_site:
        test_fraction = test_fraction or _INTRA_SITE_TEST_FRACTION

    chosen = _choose_sources(table, target, source_sites, intra_site)
    divider = _Divider(table, seed, version)
    person = divider.patients.person
    test = divider.scored(target, test_fraction) if target else ()
    unseen = test if intra_site or not target else divider.patients.table.of_site(target)
    held_out = {
        person(case) for case in unseen if case not in divider.conflicting or not intra_site
    }
    held_out = set() if divider.first_version else held_out

    train: list[Case] = []
    val: list[Case] = []
    left_out: list[Case] = []
    for site in chosen:
        site_train, site_val, site_test = divider.site(site, val_fraction, test_fraction)
        if intra_site and not site_test:
            raise InputError(f"{site} has one patient, too few to train and score within it.")
        if not site_train and (site_val or source_sites is not None):
            raise InputError(
                f"Source site {site} has no training cases: all are marked val or test. "
                "Mark some as train, or name the other sites in source_sites."
            )
        if shared := [case for case in site_train + site_val if person(case) in held_out]:
            left_out += shared
            site_train, site_val = (
                [case for case in part if person(case) not in held_out]
                for part in (site_train, site_val)
            )
            if not (site_train and site_val):
                site_train, site_val = divider.set_aside(site_train + site_val, val_fraction, "val")
        train += site_train
        val += site_val
    draws = bool(val_fraction) and not any(case.split == "val" for case in val)
    train, val = divider.across_sites(train, val, draws)
    if not train and left_out:
        raise InputError(
            f"{table.root} leaves nothing to train on: every source case, such as "
            f"{examples(left_out)}, is of a patient or an image that {target} is scored on. Keep "
            "each at one site and in one split, or give different people different ids."
        )
    if not train:
        raise InputError(
            f"{table.root} leaves nothing to train on: its sites are {', '.join(table.sites)}, "
            "and the target site and cases marked test are held out. Add another site, or set "
            "intra_site=True to train and score within one."
        )
    sources = tuple(dict.fromkeys(case.site for case in train))
    return Split(tuple(train), tuple(val), test, sources, target, tuple(left_out))


def spread_over_sites(cases: Sequence[Case], count: int) -> list[Case]:
    """About ``count`` cases at most: equally many of each site, evenly spread over its own."""
    sites = map_reduce(cases, lambda case: case.site).values()
    return [
        members[place * len(members) // share]
        for members in sites
        for share in [min(len(members), max(count // len(sites), 2))]
        for place in range(share)
    ]


def _dealing_order(patients: Patients, seed: int) -> tuple[list[Person], set[Person]]:
    """The people by site and then by their rarest class, and those who alone have either."""
    held: dict[Person, set[str]] = defaultdict(set)
    order, needed = [], set()
    sites = map_reduce(patients.table.cases, lambda case: case.site)
    for site in sorted(sites, key=natural_key):
        person = {case.patient: patients.person(case) for case in sites[site]}
        classes = _classes_held(sites[site], patients)
        counts = Counter(name for names in classes.values() for name in names)
        rarest = {p: sorted((counts[name], name) for name in classes[p]) for p in person}
        shuffled = _shuffled_patients(sites[site], seed, "folds")
        order += [person[patient] for patient in sorted(shuffled, key=rarest.__getitem__)]
        for patient, who in person.items():
            held[who] |= classes[patient]
        if len(set(person.values())) == 1:
            needed |= set(person.values())
    holders = Counter(name for names in held.values() for name in names)
    needed |= {who for who in held if any(holders[name] == 1 for name in held[who])}
    return list(dict.fromkeys(order)), needed


def _dealt(patients: Patients, people: Sequence[Person], folds: int) -> list[Fold]:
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
    people, needed = _dealing_order(patients, seed)
    spare = [who for who in people if who not in needed]
    if len(spare) < folds and not or_fewer:
        raise InputError(
            f"{folds} folds need {folds} patients to validate on, and the source sites can spare "
            f"{len(spare)}. Ask for fewer folds, or add cases."
        )
    return _dealt(patients, spare, min(folds, len(spare))) if len(spare) > 1 else []


def held_out_parts(cases: Sequence[Case], most: int) -> list[tuple[Case, ...]]:
    """All of ``cases``, in up to ``most`` parts by patient; none if there would be only one."""
    patients = find_patients(CaseTable.of(cases))
    people, _ = _dealing_order(patients, 0)
    count = min(most, len(people))
    return [held_out for _, held_out in _dealt(patients, people, count)] if count > 1 else []
