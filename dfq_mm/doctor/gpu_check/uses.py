"""Predicting, adapting, fine-tuning and exporting, with a model that the check has trained."""

import os
from pathlib import Path
from statistics import fmean
from typing import Any
from unittest import mock

import numpy as np

from dfq_mm.api import scoring, trained_models
from dfq_mm.data.scans import read_scan
from dfq_mm.doctor.gpu_check.setting import Result, Setting
from dfq_mm.inference.results import Prediction, Predictions
from dfq_mm.inference.tuning import adaptation

# Of a mask's pixels, and of a probability. A GPU convolves in TF32 or fp16.
_MASK_TOLERANCE, _PROBABILITY_TOLERANCE = 0.005, 0.02


def _predicted(setting: Setting, name: str, model: Path, out: str, **options: Any) -> Predictions:
    options.setdefault("device", str(setting.device))
    # A CPU would predict in the bf16 of the training, and be no reference.
    with mock.patch.dict(os.environ, DFQ_MM_BF16="0"):
        scans = setting.new_cases(name)
        return trained_models.predict(model, scans, setting.folder / name / out, **options)


def _scored(setting: Setting, name: str, predictions: Predictions) -> Result:
    if predictions.table:
        right = [row.label == row.input.parent.name for row in predictions.done]
        return setting.scored(name, "accuracy", fmean(right))
    scores = scoring.score(str(predictions.out), setting.new_cases(name), split="all")
    return setting.scored(name, "Dice", scores.summary["mean"]["dice"])


def _difference(first: Prediction, second: Prediction) -> float:
    """The share of two masks' pixels that differ, or the most that a probability does."""
    if first.mask and second.mask:
        return float(np.mean(read_scan(first.mask).array != read_scan(second.mask).array))
    return max(abs(p - second.probabilities[label]) for label, p in first.probabilities.items())


def predict(setting: Setting, name: str, model: Path) -> Result:
    found = _predicted(setting, name, model, "predicted")
    expected = _predicted(setting, name, model, "on_cpu", device="cpu", review=False)
    worst = float(
        np.max([_difference(*two) for two in zip(found.done, expected.done, strict=True)])
    )
    what, allowed = ("of a mask", _MASK_TOLERANCE)
    if found.table:
        what, allowed = ("in a probability", _PROBABILITY_TOLERANCE)
    scored = _scored(setting, name, found)
    faults = [] if worst <= allowed else [f"it is over {allowed:.1%} off the CPU"]
    measured = (
        f"{scored.measured} on {len(found.done)} new cases; off the CPU by {worst:.3%} {what}"
    )
    return Result(measured, [*faults, *scored.faults])


def _after_tuning(setting: Setting, name: str, model: Path, tuned: Predictions) -> Result:
    plain = _predicted(setting, name, model, f"{tuned.out}_before")
    before, after = (_scored(setting, name, predictions) for predictions in (plain, tuned))
    confidences = [[row.confidence for row in each.done] for each in (plain, tuned)]
    faults = ["it changed nothing"] if confidences[0] == confidences[1] else []
    return Result(f"{before.measured} before, {after.measured} after", [*faults, *after.faults])


def adapt(setting: Setting, name: str, model: Path) -> Result:
    """The adapted model is used even where it would fall back, since that would try nothing."""
    steps = setting.sizes.tuning_steps
    with mock.patch.multiple(adaptation, STEPS=steps, LEAST_STEADYING=-1, LEAST_AGREEMENT=0):
        adapted = _predicted(setting, name, model, "adapted", adapt=True)
    return _after_tuning(setting, name, model, adapted)


def finetune(setting: Setting, name: str, model: Path) -> Result:
    """Scored on the cases that it was tuned on."""
    tuned = trained_models.finetune(
        *(model, setting.new_cases(name), setting.folder / name / "finetuning"),
        max_iters=setting.sizes.tuning_steps,
        folds=0,
        device=str(setting.device),
    )
    predictions = _predicted(setting, name, tuned.checkpoint, "finetuned")
    return _after_tuning(setting, name, model, predictions)


def export(setting: Setting, name: str, model: Path) -> Result:
    """``export`` itself refuses a file with which ONNX Runtime does not give torch's results."""
    exported = trained_models.export(model, setting.folder / name / "model.onnx")
    megabytes = exported.model.stat().st_size / 2**20
    return Result(f"{megabytes:.1f} MB, with which ONNX Runtime gives torch's probabilities")
