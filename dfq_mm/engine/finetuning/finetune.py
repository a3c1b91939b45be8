"""Scoring before and after on held-out patients, and then training on all the new cases."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from dfq_mm.data.case_facts.patients import find_patients
from dfq_mm.data.cases import Case, CaseTable
from dfq_mm.data.checks import check_cases
from dfq_mm.data.errors import InputError
from dfq_mm.data.names import printable
from dfq_mm.data.prepared import prepare_cases
from dfq_mm.data.scans import read_case
from dfq_mm.data.splits import Split, held_out_parts, spread_over_sites
from dfq_mm.data.storage.files import atomic_path
from dfq_mm.data.storage.locks import locked_folder
from dfq_mm.data.storage.records import write_record
from dfq_mm.data.storage.tables import write_csv
from dfq_mm.engine.checkpoints.files import read_checkpoint
from dfq_mm.engine.checkpoints.local_paths import data_roots, remove_local_paths
from dfq_mm.engine.checkpoints.saved_config import SEEN, STARTED_FROM, sites_seen
from dfq_mm.engine.checkpoints.seen_cases import seen_cases, seen_marks
from dfq_mm.engine.finetuning.cases import new_cases, source_split
from dfq_mm.engine.predicting.trained import (
    REFERENCE,
    STRAYS,
    TrainedModel,
    load_trained,
)
from dfq_mm.engine.predicting.tuning import Draw, tuned
from dfq_mm.engine.run.selection import BEST
from dfq_mm.inference.predictor import Predictor
from dfq_mm.inference.reference import Reference, ranges_of
from dfq_mm.inference.sources import describe_sources, still_cleaned
from dfq_mm.metrics.protocols import score_structures
from dfq_mm.metrics.results import SUMMARY, CaseScore, summarize

STEPS, _RATE, _ANCHOR = 150, 5e-4, 0.02
CASE_NUMBERS = "finetune_cases.csv"
_SOURCE_CASES = 600


def _draw(model: TrainedModel, cases: Sequence[Case]) -> Draw:
    segments = model.task == "segmentation"
    preprocessing = replace(model.preprocessing, keep_small_pieces=segments)
    prepared = prepare_cases(cases, preprocessing, model.labels if segments else None)

    def draw(random: np.random.RandomState) -> tuple[np.ndarray, np.ndarray]:
        place = prepared.patch(random.randint(len(prepared)), 0.5, random)
        label = cases[prepared.case_index[place[0]]].label
        target = prepared.mask(*place) if segments else model.labels.classes.index(str(label))
        return prepared.image(*place), np.asarray(target)

    return draw


def _rows(model: TrainedModel, cases: Sequence[Case]) -> list[CaseScore]:
    rows = []
    results = Predictor(model, review=False).each(map(read_case, cases))
    for case, (scan, result) in zip(cases, results, strict=True):
        if isinstance(result, InputError):
            raise result
        if result.mask is None:
            chances = zip(model.labels.classes, result.probabilities.tolist(), strict=True)
            correct = {"correct": float(result.label == case.label)}
            scores = {str(case.label): correct | {f"p_{name}": p for name, p in chances}}
        else:
            truth, structures = model.labels.read(case, scan), model.labels.structures
            scores = score_structures(result.mask, truth, structures, model.protocol, scan.spacing)
        rows += [CaseScore(case.site, case.name, *item, case.patient) for item in scores.items()]
    return rows


def _means(model: TrainedModel, rows: Sequence[CaseScore]) -> dict[str, Any] | None:
    return summarize(rows, model.task)["mean"] if rows else None


def _reference(model: TrainedModel, cases: Sequence[Case], split: Split | None) -> Reference:
    """Of the sources and the new cases. Without the sources, their features cannot be renewed."""
    if split:
        return describe_sources(model, (*split.train, *cases), split.val)
    old, new = model.reference, describe_sources(model, cases)
    if not old.ranges:
        return Reference()
    ends = [{n: span[end] for n, span in r.ranges.items()} for r in (old, new) for end in (0, 1)]
    return Reference(sorted({*old.kinds, *new.kinds}), ranges_of(ends), temperature=old.temperature)


def _save(model: TrainedModel, meta: dict[str, Any], path: Path) -> None:
    state = {name: value.cpu() for name, value in model.model.state_dict().items()}
    remove_local_paths(content := {"meta": meta, "state_dict": state}, path.parent)
    with atomic_path(path) as temporary:
        torch.save(content, temporary)


def _write_cases(path: Path, numbers: Mapping[Case, int], folds: Sequence[Sequence[Case]]) -> None:
    """The key to the summary's numbers, which stays on site."""
    fold_of = {case: fold for fold, part in enumerate(folds, start=1) for case in part}
    rows = (
        [
            number,
            *map(printable, (c.site, c.name, c.patient, c.image, c.mask or "")),
            fold_of.get(c),
        ]
        for c, number in numbers.items()
    )
    write_csv(path, ["number", "site", "case", "patient", "image", "mask", "fold"], rows)


