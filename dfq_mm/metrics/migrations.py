"""What the result files of earlier versions leave unsaid, or say in another place."""

from collections.abc import Mapping
from typing import Any

from dfq_mm.metrics.protocols import PERFECT
from dfq_mm.metrics.surface import IN_TRUTH


def absent_rule(summary: Mapping[str, Any]) -> str:
    """The rule for a structure in neither mask. Version 0.1.0 had only one, and names none."""
    return str(summary.get("absent", PERFECT))


def may_be_in_neither_mask(scores: Mapping[str, float]) -> bool:
    """Version 0.1.0 records no presence, so there two empty masks look like two equal ones."""
    return IN_TRUTH not in scores and scores.get("dice") == 1


def has_local_file(summary: Mapping[str, Any]) -> bool:
    """Format 1 has the local facts in the summary itself."""
    return bool(summary.get("format_version", 1) > 1)


def patient_in_summary(summary: Mapping[str, Any], site: str, case: str) -> str:
    """Format 1 has the patients in the summary, and no column for them in the tables."""
    return str(summary.get("patients", {}).get(site, {}).get(case, ""))
