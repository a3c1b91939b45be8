"""The files that a study's table of progress and the learning curve read."""

from numbers import Real
from pathlib import Path
from typing import Any

from mmengine.dist import master_only
from mmengine.hooks import Hook, LoggerHook
from mmengine.registry import HOOKS

from dfq_mm.metrics.learning_curve import MAIN_SCORES, VALIDATIONS
from dfq_mm.metrics.run_records import LOSSES, IterationLog, write_progress


def main_score(metrics: dict[str, Any] | None) -> tuple[str, float] | None:
    """The name and value of ``CaseMetric``'s main score, or else of the first that is a number.

    A stock metric may give a list by class, or a confusion matrix.
    """
    scores = [(k.rpartition("/")[2], v) for k, v in (metrics or {}).items() if isinstance(v, Real)]
    ordered = sorted(scores, key=lambda score: score[0] not in MAIN_SCORES)
    return next(((name, float(value)) for name, value in ordered), None)


@HOOKS.register_module()
class RunRecordHook(Hook):
    """Writes ``losses.jsonl`` and ``progress.json`` whenever the logger logs, and
    ``validations.jsonl`` after each validation."""

    priority = "LOW"
    _validations: IterationLog | None = None

    @master_only
    def before_train(self, runner: Any) -> None:
        loggers = [hook for hook in runner.hooks if isinstance(hook, LoggerHook)]
        self._interval = loggers[0].interval if loggers else runner.max_iters
        self._losses = IterationLog(Path(runner.work_dir, LOSSES), runner.iter)
        self._validations = IterationLog(Path(runner.work_dir, VALIDATIONS), runner.iter)

    def after_val_epoch(self, runner: Any, metrics: dict[str, float] | None = None) -> None:
        if self._validations and (named_score := main_score(metrics)):
            dataset, (name, score) = runner.val_dataloader.dataset, named_score
            cases = len(getattr(dataset, "cases", dataset))
            self._validations.append(runner.iter, {name: score, "cases": cases})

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
        self._losses.append(done, means)
        write_progress(runner.work_dir, done, runner.max_iters, hub.get_info("eta"))
