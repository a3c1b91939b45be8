"""Images and patients that appear on both sides of a split."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from more_itertools import map_reduce

from dfq_mm.data.case_facts.patients import Patients, copies_and_lookalikes
from dfq_mm.data.cases import SPLITS, Case
from dfq_mm.data.names import examples, spelling
from dfq_mm.data.splits import Split

Parts = Mapping[Case, str | None]


def _parts_of(group: Iterable[Case], parts: Parts) -> list[str]:
    present = {parts[case] for case in group}
    return [part for part in SPLITS if part in present]


def _listed(group: Sequence[Case], parts: Parts) -> str:
    # One case for each site and part comes first, so that a shortened list still shows the leak.
    first = {(case.site, parts.get(case)): case for case in reversed(group)}.values()
    ordered = dict.fromkeys([*(case for case in group if case in first), *group])
    return examples([f"{case} ({parts[case]})" if parts.get(case) else case for case in ordered], 4)


def _summary(groups: Sequence[Sequence[Case]], parts: Parts) -> str:
    more = f"; and {len(groups) - 3} more" if len(groups) > 3 else ""
    return "; ".join(_listed(group, parts) for group in groups[:3]) + more


def _patient_leaks(parts: Parts) -> list[str]:
    return [
        f"Leak: patient {patient} of {site} is in {' and '.join(crossed)}: "
        f"{_listed(group, parts)}. Put all of a patient's cases in one split."
        for (site, patient), group in map_reduce(parts, lambda c: (c.site, c.patient)).items()
        if len(crossed := _parts_of(group, parts)) > 1
    ]


def _patient_notes(cases: Iterable[Case], patients: Patients) -> Iterator[str]:
    grouped = {case: case for case in patients.table.cases}
    people = map_reduce(grouped, patients.person).values()
    if shared := [group for group in people if len({case.site for case in group}) > 1]:
        yield (
            f"Patients at several sites, going by their ids or images: {_summary(shared, {})}. "
            "When one of their sites is the target, they are left out of training. If they are "
            "different people, give them different ids."
        )
    with_ids = [case for case in cases if case.patient != case.name]
    by_id = map_reduce(with_ids, lambda case: spelling(case.patient)).values()
    repeated = [
        f"{group[0].patient} ({', '.join(sites)})"
        for group in by_id
        if len(sites := dict.fromkeys(case.site for case in group)) > 1
        and len({patients.person(grouped[case]) for case in group}) > 1
    ]
    if repeated:
        yield (
            f"Patient ids that occur at several sites: {examples(repeated)}. Each site seems to "
            "number its own, so they count as different people. If they are not, give each one id "
            "that no count would repeat, such as Leeds-007."
        )
    spellings = map_reduce(with_ids, lambda c: (c.site, spelling(c.patient)), lambda c: c.patient)
    if alike := [
        f"{' and '.join(map(repr, dict.fromkeys(ids)))} at {site}"
        for (site, _), ids in spellings.items()
        if len(set(ids)) > 1
    ]:
        yield f"Patient ids that differ only in spelling count as one: {examples(alike, 20)}."


def _image_leaks(parts: Parts, patients: Patients, in_run: bool) -> tuple[list[str], list[str]]:
    facts = patients.facts
    errors, warnings = [], []
    readable = (case for case in facts if facts[case].hashes.digest)
    groups = list(map_reduce(readable, lambda case: facts[case].hashes.digest).values())
    repeated = []
    for group in (group for group in groups if len(group) > 1):
        several_sites = len({case.site for case in group}) > 1
        # Outside a run, any site may yet become the target.
        if several_sites and (not in_run or "test" in _parts_of(group, parts)):
            errors.append(
                f"Leak: the same image is at several sites, a duplicate in "
                f"{_listed(group, parts)} ({examples([case.image for case in group], 2)}). "
                "Keep it at one site."
            )
        else:
            repeated.append(group)
    if repeated:
        warnings.append(
            f"Duplicate images: {_summary(repeated, parts)}. They count as one patient."
        )

    person = {case: patients.person(case) for case in patients.table.cases}
    _, lookalikes = copies_and_lookalikes([*facts], facts)
    apart = [
        (first, second)
        for first, second in lookalikes
        if first.site != second.site or len(_parts_of((first, second), parts)) > 1
        if person[first] != person[second]
    ]
    if apart:
        warnings.append(
            "Images at different sites or in different splits are alike in outline, but not so "
            f"that they count as one patient: {_summary(apart, parts)}. Compare them."
        )
    return errors, warnings


def find_leaks(
    cases: Sequence[Case], patients: Patients, split: Split | None
) -> tuple[list[str], list[str]]:
    """(errors, warnings), across the parts of ``split`` or else those that the table marks.

    ``cases`` have the table's patients, and ``patients`` are those found among them.
    """
    parts: dict[Case, str | None] = {case: case.split for case in cases}
    if split:
        parts = {case: part for part in SPLITS for case in getattr(split, part)}
        parts |= dict.fromkeys(split.left_out)
    errors, warnings = _image_leaks(parts, patients, split is not None)
    notes = [*_patient_notes(cases, patients)]
    if split and split.left_out:
        notes.append(
            f"Left out of training, since their patients are scored at {split.target_site}: "
            f"{examples(split.left_out, 8)}."
        )
    return _patient_leaks({case: parts[case] for case in cases}) + errors, notes + warnings
