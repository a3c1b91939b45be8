"""Timing whole iterations and whole predictions."""

import gc
import statistics
import sys
import time
import timeit
import warnings
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from mmengine.hooks import Hook
from mmengine.registry import RUNNERS
from mmengine.runner import Runner

from dfq_mm.engine.predicting.trained import load_trained
from dfq_mm.engine.run.runner import training_precision
from dfq_mm.inference.networks import chosen_device
from dfq_mm.inference.predict import predict
from dfq_mm.seg.benchmark.contenders import Workload


def _now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def _peak_megabytes() -> float:
    """Of the GPU's allocator, with any graph's pool; without a GPU, of this process."""
    if torch.cuda.is_available():
        return torch.cuda.max_memory_reserved() / 2**20
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / (2**20 if sys.platform == "darwin" else 2**10)


class _Stopwatch(Hook):
    """Waits for the device only between blocks, so that the steps within one overlap as usual."""

    def __init__(self, workload: Workload) -> None:
        self.workload = workload
        self.marks: list[float] = []
        self.peak = 0.0

    def before_train(self, runner: Any) -> None:
        self.marks.append(_now())

    def after_train_iter(self, runner: Any, batch_idx: int, **_batch: Any) -> None:
        timed = runner.iter + 1 - self.workload.warm_up
        if runner.iter == 0 or (timed >= 0 and timed % self.workload.block_steps == 0):
            self.marks.append(_now())
        if torch.cuda.is_available():
            # mmengine's logger resets the peak whenever it prints it.
            self.peak = max(self.peak, _peak_megabytes())


def time_training(cfg: Any, workload: Workload, checkpoint: Path | None = None) -> dict[str, Any]:
    """Train ``cfg``, and optionally save the result. Call it in a new process, for the memory."""
    warnings.simplefilter("ignore")
    runner = RUNNERS.build(cfg) if "runner_type" in cfg else Runner.from_cfg(cfg)
    watch = _Stopwatch(workload)
    runner.register_hook(watch, "LOWEST")
    runner.train()
    start, first, *marks = watch.marks
    blocks = [1000 * (b - a) / workload.block_steps for a, b in pairwise(marks)]
    result = {
        "ms_per_iteration": statistics.median(blocks),
        "ms_range": [min(blocks), max(blocks)],
        "first_step_seconds": first - start,
        "warm_up_seconds": marks[0] - first,
        "peak_memory_mb": max(watch.peak, _peak_megabytes()),
        "captured": getattr(getattr(runner.train_loop, "step", None), "captured", False),
        "precision": training_precision(runner),
    }
    if checkpoint is not None:
        runner.save_checkpoint(str(checkpoint.parent), checkpoint.name, None, False, False)
    return result


def time_prediction(cfg: Any, checkpoint: Path, images: list[Path]) -> dict[str, float]:
    """Milliseconds for each image, with one network. Ours also writes every mask to a file."""
    from mmseg.apis import inference_model, init_model

    warnings.simplefilter("ignore")
    device = str(chosen_device(None))
    stock, ours = init_model(cfg, str(checkpoint), device), load_trained(checkpoint, device)

    def one_by_one(paths: list[Path]) -> None:
        for path in paths:
            inference_model(stock, str(path)).pred_sem_seg.data.cpu()

    def batched(paths: list[Path]) -> None:
        predict(ours, paths, checkpoint.parent / "masks-out", review=False)

    def timed(function: Callable[[list[Path]], None]) -> float:
        function(images[:16])
        laps = timeit.repeat(lambda: function(images), gc.enable, _now, repeat=3, number=1)
        return 1000 * statistics.median(laps) / len(images)

    return {"stock_ms_per_image": timed(one_by_one), "ours_ms_per_image": timed(batched)}
