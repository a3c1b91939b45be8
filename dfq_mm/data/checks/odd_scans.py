"""Scans whose units, geometry or depth are unlike the others'. A plan follows the others."""

from collections.abc import Iterator, Mapping
from statistics import mode

import numpy as np

from dfq_mm.data.case_facts.facts import Facts
from dfq_mm.data.cases import Case
from dfq_mm.data.checks.images import by_site
from dfq_mm.data.consensus import are_few
from dfq_mm.data.slicing import thick_axis

# The ratio to the usual pixel and field of view from which a spacing is in another unit.
_OTHER_UNIT = 5
# Within this of 1 mm, a scan makes it likely that another one's 1 mm was measured.
_NEAR_UNIT = 0.25


def _other_units(facts: Mapping[Case, Facts]) -> Iterator[str]:
    channels = min(len(scan.units) for scan in facts.values())
    for channel in range(channels):
        units = {case: scan.units[channel] for case, scan in facts.items()}
        odd = [case for case, unit in units.items() if unit == "other"]
        ct = [case for case, unit in units.items() if unit == "hounsfield"]
        where = f" of channel {channel + 1}" * (channels > 1)
        if ct and odd and not are_few(len(ct), len(units)):
            yield (
                f"The values{where} of {by_site(odd, facts)} are not in Hounsfield units, and the "
                "other scans are CT. If they are CT that was saved without its intercept, subtract "
                "1024 or export them again."
            )
        elif ct and odd:
            yield (
                f"The values{where} of {by_site(ct, facts)} are CT in Hounsfield units, and the "
                "other scans' are not. Check that they belong to this data set."
            )


def _lost_geometry(facts: Mapping[Case, Facts]) -> list[Case]:
    """Volumes with the geometry that an array gets when it is saved with none."""
    spacings = {case: np.array(f.spacing) for case, f in facts.items() if len(f.spacing or ()) == 3}
    unit = {case for case, spacing in spacings.items() if np.allclose(spacing, 1)}
    others = [spacing for case, spacing in spacings.items() if case not in unit]
    unlikely = are_few(len(unit), len(spacings)) and all(
        np.abs(spacing - 1).max() > _NEAR_UNIT for spacing in others
    )
    lost = [case for case in spacings if facts[case].unit_affine or (unlikely and case in unit)]
    return lost if len(lost) < len(spacings) else []


def _other_scale(facts: Mapping[Case, Facts]) -> list[Case]:
    spaced = {case: scan for case, scan in facts.items() if scan.spacing}
    if len(spaced) < 3:
        return []
    sizes = np.log(
        [
            (min(scan.spacing or ()), np.multiply(scan.shape, scan.spacing or ()).max())
            for scan in spaced.values()
        ]
    )
    apart = np.abs(sizes - np.median(sizes, axis=0)).min(axis=1) > np.log(_OTHER_UNIT)
    return [case for case, is_apart in zip(spaced, apart, strict=True) if is_apart]


def _minority(traits: Mapping[Case, object]) -> list[Case]:
    """The cases without the commonest trait, if they are few."""
    usual = mode(traits.values()) if traits else None
    odd = [case for case, trait in traits.items() if trait != usual]
    return odd if are_few(len(odd), len(traits)) else []


def odd_scans(facts: Mapping[Case, Facts]) -> list[str]:
    """A warning for each way in which some scans differ from the rest."""
    facts = {case: scan for case, scan in facts.items() if scan.shape}
    if not facts:
        return []
    volumes = {case: scan for case, scan in facts.items() if len(scan.shape) == 3}
    unspaced = [case for case, scan in facts.items() if not scan.spacing]
    thick = {case: thick_axis(scan.spacing) for case, scan in volumes.items()}
    depths = {c: f.pixel_type.endswith("uint8") for c, f in facts.items() if c not in volumes}
    findings = {
        "have lost their geometry: the spacing is 1 × 1 × 1 mm, as when an array is saved with the "
        "unit matrix as its affine. They may be at a wrong scale, and turned against the others. "
        "Save image and mask again with the original's header": _lost_geometry(facts),
        f"have a spacing over {_OTHER_UNIT} times larger or smaller than the others'. Check the "
        "unit in their headers": _other_scale(facts),
        "state no spacing, though others do, so they are scaled by their size and scored in "
        "pixels. Save them with their spacing": unspaced if len(unspaced) < len(facts) else [],
        "have their thick slices along another axis than the others, so a network may see them "
        "cut across. Check the order of their spacing": _minority(
            {case: axis for case, axis in thick.items() if axis is not None}
        ),
        "have another bit depth than the other pictures, so their brightness is scaled in another "
        "way. Export all alike": _minority(depths),
    }
    return [
        *_other_units(facts),
        *(
            f"These {said}: {by_site(cases, facts, 10)}."
            for said, cases in findings.items()
            if cases
        ),
    ]
