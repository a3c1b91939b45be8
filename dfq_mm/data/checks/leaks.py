"""Images and patients that appear on both sides of a split."""

from collections.abc import Iterable, Mapping, Sequence

from more_itertools import map_reduce

from dfq_mm.data.cases import SPLITS, Case
from dfq_mm.data.names import examples, spelling
from dfq_mm.data.splits import Split
from dfq_mm.data.survey.facts import Facts
from dfq_mm.data.survey.lookalikes import similar_pairs

Parts = Mapping[Case, str | None]


def _parts_of(group: Iterable[Case], parts: Parts) -> list[str]:
    found = {parts[case] for case in group}
    return [part for part in SPLITS if part in found]


def _listed(group: Sequence[Case], parts: Parts) -> str:
    # One case for each site and part comes first, so that a shortened list still shows the leak.
    first = {(case.site, parts[case]): case for case in reversed(group)}.values()
    ordered = dict.fromkeys([*(case for case in group if case in first), *group])
    return examples([f"{case} ({parts[case]})" if parts[case] else case for case in ordered], 4)


def _summary(groups: Sequence[Sequence[Case]], parts: Parts) -> str:
    more = f"; and {len(groups) - 3} more" if len(groups) > 3 else ""
    return "; ".join(_listed(group, parts) for group in groups[:3]) + more


def _patient_leaks(parts: Parts, errors: list[str], warnings: list[str]) -> None:
    patients = map_reduce(parts, lambda case: (case.site, case.patient))
    given = []
    for (site, patient), group in patients.items():
        if len(crossed := _parts_of(group, parts)) > 1:
            errors.append(
                f"Leak: patient {patient} of {site} is in {' and '.join(crossed)}: "
                f"{_listed(group, parts)}. Put all of a patient's cases in one split."
            )
        if any(case.name != patient for case in group):
            given.append((site, patient))
    stated = {(site, spelling(patient)) for site, patient in given}
    alike = map_reduce(patients, lambda key: (key[0], spelling(key[1])), lambda key: key[1])
    if pairs := [
        f"{' and '.join(map(repr, own))} at {key[0]}"
        for key, own in alike.items()
        if len(own) > 1 and key in stated
    ]:
        warnings.append(
            f"Possible leak: patient ids that differ only in spelling: {examples(pairs, 20)}. They "
            "count as different people. If they are not, use one spelling and one split."
        )
    spread = map_reduce(given, lambda key: spelling(key[1])).values()
    sites = {own[0][1]: dict.fromkeys(site for site, _ in own) for own in spread}
    if shared := [f"{p} ({', '.join(own)})" for p, own in sites.items() if len(own) > 1]:
        warnings.append(
            f"Patient ids that occur at several sites: {examples(shared)}. They count as "
            "different people. If they are not, that is a leak: keep each at one site."
        )


def _image_leaks(
    facts: Mapping[Case, Facts], parts: Parts, in_run: bool, errors: list[str], warnings: list[str]
) -> None:
    readable = (case for case in facts if facts[case].digest)
    groups = list(map_reduce(readable, lambda case: facts[case].digest).values())
    crossing: list[list[Case]] = []
    repeated: list[list[Case]] = []
    for group in (group for group in groups if len(group) > 1):
        crossed = _parts_of(group, parts)
        several_sites = len({case.site for case in group}) > 1
        # Outside a run, any site may yet become the target.
        if several_sites and (not in_run or "test" in crossed):
            errors.append(
                f"Leak: the same image is at several sites, a duplicate in "
                f"{_listed(group, parts)} ({examples([case.image for case in group], 2)}). "
                "Keep it at one site."
            )
        else:
            (crossing if len(crossed) > 1 else repeated).append(group)
    if crossing:
        warnings.append(
            f"Leak: duplicate images cross a split: {_summary(crossing, parts)}. Remove the "
            "copies, or give them one patient and one split in a cases.csv."
        )
    if repeated:
        warnings.append(
            f"Duplicate images: {_summary(repeated, parts)}. Remove the copies, or give them one "
            "patient in a cases.csv so that they stay together."
        )

    alike = []
    images = [facts[group[0]] for group in groups]
    for i, j in similar_pairs([f.signature for f in images], [len(f.shape) for f in images]):
        group = groups[i] + groups[j]
        if len({case.site for case in group}) > 1 or len(_parts_of(group, parts)) > 1:
            alike.append(group)
    if alike:
        warnings.append(
            "Possible leak: images at different sites or in different splits look like copies, "
            f"or like one patient: {_summary(alike, parts)}. Compare them."
        )


def find_leaks(facts: Mapping[Case, Facts], split: Split | None) -> tuple[list[str], list[str]]:
    """(errors, warnings), across the parts of ``split`` or else those that the table marks.

    A copy within one site is a warning only: it cannot flatter the score on an unseen site, and
    published data sets have such copies.
    """
    parts: dict[Case, str | None] = {case: case.split for case in facts}
    if split:
        parts = {case: part for part in SPLITS for case in getattr(split, part)}
    errors: list[str] = []
    warnings: list[str] = []
    _patient_leaks(parts, errors, warnings)
    _image_leaks(facts, parts, split is not None, errors, warnings)
    return errors, warnings
