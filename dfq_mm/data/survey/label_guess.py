"""The label scheme of a data set that comes with no config."""

import re
from collections import defaultdict
from collections.abc import Mapping

from dfq_mm.data.cases import Case, CaseTable
from dfq_mm.data.errors import InputError
from dfq_mm.data.labels import FUNDUS, LabelScheme
from dfq_mm.data.labels.maps import IGNORE, LabelMap, is_ink, is_jpeg, list_values, value_text
from dfq_mm.data.names import spelling
from dfq_mm.data.readers.segments import Segments
from dfq_mm.data.survey.facts import Facts, survey_cases

_MOST_PICTURE_VALUES = 32
_BTCV_MASK = re.compile(r"label[0-9]{4}\.nii(\.gz)?")
_BTCV_LIVER, _CHAOS_MR_LIVER = 6, 63


def _liver_labels(masks: Mapping[Case, Facts]) -> LabelScheme:
    """CHAOS's CT and 3D-IRCADb hold the liver alone, and LiTS's tumours lie within it."""
    by_site: dict[str, LabelMap] = {}
    for case, facts in masks.items():
        assert case.mask
        if _BTCV_MASK.fullmatch(case.mask.name) and _BTCV_LIVER in facts.values:
            by_site[case.site] = {_BTCV_LIVER: 1, "other": 0}
        elif case.mask.name.lower() == "ground" and _CHAOS_MR_LIVER in facts.values:
            by_site[case.site] = {_CHAOS_MR_LIVER: 1, "other": 0}
    return LabelScheme(("background", "liver"), "binary", site_label_maps=by_site)


def _looks_like_fundus(masks: Mapping[Case, Facts]) -> bool:
    return any(128 in facts.values for facts in masks.values()) and all(
        min(facts.corners) > 200 and (is_jpeg(case.mask) or {*facts.values} <= {0, 128, 255})
        for case, facts in masks.items()
    )


def _labels_from_values(masks: Mapping[Case, Facts]) -> LabelScheme:
    holders: dict[frozenset[int], list[Case]] = defaultdict(list)
    for case, facts in masks.items():
        blurred = is_jpeg(case.mask) and max(facts.values) > 127
        holders[frozenset({255} if blurred else facts.values) - {0}].append(case)
    values = sorted(frozenset().union(*holders))
    # 0/1 and 0/255 are one class, if no mask has both; two colours are two.
    inks = [value for value in values if value != 1]
    if all(len(own) <= 1 for own in holders) and len(inks) <= 1 and all(map(is_ink, inks)):
        return LabelScheme(("background", "foreground"))

    pictures = all(len(facts.shape) == 2 for facts in masks.values())
    if len(values) >= IGNORE or (pictures and len(values) > _MOST_PICTURE_VALUES):
        richest = max(holders, key=len)
        raise InputError(
            f"The masks hold {len(values)} different values, too many to take for classes: "
            f"{holders[richest][0].mask} has {list_values(sorted(richest))}. If their edges were "
            "smoothed, threshold them; otherwise say what the values mean with --labels."
        )
    classes = ("background", *(f"class_{value_text(value)}" for value in values))
    if values == list(range(1, len(classes))):
        return LabelScheme(classes)
    return LabelScheme(classes, {value: index for index, value in enumerate(values, 1)})


def _labels_from_names(named: list[Segments]) -> LabelScheme:
    """A class for each name. A segment that lies inside another in every case is part of it."""
    spelt: dict[str, str] = {}
    first: dict[str, int] = {}
    around: dict[str, set[str]] = {}
    for segments in named:
        for value, names in segments.names.items():
            for name in names:
                key, outer = spelling(name), {*map(spelling, segments.around(name))}
                spelt.setdefault(key, name)
                first[key] = min(first.get(key, value), value)
                around[key] = around.get(key, outer) & outer
    keys = sorted(spelt.keys() - {"background"}, key=lambda k: (first[k], len(around[k]), k))
    if not 0 < len(keys) < IGNORE:
        raise InputError(
            f"The masks name {len(keys)} segments, and there may be 1 to {IGNORE - 1} classes. "
            "Choose among them with segments in --labels."
        )
    structures = {
        spelt[key]: tuple(i for i, own in enumerate(keys, 1) if key in {own, *around[own]})
        for key in keys
    }
    return LabelScheme(("background", *(spelt[key] for key in keys)), structures=structures)


def guess_classes(table: CaseTable) -> LabelScheme:
    """The classes of a classification set, in natural order."""
    if len(table.class_names) < 2:
        raise InputError(f"Every case is of class {table.class_names[0]}. Add another class.")
    return LabelScheme(table.class_names)


def guess_labels(table: CaseTable, facts: Mapping[Case, Facts] | None = None) -> LabelScheme:
    """The data set's or the benchmark's own scheme, or else a class for each name or value."""
    if table.task == "classification":
        return guess_classes(table)
    if table.stated_labels:
        return LabelScheme.from_dict(table.stated_labels)
    if table.layout == "fundus":
        return FUNDUS
    if facts is None:
        facts = survey_cases(table.root, table.cases)
    masks = {case: own for case, own in facts.items() if own.values}
    if named := [own.segments for own in masks.values() if own.segment_names]:
        return _labels_from_names(named)
    if table.layout == "liver":
        return _liver_labels(masks)
    if table.layout == "prostate" and all({*own.values} <= {0, 1, 2} for own in masks.values()):
        return LabelScheme(("background", "prostate"), "binary")
    return FUNDUS if _looks_like_fundus(masks) else _labels_from_values(masks)
