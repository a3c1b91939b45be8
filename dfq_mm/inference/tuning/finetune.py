"""Scoring before and after on held-out patients, and then training on all the new cases."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from dfq_mm.data.case_facts.patients import find_patients
from dfq_mm.data.cases import Case, CaseTable
from dfq_mm.data.checks import check_cases
from dfq_mm.data.discovery.channels import check_channel_order
from dfq_mm.data.errors import InputError
from dfq_mm.data.names import as_spelt_in, printable
from dfq_mm.data.splits import held_out_parts
from dfq_mm.data.storage.locks import locked_folder
from dfq_mm.data.storage.records import write_record
from dfq_mm.data.storage.tables import write_csv
from dfq_mm.inference.calibration import Trial
from dfq_mm.inference.case_scores import case_scores
from dfq_mm.inference.defaults import FINETUNE_FOLDS, FINETUNE_STEPS
from dfq_mm.inference.models import BEST, Model, load_model
from dfq_mm.inference.reference import Reference
from dfq_mm.inference.results import FineTuned
from dfq_mm.inference.sources import describe_sources, still_cleaned, widened_reference
from dfq_mm.inference.trained import TrainedModel, as_trained
from dfq_mm.inference.trials import calibrated_by, held_out_trials
from dfq_mm.inference.tuning.corrections import cases_to_score, new_cases
from dfq_mm.inference.tuning.loop import tuned
from dfq_mm.metrics.change import measured_change
from dfq_mm.metrics.results import SUMMARY, CaseScore, scored_task, summarize

_RATE, _ANCHOR = 5e-4, 0.02
CASE_NUMBERS = "finetune_cases.csv"


def _means(model: Model, rows: Sequence[CaseScore]) -> dict[str, Any] | None:
    return summarize(rows, scored_task(model.task, model.labels))["mean"] if rows else None


def _with_sources(
    model: TrainedModel, root: str | Path | None, log: Callable[[str], object]
) -> TrainedModel:
    if str(root) == "none":
        return model
    try:
        sources = model.find_sources(root)
    except InputError as error:
        raise InputError(f"--sources {root} is not what the model trained on: {error}") from error
    if sources is None:
        roots = model.source_roots()
        problem = f"at {roots[0]} has changed" if roots else "was not found"
        log(f"The source data {problem}. --sources can name it.")
    return replace(model, sources=sources)


def _spelt_as(classes: Sequence[str], table: CaseTable) -> CaseTable:
    """With each case's class as the model spells it, such as ``stroma`` for ``Stroma``."""
    spelt = dict(zip(table.class_names, as_spelt_in(classes, table.class_names), strict=True))
    cases = (replace(case, label=spelt.get(case.label or "", case.label)) for case in table.cases)
    return replace(table, cases=tuple(cases))


def _unseen_cases(model: TrainedModel, table: CaseTable) -> list[Case]:
    """Those that may be scored: of patients that the model has not learnt from."""
    source_cases = model.sources.split.train if model.sources else ()
    trained_on = {case.image.resolve() for case in source_cases}
    if again := [case for case in table.cases if case.image.resolve() in trained_on]:
        raise InputError(f"The model was trained on {again[0].image}. Give it new cases only.")
    seen = set(model.seen_cases(table))
    if not (unseen := [case for case in table.cases if case not in seen]):
        raise InputError(
            "The model has been trained or fine-tuned on all of these cases, or on others of "
            "their patients. Add new ones."
        )
    return unseen


def _reference(first: TrainedModel, final: TrainedModel, cases: Sequence[Case]) -> Reference:
    """Of the sources and the new cases."""
    if first.sources is None:
        return widened_reference(first, final, cases)
    split = first.sources.split
    return describe_sources(final, (*split.train, *cases), split.val)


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
    if any((work_dir / name).exists() for name in (BEST, "nnUNet_results", SUMMARY, CASE_NUMBERS)):
        raise InputError(f"{work_dir} holds a run already. Choose another --work-dir.")


