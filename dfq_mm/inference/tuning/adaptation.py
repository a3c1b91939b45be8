"""Adapting a model to a new site's scans, without labels. Its files are never changed."""

from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np

from dfq_mm.data.errors import InputError
from dfq_mm.data.labels import IGNORE
from dfq_mm.data.scans import Scan
from dfq_mm.inference.models import Model
from dfq_mm.inference.patches import Sample
from dfq_mm.inference.predictor import Predictor, Result
from dfq_mm.inference.trained import TrainedModel, as_trained, draw_among
from dfq_mm.inference.tuning.loop import tuned
from dfq_mm.metrics.findings import matching_threshold

STEPS, _RATE = 60, 1e-4
_MOST_SCANS = 256


def _answer(predictor: Predictor, result: Result) -> np.ndarray:
    """A result as a target. A finding is unknown where its threshold and 0.5 disagree on it."""
    if result.mask is not None:
        return result.mask
    if not predictor.labels.multi_label:
        return np.array(predictor.labels.classes.index(str(result.label)))
    called = result.probabilities >= list(predictor.thresholds.values())
    return np.where(called == (result.probabilities >= 0.5), called, IGNORE)


def _probabilities(model: Model, scans: Iterable[Scan]) -> np.ndarray:
    """``[findings, scans]``, of the scans that suit the model."""
    results = (result for _, result in Predictor(model, review=False).each(scans))
    return np.transpose([r.probabilities for r in results if not isinstance(r, InputError)])


def adapted(model: Model, sample: Callable[[int], Iterable[Scan]], available: int) -> TrainedModel:
    """A copy of ``model`` for a site. ``sample`` reads so many of its ``available`` scans.

    It learns to repeat on warped and altered views what it predicts for the more confident half
    of the scans themselves. That shifts the probabilities of findings, so each threshold then
    moves to call as many scans as before.
    """
    model = as_trained(model, "adapt")
    count = min(available, _MOST_SCANS, model.most_cases)
    new = _with_new_weights(model, sample(count), count)
    if not model.labels.multi_label:
        return new
    before, after = (_probabilities(one, sample(count)) for one in (model, new))
    old = model.reference.thresholds_of(model.labels.classes)
    moved = dict(zip(old, map(matching_threshold, old.values(), before, after), strict=True))
    return replace(new, reference=replace(new.reference, thresholds=moved))


def _with_new_weights(model: TrainedModel, scans: Iterable[Scan], count: int) -> TrainedModel:
    by_class: dict[str | None, list[tuple[float, list[Sample]]]] = {}
    predictor, random = Predictor(model), np.random.RandomState(0)
    for scan, result in predictor.each(scans):
        if not isinstance(result, InputError):
            answer = _answer(predictor, result)
            samples = model.prepare(scan).samples(answer, model.patches_per_scan(count), random)
            by_class.setdefault(result.label, []).append((result.confidence, samples))
    if not by_class:
        raise InputError("None of the scans suits this model, so it cannot adapt to them.")
    # Each predicted class keeps its more confident half, or the commonest would take over.
    pools = []
    for of_class in by_class.values():
        surest = sorted(of_class, key=lambda scan: -scan[0])[: (len(of_class) + 1) // 2]
        pools.append([patch for _, samples in surest for patch in samples])
    if model.labels.multi_label:  # Drawn equally, rare combinations would become common.
        pools = [[patch for pool in pools for patch in pool]]
    return tuned(model, [draw_among(pools)], STEPS, _RATE)
