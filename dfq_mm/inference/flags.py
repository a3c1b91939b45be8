"""Saying in plain words how a scan, its mask or a whole site lies outside what training saw."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from dfq_mm.data.cases import Case
from dfq_mm.data.errors import InputError
from dfq_mm.data.scans import Scan, read_case
from dfq_mm.inference.models import Model, ScanStatistics
from dfq_mm.inference.reference import Reference, kind_of

_FEATURE_MARGIN = 1.25
_ANOTHER_KIND = "it is {}, and each training case was {}"
# How far a site's mean features may always lie, since one or two source sites show no spread.
_LEAST_SITE_DISTANCE = 0.4
# A site's mean passes within this many deviations of a case, plus this many standard errors.
_SITE_DEVIATIONS, _STANDARD_ERRORS = 0.5, 3.0
_LEAST_DEVIATION = 0.02
# Of a structure: less than this is specks, whose removal needs no second look.
_REMOVED_SHARE = 0.01


@dataclass(frozen=True)
class _Rule:
    """A measure passes within the sources' range, widened by a ``factor`` and by a ``margin``."""

    words: str
    unit: str = ""
    factor: float = 1.0
    margin: float = 0.0
    scale: float = 1.0

    def _number(self, value: float) -> str:
        return f"{float(f'{value * self.scale:.3g}'):,g}"

    def span(self, trained_range: Sequence[float]) -> str:
        return " to ".join(dict.fromkeys(map(self._number, trained_range))) + self.unit

    def flag(self, subject: str, value: float, trained_range: Sequence[float]) -> str | None:
        low, high = trained_range
        if low / self.factor - self.margin <= value <= high * self.factor + self.margin:
            return None
        measured, usual = self._number(value) + self.unit, self.span(trained_range)
        return f"{self.words.format(subject)} is {measured}, and training saw {usual}"


_RULES = {
    "pixel spacing": _Rule("the pixel spacing", " mm", 1.5),
    "slice spacing": _Rule("the slice spacing", " mm", 1.6),
    "field of view": _Rule("the field of view", " mm", 1.4),
    "length": _Rule("the length scanned", " mm", 1.6),
    "longer side": _Rule("the longer side", " pixels", 2.0),
    "aspect ratio": _Rule("the aspect ratio", "", 1.3),
    "brightness": _Rule("the brightness", "%", margin=0.08, scale=100),
    "contrast": _Rule("the contrast", "%", 1.3, scale=100),
    "balance": _Rule("the colour balance of {}", "%", margin=0.04, scale=100),
    "volume": _Rule("the volume of {}", " ml", 2.0),
    "share": _Rule("the area of {}", "% of the scan", 1.6, scale=100),
    "pieces": _Rule("the number of pieces of {}", "", 1.5),
}
_CHECKS = {
    "size and field of view": "aspect ratio",
    "intensities": "brightness",
    "sizes and pieces": "pieces",
}


def flags(
    reference: Reference, kind: str, measures: Mapping[str, float], features: np.ndarray | None
) -> list[str]:
    """``measures`` are those of ``dfq_mm.inference.reference``."""
    if reference.kinds and kind not in reference.kinds:
        return [_ANOTHER_KIND.format(kind, " or ".join(reference.kinds))]
    pieces = {name: count for name, count in measures.items() if name.startswith("pieces:")}
    is_empty = bool(pieces) and not any(pieces.values())
    reasons: list[str | None] = ["the mask is empty"] * (is_empty and not reference.may_be_empty)
    if "longer side" in measures.keys() - reference.ranges and "field of view" in reference.ranges:
        reasons.append("it states no spacing, and the training cases did")
    for name, value in measures.items():
        rule, _, subject = name.partition(":")
        if name not in reference.ranges:
            continue
        if pieces.get(f"pieces:{subject}") != 0:
            reasons.append(_RULES[rule].flag(subject, value, reference.ranges[name]))
        elif rule == "pieces" and reference.always_has(subject) and not is_empty:
            reasons.append(f"there is no {subject}, which every training case had")
    if features is not None and reference.feature_distance:
        times = reference.distance(features) / reference.feature_distance
        if times > _FEATURE_MARGIN:
            reasons.append(
                f"the network's features are {times:.1f} times as unusual as any in training"
            )
    return list(filter(None, reasons))


