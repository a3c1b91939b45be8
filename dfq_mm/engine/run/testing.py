"""Scoring a saved checkpoint."""

from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from mmengine import Config

from dfq_mm.data.errors import InputError
from dfq_mm.data.splits import Split
from dfq_mm.data.storage.once import reading_once
from dfq_mm.data.storage.records import folder_name
from dfq_mm.display import warn
from dfq_mm.engine.auto.planner import AUTO
from dfq_mm.engine.checkpoints.files import read_checkpoint
from dfq_mm.engine.checkpoints.local_paths import training_data
from dfq_mm.engine.checkpoints.migrations import upgrade_config
from dfq_mm.engine.checkpoints.saved_config import (
    WEIGHT_SOURCES,
    dataset_block,
    differences,
    saved_settings,
)
from dfq_mm.engine.checkpoints.seen_cases import site_was_seen
from dfq_mm.engine.datasets.data_block import case_metric, data_settings, set_data
from dfq_mm.engine.datasets.multi_site import SplitSettings
from dfq_mm.engine.run.configs import RunOptions, load_config
from dfq_mm.engine.run.earlier_run import keep_preprocessing
from dfq_mm.engine.run.evaluation import score_run
from dfq_mm.engine.run.run_folder import check_work_dir, holding, holds_a_run
from dfq_mm.engine.run.runner import build_runner
from dfq_mm.engine.run.settings import RunSettings
from dfq_mm.metrics.finished_run import FinishedRun

_NO_EFFECT_ON_PREDICTIONS = (*WEIGHT_SOURCES, "rdwt_", "loss", "drop", "train_cfg", "test_cfg")


def _check_same_network(cfg: Config, meta: Any, stated: set[str], checkpoint: Path) -> None:
    """Settings such as ``decoupled_stages`` change what the weights compute, but not their keys."""
    upgrade_config(cfg, meta)
    saved = saved_settings(meta).get("model", cfg.model)
    changes = differences(saved, cfg.model, (*_NO_EFFECT_ON_PREDICTIONS, "sort_stages"), "model")
    unasked = [change for change in changes if change.partition(":")[0] not in stated]
    if unasked:
        raise InputError(
            f"{checkpoint} does not fit the config's model ({'; '.join(unasked[:3])}). "
            "Use the config.py in the checkpoint's folder."
        )


@reading_once()
def score_checkpoint(
    config: str | Path,
    checkpoint: str | Path,
    options: RunOptions | None = None,
    protocol: str | None = None,
    absent: str | None = None,
) -> FinishedRun:
    """Score a checkpoint. The data and the target site default to those that it was trained with.

    The results go to ``options.work_dir``, by default a new folder beside the checkpoint.
    ``protocol`` and ``absent`` overrule those of the config's ``CaseMetric``.
    """
    options, checkpoint = options or RunOptions(), Path(checkpoint)
    if config == AUTO:
        planned = checkpoint.with_name("config.py")
        raise InputError(f"in place of {AUTO}, name the config that it planned: {planned}")
    meta = read_checkpoint(checkpoint, "meta")["meta"]
    block = dataset_block(meta)
    cfg = load_config(config, replace(options, data_root=None, target_site=None))
    cfg.load_from, cfg.resume = str(checkpoint), False
    if data_settings(cfg) is None:
        cfg.work_dir = str(options.work_dir or checkpoint.parent / "test")
        with holding(Path(cfg.work_dir), cfg.get("launcher")):
            build_runner(cfg).test()
        return FinishedRun(Path(cfg.work_dir), checkpoint, None)

    stated = {option.partition("=")[0] for option in options.cfg_options}
    _check_same_network(cfg, meta, stated, checkpoint)
    # Any other key of a dataset, such as its pipeline, could name code.
    split_keys = {field.name for field in fields(SplitSettings)}
    saved = training_data(checkpoint, meta) if block else {}
    trained = {key: value for key, value in saved.items() if key in split_keys}
    trained |= {"preprocessing": block["preprocessing"]} if block else {}
    data = {k: v for k, v in trained.items() if not any(s.startswith(f"data.{k}") for s in stated)}
    if options.data_root is not None:
        data["data_root"] = str(options.data_root)
    if options.target_site is not None:
        data |= {"target_site": options.target_site, "source_sites": None}
    set_data(cfg, {**data, "test_only": True})
    keep_preprocessing(cfg, meta)
    settings = RunSettings.read(cfg)
    table, split = settings.read_table()
    if not split.test:
        raise InputError(f"{checkpoint} was trained on every site. Name one with --target-site.")
    if not trained.get("intra_site") and site_was_seen(meta, table, split.target_site):
        site = split.target_site
        warn([f"The model was trained on patients of {site}: this is no unseen score."])

    metric = case_metric(cfg)
    if protocol and settings.task == "segmentation":
        metric["protocol"] = protocol
    if absent and settings.task == "segmentation":
        metric["absent"] = absent
    suffix = protocol or metric.get("protocol", "strict")
    suffix += f"_{folder_name(metric['absent'])}" if metric.get("absent") else ""
    default = checkpoint.parent / f"test_{folder_name(split.target_site)}_{suffix}"
    work_dir = Path(options.work_dir or default)
    if holds_a_run(work_dir):
        work_dir /= default.name
    cfg.work_dir = str(work_dir)
    check_work_dir(work_dir, table)
    rule = saved_settings(meta).get("selection") if "best_score" in meta else None
    with holding(work_dir, cfg.get("launcher")):
        settings.check_data(table, Split((), (), split.test, (), split.target_site))
        split = Split((), (), split.test, tuple(block.get("source_sites", ())), split.target_site)
        runner = build_runner(cfg)
        runner.call_hook("before_run")
        run_facts = {"checkpoint": str(checkpoint.resolve())}
        run = score_run(runner, work_dir, settings, table, split, checkpoint, str(rule), run_facts)
        runner.call_hook("after_run")
    return run
