"""Adapting a model to a new site's scans, without labels. Its files are never changed."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from statistics import fmean
from typing import NamedTuple

import numpy as np
from more_itertools import map_except, map_reduce

from dfq_mm.data.errors import InputError
from dfq_mm.data.labels import IGNORE
from dfq_mm.data.scans import Scan
from dfq_mm.inference.models import Model
from dfq_mm.inference.patches import PreparedScan, Sample
from dfq_mm.inference.predictor import Predictor, Result
from dfq_mm.inference.trained import Draw, TrainedModel, as_trained, draw_among
from dfq_mm.inference.trials import raw_results
from dfq_mm.inference.tuning.loop import DivergedError, tuned
from dfq_mm.inference.tuning.steadiness import steadiness
from dfq_mm.metrics.findings import matching_threshold
from dfq_mm.metrics.statistics import defined_mean
from dfq_mm.metrics.surface import dice_of_groups

STEPS, _RATE = 50, 1e-4
# The share of the scans that are learnt from, and of the change in the weights that is undone.
_SURER_SHARE, _UNDONE = 0.75, 0.5
_MOST_PICTURES, _MOST_VOLUMES = 256, 12
# The most of a mask that is kept, to compare it with the adapted model's.
_KEPT_PIXELS = 1 << 20
# Results that agree less than this with the first ones have drifted, and may be anything.
LEAST_AGREEMENT = 0.8
# A model that gains less in steadiness had nothing to learn, and is as likely to lose as to gain.
LEAST_STEADYING = 0.003
# Of fewer scans, a class may lose one or two by chance.
_SCANS_OF_A_CLASS = 5


class Adaptation(NamedTuple):
    """The ``model`` to predict with, whether it ``is_adapted``, and in words what was found."""

    model: TrainedModel
    is_adapted: bool
    outcome: str


class _Answer(NamedTuple):
    """A scan's raw confidences, its class or a sample of its mask, and a classifier's outputs."""

    raw: Mapping[str, float]
    result: np.ndarray
    probabilities: np.ndarray | None

    @classmethod
    def of(cls, result: Result) -> "_Answer":
        if (mask := result.mask) is None:
            return cls(result.by_part, np.array(result.label), result.probabilities)
        step = math.ceil(math.sqrt(mask.size / _KEPT_PIXELS))
        return cls(result.by_part, mask[..., ::step, ::step].copy(), None)


def _results(model: TrainedModel, scans: Iterable[Scan]) -> Iterator[tuple[PreparedScan, Result]]:
    """With raw confidences, of the scans that suit the model."""
    suited = map_except(model.prepare, scans, InputError)
    return raw_results(model, ((prepared, prepared) for prepared in suited))


def _target(model: Model, result: Result) -> np.ndarray:
    """A result as a target. A finding is unknown where its threshold and 0.5 disagree on it."""
    if result.mask is not None:
        return result.mask
    if not model.labels.multi_label:
        return np.array(model.labels.classes.index(str(result.label)))
    called = np.isin(model.labels.classes, result.findings)
    return np.where(called == (result.probabilities >= 0.5), called, IGNORE)


def _of_the_surer(
    model: Model, answers: Sequence[_Answer], samples: Sequence[Sequence[Sample]]
) -> Draw:
    """Each predicted class keeps its more confident scans, or the commonest would take over."""
    confidences = [fmean(answer.raw.values()) for answer in answers]
    order = sorted(range(len(answers)), key=lambda scan: -confidences[scan])
    # Masks are of two kinds, empty or not. One that training rules out is never learnt from.
    possible = [scan for scan in order if confidences[scan]] or order
    kinds = [a.result.any() if a.result.ndim else str(a.result) for a in answers]
    pools = [
        [patch for scan in scans[: math.ceil(_SURER_SHARE * len(scans))] for patch in samples[scan]]
        for scans in map_reduce(possible, kinds.__getitem__).values()
    ]
    # Drawn equally, a few empty masks or rare combinations of findings would become common.
    picks_one = model.task == "classification" and not model.labels.multi_label
    return draw_among(pools if picks_one else [[patch for pool in pools for patch in pool]])


def _recentred(new: TrainedModel, before: Sequence[_Answer], after: list[_Answer]) -> TrainedModel:
    """With a calibration that takes its greater sureness for no gain."""
    if not (calibration := new.reference.calibration):
        return new
    moved = calibration.after_sharpening(*([a.raw for a in side] for side in (before, after)))
    return replace(new, reference=replace(new.reference, calibration=moved))


def _calling_as_often(
    new: TrainedModel, before: Sequence[_Answer], after: Sequence[_Answer]
) -> tuple[TrainedModel, list[_Answer]]:
    """Adapting shifts the findings' probabilities, so each threshold moves with them.

    Returns the model, and its answers ``after`` at those thresholds.
    """
    old = new.reference.thresholds_of(new.labels.classes)
    first, second = (np.array([a.probabilities for a in side]) for side in (before, after))
    moved = dict(zip(old, map(matching_threshold, old.values(), first.T, second.T), strict=True))
    new = replace(new, reference=replace(new.reference, thresholds=moved))
    return new, [*map(_Answer.of, map(Predictor(new.uncalibrated()).findings_from, second))]


def _agreement(model: Model, before: Sequence[_Answer], after: Sequence[_Answer]) -> float:
    """Of the class or structure that changed most: its share of scans that stayed, or its mean Dice
    between the two models' masks."""
    pairs = [(old.result, new.result) for old, new in zip(before, after, strict=True)]
    if model.task == "classification":
        stayed = map_reduce(pairs, lambda pair: str(pair[0]), lambda pair: pair[0] == pair[1])
        common = [of_class for of_class in stayed.values() if len(of_class) >= _SCANS_OF_A_CLASS]
        return min(map(fmean, [*common, [old == new for old, new in pairs]]))
    each = np.array([dice_of_groups(*pair, model.labels.structures.values()) for pair in pairs])
    return float(np.nanmin([*defined_mean(each, 0), 1.0]))


