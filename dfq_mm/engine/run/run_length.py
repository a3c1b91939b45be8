"""Shrinking or stretching a run, and with it whatever counts in its length."""

import math
from typing import Any

from mmengine import Config

from dfq_mm.data.errors import InputError
from dfq_mm.display import warn

COUNTS = ("begin", "end", "T_max", "step_size", "milestones")

#: The settings in a config that ``set_length`` rewrites, other than lists.
SCALED = (
    *("train_cfg.max_iters", "train_cfg.val_interval", "val_dataloader.dataset.max_cases"),
    *("default_hooks.checkpoint.interval", "default_hooks.logger.interval"),
)
# A validation sample shrinks no further than this.
_LEAST_SAMPLE = 24


def _scaled(count: Any, iterations: int, length: int) -> Any:
    if isinstance(count, list | tuple):
        return [_scaled(item, iterations, length) for item in count]
    return math.ceil(count * iterations / length)


def _scale_schedulers(cfg: Config, iterations: int, length: int, in_epochs: bool) -> None:
    schedulers = cfg.get("param_scheduler") or []
    remaining = []
    for scheduler in schedulers if isinstance(schedulers, list) else [schedulers]:
        counts = {key: scheduler[key] for key in COUNTS if scheduler.get(key) is not None}
        if scheduler.get("by_epoch", True) == in_epochs:
            scheduler.update({key: _scaled(n, iterations, length) for key, n in counts.items()})
            scheduler["by_epoch"] = False
            scheduler.pop("convert_to_iter_based", None)
        elif counts:
            warn([f"--max-iters leaves {scheduler['type']} as it is: {counts}."])
        # A phase that has shrunk to nothing would be refused by its scheduler.
        if scheduler.get("end", iterations) > scheduler.get("begin", 0):
            remaining.append(scheduler)
    cfg.param_scheduler = remaining or None


def set_length(cfg: Config, iterations: int) -> None:
    """Make the run ``iterations`` long."""
    if iterations < 1:
        raise InputError(f"--max-iters must be 1 or more, not {iterations}.")
    loop = cfg.get("train_cfg") or {}
    in_epochs = loop.get("max_iters") is None
    length = loop.pop("max_epochs", None) if in_epochs else loop["max_iters"]
    if not length or loop.get("by_epoch") or "EpochBased" in str(loop.get("type")):
        raise InputError("--max-iters needs a loop that counts iterations, such as SiteTrainLoop.")
    if length == iterations and not in_epochs:
        return
    interval = _scaled(loop.get("val_interval", 1000), iterations, length)
    loop.update(max_iters=iterations, val_interval=interval)
    loop.pop("dynamic_intervals", None)
    _scale_schedulers(cfg, iterations, length, in_epochs)
    watched = (cfg.get("val_dataloader") or {}).get("dataset", {})
    if (sample := watched.get("max_cases")) and not in_epochs:
        watched["max_cases"] = min(sample, max(_scaled(sample, iterations, length), _LEAST_SAMPLE))
    for hook in cfg.get("custom_hooks") or []:
        if "begin_iter" in hook and not in_epochs:
            hook["begin_iter"] = _scaled(hook["begin_iter"], iterations, length)
    for name, at_least in (("checkpoint", 4), ("logger", 10)):
        hook = cfg.get("default_hooks", {}).get(name) or {}
        if hook.get("interval", 0) > 0 and not hook.get("by_epoch", name == "checkpoint"):
            hook["interval"] = min(hook["interval"], math.ceil(iterations / at_least))
