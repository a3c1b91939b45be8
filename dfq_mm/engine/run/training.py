"""A whole run: check, train, select, and score the unseen site once."""

import copy
import re
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mmengine.registry import RUNNERS

from dfq_mm.data.cases import CaseTable
from dfq_mm.data.splits import Split
from dfq_mm.engine.host.data_block import data_settings, site_datasets
from dfq_mm.engine.host.saved_config import STARTED_FROM, sites_seen
from dfq_mm.engine.host.tasks import Task
from dfq_mm.engine.run import preflight
from dfq_mm.engine.run.evaluation import load_weights, score_part, write_run
from dfq_mm.engine.run.resuming import check_same_training, latest_checkpoint
from dfq_mm.engine.run.run_folder import RunFolderHook, check_work_dir
from dfq_mm.engine.run.selection import BEST, SELECTIONS


@dataclass(frozen=True)
class FinishedRun:
    """``summary`` is ``summary.json``, or ``None`` without a multi-site dataset or off rank 0."""

    work_dir: Path
    checkpoint: Path | None
    summary: dict[str, Any] | None


def folder_name(site: str | None) -> str:
    """A name as one safe path component."""
    return re.sub(r"[^\w-]+", "-", site or "all-sites").strip("-") or "site"


def build_runner(cfg: Any) -> Any:
    """The config's ``runner_type``, by default ``SiteRunner``."""
    Task.load_host(preflight.task_of(cfg))
    cfg.setdefault("runner_type", "SiteRunner")
    return RUNNERS.build(cfg)


def _plan_selection(cfg: Any, split: Split) -> None:
    """Add the hooks and the validation that the selection rule needs."""
    if cfg.selection == "source" and not (split.val and cfg.get("val_dataloader")):
        cfg.selection = "last"
    if not split.val and cfg.selection != "oracle":
        cfg.val_dataloader = cfg.val_evaluator = cfg.val_cfg = None
    hooks = list(cfg.get("custom_hooks") or [])
    wanted = {
        "RunRecordHook": True,
        "SelectionHook": cfg.selection != "last",
        "UnseenGapHook": cfg.get("unseen_gap", False),
    }
    present = {hook["type"] for hook in hooks}
    cfg.custom_hooks = hooks + [{"type": n} for n, on in wanted.items() if on and n not in present]
    for part, dataset in site_datasets(cfg):
        if part == "val":
            dataset["part"] = "test" if cfg.selection == "oracle" else "val"


def _start(cfg: Any, as_given: Any) -> Any:
    latest = latest_checkpoint(cfg.work_dir) if cfg.resume else None
    if latest is not None:
        check_same_training(cfg, latest)
    runner = build_runner(cfg)
    runner.register_hook(RunFolderHook(as_given))
    runner.train()
    return runner


def train(cfg: Any) -> FinishedRun:
    """Run a config from ``load_config``, and leave ``cases.csv`` and ``summary.json``."""
    cfg, as_given = copy.deepcopy(cfg), copy.deepcopy(cfg)
    default_dir = Path("work_dirs", folder_name(cfg.method))
    if data_settings(cfg) is None:
        cfg.setdefault("work_dir", str(default_dir))
        _start(cfg, as_given)
        return FinishedRun(Path(cfg.work_dir), latest_checkpoint(cfg.work_dir), None)

    table, split = preflight.read_table(cfg)
    cfg.setdefault("work_dir", str(default_dir / folder_name(split.target_site)))
    check_work_dir(Path(cfg.work_dir), table)
    preflight.check_data(cfg, table, split)
    _plan_selection(cfg, split)
    started = time.monotonic()
    runner = _start(cfg, as_given)
    return _score(runner, cfg, table, split, {"train_seconds": time.monotonic() - started})


def _score(
    runner: Any, cfg: Any, table: CaseTable, split: Split, run: dict[str, Any]
) -> FinishedRun:
    work_dir = Path(cfg.work_dir)
    if cfg.selection == "last":
        meta = {"epoch": runner.epoch, "iter": runner.iter}
        runner.save_checkpoint(runner.work_dir, "last.pth", None, False, False, meta)
    checkpoint = work_dir / ("last.pth" if cfg.selection == "last" else BEST)
    meta = load_weights(runner, checkpoint)
    run |= {
        "selection": SELECTIONS[cfg.selection],
        "checkpoint": checkpoint.name,
        "iteration": meta["iter"],
        "max_iters": runner.max_iters,
        "seed": runner.seed,
        "source_sites": list(split.source_sites),
        "target_was_seen": split.target_site in sites_seen(meta),
    }
    if split.target_site in runner.message_hub.get_info(STARTED_FROM, []):
        runner.logger.warning(
            f"The starting weights were trained on {split.target_site}: this is no unseen score."
        )
    source = score_part(runner, "val") if split.val else None
    target = score_part(runner, "test") if split.test else None
    return FinishedRun(work_dir, checkpoint, write_run(runner, table, split, target, source, run))
