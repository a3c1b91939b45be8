"""The label scheme of a data set that comes with no config."""

from collections import Counter, defaultdict
from collections.abc import Mapping

import numpy as np

from dfq_mm.data.case_facts.facts import Facts, Progress, read_mask_facts
from dfq_mm.data.cases import Case, CaseTable, finding_counts
from dfq_mm.data.consensus import nearly_all
from dfq_mm.data.errors import InputError
from dfq_mm.data.labels import FUNDUS, LabelScheme
from dfq_mm.data.labels.maps import FUNDUS_CUP, FUNDUS_DISC, IGNORE, is_ink, list_values, value_text
from dfq_mm.data.names import examples, spelling
from dfq_mm.data.readers.mask_values import nearest_within_drift
from dfq_mm.data.readers.segments import Segments
from dfq_mm.data.storage.formats import is_jpeg

_MOST_PICTURE_VALUES = 32
_ORGANS = ("prostate", "liver")
_FUNDUS_GREYS = [0, 128, 255]


def _drawn_values(masks: Mapping[Case, Facts]) -> dict[Case, frozenset[int]]:
    """Each mask's values. Those that JPEG has moved a little count as one."""
    known = sorted(
        {v for case, facts in masks.items() if not is_jpeg(case.mask) for v in facts.values}
    )
    lossy = Counter(v for case, facts in masks.items() if is_jpeg(case.mask) for v in facts.values)
    known, original = [*known, *_FUNDUS_GREYS], {}
    for value, _ in lossy.most_common():
        original[value] = nearest_within_drift(value, known)
        known.append(original[value])
    return {
        case: frozenset(
            map(original.__getitem__, facts.values) if is_jpeg(case.mask) else facts.values
        )
        for case, facts in masks.items()
    }


def _looks_like_fundus(layout: str, masks: Mapping[Case, Facts]) -> bool:
    """The benchmark's greys; or in its layout, any that its thresholds keep apart."""
    drawn = _drawn_values(masks).values()
    if layout == "fundus":
        bands = [
            np.digitize([*mask_values], (FUNDUS_CUP, FUNDUS_DISC, 255), right=True)
            for mask_values in drawn
        ]
        apart = all(len(set(band)) == len(band) and band.max() < 3 for band in bands)
        return apart and any(max(facts.corners) > FUNDUS_DISC for facts in masks.values())
    white_corners = all(min(facts.corners) > FUNDUS_DISC for facts in masks.values())
    return white_corners and {128} <= frozenset().union(*drawn) <= {*_FUNDUS_GREYS}


def _background(masks: Mapping[Case, Facts], values: set[int]) -> int:
    """0, unless another of the masks' ``values`` is plainly their background: it fills the corners.

    So it is for black on white, for ilastik's 1 and 2, and for matplotlib's yellow on purple.
    Beside 0 and a class, it is more likely an unlabelled margin.
    """
    corners = [
        {nearest_within_drift(v, [*values]) if is_jpeg(case.mask) else v for v in facts.corners}
        for case, facts in masks.items()
    ]
    if len(values) < 2 or (0 in values and values != {0, 255}):
        return 0
    return next((v for v in values if nearly_all(corner == {v} for corner in corners)), 0)


def _labels_from_values(masks: Mapping[Case, Facts], lone_name: str) -> LabelScheme:
    """A class for each value. ``lone_name`` is that of the class, if there is only one."""
    holders: dict[frozenset[int], list[Case]] = defaultdict(list)
    drawn = _drawn_values(masks)
    background = _background(masks, set().union(*drawn.values()))
    for case, mask_values in drawn.items():
        holders[mask_values - {background}].append(case)
    values = sorted(frozenset().union(*holders))
    if background and len(values) == 1:
        return LabelScheme(("background", lone_name), {background: 0, values[0]: 1})
    # 0/1 and 0/255 are one class, if no mask has both; two colours are two.
    inks = [value for value in values if value != 1]
    if (
        all(len(foreground) <= 1 for foreground in holders)
        and len(inks) <= 1
        and all(map(is_ink, inks))
    ):
        return LabelScheme(("background", lone_name))

    pictures = all(len(facts.shape) == 2 for facts in masks.values())
    if len(values) >= IGNORE or (pictures and len(values) > _MOST_PICTURE_VALUES):
        richest = max(holders, key=len)
        raise InputError(
            f"The masks hold {len(values)} different values, too many to take for classes: "
            f"{holders[richest][0].mask} has {list_values(sorted(richest))}. If their edges were "
            "smoothed, threshold them; otherwise say what the values mean with --labels."
        )
    classes = ("background", *(f"class_{value_text(value)}" for value in values))
    if not background and values == list(range(1, len(classes))):
        return LabelScheme(classes)
    label_map = {value: index for index, value in enumerate(values, 1)}
    return LabelScheme(classes, {background: 0} | label_map if background else label_map)


def _labels_from_names(named: list[Segments]) -> LabelScheme:
    """A class for each name. A segment that lies inside another in every case is part of it."""
    name_of: dict[str, str] = {}
    first: dict[str, int] = {}
    around: dict[str, set[str]] = {}
    for segments in named:
        for value, names in segments.names.items():
            for name in names:
                key, outer = spelling(name), {*map(spelling, segments.around(name))}
                name_of.setdefault(key, name)
                first[key] = min(first.get(key, value), value)
                around[key] = around.get(key, outer) & outer
    keys = sorted(name_of.keys() - {"background"}, key=lambda k: (first[k], len(around[k]), k))
    if not 0 < len(keys) < IGNORE:
        raise InputError(
            f"The masks name {len(keys)} segments, and there may be 1 to {IGNORE - 1} classes. "
            "Choose among them with segments in --labels."
        )
    structures = {
        name_of[key]: tuple(i for i, inner in enumerate(keys, 1) if key in {inner, *around[inner]})
        for key in keys
    }
    return LabelScheme(("background", *(name_of[key] for key in keys)), structures=structures)


def _learnable_findings(table: CaseTable) -> LabelScheme:
    counts = finding_counts(table.cases, table.class_names)
    if not (names := tuple(name for name in counts if all(counts[name]))):
        raise InputError(
            f"No finding has both a positive and a negative case ({examples([*counts], 8)}). "
            "A blank or -1 means unknown: write 0 where a finding is absent."
        )
    return LabelScheme(names, multi_label=True)


def guess_classes(table: CaseTable) -> LabelScheme:
    """A classification set's classes, or its findings that can be learnt, in natural order."""
    if table.multi_label:
        return _learnable_findings(table)
    if len(table.class_names) < 2:
        raise InputError(f"Every case is of class {table.class_names[0]}. Add another class.")
    return LabelScheme(table.class_names)


def guess_labels(
    table: CaseTable, facts: Mapping[Case, Facts] | None = None, progress: Progress = iter
) -> LabelScheme:
    """The scheme that the data set states, or else a class for each name or value."""
    if table.task == "classification":
        return guess_classes(table)
    if table.stated_labels:
        return LabelScheme.from_dict(table.stated_labels)
    if facts is None:
        facts = read_mask_facts(table.root, table.cases, progress)
    masks = {case: surveyed for case, surveyed in facts.items() if surveyed.values}
    if named := [surveyed.segments for surveyed in masks.values() if surveyed.segment_names]:
        return _labels_from_names(named)
    if _looks_like_fundus(table.layout, masks):
        return FUNDUS
    # File names may suggest an organ. That two values are one class, only labels can say.
    return _labels_from_values(masks, table.layout if table.layout in _ORGANS else "foreground")
