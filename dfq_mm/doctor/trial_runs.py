"""A few steps of a shallow DFQ network on synthetic sites, through the real loop."""

import os
import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from dfq_mm.data.errors import InputError
from dfq_mm.data.synthetic import make_sites
from dfq_mm.engine.loop import steps
from dfq_mm.engine.run.configs import RunOptions, load_config
from dfq_mm.engine.run.runner import build_runner, training_precision
from dfq_mm.seg.benchmark.timing import StopwatchHook

_SIZE, _BATCH = 64, 6
UNTIMED, _TIMED = steps.CapturedStep.WARM_UP + 1, 4
_SETTINGS = (
    f"data.preprocessing.size={_SIZE}",
    f"train_dataloader.batch_size={_BATCH}",
    "model.backbone.num_layers=[1,1,1,1]",
    "randomness.seed=0",
    "log_level=ERROR",
    *(f"{key}=None" for key in ("val_dataloader", "val_evaluator", "val_cfg")),
    *(f"{key}=None" for key in ("default_hooks.checkpoint", "visualizer.vis_backends")),
)


def train(capture: bool, timed: int = _TIMED, cfg_options: Sequence[str] = ()) -> tuple[Any, float]:
    """The finished runner, and its milliseconds a step."""
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        mock.patch.dict(os.environ, DFQ_MM_CACHE=str(Path(folder, "cache"))),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        options = RunOptions(
            make_sites("fundus", Path(folder, "sites"), cases_per_site=3, size=_SIZE),
            work_dir=Path(folder, "run"),
            pretrained="none",
            max_iters=UNTIMED + timed,
            cfg_options=(*_SETTINGS, f"train_cfg.fast.capture={capture}", *cfg_options),
        )
        runner = build_runner(load_config("dfq_mit-b0_fundus-128", options))
        runner.register_hook(hook := StopwatchHook(UNTIMED, timed))
        runner.train()
    return runner, hook.stopwatch.milliseconds()


def pace(runner: Any, milliseconds: float) -> str:
    device = next(runner.model.parameters()).device.type
    return f"{milliseconds:.0f} ms a step on {device} in {training_precision(runner)}"


def why_not_captured(runner: Any) -> str | None:
    """``None`` if a finished run was still replaying its step at the end."""
    step = runner.train_loop.step
    if getattr(step, "captured", False):
        return None
    return getattr(step, "obstacle", None) or steps.capture_obstacle(runner) or "it was not tried"


def eager() -> str:
    """How fast the eager step is. A loss that is not finite raises ``InputError``."""
    return f"{pace(*train(False))} (a shallow MiT-B0 with DFQ, {_BATCH} images of {_SIZE} px)"


def captured(device: torch.device) -> str:
    """How fast the captured step is, or an ``InputError`` that says why runs would not use it."""
    if steps.recorder_for(device) is None:
        return "not used: it needs CUDA"
    runner, milliseconds = train(True)
    if reason := why_not_captured(runner):
        raise InputError(f"runs will take the slower, eager step, because {reason}.")
    return f"replays match the eager step; {pace(runner, milliseconds)}"