def _check_unused(work_dir: Path) -> None:
    if any((work_dir / name).exists() for name in (BEST, SUMMARY, CASE_NUMBERS)):
        raise InputError(f"{work_dir} holds a run already. Choose another --work-dir.")


def finetune(
    checkpoint: str | Path,
    data_root: str | Path,
    work_dir: str | Path,
    *,
    sources: str | Path | None = None,
    steps: int | None = None,
    folds: int = 3,
    device: str | None = None,
    log: Callable[[str], object] = lambda line: None,
) -> dict[str, Any]:
    """Leave ``best.pth`` and ``summary.json`` in ``work_dir``, and return the summary.

    Neither names a case or a path. ``finetune_cases.csv`` says which case each number is.

    Args:
        data_root: a data set, or a folder of predictions in which some are corrected.
        sources: the model's training data, ``"none"``, or by default where it was. Half of each
            batch comes from it. Without it, the weights are held near the checkpoint's.
        folds: the most parts, by patient, in which the score after is measured.
    """
    checkpoint, work_dir, steps = (
        Path(checkpoint),
        Path(work_dir),
        STEPS if steps is None else steps,
    )
    if steps < 1 or folds < 0 or checkpoint.is_dir():
        raise InputError("finetune takes a .pth checkpoint, 1 or more steps, and 0 or more folds.")
    _check_unused(work_dir)
    model, table = load_trained(checkpoint, device), new_cases(Path(data_root), log)
    check_cases(table, model.labels, task=model.task, min_max=False).raise_errors()
    model.preprocessing.check_channel_order(table.channel_names, table.root)
    meta = read_checkpoint(checkpoint)["meta"]
    table = find_patients(table).table
    cases, (source_root, split) = table.cases, source_split(checkpoint, meta, sources, log)
    # The new checkpoint goes on from where the sources are now.
    for root in [source_root] if source_root else data_roots(checkpoint, meta)[:1]:
        meta["dataset_meta"]["dfq_mm"]["data"]["data_root"] = root
    trained_on = {case.image.resolve() for case in split.train} if split else set()
    if again := [case for case in cases if case.image.resolve() in trained_on]:
        raise InputError(f"The model was trained on {again[0].image}. Give it new cases only.")
    seen = set(seen_cases(meta, table))
    if not (unseen := [case for case in cases if case not in seen]):
        raise InputError(
            "The model has been trained or fine-tuned on all of these cases, or on others of "
            "their patients. Add new ones."
        )
    old = [_draw(model, spread_over_sites(split.train, _SOURCE_CASES))] if split else []
    log(f"New cases: {len(cases)}, " + ("mixed with the sources." if old else "on their own."))

    def trained(new: Sequence[Case]) -> TrainedModel:
        start = replace(model, cleaned=still_cleaned(model, new))
        return tuned(start, [_draw(model, new), *old], steps, _RATE, anchor=0 if old else _ANCHOR)

    with locked_folder(work_dir):
        # Another run may have finished there meanwhile.
        _check_unused(work_dir)
        before, after, parts = _rows(model, unseen), [], held_out_parts(cases, folds)
        for number, held_out in enumerate(parts, start=1):
            log(f"Fold {number} of {len(parts)}")
            if scored := [case for case in held_out if case in unseen]:
                after += _rows(trained([case for case in cases if case not in held_out]), scored)
        log("Training on all the new cases")
        final, checked = (
            trained(cases),
            spread_over_sites(split.val, 60) if split and split.val else (),
        )
        numbers = {case: number for number, case in enumerate(cases, start=1)}
        summary = {
            "task": model.task,
            "started_from": printable(checkpoint.name),
            "cases": list(numbers.values()),
            "scored": [numbers[case] for case in unseen],
            "folds": [[numbers[case] for case in part] for part in parts],
            "steps": steps,
            "mixed_with_sources": bool(old),
            "before": _means(model, before),
            "after": _means(model, after),
            "source_before": _means(model, _rows(model, checked)),
            "source_after": _means(model, _rows(final, checked)),
        }
        mixed_in = CaseTable.of(spread_over_sites(split.train, _SOURCE_CASES) if split else ())
        meta[SEEN] = seen_marks(meta, table, mixed_in)
        meta[STARTED_FROM] = list(dict.fromkeys([*sites_seen(meta), *table.sites]))
        meta[STRAYS] = list(final.cleaned)
        meta[REFERENCE] = _reference(final, cases, split).to_dict()
        _save(final, meta, work_dir / BEST)
        _write_cases(work_dir / CASE_NUMBERS, numbers, parts)
        write_record(work_dir / SUMMARY, summary)
    return summary
