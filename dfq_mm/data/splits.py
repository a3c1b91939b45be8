"""Dividing cases into training, validation and test parts, always by patient."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from more_itertools import map_reduce

from dfq_mm.data.cases import SPLITS, Case, CaseTable
from dfq_mm.data.errors import InputError
from dfq_mm.data.names import natural_key
from dfq_mm.data.storage.records import digest

_INTRA_SITE_TEST_FRACTION = 0.3


@dataclass(frozen=True)
class Split:
    """The cases of one run. ``train`` and ``val`` come from the source sites."""

    train: tuple[Case, ...]
    val: tuple[Case, ...]
    test: tuple[Case, ...]
    source_sites: tuple[str, ...]
    target_site: str | None


def _shuffled_patients(cases: Iterable[Case], seed: int, purpose: str) -> list[str]:
    """One site's patients in a random order, of which every start is balanced by class.

    The order comes from a hash of the names, so neither the rows' order, nor the other sites,
    nor NumPy's version changes it.
    """
    patients = map_reduce(cases, lambda case: (case.site, case.patient))
    strata: dict[frozenset[str], list[tuple[str, str]]] = defaultdict(list)
    for (site, patient), own in patients.items():
        lot = digest([int(seed), purpose, site, patient], 64)
        strata[frozenset(case.label or "" for case in own)].append((lot, patient))
    places = [
        (rank / len(stratum), lot, patient)
        for stratum in strata.values()
        for rank, (lot, patient) in enumerate(sorted(stratum), 1)
    ]
    return [patient for *_, patient in sorted(places)]


def _set_aside(
    cases: list[Case], fraction: float, seed: int, purpose: str
) -> tuple[list[Case], list[Case]]:
    """(kept, set aside): at least one patient each, if there are two and the share is not 0."""
    if not fraction:
        return cases, []
    patients = _shuffled_patients(cases, seed, purpose)
    count = min(max(1, round(fraction * len(patients))), len(patients) - 1)
    aside = set(patients[:count])
    return [c for c in cases if c.patient not in aside], [c for c in cases if c.patient in aside]


def _divide_site(
    cases: Sequence[Case], val_fraction: float, test_fraction: float, seed: int
) -> tuple[list[Case], list[Case], list[Case]]:
    cases = sorted(cases, key=lambda case: natural_key(case.name))
    # An unmarked row goes where its patient's marked rows are.
    marked = {case.patient: case.split for case in cases if case.split}
    train, val, test = (
        [case for case in cases if (case.split or marked.get(case.patient, "train")) == part]
        for part in SPLITS
    )
    if not test:
        train, test = _set_aside(train, test_fraction, seed, "test")
    if not val:
        train, val = _set_aside(train, val_fraction, seed, "val")
    return train, val, test


def _check_fraction(name: str, value: float) -> None:
    if not isinstance(value, int | float) or not 0 <= value < 1:
        raise InputError(f"{name} is {value!r}. Give a share from 0 to below 1, such as 0.2.")


def scored_cases(
    table: CaseTable, site: str, *, test_fraction: float = 0.0, seed: int = 0
) -> tuple[Case, ...]:
    """The cases on which ``site`` is scored as the target: its test rows, else all of them."""
    _check_fraction("test_fraction", test_fraction)
    train, val, test = _divide_site(table.of_site(site), 0, test_fraction, seed)
    return tuple(test or sorted(train + val, key=lambda case: natural_key(case.name)))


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
) -> Split:
    """Hold out ``target_site`` and divide each source site by patient.

    Rows marked ``val`` are a site's validation cases; a site with none gives ``val_fraction`` of
    its training patients. A site with no rows marked ``test`` sets ``test_fraction`` of its
    patients aside as such. The sources' test rows are unused, and the target is scored on its
    test rows, or on all its rows if it has none. With ``intra_site`` the target is the only
    source. With no target, nothing is scored. A site's division depends on its own rows and the
    seed alone.
    """
    _check_fraction("val_fraction", val_fraction)
    _check_fraction("test_fraction", test_fraction)
    target = None if target_site is None else table.find_site(target_site)
    if intra_site:
        test_fraction = test_fraction or _INTRA_SITE_TEST_FRACTION

    train: list[Case] = []
    val: list[Case] = []
    sources = []
    for site in _choose_sources(table, target, source_sites, intra_site):
        own_train, own_val, own_test = _divide_site(
            table.of_site(site), val_fraction, test_fraction, seed
        )
        if intra_site and not own_test:
            raise InputError(f"{site} has one patient, too few to train and score within it.")
        if not own_train and (own_val or source_sites is not None):
            raise InputError(
                f"Source site {site} has no training cases: all are marked val or test. "
                "Mark some as train, or name the other sites in source_sites."
            )
        if own_train:
            sources.append(site)
            train += own_train
            val += own_val
    if not train:
        raise InputError(
            f"{table.root} leaves nothing to train on: its sites are {', '.join(table.sites)}, "
            "and the target site and cases marked test are held out. Add another site, or set "
            "intra_site=True to train and score within one."
        )
    test = scored_cases(table, target, test_fraction=test_fraction, seed=seed) if target else ()
    return Split(tuple(train), tuple(val), test, tuple(sources), target)


def spread_over_sites(cases: Sequence[Case], count: int) -> list[Case]:
    """About ``count`` cases at most: equally many of each site, evenly spread over its own."""
    sites = map_reduce(cases, lambda case: case.site).values()
    return [
        own[place * len(own) // share]
        for own in sites
        for share in [min(len(own), max(count // len(sites), 2))]
        for place in range(share)
    ]


def patient_folds(
    cases: Sequence[Case], folds: int, seed: int = 0
) -> list[tuple[tuple[Case, ...], tuple[Case, ...]]]:
    """(train, val) for each fold of a cross-validation by patient, balanced by site.

    Every site is in every training part, so a site's only patient is never validated on.
    """
    if folds < 2:
        raise InputError(f"Cross-validation needs at least 2 folds, not {folds}.")
    ordered = sorted(cases, key=lambda case: (natural_key(case.site), natural_key(case.name)))
    fold_of: dict[tuple[str, str], int] = {}
    for site, own in map_reduce(ordered, lambda case: case.site).items():
        patients = _shuffled_patients(own, seed, "folds")
        if len(patients) > 1:
            for patient in patients:
                fold_of[site, patient] = len(fold_of) % folds
    if len(fold_of) < folds:
        raise InputError(
            f"{folds} folds need {folds} patients to validate on, and the source sites can spare "
            f"{len(fold_of)}. Ask for fewer folds, or add cases."
        )
    return [
        (
            tuple(case for case in ordered if fold_of.get((case.site, case.patient)) != index),
            tuple(case for case in ordered if fold_of.get((case.site, case.patient)) == index),
        )
        for index in range(folds)
    ]
