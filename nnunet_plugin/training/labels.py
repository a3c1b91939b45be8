"""Labels in a ``dataset.json`` that nnU-Net accepts, and then trains or paints wrongly."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from dfq_mm.data.errors import InputError

_PREPROCESS = "Run nnUNetv2_plan_and_preprocess again."


def check_region_order(labels: Any, source: Path) -> None:
    """nnU-Net paints region k with ``regions_class_order[k]``, each over those before it.

    ``labels`` is its ``LabelManager``.
    """
    if not labels.has_regions:
        return
    regions = [set(r) if isinstance(r, tuple) else {r} for r in labels.foreground_regions]
    order = list(labels.regions_class_order)
    for place, region in enumerate(regions):
        later = regions[place + 1 :]
        if outer := next((other for other in later if region < other), None):
            raise InputError(
                f"{source} lists the region {sorted(region)} before {sorted(outer)}, which holds "
                "it and would be painted over it. List the outer region first, in labels and in "
                f"regions_class_order. {_PREPROCESS}"
            )
        exclusive = region.difference(*later) or region
        # Values that are no labels renumber the masks on purpose.
        if set(order) <= set(labels.all_labels) and order[place] not in exclusive:
            raise InputError(
                f"{source} has regions_class_order {order}, which paints the region "
                f"{sorted(region)} with {order[place]}, so the masks would be wrong. Make entry "
                f"{place + 1} the value that this region has outside the later ones, "
                f"{min(exclusive)}. {_PREPROCESS}"
            )


def check_preprocessed(labels: Any, sampled: Collection[Any], source: Path) -> str | None:
    """Compare the labels with the ``class_locations`` that preprocessing ``sampled`` for a case.

    Returns a warning for a difference that only weakens the sampling of foreground.
    """
    annotated = {key for key in sampled if isinstance(key, tuple) and key[0] == -1}
    expected = {(-1, *labels.all_labels)} if labels.has_ignore_label else set()
    if annotated != expected:
        state = "has an ignore label" if expected else "has no ignore label"
        raise InputError(
            f"{source} {state}, but the cases were preprocessed with other labels, so patches "
            f"would not be drawn from the annotated pixels. {_PREPROCESS}"
        )
    wanted = labels.foreground_regions if labels.has_regions else labels.foreground_labels
    if any(key not in sampled for key in wanted):
        return (
            f"The labels of {source} have changed since the cases were preprocessed, so some are "
            f"never oversampled. {_PREPROCESS}"
        )
    return None


def check_raw(raw: Mapping[str, Any], in_use: Mapping[str, Any], source: Path) -> str | None:
    """Training reads the copy that planning made, and so misses an edit to the ``raw`` one."""
    keys = ("labels", "regions_class_order", "channel_names")
    changed = [key for key in keys if raw.get(key) != in_use.get(key)]
    if not changed:
        return None
    message = f"{source} has other {' and '.join(changed)} than when the cases were preprocessed"
    if raw.get("labels", {}).get("ignore") != in_use["labels"].get("ignore"):
        raise InputError(f"{message}, so its ignore label would have no effect. {_PREPROCESS}")
    return f"{message}, and training goes by the earlier ones. {_PREPROCESS}"
