"""What a site's scans say as a whole: the mean score to expect, and how they differ from training.

Single scans vary so much that a whole site can differ while each of its scans passes.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from statistics import fmean

import numpy as np
from more_itertools import map_reduce
from scipy import special

from dfq_mm.inference.calibration import Calibration
from dfq_mm.inference.flags import is_of_another_kind, site_flags
from dfq_mm.inference.predictor import Predictor, Result

#: How often the range should hold the true mean.
RANGE_LEVEL = 0.9
LEAST_SCANS = 5
# In logits, the deviation of real sites' means that no shift of an image shows, such as another
# way of drawing masks. docs/results.md says on which sites it was chosen.
_UNEXPLAINED = 0.15
# How much a model loses depends on the kind of shift, so its drop from source validation is
# uncertain by this share.
_OF_THE_DROP = 0.4
# A mean confidence is lower than usual from this much.
_LEAST_DROP = 0.02


@dataclass(frozen=True, eq=False)
class Assessed:
    """What a review keeps of a ``Result``."""

    confidence: float
    confidences: Mapping[str, float]
    flags: Sequence[str]
    volumes: Mapping[str, float]
    measures: Mapping[str, float]
    features: np.ndarray | None

    @classmethod
    def of(cls, result: Result) -> "Assessed":
        return cls(*(getattr(result, field.name) for field in fields(cls)))


@dataclass(frozen=True)
class SiteVerdict:
    """Of the scans that were predicted together.

    Attributes:
        score: ``dice`` or ``accuracy``.
        expected, range: the mean score from 0 to 1, and where it should lie nine times in ten.
            Where there is none, ``why_none`` says so.
        structures: each one's expected mean Dice.
        differences: how the site differs from the training data. None if that cannot be told.
    """

    scans: int
    score: str
    expected: float | None
    range: tuple[float, float] | None
    structures: Mapping[str, float]
    differences: tuple[str, ...] | None
    why_none: str | None = None

    def sentences(self) -> Iterator[str]:
        if self.differences:
            yield f"This site differs from the training data: {'; '.join(self.differences)}."
        elif self.differences is not None:
            yield "As a whole, this site does not stand out from the training data."
        elif self.scans < LEAST_SCANS:
            yield f"It takes {LEAST_SCANS} scans to tell whether a site as a whole differs."
        if self.expected is None or self.range is None:
            yield f"No score can be expected, since {self.why_none}."
            return
        (low, high), title = self.range, "Dice" if self.score == "dice" else self.score
        lowest = sorted(self.structures.items(), key=lambda item: item[1])[:5]
        each = ", ".join(f"{name} {100 * mean:.0f}" for name, mean in lowest)
        yield (
            f"Expected mean {title}: {100 * self.expected:.0f} ({RANGE_LEVEL:.0%} range "
            f"{math.floor(100 * low)} to {math.ceil(100 * high)}), judged without labels."
            + f" From the lowest: {each}."
            * (len(lowest) > 1)
        )


def _structure_means(results: Sequence[Assessed], calibration: Calibration) -> dict[str, float]:
    """As ``score`` takes means: a structure that is missed counts as 0, and an absent one not."""
    items = (item for result in results for item in result.confidences.items())
    by_structure = map_reduce(items, lambda item: item[0], lambda item: item[1])
    masks = sum(bool(result.confidences) for result in results)
    wrongly_empty = sum(1 - result.confidence for result in results if not result.confidences)
    never_found = {name: 0.0 for name, missed in calibration.missed.items() if missed > 0.5}
    return (never_found if masks else {}) | {
        name: sum(found) / (len(found) + missed + wrongly_empty * len(found) / masks)
        for name, found in by_structure.items()
        for missed in [calibration.missed.get(name, 0) * (masks - len(found))]
    }


def _range(mean: float, scans: int, calibration: Calibration) -> tuple[float, float]:
    """It allows for chance in these scans and in the validation cases, and for the site."""
    within, usual = np.clip([mean, calibration.usual], 0.01, 0.99)
    chance = math.sqrt(calibration.dispersion / (scans * within * (1 - within)))
    drop = special.logit(usual) - special.logit(within)
    deviation = math.hypot(chance, calibration.error, _UNEXPLAINED, _OF_THE_DROP * drop)
    reach = special.ndtri((1 + RANGE_LEVEL) / 2) * deviation
    low, high = special.expit(special.logit(within) + np.array([-reach, reach])).tolist()
    return min(low, mean), max(high, mean)


def _uncertain_by(deviation: float, count: int) -> float:
    """How far a mean lies to one side of the truth one time in twenty, by Student's t."""
    return float(special.stdtrit(max(count - 1, 1), 0.95)) * deviation / math.sqrt(count)


def _less_sure(results: Sequence[Assessed], calibration: Calibration) -> list[str]:
    here = np.array([result.confidence for result in results])
    chance = math.hypot(
        _uncertain_by(here.std(ddof=1), len(here)),
        _uncertain_by(calibration.deviation, calibration.cases),
    )
    if calibration.usual - here.mean() < max(_LEAST_DROP, chance):
        return []
    return [
        f"the model's mean confidence is {100 * here.mean():.0f}, against "
        f"{100 * calibration.usual:.0f} on validation"
    ]


def site_verdict(predictor: Predictor, results: Sequence[Assessed]) -> SiteVerdict:
    """Of one or more scans."""
    suited = [result for result in results if not is_of_another_kind(result.flags)]
    reference, calibration = predictor.model.reference, predictor.calibration
    differences = []
    if len(results) >= LEAST_SCANS:
        if 2 * (flagged := sum(bool(result.flags) for result in results)) > len(results):
            differences.append(f"{flagged} of its {len(results)} scans are flagged")
        features = [result.features for result in results if result.features is not None]
        differences += site_flags(reference, [result.measures for result in results], features)
        differences += _less_sure(results, calibration) if calibration else []
    can_tell = differences or (len(results) >= LEAST_SCANS and reference.site_ranges)
    score = "dice" if predictor.segments else "accuracy"
    verdict = SiteVerdict(
        len(results), score, None, None, {}, (*differences,) if can_tell else None
    )
    if calibration is None:
        return replace(verdict, why_none="this model's confidence only ranks the cases")
    if 2 * len(suited) <= len(results):
        return replace(verdict, why_none="the scans are of another kind than the model knows")
    if predictor.segments:
        structures = _structure_means(results, calibration)
        if not structures:
            return replace(verdict, why_none="every mask is empty")
        mean = fmean(structures.values())
        scans = sum(bool(result.confidences) for result in results)
    else:
        structures, mean, scans = {}, fmean(r.confidence for r in results), len(results)
    ends = _range(mean, scans, calibration)
    return replace(verdict, expected=mean, range=ends, structures=structures)