def finetune(
    checkpoint: str | Path | Model,
    data_root: str | Path,
    work_dir: str | Path,
    *,
    sources: str | Path | None = None,
    steps: int = FINETUNE_STEPS,
    folds: int = FINETUNE_FOLDS,
    device: str | None = None,
    log: Callable[[str], object] = lambda line: None,
) -> FineTuned:
    """Leave the new model, in its host's format, and ``summary.json`` in ``work_dir``.

    Neither names a case or a path. ``finetune_cases.csv`` says which case each number is. If
    tuning lowers the score on held-out patients, the new model has the first one's weights.

    Args:
        data_root: a data set, or a folder of predictions in which some are corrected or accepted.
        sources: the model's training data, ``"none"``, or by default where it was. Half of each
            batch comes from it. Without it, the weights are held near the checkpoint's.
        folds: the most parts, by patient, in which the score after is measured.
    """
    work_dir = Path(work_dir)
    if steps < 1 or folds < 0:
        raise InputError("finetune takes 1 or more steps, and 0 or more folds.")
    _check_unused(work_dir)
    model = as_trained(load_model(checkpoint, device), "fine-tune")
    table = new_cases(Path(data_root), log, model.labels.classes)
    if model.task == "classification" and not table.multi_label:
        table = _spelt_as(model.labels.classes, table)
    labels = model.labels_for(table.cases[0])
    if model.task == "classification" and table.multi_label and not labels.multi_label:
        raise InputError(
            f"The cases of {table.root} have several labels each, and this model picks one class. "
            "Give each case one, or train anew."
        )
    check_cases(table, labels, task=model.task, min_max=False).raise_errors()
    check_channel_order(model.channel_names, table.channel_names, table.root)
    model, table = _with_sources(model, sources, log), find_patients(table).table
    cases, unseen = table.cases, cases_to_score(table, _unseen_cases(model, table), log)
    split = model.sources.split if model.sources else None
    source_draws = [model.draw_from(model.sample_of(split.train))] if split else []
    log(f"New cases: {len(cases)}, " + ("mixed with the sources." if split else "on their own."))

    def trained(new: Sequence[Case]) -> TrainedModel:
        start, draws = replace(model, cleaned=still_cleaned(model, new)), [model.draw_from(new)]
        return tuned(start, draws + source_draws, steps, _RATE, anchor=0 if split else _ANCHOR)

    with locked_folder(work_dir):
        # Another run may have finished there meanwhile.
        _check_unused(work_dir)
        before, after, parts = case_scores(model, unseen), [], held_out_parts(cases, folds)
        # The first model's calibration does not hold for new weights.
        calibrates_on_folds, trials = not (split and split.val), list[Trial]()
        for number, held_out in enumerate(parts, start=1):
            log(f"Fold {number} of {len(parts)}")
            if scored := [case for case in held_out if case in unseen]:
                of_fold = trained([case for case in cases if case not in held_out])
                after += case_scores(of_fold, scored)
                trials += held_out_trials(of_fold, scored) if calibrates_on_folds else ()
        means = [_means(model, rows) for rows in (before, after)]
        task = scored_task(model.task, model.labels)
        change = measured_change(before, after, task)
        final, is_worse = model, change is not None and change["mean"] < 0
        if not is_worse:
            log("Training on all the new cases")
            final = trained(cases)
            reference = _reference(model, final, cases)
            if calibrates_on_folds:
                reference = replace(reference, calibration=calibrated_by(final, trials))
            final = replace(final, reference=reference)
        validation = model.sample_of(split.val, model.most_cases // 10) if split else ()
        numbers = {case: number for number, case in enumerate(cases, start=1)}
        summary = {
            "task": task,
            "started_from": printable(model.path.name),
            "cases": list(numbers.values()),
            "scored": [numbers[case] for case in unseen],
            "folds": [[numbers[case] for case in part] for part in parts],
            "steps": steps,
            "mixed_with_sources": bool(split),
            "before": means[0],
            "after": means[1],
            "change": change,
            "kept_first_weights": is_worse,
            "source_before": _means(model, case_scores(model, validation)),
            "source_after": _means(model, case_scores(final, validation)),
        }
        saved = final.save(work_dir, replace(table, cases=()) if is_worse else table)
        _write_cases(work_dir / CASE_NUMBERS, numbers, parts)
        write_record(work_dir / SUMMARY, summary)
    return FineTuned(saved, work_dir, summary)
