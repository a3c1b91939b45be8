"""Timing whole iterations and whole predictions."""

from pathlib import Path
from typing import Any

from mmengine.hooks import Hook
from mmengine.registry import RUNNERS
from mmengine.runner import Runner

from dfq_mm.benchmark.measuring import Stopwatch, median_milliseconds, peak_process_bytes
from dfq_mm.engine.predicting.trained import load_trained
from dfq_mm.engine.run.runner import training_precision
from dfq_mm.inference.networks import chosen_device
from dfq_mm.inference.predict import predict
from dfq_mm.seg.benchmark.contenders import Workload


class StopwatchHook(Hook):
    """Times a runner's iterations, and follows its peak memory."""

    priority = "LOWEST"

    def __init__(self, warm_up: int, block_steps: int) -> None:
        self.warm_up, self.block_steps, self.peak_bytes = warm_up, block_steps, 0

    def before_train(self, runner: Any) -> None:
        self.stopwatch = Stopwatch(self.warm_up, self.block_steps)

    def after_train_iter(self, runner: Any, batch_idx: int, **_batch: Any) -> None:
        self.stopwatch.count_step()
        # mmengine's logger resets a GPU's peak whenever it prints it.
        self.peak_bytes = max(self.peak_bytes, peak_process_bytes())


def time_training(cfg: Any, workload: Workload, checkpoint: Path | None = None) -> dict[str, Any]:
    """Train ``cfg``, and optionally save the result. Call it in a new process, for the memory."""
    runner = RUNNERS.build(cfg) if "runner_type" in cfg else Runner.from_cfg(cfg)
    runner.register_hook(hook := StopwatchHook(workload.warm_up, workload.block_steps))
    runner.train()
    if checkpoint is not None:
        runner.save_checkpoint(str(checkpoint.parent), checkpoint.name, None, False, False)
    blocks, readings = hook.stopwatch.block_milliseconds(), hook.stopwatch.readings
    return {
        "ms_per_iteration": hook.stopwatch.milliseconds(),
        "ms_range": [min(blocks), max(blocks)],
        "first_step_seconds": readings[1] - readings[0],
        "warm_up_seconds": readings[workload.warm_up] - readings[1],
        "peak_memory_mb": hook.peak_bytes / 2**20,
        "captured": getattr(getattr(runner.train_loop, "step", None), "captured", False),
        "precision": training_precision(runner),
    }


def time_prediction(cfg: Any, checkpoint: Path, images: list[Path]) -> dict[str, float]:
    """Milliseconds for each image, with one network. Ours also writes every mask to a file."""
    from mmseg.apis import inference_model, init_model

    device = str(chosen_device(None))
    stock, ours = init_model(cfg, str(checkpoint), device), load_trained(checkpoint, device)

    def one_by_one() -> None:
        for path in images:
            inference_model(stock, str(path)).pred_sem_seg.data.cpu()

    def batched() -> None:
        predict(ours, images, checkpoint.parent / "masks-out", review=False)

    return {
        "stock_ms_per_image": median_milliseconds(one_by_one, 3) / len(images),
        "ours_ms_per_image": median_milliseconds(batched, 3) / len(images),
    }
