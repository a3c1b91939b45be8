"""Resuming the same run, to the same or a later end."""

import copy
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from mmengine import Config
from mmengine.hooks import Hook

from dfq_mm.data.cases import CaseTable
from dfq_mm.data.errors import InputError
from dfq_mm.data.splits import Split
from dfq_mm.engine.checkpoints.saved_config import keep_head, saved_settings
from dfq_mm.engine.predicting.trained import read_checkpoint
from dfq_mm.engine.run.selection import is_whole
from dfq_mm.engine.run.training_settings import changed_settings
from dfq_mm.metrics.protocols import PERFECT, get_protocol

_SCHEDULED = ("lr", "betas", "momentum", "weight_decay")
_DATA, _PROCESSES = "dfq_mm_data", "dfq_mm_processes"

#: For each site, its number of ``cases`` and a ``digest`` of their rows and files.
DataRecord = Mapping[str, Mapping[str, Any]]


def describe_data(table: CaseTable, split: Split) -> DataRecord:
    """Of the sites that a run uses. It names no case, since checkpoints are passed on."""
    used = {case.site for case in (*split.train, *split.val, *split.test)}
    tables = {site: replace(table, cases=table.of_site(site)) for site in sorted(used)}
    return {site: {"cases": len(t.cases), "digest": t.fingerprint()} for site, t in tables.items()}


class DataRecordHook(Hook):
    """Saves with each checkpoint the run's data and number of processes, and refuses others."""

    def __init__(self, data: DataRecord) -> None:
        self.data = data

    def before_save_checkpoint(self, runner: Any, checkpoint: dict[str, Any]) -> None:
        checkpoint["meta"].update({_DATA: self.data, _PROCESSES: runner.world_size})

    def after_load_checkpoint(self, runner: Any, checkpoint: dict[str, Any]) -> None:
        if not runner._resume:
            return
        meta = checkpoint.get("meta", {})
        check_same_files(meta, self.data, runner.work_dir)
        if meta.get(_PROCESSES, runner.world_size) != runner.world_size:
            raise InputError(
                f"the run in {runner.work_dir} began with a batch in each of {meta[_PROCESSES]} "
                f"processes, and this one has {runner.world_size}. Launch it as before, or use "
                "another --work-dir."
            )


def latest_checkpoint(folder: str | Path) -> Path | None:
    """The furthest whole periodic checkpoint. ``last_checkpoint`` goes stale when a folder moves.

    Raises:
        InputError: There are some, and all are damaged.
    """
    found = {
        int(match[1]): path
        for path in Path(folder).glob("*.pth")
        if (match := re.fullmatch(r"(?:iter|epoch)_(\d+)\.pth", path.name))
    }
    newest_first = [found[number] for number in sorted(found, reverse=True)]
    whole = next(filter(is_whole, newest_first), None)
    if found and whole is None:
        raise InputError(
            f"every checkpoint to resume from in {folder} is damaged: "
            f"{', '.join(path.name for path in newest_first)}. Copy one there again, or delete "
            "them to train from the start."
        )
    return whole


def check_same_training(cfg: Config) -> None:
    """Refuse to resume with settings by which the run would train otherwise than it began."""
    path = latest_checkpoint(cfg.work_dir) or Path(cfg.get("load_from") or "").expanduser()
    checkpoint = read_checkpoint(path) if path.is_file() else {}
    if "optimizer" not in checkpoint:
        return
    meta = checkpoint.setdefault("meta", {})
    keep_head(cfg.model, meta)
    if changes := changed_settings(cfg, checkpoint):
        raise InputError(
            f"{path} belongs to a run with other settings ({'; '.join(changes[:3])}). "
            "Repeat the first run's options, or use another --work-dir."
        )
    if "decode_head" in cfg.model:
        _keep_absent_rule(cfg, saved_settings(meta), path, recorded=_DATA in meta)


