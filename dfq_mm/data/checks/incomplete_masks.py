"""Cases that lack an organ's file or segment, so that the organ counts as background there."""

from collections.abc import Collection, Mapping, Sequence

from more_itertools import map_reduce

from dfq_mm.data.case_facts.facts import Facts
from dfq_mm.data.cases import Case
from dfq_mm.data.labels import IGNORE, LabelScheme
from dfq_mm.data.labels.naming import class_of_segment
from dfq_mm.data.names import examples
from dfq_mm.data.readers.masks import organ_names

# A segment cannot be told from a lesion that some patients do not have, unless most have it.
_USUAL_SHARE = 0.75


def _lacking(
    names: Mapping[Case, Collection[str]], labels: LabelScheme, least_share: float
) -> dict[str, list[Case]]:
    """For each class that this share of the cases names, the cases that do not."""
    index_of = {name: class_of_segment(labels, name) for name in set().union(*names.values())}
    pairs = {(case, index_of[name]) for case, held in names.items() for name in held}
    holders = map_reduce(pairs, lambda pair: pair[1] or 0, lambda pair: pair[0], set)
    return {
        labels.classes[index]: [case for case in names if case not in cases]
        for index, cases in sorted(holders.items())
        if index not in (0, IGNORE) and least_share * len(names) <= len(cases) < len(names)
    }


def _organ_files(cases: Sequence[Case]) -> dict[Case, list[str]]:
    folders = ((case, case.mask) for case in cases if case.mask and case.mask.is_dir())
    return {case: names for case, mask in folders if (names := organ_names(mask, case.image))}


def missing_organs(
    cases: Sequence[Case],
    labels: LabelScheme,
    facts: Mapping[Case, Facts],
    named: Collection[Case] | None = None,
) -> list[str]:
    """Warnings that name the class, and the cases without it.

    Args:
        facts: Of the cases whose segments are to be compared too. Files are only listed.
        named: The only cases to warn of; by default all.
    """
    files = _organ_files(cases)
    drawn = {
        case: {name for names in case_facts.segment_names.values() for name in names}
        for case, case_facts in facts.items()
        if case_facts.segment_names and case not in files
    }
    return [
        f"There is no file for {name} in the masks of {examples(listed, 20)}, so it is background "
        "there. Draw it, leave the case out, or add an empty file if the scan does not show it."
        for name, lacking in _lacking(files, labels, 0).items()
        if (listed := [case for case in lacking if named is None or case in named])
    ] + [
        f"Most masks have a segment for {name}, but not those of {examples(lacking, 20)}, so it is "
        "background there. If the scan shows it, draw it or leave the case out."
        for name, lacking in _lacking(drawn, labels, _USUAL_SHARE).items()
    ]
