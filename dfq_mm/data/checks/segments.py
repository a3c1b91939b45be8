"""Masks whose numbers decide the class, though their names or colours say otherwise."""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress

from dfq_mm.data.cases import Case
from dfq_mm.data.errors import InputError
from dfq_mm.data.labels import IGNORE, LabelScheme
from dfq_mm.data.labels.naming import classes_of_values
from dfq_mm.data.names import examples, spelling
from dfq_mm.data.survey.facts import Facts


def numbered_segments(facts: Mapping[Case, Facts], labels: LabelScheme) -> list[str]:
    """Warnings on segments that go to a class of another name, and on masks with no names."""
    taken: dict[str, Case] = {}
    by_name = False
    for case, own in facts.items():
        if case.mask is None or not own.segment_names:
            continue
        scheme = labels.for_site(case.site)
        try:
            if classes_of_values(scheme, own.segments, case.mask) is not None:
                by_name = True
                continue
            decoded = scheme.decode(own.mask_in_brief(), case.mask)[1:-1].tolist()
        except InputError:
            continue  # That is an error of its own.
        for value, index in zip(own.values, decoded, strict=True):
            if value and index not in (0, IGNORE):
                name, target = own.segments.names[value][0], labels.classes[index]
                if spelling(name) != spelling(target):
                    taken.setdefault(f"{name} as {target}", case)
    warnings = []
    if taken:
        listed = examples([f"{reading} ({case})" for reading, case in taken.items()], 8)
        warnings.append(
            f"Segments are read by their numbers, which may differ between cases: {listed}. To "
            "read them by name, give each a class in the labels' segments."
        )
    plain = [
        case
        for case, own in facts.items()
        if any(own.values) and not own.segment_names and not labels.for_site(case.site).label_map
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
    for case, surveyed in facts.items():
        colours = [surveyed.palette.get(str(value)) for value in surveyed.values]
        if (
            not (case.mask and surveyed.palette)
            or None in colours
            or len(set(colours)) < len(colours)
        ):
            continue
        with suppress(InputError):  # That is an error of its own.
            decoded = schemes[case.site].decode(surveyed.mask_in_brief(), case.mask)[1:-1].tolist()
            for colour, index in zip(colours, decoded, strict=True):
                if colour:  # Short palettes are filled up with black.
                    readings[case.site, colour].setdefault(index, case)
    return [
        f"The colour #{colour:06x} has different places in the palettes of "
        f"{examples([case.mask for case in cases.values()])}, and so would be different classes. "
        "Save the masks with one palette, or as RGB."
        for (_, colour), cases in readings.items()
        if len(cases) > 1
    ]