def is_of_another_kind(scan_flags: Sequence[str]) -> bool:
    return any(re.fullmatch(_ANOTHER_KIND.format(".+", ".+"), flag) for flag in scan_flags)


def site_flags(
    reference: Reference, measures: Sequence[Mapping[str, float]], features: Sequence[np.ndarray]
) -> list[str]:
    """How the means of a site's scans lie outside those of the source sites."""
    reasons = []
    for name, (low, high, deviation) in reference.site_ranges.items():
        if len(values := [scan[name] for scan in measures if name in scan]) > 1:
            error = max(deviation, float(np.std(values, ddof=1))) / math.sqrt(len(values))
            margin = _SITE_DEVIATIONS * max(deviation, _LEAST_DEVIATION) + _STANDARD_ERRORS * error
            if not low - margin <= (mean := float(np.mean(values))) <= high + margin:
                kind, _, subject = name.partition(":")
                rule = _RULES[kind]
                reasons.append(
                    f"{rule.words.format(subject)} averages {rule.span([mean])}, against "
                    f"{rule.span([low, high])} at the training sites"
                )
    if reference.feature_distance and reference.site_ranges and len(features) > 1:
        usual = max(reference.site_distance, _LEAST_SITE_DISTANCE)
        if (
            reference.distance_of_site(np.array(features), _STANDARD_ERRORS)
            > _FEATURE_MARGIN * usual
        ):
            reasons.append("the network's features lie further out than any training site's")
    return reasons


def scan_flags(
    model: Model, scan: Scan, statistics: ScanStatistics, of_mask: Mapping[str, float] | None = None
) -> list[str]:
    """All that is unusual in a scan, and in the ``structure_measures`` of its mask."""
    measures = {**statistics.measures, **(of_mask or {})}
    unusual = flags(model.reference, kind_of(scan), measures, statistics.features)
    return unusual + model.mismatches(scan)


def case_flags(model: Model, case: Case) -> list[str]:
    """Without predicting on it: its scan's flags, or why the model would refuse it."""
    try:
        (statistics,) = model.statistics([model.prepare(scan := read_case(case))])
    except InputError as error:
        return [str(error).rstrip(".")]
    return scan_flags(model, scan, statistics)


def cleaning_flags(
    uncleaned: np.ndarray, cleaned: np.ndarray, structures: Mapping[str, Sequence[int]]
) -> list[str]:
    """What cleaning took from the network's own mask."""
    if cleaned is uncleaned or not (changed := uncleaned != cleaned).any():
        return []
    before, after = uncleaned[changed], cleaned[changed]
    sizes = np.bincount(uncleaned[uncleaned > 0], minlength=256)
    shares = {
        name: (np.isin(before, members) & ~np.isin(after, members)).sum()
        / max(sizes[list(members)].sum(), 1)
        for name, members in structures.items()
    }
    return [
        f"cleaning removed separate pieces of {name}, {share:.0%} of what the network found"
        for name, share in shares.items()
        if share >= _REMOVED_SHARE
    ]


def ranges_in_words(reference: Reference) -> dict[str, str]:
    """By measure, what training saw."""
    return {
        rule.words.format(name.partition(":")[2]).removeprefix("the "): rule.span(ends)
        for kind, rule in _RULES.items()
        for name, ends in reference.ranges.items()
        if name.partition(":")[0] == kind
    }


def unchecked(reference: Reference, task: str) -> list[str]:
    """The checks that a model's reference does not allow."""
    known = {name.partition(":")[0] for name in reference.ranges}
    skipped = {"pieces"} if task == "classification" else set()
    missing = [check for check, measure in _CHECKS.items() if measure not in known | skipped]
    return ["spacing"] * (not known) + missing + ["features"] * (not reference.feature_distance)
