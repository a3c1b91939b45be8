"""A whole run: check, train, select, and score the unseen site once."""

import copy
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from mmengine import Config

from dfq_mm.data.splits import Split
from dfq_mm.data.storage.literals import config_source
from dfq_mm.data.storage.once import reading_once
from dfq_mm.data.storage.records import folder_name
from dfq_mm.display import warn
from dfq_mm.engine.checkpoints.files import latest_checkpoint, read_checkpoint
from dfq_mm.engine.checkpoints.migrations import upgrade_config
from dfq_mm.engine.checkpoints.seen_cases import DataRecord, describe_data
from dfq_mm.engine.datasets.data_block import data_settings, fill_test_pipeline, site_datasets
from dfq_mm.engine.datasets.mirroring import mirrored_sides
from dfq_mm.engine.run.earlier_run import continue_run
from dfq_mm.engine.run.evaluation import score_run
from dfq_mm.engine.run.resuming import DataRecordHook
from dfq_mm.engine.run.run_folder import RunFolderHook, check_work_dir, default_work_dir, holding
from dfq_mm.engine.run.runner import SECONDS, build_runner, training_precision
from dfq_mm.engine.run.selection import BEST, LAST, SELECTIONS, save_weights, saved_meta
from dfq_mm.engine.run.settings import RunSettings, check_heads
from dfq_mm.engine.run.training_settings import PLAN, check_same_training
from dfq_mm.metrics.detection import never_found
from dfq_mm.metrics.finished_run import FinishedRun
from dfq_mm.metrics.learning_curve import save_learning_curve


def _plan_selection(cfg: Config, split: Split) -> str:
    """Add the hooks and the validation that the selection rule needs, and return the rule."""
    if cfg.selection != "oracle" and not (split.val and cfg.get("val_dataloader")):
        cfg.selection = "last"
    if not split.val and cfg.selection != "oracle":
        cfg.val_dataloader = cfg.val_evaluator = cfg.val_cfg = None
    hooks = list(cfg.get("custom_hooks") or [])
    wanted = {
        "RunRecordHook": True,
        "SelectionHook": SELECTIONS[cfg.selection] != "last",
        "UnseenGapHook": cfg.get("unseen_gap", False),
    }
    present = {hook["type"] for hook in hooks}
    cfg.custom_hooks = hooks + [{"type": n} for n, on in wanted.items() if on and n not in present]
    for part, dataset in site_datasets(cfg):
        if part == "val":
            dataset["part"] = "test" if cfg.selection == "oracle" else "val"
            if SELECTIONS[cfg.selection] != "last":
                # A sample serves to watch a run, but not to choose its weights.
                dataset.pop("max_cases", None)
    return cfg.selection


def _build_and_train(cfg: Config, to_save: Config, resumed: Path | None, data: DataRecord) -> Any:
    """Returns the runner. ``to_save`` is the config as it was given, for the run's folder."""
    if resumed:
        check_same_training(cfg, resumed)
        upgrade_config(to_save, read_checkpoint(resumed, "meta")["meta"])
    saving = (cfg.get("default_hooks") or {}).get("checkpoint") or {}
    # mmengine up to 0.10.7 removes a checkpoint before it writes the next, which may find no room.
    if saving.get("max_keep_ckpts") == 1:
        saving["max_keep_ckpts"] = 2
    # A checkpoint holds no gradients, so one within an accumulation would lose those so far.
    if saving.get("interval", 0) > 0 and not saving.get("by_epoch", True):
        saving["interval"] += -saving["interval"] % cfg.optim_wrapper.get("accumulative_counts", 1)
    runner = build_runner(cfg)
    check_heads(runner.model)
    # Without this folder's own settings, the saved config can start another run.
    for key in ("work_dir", "resume", "launcher"):
        to_save.pop(key, None)
    fill_test_pipeline(to_save)
    runner.register_hook(RunFolderHook(config_source(to_save.to_dict())))
    runner.register_hook(DataRecordHook(data))
    runner.train()
    return runner


@reading_once()
def train(cfg: Config) -> FinishedRun:
    """Run a config from ``load_config``, and leave ``cases.csv`` and ``summary.json``."""
    cfg, to_save = copy.deepcopy(cfg), copy.deepcopy(cfg)
    default_dir = default_work_dir(cfg.method)
    if data_settings(cfg) is None:
        cfg.setdefault("work_dir", str(default_dir))
        with holding(Path(cfg.work_dir), cfg.get("launcher")):
            _build_and_train(cfg, to_save, continue_run(cfg), {})
        return FinishedRun(Path(cfg.work_dir), latest_checkpoint(cfg.work_dir), None)

    if "work_dir" not in cfg:
        _, split = RunSettings.read(cfg).read_table()
        cfg.work_dir = str(default_dir / folder_name(split.target_site))
    resumed = continue_run(cfg)
    settings = RunSettings.read(cfg)
    table, split = settings.read_table()
    check_work_dir(work_dir := Path(cfg.work_dir), table)
    with holding(work_dir, cfg.get("launcher")):
        settings.check_data(table, split)
        warn(mirrored_sides(cfg.to_dict(), settings.labels.classes))
        selection = _plan_selection(cfg, split)
        started = time.monotonic()
        runner = _build_and_train(cfg, to_save, resumed, describe_data(table, split))
        facts: dict[str, Any] = {
            "train_seconds": runner.message_hub.get_info(SECONDS, 0) + time.monotonic() - started,
            "max_iters": runner.max_iters,
            "precision": training_precision(runner),
            **({PLAN: dict(cfg[PLAN])} if PLAN in cfg else {}),
        }
        checkpoint = work_dir / (LAST if selection == "last" else BEST)
        is_saved = saved_meta(runner, checkpoint.name).get("iter") == runner.iter
        if SELECTIONS[selection] == "last" and not is_saved:
            save_weights(runner, checkpoint.name)
        run = score_run(runner, work_dir, settings, table, split, checkpoint, selection, facts)
    if run.summary is None:
        return run
    if run.summary["target_was_seen"] and not settings.split.intra_site:
        site = split.target_site
        warn([f"The weights were trained on cases of {site}: this is no unseen score."])
    curve, advice = save_learning_curve(work_dir, never_found(run.summary["source"]))
    return replace(run, curve=curve, advice=advice)
