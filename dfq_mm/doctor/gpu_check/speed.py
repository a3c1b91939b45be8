"""The benchmark, in this process. That spares seven start-ups, but leaves no figure for memory."""

import gc
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from dfq_mm.doctor.gpu_check.setting import Result, Setting
from dfq_mm.seg.benchmark.contenders import Workload
from dfq_mm.seg.benchmark.run import run_benchmark


def _here(_folder: Path, function: Callable[..., Any], *args: Any) -> Any:
    gc.collect()  # The last contender's model and loader workers.
    torch.cuda.empty_cache()
    return function(*args)


def benchmark(setting: Setting, _name: str) -> Result:
    gpu = setting.device.type == "cuda"
    workload = Workload(**setting.sizes.benchmark, capture=gpu)
    result = run_benchmark(workload, _here)
    print(result)
    runs, speedup = result["training"], result["train_speedup"]
    faults = [
        f"{name} was not captured"
        for name, run in runs.items()
        if gpu and name.startswith("dfq") and not run["captured"]
    ]
    faults += ["DFQ is no faster than stock"] if gpu and speedup <= 1 else []
    times = (f"{name} {run['ms_per_iteration']:.1f}" for name, run in runs.items())
    measured = (
        f"MiT-{workload.backbone.upper()}, {workload.batch_size} images of {workload.size} px: "
        f"training in {runs['dfq']['precision']} is {speedup:.2f} times as fast as "
        f"{result['baseline']}, and prediction {result['predict_speedup']:.2f} times; an episode "
        f"takes {result['episode_ratio']:.2f} steps; ms a step: {', '.join(times)}"
    )
    return Result(measured, faults)