def adapted(model: Model, sample: Callable[[int], Iterable[Scan]], available: int) -> Adaptation:
    """For a site, of whose ``available`` scans ``sample`` reads so many.

    It learns to repeat its surer results on warped and altered views. The first model stays unless
    the new one is steadier between views, and has not drifted.
    """
    model, random = as_trained(model, "adapt"), np.random.RandomState(0)
    most = (
        _MOST_VOLUMES if any(s.is_volume for s in islice(sample(available), 1)) else _MOST_PICTURES
    )
    count, before, samples = min(available, most, model.most_cases), [], []
    for prepared, result in _results(model, sample(count)):
        before.append(_Answer.of(result))
        patches = model.patches_per_scan(count)
        samples.append(prepared.samples(_target(model, result), patches, random))
    if not before:
        raise InputError("None of the scans suits this model, so it cannot adapt to them.")

    def first_model(why: str) -> Adaptation:
        return Adaptation(model, False, f"Not adapted, since {why}. The results are as without it.")

    try:
        new = tuned(model, [_of_the_surer(model, before, samples)], STEPS, _RATE, undone=_UNDONE)
    except DivergedError as error:
        return first_model(str(error).rstrip("."))
    any_patch = draw_among([[patch for patches in samples for patch in patches]])
    old, now = (steadiness(one, any_patch) for one in (model, new))
    views = f"the agreement between two views of a scan went from {old:.1%} to {now:.1%}"
    if not now > old + LEAST_STEADYING:
        return first_model(f"it hardly helps: {views}")
    after = [_Answer.of(result) for _, result in _results(new, sample(count))]
    if len(after) != len(before):
        return first_model("the adapted model's outputs are not finite")
    if model.labels.multi_label:
        new, after = _calling_as_often(new, before, after)
    agreement = _agreement(model, before, after)
    agrees = f"its results agree with the first model's to {agreement:.0%}"
    if agreement < LEAST_AGREEMENT:
        return first_model(f"the model drifted: {agrees}")
    return Adaptation(_recentred(new, before, after), True, f"Adapted: {views}, and {agrees}.")
