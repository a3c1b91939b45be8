"""Resuming the same run, to the same or a later end."""

import copy
from typing import Any

from mmengine.hooks import Hook

from dfq_mm.data.errors import InputError
from dfq_mm.data.storage.resuming import check_same_data, check_same_settings
from dfq_mm.engine.checkpoints.saved_config import DATA_RECORD, dataset_block
from dfq_mm.engine.checkpoints.seen_cases import DataRecord

_SCHEDULED = ("lr", "betas", "momentum", "weight_decay")
_PROCESSES = "dfq_mm_processes"


class DataRecordHook(Hook):
    """Saves with each checkpoint the run's data and number of processes, and refuses others."""

    def __init__(self, data: DataRecord) -> None:
        self.data = data

    def before_save_checkpoint(self, runner: Any, checkpoint: dict[str, Any]) -> None:
        checkpoint["meta"].update({DATA_RECORD: self.data, _PROCESSES: runner.world_size})

    def after_load_checkpoint(self, runner: Any, checkpoint: dict[str, Any]) -> None:
        if not runner._resume:
            return
        meta, now = checkpoint.get("meta", {}), self.data
        earlier = meta.get(DATA_RECORD, {})
        # Of the sites that both have. check_same_split refuses another choice of sites.
        changes = [
            f"{site} has other images, masks, names or marks"
            if (old := earlier[site]["cases"]) == (new := now[site]["cases"])
            else f"{site} had {old} cases and has {new}"
            for site in now
            if earlier.get(site, now[site]) != now[site]
        ]
        check_same_data(runner.work_dir, changes)
        before = {"processes": meta.get(_PROCESSES, runner.world_size)}
        check_same_settings(runner.work_dir, before, {"processes": runner.world_size})


def check_same_split(runner: Any, meta: dict[str, Any]) -> None:
    """Resuming with another target would score a site that the first part trained on."""
    current = {"dataset_meta": getattr(runner.train_dataloader.dataset, "metainfo", {})}
    if all(blocks := [dataset_block(meta), dataset_block(current)]):
        keys = ("source_sites", "preprocessing", "labels", "data")
        before, now = ({key: block[key] for key in keys} for block in blocks)
        check_same_settings(runner.work_dir, before, now, ignored=("data_root",))
        # mmengine would warn that the data have moved, or that dfq-mm has another version.
        meta.update(current)


def resume(runner: Any, checkpoint: str) -> None:
    """``Runner.resume``, and where the run's length has changed, the schedule of the new length."""
    schedulers = runner.param_schedulers if isinstance(runner.param_schedulers, list) else []
    fresh_states = [copy.deepcopy(scheduler.state_dict()) for scheduler in schedulers]
    groups = runner.optim_wrapper.param_groups if schedulers else []
    fresh_groups = [{key: group[key] for key in _SCHEDULED if key in group} for group in groups]
    runner.resume(checkpoint)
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
