"""Masks whose numbers decide the class, though their names or colours say otherwise."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress

from dfq_mm.data.case_facts.facts import Facts
from dfq_mm.data.cases import Case
from dfq_mm.data.errors import InputError
from dfq_mm.data.labels import IGNORE, LabelScheme
from dfq_mm.data.labels.naming import classes_of_values
from dfq_mm.data.names import examples, spelling


def _read_by_number(
    facts: Mapping[Case, Facts], labels: LabelScheme
) -> Iterator[tuple[Case, str, int]]:
    """Each segment whose number decides its class: its case, its name, and that class."""
    for case, case_facts in facts.items():
        if case.mask is None or not case_facts.segment_names:
            continue
        scheme, segments = labels.for_site(case.site), case_facts.segments
        with suppress(InputError):  # That is an error of its own.
            if classes_of_values(scheme, segments, case.mask) is None:
                for value, index in case_facts.classes_of_values(scheme, case.mask).items():
                    if value:
                        yield case, segments.names[value][0], index


def renumbered_segments(facts: Mapping[Case, Facts], labels: LabelScheme) -> list[str]:
    """Errors for a site whose masks give one segment's name to different classes."""
    readings: dict[tuple[str, str], dict[int, Case]] = defaultdict(dict)
    for case, name, index in _read_by_number(facts, labels):
        readings[case.site, name].setdefault(index, case)
    return [
        f"The segment {name} has different numbers in {examples([*cases.values()])}, and so would "
        "be different classes. Give each name a class in the labels' segments."
        for (_, name), cases in readings.items()
        if len(cases) > 1
    ]


def numbered_segments(facts: Mapping[Case, Facts], labels: LabelScheme) -> list[str]:
    """Warnings on segments that go to a class of another name, and on masks with no names."""
    taken: dict[str, Case] = {}
    by_number = set()
    for case, name, index in _read_by_number(facts, labels):
        by_number.add(case)
        if index not in (0, IGNORE) and spelling(name) != spelling(labels.classes[index]):
            taken.setdefault(f"{name} as {labels.classes[index]}", case)
    by_name = any(facts[case].segment_names for case in facts.keys() - by_number)
    warnings = []
    if taken:
        listed = examples([f"{reading} ({case})" for reading, case in taken.items()], 8)
        warnings.append(
            f"Segments are read by their numbers: {listed}. To "
            "read them by name, give each a class in the labels' segments."
        )
    plain = [
        case
        for case, mask in facts.items()
        if any(mask.values) and not mask.segment_names and not labels.for_site(case.site).label_map
    ]
    if by_name and plain and len(labels.classes) > 2:
        numbers = examples([f"{i} {name}" for i, name in enumerate(labels.classes) if i], 8)
        warnings.append(
            f"Other masks name their segments, but those of {examples(plain)} do not, and are read "
            f"as {numbers}. If they mean something else, say so in label_map."
        )
    return warnings


def renumbered_palettes(facts: Mapping[Case, Facts], labels: LabelScheme) -> list[str]:
    """Errors for a site whose masks give one colour to different classes.

    Programs that shrink a picture number its colours anew in each file.
    """
    schemes = {site: labels.for_site(site) for site in {case.site for case in facts}}
    readings: dict[tuple[str, int], dict[int, Case]] = defaultdict(dict)
    for case, case_facts in facts.items():
        colours = {value: case_facts.palette.get(str(value)) for value in case_facts.values}
        # Each value needs a colour of its own.
        if not case.mask or not 0 < len({*colours.values()} - {None}) == len(colours):
            continue
        with suppress(InputError):  # That is an error of its own.
            for value, index in case_facts.classes_of_values(schemes[case.site], case.mask).items():
                if colour := colours[value]:  # Short palettes are filled up with black.
                    readings[case.site, colour].setdefault(index, case)
    return [
        f"The colour #{colour:06x} has different places in the palettes of "
        f"{examples([case.mask for case in cases.values()])}, and so would be different classes. "
        "Save the masks with one palette, or as RGB."
        for (_, colour), cases in readings.items()
        if len(cases) > 1
    ]
