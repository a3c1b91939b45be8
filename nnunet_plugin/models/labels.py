"""The labels of a dataset.json, as the classes of a network's outputs."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dfq_mm.data.discovery.nnunet_raw import raw_labels
from dfq_mm.data.labels import LabelScheme


@dataclass(frozen=True)
class FolderLabels:
    """With regions, the classes are in the order in which they are painted.

    Attributes:
        user: for the masks that users draw and get back.
        raw: for those in nnU-Net's raw data set, which ``nnunet prepare`` may have renumbered.
        regions: the classes in each sigmoid's region; none for a softmax.
    """

    user: LabelScheme
    raw: LabelScheme
    regions: list[list[int]]


def folder_labels(description: Mapping[str, Any], manager: Any) -> FolderLabels:
    """``manager`` is nnU-Net's ``LabelManager`` of this dataset.json."""
    user = raw = LabelScheme.from_dict(raw_labels(description))
    regions = []
    if manager.has_regions:
        values = [np.ravel(region).tolist() for region in manager.foreground_regions]
        # A stored value is of the class that the last region to hold it paints.
        class_of = {value: k for k, region in enumerate(values, 1) for value in region if value}
        regions = [sorted({class_of[value] for value in region if value}) for region in values]
        user, raw = _in_painted_order(raw, class_of, manager)
    origin = description.get("dfq_mm", {}).get("origin", {}).get("labels", {})
    if list(origin.get("classes", ())) == list(user.classes):
        user = LabelScheme.from_dict(origin)
    codes = {name: code for name, code in origin.get("codes", {}).items() if name in user.classes}
    return FolderLabels(replace(user, codes=codes), raw, regions)


def _in_painted_order(
    stored: LabelScheme, class_of: Mapping[int, int], manager: Any
) -> tuple[LabelScheme, LabelScheme]:
    """The schemes of the values that nnU-Net paints, and of those that it was trained on."""
    values = stored.encode(np.arange(len(stored.classes)), picture=False).tolist()
    name_of, painted = dict(zip(values, stored.classes, strict=True)), manager.regions_class_order
    classes = [stored.classes[0]]
    for index, paint in enumerate(painted, 1):
        members = [value for value in class_of if class_of[value] == index]
        classes.append(name_of[paint if paint in members or not members else members[0]])
    structures = {
        name: tuple(dict.fromkeys(class_of[values[member]] for member in members))
        for name, members in stored.structures.items()
    }
    ignored = {manager.ignore_label: "ignore"} if manager.has_ignore_label else {}
    user, raw = (
        LabelScheme(tuple(classes), {0: 0, **label_map, **ignored}, structures)
        for label_map in ({paint: index for index, paint in enumerate(painted, 1)}, class_of)
    )
    return user, raw
