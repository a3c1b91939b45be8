"""The progress and loss files that a study's table and a report's curves read."""

import math
from pathlib import Path
from typing import Any

from mmengine.dist import master_only
from mmengine.hooks import Hook, LoggerHook
from mmengine.registry import HOOKS

from dfq_mm.data.storage.files import write_json
from dfq_mm.metrics.run_records import FORMAT_VERSION, LOSSES, PROGRESS, IterationLog


@HOOKS.register_module()
class RunRecordHook(Hook):
    """Writes ``losses.jsonl`` and ``progress.json`` whenever the logger logs."""

    priority = "LOW"

    @master_only
    def before_train(self, runner: Any) -> None:
        loggers = [hook for hook in runner.hooks if isinstance(hook, LoggerHook)]
        self._interval = loggers[0].interval if loggers else runner.max_iters
        self._losses = IterationLog(Path(runner.work_dir, LOSSES), runner.iter)

    @master_only
    def after_train_iter(
        self, runner: Any, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        done, hub = runner.iter + 1, runner.message_hub
        if not outputs or ((batch_idx + 1) % self._interval and done < runner.max_iters):
            return
        means = {
            name.removeprefix("decode."): float(
                hub.get_scalar(f"train/{name}").mean(self._interval)
            )
            for name in outputs
            if "loss" in name
        }
        self._losses.append(done, {name: v for name, v in means.items() if math.isfinite(v)})
        progress = {"iteration": done, "max_iters": runner.max_iters}
        write_json(
            Path(runner.work_dir, PROGRESS),
            {"format_version": FORMAT_VERSION, **progress, "eta_seconds": hub.get_info("eta")},
        )
