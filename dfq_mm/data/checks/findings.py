"""Whether each finding can be learnt, and scored at each site."""

from collections import Counter
from collections.abc import Sequence

from more_itertools import map_reduce

from dfq_mm.data.cases import Case, CaseTable, finding_counts
from dfq_mm.data.labels import LabelScheme
from dfq_mm.data.names import examples, spelling
from dfq_mm.data.splits import Split


def describe_findings(cases: Sequence[Case], names: Sequence[str]) -> dict[str, dict[str, int]]:
    """For each finding, in how many cases it is present, absent and unknown."""
    return {
        name: {"present": present, "absent": absent, "unknown": len(cases) - present - absent}
        for name, (present, absent) in finding_counts(cases, names).items()
    }


def _lacking(cases: Sequence[Case], names: Sequence[str]) -> list[str]:
    """The findings that lack a positive or a negative case, each with which."""
    return [
        f"{name} (no {'negative' if present else 'positive' if absent else 'known'} case)"
        for name, (present, absent) in finding_counts(cases, names).items()
        if not (present and absent)
    ]


def check_findings(
    table: CaseTable, cases: Sequence[Case], labels: LabelScheme, split: Split | None
) -> tuple[list[str], list[str]]:
    """The errors and the warnings."""
    names, errors, warnings = labels.classes, [], []
    stated = Counter(name for case in cases for name in case.stated_findings.present)
    wanted = {spelling(name): name for name in names}
    others = [name for name in dict.fromkeys([*table.class_names, *stated]) if name not in names]
    errors += [
        f"The finding {wanted[spelling(name)]!r} is spelt {name!r} in the table. Use one spelling."
        for name in others
        if spelling(name) in wanted
    ]
    if others := [name for name in others if name in stated or table.multi_label]:
        warnings.append(
            f"These findings are not learnt or scored: {examples(others, 20)}. A finding needs a "
            "positive and a negative source case, and a place in the labels' classes, if stated."
        )
    if not any(any(counts) for counts in finding_counts(cases, names).values()):
        errors.append(f"{table.root} says nothing of the findings {examples(names, 20)}.")
    if blank := [case for case in cases if case.stated_findings.is_unknown]:
        warnings.append(
            f"Nothing is known of the findings of {examples(blank)}, so they take no part in the "
            "loss or the scores. If they have no finding, write 0 or No Finding."
        )
    for site, members in map_reduce(cases, lambda case: case.site).items():
        if lacking := _lacking(members, names):
            warnings.append(f"At {site}, these have no AUC: {examples(lacking, 20)}.")
    if split and split.train and (lacking := _lacking(split.train, names)):
        problem = f"The training cases cannot teach {examples(lacking, 20)}."
        (errors if len(lacking) == len(names) else warnings).append(problem)
    return errors, warnings
