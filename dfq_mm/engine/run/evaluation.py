"""Scoring a checkpoint with a runner's test loop, and writing the run's results."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from mmengine.dist import barrier, is_main_process

from dfq_mm.data.cases import CaseTable
from dfq_mm.data.errors import InputError
from dfq_mm.data.splits import Split
from dfq_mm.display import warn
from dfq_mm.engine.checkpoints.files import amend_checkpoint, read_checkpoint
from dfq_mm.engine.checkpoints.seen_cases import site_was_seen
from dfq_mm.engine.host.tasks import BF16, Task, unwrapped
from dfq_mm.engine.predicting.metric import BaseCaseMetric
from dfq_mm.engine.predicting.trained import REFERENCE, STRAYS, USE_ITS_CONFIG, load_trained
from dfq_mm.engine.run.runner import scoring_loop
from dfq_mm.engine.run.selection import SELECTIONS
from dfq_mm.engine.run.settings import RunSettings
from dfq_mm.engine.run.training_settings import run_settings
from dfq_mm.inference.networks import device_facts, load_all_weights
from dfq_mm.inference.reference import Reference
from dfq_mm.inference.sources import describe_sources
from dfq_mm.metrics.findings import finding_row
from dfq_mm.metrics.finished_run import FinishedRun
from dfq_mm.metrics.results import CaseScore, scored_task, write_results
from dfq_mm.metrics.run_records import RunFacts

_HOSTS = ("mmengine", "mmcv", "mmsegmentation", "mmpretrain")
_PACKAGES = ("torch", "numpy", *_HOSTS, "mmcv-lite", *(f"onedl-{name}" for name in _HOSTS))


def _load_weights(runner: Any, path: Path) -> dict[str, Any]:
    """Give the model, and any weight average, exactly these weights. Returns the file's meta."""
    barrier()
    checkpoint = read_checkpoint(path)
    load_all_weights(unwrapped(runner.model), checkpoint["state_dict"], path, USE_ITS_CONFIG)
    for hook in runner.hooks:
        if hasattr(hook, "ema_model"):
            hook.ema_model.module.load_state_dict(checkpoint["state_dict"])
    return checkpoint["meta"]


def _score_part(runner: Any, part: str, **metric_settings: Any) -> BaseCaseMetric:
    """Run the config's test loader and evaluator on a part, and return their ``CaseMetric``."""
    # Hooks look the loader up through the runner's own loop.
    loop = runner._test_loop = scoring_loop(runner, part, **metric_settings)
    runner.logger.info("Scoring " + ("source validation." if part == "val" else "the target site."))
    # mmengine up to 0.10.7 would log the previous part's sites again beside this part's.
    for key in [key for key in runner.message_hub.log_scalars if key.startswith("test/")]:
        del runner.message_hub.log_scalars[key]
    loop.run()
    return next(m for m in loop.evaluator.metrics if isinstance(m, BaseCaseMetric))


def _decide_cleaning(
    runner: Any, checkpoint: Path, structures: Sequence[str]
) -> tuple[list[str], BaseCaseMetric]:
    """Score source validation, cleaning the structures that clearly gain by losing stray pieces.

    Returns those structures, which the checkpoint records too, and the scores.
    """
    metric: Any = _score_part(runner, "val", **{STRAYS: []}, try_strays=structures)
    chosen = metric.cleaned
    if chosen:
        print(f"Stray pieces of {', '.join(chosen)} are removed, which helps on validation.")
    if is_main_process():
        amend_checkpoint(checkpoint, {STRAYS: chosen})
    return chosen, metric


def _describe_training_data(
    checkpoint: Path, split: Split, source_rows: Sequence[CaseScore]
) -> Reference:
    """Give a checkpoint the description of its training data that flags and thresholds need."""
    try:
        model = load_trained(checkpoint)
    except InputError as error:
        warn([f"`predict` will not take this checkpoint: {error}"])
        return Reference()
    reference = describe_sources(model, split.train, split.val, source_rows)
    amend_checkpoint(checkpoint, {REFERENCE: reference.to_dict()})
    return reference


def _at_thresholds(rows: Sequence[CaseScore], thresholds: Mapping[str, float]) -> list[CaseScore]:
    """Findings' rows, called anew. The metric ran before validation had set the thresholds."""
    return [
        replace(row, scores=finding_row(truth, probability, thresholds[row.structure]))
        for row in rows
        for truth, probability in [(row.scores["truth"], row.scores["probability"])]
    ]


def score_run(
    runner: Any,
    work_dir: Path,
    settings: RunSettings,
    table: CaseTable,
    split: Split,
    checkpoint: Path,
    selection: str,
    run_facts: dict[str, Any],
) -> FinishedRun:
    """Score the split's validation and test cases. ``run_facts`` go into the summary."""
    meta = _load_weights(runner, checkpoint)
    undecided, source = settings.undecided_cleaning, None
    cleaning = {STRAYS: [n for n in undecided if n in meta.get(STRAYS, ())]} if undecided else {}
    with Task.of(runner.model).predicting_in(bf16=bool(meta.get(BF16))):
        if undecided and split.val:
            cleaning[STRAYS], source = _decide_cleaning(runner, checkpoint, undecided)
        elif split.val:
            source = _score_part(runner, "val")
        target = _score_part(runner, "test", **cleaning) if split.test else None
    if not is_main_process():
        return FinishedRun(work_dir, checkpoint, None)
    rows, source_rows = (metric.rows if metric else [] for metric in (target, source))
    # After training, the checkpoint must be complete before the summary marks the run finished.
    reference = Reference.from_dict(meta.get(REFERENCE, {}), checkpoint)
    if split.train:
        reference = _describe_training_data(checkpoint, split, source_rows)
        run_facts = run_facts | {"settings": run_settings(checkpoint)}
    if settings.labels.multi_label:
        thresholds = reference.thresholds_of(settings.labels.classes)
        rows, source_rows = (_at_thresholds(part, thresholds) for part in (rows, source_rows))
        run_facts = run_facts | {"thresholds": thresholds}
    facts = RunFacts(
        method=settings.method,
        data_root=settings.split.data_root,
        target_site=split.target_site,
        source_sites=split.source_sites,
        seed=meta.get("seed"),
        selection=SELECTIONS.get(selection, "as given"),
        checkpoint=checkpoint.name,
        iteration=meta.get("iter"),
    )
    protocol = getattr(target or source, "protocol", None)
    summary = write_results(
        work_dir,
        rows,
        task=scored_task(settings.task, settings.labels),
        protocol=protocol.name if protocol else "strict",
        source_rows=source_rows,
        run={
            **facts.describe(table, _PACKAGES),
            **device_facts(next(runner.model.parameters()).device),
            **run_facts,
            "target_was_seen": site_was_seen(meta, table, split.target_site),
            "config": settings.config,
            "intra_site": bool(settings.split.intra_site),
            "distance_unit": getattr(target or source, "distance_unit", None),
            "largest_component": protocol.largest_component if protocol else None,
            STRAYS: getattr(target or source, "cleaned", None),
            "fill_holes": protocol.fill_holes if protocol else None,
            **({"absent": protocol.absent} if protocol else {}),
        },
    )
    return FinishedRun(work_dir, checkpoint, summary)