def check_same_files(meta: Mapping[str, Any], now: DataRecord, work_dir: str) -> None:
    """Another choice of sites is refused later, by name."""
    earlier = meta.get(_DATA, {})
    changes = [
        f"{site} has other images, masks, names or marks"
        if (old := earlier[site]["cases"]) == (new := now[site]["cases"])
        else f"{site} had {old} cases and has {new}"
        for site in now
        if earlier.get(site, now[site]) != now[site]
    ]
    if changes:
        raise InputError(
            f"the data have changed since the run in {work_dir} began: {'; '.join(changes)}. "
            "Put them back as they were, or start anew without --resume."
        )


def _case_metrics(evaluator: Any) -> list[Any]:
    metrics = evaluator if isinstance(evaluator, list | tuple) else [evaluator or {}]
    return [metric for metric in metrics if "CaseMetric" in str(metric.get("type"))]


def _keep_absent_rule(
    cfg: Config, saved: Mapping[str, Any], checkpoint: Path, *, recorded: bool
) -> None:
    """The best score so far can only be compared with scores by the same rule.

    A checkpoint with no record of its data is from a version that scored absence as perfect.
    """
    pairs = zip(*(_case_metrics(c.get("val_evaluator")) for c in (saved, cfg)), strict=False)
    for earlier, now in pairs:
        rule = earlier.get("absent") or (_protocols_rule(earlier) if recorded else PERFECT)
        if now.get("absent") not in (None, rule):
            raise InputError(
                f"{checkpoint} was validated with absent={rule!r}, and its best score cannot be "
                "compared with others. Keep that in val_evaluator, or use another --work-dir."
            )
        if rule != _protocols_rule(now):
            now["absent"] = rule


def _protocols_rule(metric: Mapping[str, Any]) -> str:
    return get_protocol(metric.get("protocol", "strict")).absent


def _check_same_data(runner: Any, checkpoint: str) -> None:
    """Resuming with another target would score a site that the first part trained on."""
    earlier = (runner.message_hub.get_info("dataset_meta") or {}).get("dfq_mm")
    now = getattr(runner.train_dataloader.dataset, "metainfo", {}).get("dfq_mm")
    if not (earlier and now):
        return
    now["data"]["data_root"] = earlier["data"]["data_root"]
    for key in ("source_sites", "preprocessing", "labels", "data"):
        if earlier[key] != now[key]:
            raise InputError(
                f"{checkpoint} was trained with {key} {earlier[key]}, but this run has "
                f"{now[key]}. Repeat the first run's options, or use another --work-dir."
            )


def resume(runner: Any, checkpoint: str) -> None:
    """``Runner.resume``, and where the run's length has changed, the schedule of the new length."""
    schedulers = runner.param_schedulers if isinstance(runner.param_schedulers, list) else []
    fresh_states = [copy.deepcopy(scheduler.state_dict()) for scheduler in schedulers]
    groups = runner.optim_wrapper.param_groups if schedulers else []
    fresh_groups = [{key: group[key] for key in _SCHEDULED if key in group} for group in groups]
    runner.resume(checkpoint)
    _check_same_data(runner, checkpoint)
    if runner.iter > runner.max_iters:
        raise InputError(
            f"{checkpoint} is at iteration {runner.iter}, past this run's {runner.max_iters}. "
            "Raise --max-iters, or start anew without --resume."
        )
    if not schedulers or runner.message_hub.get_info("max_iters") == runner.max_iters:
        return
    # The saved schedule ends where the first run did, often at a learning rate of 0.
    for group, fresh in zip(runner.optim_wrapper.param_groups, fresh_groups, strict=True):
        group.update(fresh)
    for scheduler, state in zip(schedulers, fresh_states, strict=True):
        scheduler.load_state_dict(state)
    # Otherwise the schedulers of mmengine 0.10 warn that they are stepped before the optimiser.
    runner.optim_wrapper._global_step = runner.iter
    for step in range(runner.iter):
        for scheduler in schedulers:
            if not scheduler.by_epoch or step < runner.epoch:
                scheduler.step()
    runner.logger.info(f"The schedule now runs to iteration {runner.max_iters}.")
