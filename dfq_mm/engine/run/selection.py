"""Choosing the checkpoint."""

import math
from pathlib import Path
from typing import Any

from mmengine.hooks import Hook
from mmengine.registry import HOOKS

from dfq_mm.data.errors import InputError
from dfq_mm.engine.checkpoints.files import is_whole, read_checkpoint
from dfq_mm.inference.models import BEST as BEST
from dfq_mm.metrics.surface import DISTANCES

LAST = "last.pth"
#: The rules, each with its name in a summary. ``last_as_best`` saves the last weights as ``BEST``.
SELECTIONS = {
    "source": "source validation",
    "last": "last",
    "last_as_best": "last",
    "oracle": "oracle",
}


def saved_meta(runner: Any, name: str) -> dict[str, Any]:
    """That of a checkpoint in the run's folder, or nothing if it is missing or damaged."""
    path = Path(runner.work_dir, name)
    return read_checkpoint(path, "meta")["meta"] if is_whole(path) else {}


def save_weights(runner: Any, name: str, **meta: float) -> None:
    """A checkpoint in the run's folder, without the optimiser and the schedule."""
    meta |= {"epoch": runner.epoch, "iter": runner.iter}
    runner.save_checkpoint(
        runner.work_dir, name, save_optimizer=False, save_param_scheduler=False, meta=meta
    )


@HOOKS.register_module()
class SelectionHook(Hook):
    """Keeps the weights with the best validation score as ``best.pth``; a tie goes to the later.

    Unlike ``CheckpointHook(save_best=...)`` it keeps the score inside that file, so a run killed
    at any moment resumes with the two in agreement.

    Args:
        key: the metric to go by; by default the evaluator's first. Of a distance or a loss the
            lowest is the best, and of any other the highest.
    """

    priority = "LOWEST"

    def __init__(self, key: str | None = None) -> None:
        self.key = key
        self._best: float | None = None
        self._resumed_best_at: int | None = None

    def before_train(self, runner: Any) -> None:
        meta = saved_meta(runner, BEST) if runner.iter > 0 else {}
        self._best, self._resumed_best_at = meta.get("best_score", math.nan), meta.get("iter")

    def after_train(self, runner: Any) -> None:
        self._best = None

    def after_val_epoch(self, runner: Any, metrics: dict[str, float] | None = None) -> None:
        # Saved again, the same weights would lose the description that a finished run gave them.
        if self._best is None or not metrics or self._resumed_best_at == runner.iter:
            return
        key = self.key or next(iter(metrics))
        name = key.rpartition("/")[2]
        # Blank predictions have no distances.
        if key not in metrics and name not in DISTANCES:
            raise InputError(f"SelectionHook: no metric {key!r}. There are: {', '.join(metrics)}")
        score = float(metrics.get(key, math.nan))
        sign = -1 if name in DISTANCES or "loss" in name else 1
        if math.isnan(score):
            score = math.inf if sign < 0 else 0.0
        if math.isnan(self._best) or sign * score >= sign * self._best:
            self._best, self._resumed_best_at = score, None
            save_weights(runner, BEST, best_score=score)
