"""What a person sees of a run: one progress bar and the warnings, in place of mmengine's log."""

import io
import logging
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from contextvars import ContextVar
from datetime import timedelta
from typing import Any
from unittest import mock

from mmengine.hooks import Hook
from mmengine.logging import MMLogger, print_log
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from dfq_mm.data.names import printable
from dfq_mm.display import warn
from dfq_mm.engine.run.ranks import is_first_rank
from dfq_mm.engine.run.records import main_score
from dfq_mm.metrics.learning_curve import MAIN_SCORES
from dfq_mm.metrics.results import SCORE_TITLES, format_score

# The hosts' notices about their own internals, on which a user cannot act.
_NOTICES = re.compile(
    '"FileClient" will be|"HardDiskBackend" is|The prefix is not set|Default ``avg_non_ignore``|'
    "Failed to (search|import .*make sure the registry)|`Visualizer` backend is not|"
    "'pin_memory' argument is set|Setting (MKL|OMP)_NUM_THREADS|The draw is False|"
    "is skipped since its requires_grad"
)
_LONGEST_WARNING = 600
_PLAIN_LINES = 5
_BAR: ContextVar[Progress] = ContextVar("progress bar")


def _route(logger: MMLogger, record: logging.LogRecord) -> None:
    """A log file gets every record as usual, and the screen only the warnings and errors."""
    screen, *files = logger.handlers
    for handler in files:
        if record.levelno >= handler.level:
            handler.handle(record)
    text = record.getMessage().strip()
    if record.levelno >= logging.ERROR:
        print(f"error: {text}", file=sys.stderr if is_first_rank(None) else sys.__stderr__)
    elif record.levelno >= max(logging.WARNING, screen.level) and screen.filter(record):
        if len(text) > _LONGEST_WARNING:
            text = f"{text[:_LONGEST_WARNING]}... The log has the rest."
        warn([] if _NOTICES.search(text) else [text])


def _log_warning(message: Warning | str, category: type[Warning], *_place: Any) -> None:
    is_for_developers = issubclass(category, DeprecationWarning | FutureWarning)
    print_log(str(message), "current", logging.INFO if is_for_developers else logging.WARNING)


def _log_not_print(message: object, logger: Any = None, level: int = logging.INFO) -> None:
    """mmengine up to 0.10.7 loads ``load_from``, and resumes, with no logger."""
    print_log(message, logger or "current", level)


@contextmanager
def terminal_output(verbose: bool = False, launcher: str = "none") -> Iterator[None]:
    """A context for loading a config and running it, in which only the first rank prints.

    Off a terminal, as in a notebook or a pipe, plain lines take the place of the bar. ``verbose``
    leaves mmengine to print its log instead.
    """
    with ExitStack() as stack:
        if not verbose:
            # mmengine up to 0.10.7 has one level for the screen and the file, in every logger.
            stack.enter_context(mock.patch.object(MMLogger, "callHandlers", _route))
            stack.enter_context(mock.patch.object(warnings, "showwarning", _log_warning))
            stack.enter_context(mock.patch("mmengine.runner.checkpoint.print_log", _log_not_print))
            if not is_first_rank(launcher):
                stack.enter_context(redirect_stdout(io.StringIO()))
                stack.enter_context(redirect_stderr(io.StringIO()))
            screen = Console()
            bar = Progress(
                BarColumn(bar_width=12),
                TextColumn("{task.description}", markup=False),
                console=screen,
                transient=True,
                refresh_per_second=2,
                disable=not screen.is_interactive,
            )
            bar.add_task("Preparing", total=None)
            stack.callback(_BAR.reset, _BAR.set(bar))
            stack.enter_context(bar)
        yield


def show_progress(runner: Any) -> None:
    """Within ``terminal_output``, let a runner move the bar."""
    if (bar := _BAR.get(None)) is not None:
        runner.register_hook(_ProgressHook(bar))


class _ProgressHook(Hook):
    priority = "LOWEST"

    def __init__(self, bar: Progress) -> None:
        self._bar, (self._task,) = bar, bar.task_ids
        self._loss = self._score = self._time_left = self._scoring = ""

    def before_train(self, runner: Any) -> None:
        self._lines = runner.iter * _PLAIN_LINES // runner.max_iters
        verb = f"Resuming at step {runner.iter:,}" if runner.iter else "Training"
        print(printable(f"{verb}, with the full log in {runner.logger.log_file}"), flush=True)

    def _status(self, runner: Any) -> str:
        return f"Step {runner.iter:,}/{runner.max_iters:,}{self._loss}{self._score}"

    def before_train_iter(self, runner: Any, batch_idx: int, data_batch: Any = None) -> None:
        status, done, total = self._status(runner) + self._time_left, runner.iter, runner.max_iters
        self._bar.update(self._task, description=status, completed=done, total=total)
        if self._bar.disable and (lines := done * _PLAIN_LINES // total) > self._lines:
            self._lines = lines
            print(status, flush=True)

    def after_train_iter(
        self, runner: Any, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        # Read here, since validation puts its own time left under the same name.
        if (seconds := runner.message_hub.get_info("eta")) is not None:
            self._time_left = f", {timedelta(seconds=round(seconds))} left"
        # The outputs are empty while the losses are still on the device.
        if outputs and "loss" in outputs:
            self._loss = f", loss {runner.message_hub.get_scalar('train/loss').mean(50):.3f}"

    def after_val_epoch(self, runner: Any, metrics: dict[str, float] | None = None) -> None:
        if named_score := main_score(metrics):
            name, value = named_score
            shown = format_score(name, value) if name in MAIN_SCORES else f"{value:.4g}"
            self._score = f", validation {SCORE_TITLES.get(name, name)} {shown}"

    def after_train(self, runner: Any) -> None:
        print(self._status(runner), flush=True)

    def before_test_epoch(self, runner: Any) -> None:
        loader = runner.test_dataloader
        is_source = getattr(loader.dataset, "part", "") == "val"
        scoring = f"Scoring the {'validation' if is_source else 'test'} cases"
        self._bar.reset(self._task, description=scoring, total=len(loader))
        if self._bar.disable and scoring != self._scoring:
            print(scoring, flush=True)
        self._scoring = scoring

    def after_test_iter(self, runner: Any, batch_idx: int, **_step: Any) -> None:
        self._bar.advance(self._task)
