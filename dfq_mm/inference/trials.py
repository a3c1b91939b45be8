"""Predicting held-out cases under shifts, to learn what a model's confidence is worth."""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from dfq_mm.data.cases import Case
from dfq_mm.data.labels import IGNORE, LabelScheme
from dfq_mm.data.scans import read_case
from dfq_mm.inference.calibration import WHOLE_CASE, Calibration, Trial, fitted_calibration
from dfq_mm.inference.patches import PreparedScan, Tag, in_batches
from dfq_mm.inference.predictor import Predictor, Result
from dfq_mm.inference.shifts import SHIFTS
from dfq_mm.inference.trained import TrainedModel
from dfq_mm.metrics.surface import dice_of_groups

# The shifted scans are as many as make this many pixels of input, within these numbers.
_PIXELS, _LEAST_SHIFTED, _MOST_SHIFTED = 30_000_000, 2 * len(SHIFTS), 30 * len(SHIFTS)
_SHIFTS_OF_A_CASE = 3, len(SHIFTS)


class _View(NamedTuple):
    case: str
    is_shifted: bool
    truth: np.ndarray


def _views(model: TrainedModel, val: Sequence[Case]) -> Iterator[tuple[PreparedScan, _View]]:
    """A sample of the cases, each as it is and under a few shifts."""
    first = model.prepare(read_case(val[0]))
    pixels = len(first.origins) * math.prod(first.box)
    least, most = _SHIFTS_OF_A_CASE
    count = min(max(_PIXELS // pixels, _LEAST_SHIFTED), _MOST_SHIFTED, most * len(val))
    cases, random = model.sample_of(val, count // least), np.random.default_rng(0)
    # Each kind of shift comes at evenly spread strengths, and goes to the cases at random.
    shifts = [
        partial(SHIFTS[n % len(SHIFTS)], strength=(n + 0.5) / count, random=random)
        for n in random.permutation(count).tolist()
    ]
    for number, case in enumerate(cases):
        prepared = first if case == val[0] else model.prepare(read_case(case))
        name, truth = str(case), model.truth(case, prepared.scan)
        yield prepared, _View(name, False, truth)
        for shift in shifts[number :: len(cases)]:
            yield prepared.altered(shift), _View(name, True, truth)


def _true_scores(result: Result, truth: np.ndarray, labels: LabelScheme) -> dict[str, float]:
    """Each Dice that is defined; or else 1 if the case as a whole is right, and 0 if not."""
    if result.mask is not None:
        each = dice_of_groups(result.mask, truth, labels.structures.values())
        dice = {n: d for n, d in zip(labels.structures, each, strict=True) if not math.isnan(d)}
        if result.confidences:
            return dict.fromkeys(result.confidences, 0.0) | dice
        return dice | {WHOLE_CASE: float(not dice)}
    if labels.multi_label:
        called = np.isin(labels.classes, result.findings)
        return {WHOLE_CASE: float(((called == truth) | (truth == IGNORE)).all())}
    return {WHOLE_CASE: float(result.label == labels.classes[truth])}


def raw_results(
    model: TrainedModel, tagged: Iterable[tuple[PreparedScan, Tag]]
) -> Iterator[tuple[Tag, Result]]:
    """Each scan's tag and its result, with raw confidences. One that is not finite is left out."""
    predictor = Predictor(model.uncalibrated())
    for batch in in_batches(tagged):
        results = predictor.of_prepared([[prepared] for prepared, _ in batch])
        for (_, tag), result in zip(batch, results, strict=True):
            if result is not None:
                yield tag, result


def held_out_trials(model: TrainedModel, val: Sequence[Case]) -> Iterator[Trial]:
    """``val`` are one or more cases that the model has not learnt from."""
    for view, result in raw_results(model, _views(model, val)):
        true = _true_scores(result, view.truth, model.labels)
        yield Trial(view.case, view.is_shifted, result.by_part, true)


def calibrated_by(model: TrainedModel, trials: Iterable[Trial]) -> Calibration | None:
    structures = model.labels.structures if model.task == "segmentation" else ()
    return fitted_calibration(list(trials), list(structures))
