"""What is odd about the images themselves: how they were read, and what they show."""

from collections.abc import Collection, Mapping
from statistics import median

from more_itertools import map_reduce

from dfq_mm.data.case_facts.facts import Facts
from dfq_mm.data.cases import Case
from dfq_mm.data.labels import LabelScheme
from dfq_mm.data.names import examples, grouped_notes

_AIR, _BELOW_AIR, _ABOVE_BONE = -1024, -1200, 4096
_STRETCHED = 1.5
# The disc covers 2 to 3% of a whole photograph, and from 8% of a crop around it.
_LEAST_DISC_SHARE = 0.05


def by_site(chosen: Collection[Case], among: Collection[Case], most: int = 3) -> str:
    """Cases by name, or their site if that is all of its cases."""
    sizes = map_reduce(among, lambda case: case.site, reducefunc=len)
    parts = [
        f"site {site} ({examples(cases)})" if len(cases) == sizes[site] else examples(cases, most)
        for site, cases in map_reduce(chosen, lambda case: case.site).items()
    ]
    return examples(parts, 20)


def reading_notes(facts: Mapping[Case, Facts]) -> list[str]:
    """What the readers said, with the files of which they said it."""
    return grouped_notes(
        (path, said) for case_facts in facts.values() for path, said in case_facts.notes
    )


def ct_extremes(facts: Mapping[Case, Facts]) -> list[str]:
    """Padding and metal move a CT's lowest and highest value, and with them min-max scaling."""
    ranges = {case: case_facts.intensity for case, case_facts in facts.items() if case_facts.is_ct}
    if not ranges:
        return []
    usual = sorted(high for _, high in ranges.values())[(len(ranges) - 1) // 2]
    ceiling = min(_AIR + _STRETCHED * (max(usual, 1000) - _AIR), _ABOVE_BONE)
    padded = {case: low for case, (low, _) in ranges.items() if low < _BELOW_AIR}
    bright = {case: high for case, (_, high) in ranges.items() if high > ceiling}
    extremes = []
    if padded:
        extremes.append(f"padding down to {min(padded.values()):g} in {by_site(padded, facts)}")
    if bright:
        extremes.append(
            f"metal or outliers up to {max(bright.values()):g} in {by_site(bright, facts)}"
        )
    return [
        f"CT intensities: {what}. Scaled by their lowest and highest value, these give a tissue "
        "another grey than other scans do. Use one window for all, such as "
        "preprocessing=dict(window=(-200, 250))."
        for what in extremes
    ]


def whole_photographs(facts: Mapping[Case, Facts], labels: LabelScheme) -> list[str]:
    """The fundus configs are for crops around the disc."""
    if labels.label_map != "fundus" and {*labels.structures} != {"disc", "cup"}:
        return []
    drawn = (
        case
        for case, case_facts in facts.items()
        if case_facts.drawn_share and len(case_facts.shape) == 2
    )
    shares = map_reduce(drawn, lambda c: c.site, lambda c: facts[c].drawn_share, median)
    small = [f"{site} ({share:.1%})" for site, share in shares.items() if share < _LEAST_DISC_SHARE]
    warning = (
        f"The disc covers very little of the pictures at {examples(small, 8)}: these look like "
        "whole fundus photographs, and the fundus configs expect crops around the disc. Crop them "
        "to about twice the disc's width, or train at a resolution that keeps the cup."
    )
    return [warning] if small else []
