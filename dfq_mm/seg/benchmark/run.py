"""Running the contenders one after another, each in a process of its own."""

import multiprocessing
import os
import platform
import re
import sys
import tempfile
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from dfq_mm.seg.benchmark.contenders import Workload, dfq_config, stock_config, write_files
from dfq_mm.seg.benchmark.timing import time_prediction, time_training

FORMAT_VERSION = 1


def _hardware() -> dict[str, Any]:
    info = Path("/proc/cpuinfo")
    model_name = re.search(r"model name\s*: (.+)", info.read_text()) if info.exists() else None
    return {
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
        "cpu": model_name[1] if model_name else platform.processor(),
        "threads": torch.get_num_threads(),
        "torch": str(torch.__version__),
    }


def _quietly(function: Callable[..., Any], folder: Path, *args: Any) -> Any:
    os.environ["DFQ_MM_CACHE"] = str(folder / "cache")
    warnings.simplefilter("ignore")
    # Standard output is for the result, which may be JSON.
    with redirect_stdout(sys.stderr):
        return function(*args)


def _in_new_process(folder: Path, function: Callable[..., Any], *args: Any) -> Any:
    # Forking spares the imports, but CUDA does not survive it.
    method = "fork" if sys.platform == "linux" and not torch.cuda.is_available() else "spawn"
    with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
        return pool.submit(_quietly, function, folder, *args).result()


def run_benchmark(workload: Workload, call: Callable[..., Any] = _in_new_process) -> dict[str, Any]:
    """Time the baseline, DFQ, a first-order episode and prediction, on synthetic files.

    ``call(folder, function, *args)`` runs each part. Peak memory needs a new process for each.
    """
    with tempfile.TemporaryDirectory() as temporary:
        folder, gpu = Path(temporary), torch.cuda.is_available()
        call(folder, write_files, workload, folder)
        # An episode over three source sites has three equal parts.
        episode_size = max(workload.batch_size // 3, 1) * 3
        configs = {"stock_fp32": stock_config(workload, folder, amp=False)}
        if gpu:
            configs["stock_amp"] = stock_config(workload, folder, amp=True)
        configs["dfq"] = dfq_config(workload, folder, batch_size=workload.batch_size)
        if episode_size != workload.batch_size:
            configs["dfq_episode_size"] = dfq_config(workload, folder, batch_size=episode_size)
        configs["dfq_episodic"] = dfq_config(
            workload, folder, episodic=True, batch_size=episode_size
        )

        checkpoint, training = folder / "dfq.pth", {}
        for name, cfg in configs.items():
            print(f"Timing {name}", file=sys.stderr)
            saved = checkpoint if name == "dfq" else None
            training[name] = call(folder, time_training, cfg, workload, saved)
        print("Timing prediction", file=sys.stderr)
        images = sorted((folder / "images").iterdir())[: workload.predicted_images]
        prediction = call(folder, time_prediction, configs["dfq"], checkpoint, images)

    ms = {name: result["ms_per_iteration"] for name, result in training.items()}
    baseline = min((name for name in ms if name.startswith("stock")), key=lambda name: ms[name])
    return {
        "format_version": FORMAT_VERSION,
        "hardware": _hardware(),
        "workload": asdict(workload),
        "training": training,
        "prediction": prediction,
        "baseline": baseline,
        "train_speedup": ms[baseline] / ms["dfq"],
        "memory_ratio": training["dfq"]["peak_memory_mb"]
        / training["stock_fp32"]["peak_memory_mb"],
        "episode_ratio": ms["dfq_episodic"] / ms.get("dfq_episode_size", ms["dfq"]),
        "predict_speedup": prediction["stock_ms_per_image"] / prediction["ours_ms_per_image"],
    }
