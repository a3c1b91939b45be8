"""How well a structure's lesions are found at a site, and where that is worth showing."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from dfq_mm.data.consensus import are_few
from dfq_mm.metrics.lesions import FALSE_POSITIVES, FOUND, LARGEST, LESIONS

DETECTION_SCORES = SENSITIVITY, FALSE_POSITIVE_RATE = (
    "lesion_sensitivity",
    "false_positives_per_scan",
)
_LESION_NAMES = re.compile(
    r"lesion|tumou?r|cancer|carcinom|metasta|nodul|polyp|cysts?\b|infarct|bleed", re.IGNORECASE
)
# With less than this share in its largest piece, a structure is several lesions. Vessels, and
# organs with specks, have more.
_SCATTERED = 0.75


def summarize_lesions(structure: str, cases: Sequence[Mapping[str, float]]) -> dict[str, Any]:
    """Of one structure's scores in a site's cases; empty if they hold no counts of lesions.

    The sensitivity pools the lesions of all cases. False positives are averaged over all cases,
    the healthy ones too.
    """
    if not all(LESIONS in case for case in cases):
        return {}
    totals = {
        key: int(sum(case[key] for case in cases)) for key in (LESIONS, FOUND, FALSE_POSITIVES)
    }
    return totals | {
        SENSITIVITY: totals[FOUND] / totals[LESIONS] if totals[LESIONS] else None,
        FALSE_POSITIVE_RATE: totals[FALSE_POSITIVES] / len(cases),
        "lesion_like": _is_lesion_like(structure, cases),
    }


def _is_lesion_like(structure: str, cases: Sequence[Mapping[str, float]]) -> bool:
    """Whether finding it is in question: not so for an organ that is always there, and found."""
    if not any(case[LESIONS] or case[FALSE_POSITIVES] for case in cases):
        return False
    irregular = sum(not case[LESIONS] or case[LARGEST] < _SCATTERED for case in cases)
    varies = len({case[LESIONS] for case in cases}) > 1 and not are_few(irregular, len(cases))
    # Where nothing at all was found, the warning says all that counts could.
    is_missed_or_invented = any(case[FOUND] for case in cases) and any(
        not case[FOUND] and (case[LESIONS] or case[FALSE_POSITIVES]) for case in cases
    )
    return varies or is_missed_or_invented or bool(_LESION_NAMES.search(structure))


def is_lesion_like(means: Mapping[str, Any]) -> bool:
    """Of a structure's entry in a summary: whether tables give its lesions."""
    return bool(means.get("lesion_like"))


def cases_with(means: Mapping[str, Any]) -> int:
    """Of a structure's entry in a summary: the cases whose truth has it."""
    return int(means["cases"] - means.get("absent_from_both", 0) - means.get("false_alarms", 0))


def was_never_found(means: Mapping[str, Any]) -> bool:
    """Of a structure's entry in a summary: whether cases have it, and no prediction touched it."""
    return cases_with(means) > 0 and means.get(FOUND, means["dice"]) == 0


def never_found(scored: Mapping[str, Any]) -> list[str]:
    """Of a summary, or its ``source``: the structures that were found at none of its sites."""
    sites = (site.get("structures", {}) for site in scored["sites"].values())
    held = [(n, m) for site in sites for n, m in site.items() if "dice" in m and cases_with(m)]
    found = {name for name, means in held if not was_never_found(means)}
    return list(dict.fromkeys(name for name, _ in held if name not in found))
