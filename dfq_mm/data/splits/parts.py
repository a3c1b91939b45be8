"""The training, validation and test parts of one run."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from more_itertools import map_reduce

from dfq_mm.data.cases import Case, CaseTable
from dfq_mm.data.errors import InputError
from dfq_mm.data.names import examples
from dfq_mm.data.splits.division import SPLIT_VERSION, Divider

_INTRA_SITE_TEST_FRACTION = 0.3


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
    return Divider(alone, seed, version).scored(site, test_fraction)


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
    divider = Divider(table, seed, version)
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
    may_add = bool(val_fraction) and not any(case.split == "val" for case in val)
    train, val = divider.across_sites(train, val, may_add)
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
