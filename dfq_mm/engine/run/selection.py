"""Choosing the checkpoint."""

import math
from pathlib import Path
from typing import Any

from mmengine.hooks import Hook
from mmengine.registry import HOOKS
from mmengine.runner import CheckpointLoader

from dfq_mm.data.errors import InputError

BEST, LAST = "best.pth", "last.pth"
SELECTIONS = {"source": "source validation", "last": "last", "oracle": "oracle"}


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
        key: the metric to maximise; by default the evaluator's first.
    """

    priority = "LOWEST"

    def __init__(self, key: str | None = None) -> None:
        self.key = key
        self._best: float | None = None

    def before_train(self, runner: Any) -> None:
        path = Path(runner.work_dir, BEST)
        self._best = -math.inf
        if runner.iter > 0 and path.is_file():
            self._best = CheckpointLoader.load_checkpoint(str(path), "cpu")["meta"]["best_score"]

    def after_train(self, runner: Any) -> None:
        self._best = None

    def after_val_epoch(self, runner: Any, metrics: dict[str, float] | None = None) -> None:
        if self._best is None or not metrics:
            return
        key = self.key or next(iter(metrics))
        if key not in metrics:
            raise InputError(f"SelectionHook: no metric {key!r}. There are: {', '.join(metrics)}")
        if metrics[key] >= self._best:
            self._best = float(metrics[key])
            save_weights(runner, BEST, best_score=self._best)
