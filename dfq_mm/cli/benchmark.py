"""``dfq-mm benchmark`` and ``tools/benchmark.py``."""

import argparse
import json
import os
from contextlib import nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory
from textwrap import shorten
from typing import Any

from rich.table import Table
from rich.text import Text

from dfq_mm.data.errors import InputError, check_choice
from dfq_mm.display import console, progress_bar

ON_CPU: dict[str, Any] = dict(warm_up=3, blocks=7, block_steps=1, predicted_images=16, workers=1)
QUICK: dict[str, Any] = dict(
    backbone="b0", size=64, batch_size=6, warm_up=5, blocks=5, block_steps=3, predicted_images=16
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--quick", action="store_true", help="at tiny sizes, such as MiT-B0 at 64 px")
    add("--json", action="store_true", help="print the result as JSON")
    add("--backbone", choices=["b0", "b3"], help="default: b3")
    add("--size", type=int, metavar="PIXELS", help="default: 256")
    add("--batch-size", type=int, metavar="N", help="default: 16")
    add("--no-capture", action="store_true", help="on a GPU, time the eager step")
    add("--scoring", action="store_true", help="time the scoring of a CT with 104 organs instead")
    add("--compile", action="store_true", help="compile the blocks too")
    rows = "time whole commands instead, such as predict-small, check or check-x10 (default: all)"
    add("--commands", nargs="*", metavar="ROW", help=rows)
    add("--beside", type=Path, metavar="DIR", help="another checkout, to run the commands with too")
    add("--work-dir", type=Path, metavar="DIR", help="keep the commands' inputs for the next time")


def _show_training(result: dict[str, Any]) -> None:
    hardware, workload = result["hardware"], result["workload"]
    device = hardware["gpu"] or f"{hardware['cpu']}, {hardware['threads']} threads"
    title = "MiT-{backbone}, batch {batch_size}, {size} px".format(**workload)
    times = ("ms a step", "first step, with compiling (s)", "warm-up (s)")
    columns = ("", *times, "peak MB", "graph", "precision")
    table = Table(*columns, title=f"{title}; {device}; torch {hardware['torch']}")
    for name, run in result["training"].items():
        keys = ("ms_per_iteration", "first_step_seconds", "warm_up_seconds", "peak_memory_mb")
        graph = "yes" if run["captured"] else "no"
        table.add_row(name, *(f"{run[key]:.1f}" for key in keys), graph, run["precision"])
    console().print(
        table,
        f"Training: {result['train_speedup']:.2f}× as fast as {result['baseline']}",
        f"Peak memory: {result['memory_ratio']:.2f}× that of stock_fp32",
        f"First-order episode: {result['episode_ratio']:.2f}× the time of a plain step",
        f"Prediction: {result['predict_speedup']:.2f}× as fast as inference_model",
        sep="\n",
    )


def _show_scoring(result: dict[str, Any]) -> None:
    size = " × ".join(map(str, reversed(result["shape"])))
    table = Table("", "seconds", "CPU seconds", title=f"{result['organs']} organs, {size} voxels")
    for name, times in result["times"].items():
        table.add_row(name, f"{times['seconds']:.1f}", f"{times['cpu_seconds']:.1f}")
    console().print(table)


def _show_commands(result: dict[str, Any]) -> None:
    columns = ("row", "", "CPU s", "peak MB", "ours is", "notes")
    table = Table(*columns, title="Whole commands on one CPU thread")
    for name, contenders in result.items():
        for contender, run in contenders.items():
            if "error" in run:
                table.add_row(name, contender, "", "", "", Text(shorten(run["error"], 70)))
                continue
            usage = f"{run['cpu_seconds']:.1f}", f"{run['peak_memory_mb']:.0f}"
            speedup = f"{run['speedup']:.2f}× as fast" if "speedup" in run else ""
            masks = "{differing_voxels:,} voxels differ, Dice {dice:.4f}" if "dice" in run else ""
            table.add_row(name, contender, *usage, speedup, masks.format(**run))
    console().print(table)


def _time_commands(args: argparse.Namespace) -> dict[str, Any]:
    from dfq_mm.benchmark.commands import inputs
    from dfq_mm.benchmark.commands.children import THIS_CHECKOUT
    from dfq_mm.benchmark.commands.rows import ROWS
    from dfq_mm.benchmark.commands.timing import time_row

    if os.name != "posix":
        raise InputError("--commands needs Linux or macOS, which count a child's time and memory.")
    for name in (names := args.commands or list(ROWS)):
        check_choice("The row", name, ROWS)
    beside = args.beside and args.beside.resolve()
    if beside and not (beside / "dfq_mm" / "__main__.py").is_file():
        raise InputError(f"{beside} is no checkout of dfq-mm. Give the folder that holds dfq_mm.")
    with nullcontext(args.work_dir) if args.work_dir else TemporaryDirectory() as folder:
        sizes = inputs.QUICK if args.quick else inputs.Sizes()
        made = inputs.Inputs(Path(folder).resolve(), sizes, beside or THIS_CHECKOUT)
        result: dict[str, Any] = {}
        with progress_bar("Timing") as show:
            for name in names:
                show(len(result), len(names))
                result[name] = time_row(name, made, beside)
    return result


def _time_training(args: argparse.Namespace) -> dict[str, Any]:
    from dfq_mm.inference.networks import chosen_device
    from dfq_mm.seg.benchmark.contenders import Workload
    from dfq_mm.seg.benchmark.run import run_benchmark

    gpu = chosen_device(None).type == "cuda"
    settings = ({} if gpu else ON_CPU) | (QUICK if args.quick else {})
    chosen = {name: getattr(args, name) for name in ("backbone", "size", "batch_size")}
    settings |= {name: value for name, value in chosen.items() if value is not None}
    settings |= dict(capture=gpu and not args.no_capture, compile_blocks=args.compile)
    workload = Workload(**settings)
    if workload.size < 32 or workload.batch_size < 3:
        raise InputError("the benchmark needs --size 32 or more, and --batch-size 3 or more.")
    return run_benchmark(workload)


def run(args: argparse.Namespace) -> int:
    if args.commands is None and (args.beside or args.work_dir):
        raise InputError("--beside and --work-dir belong to --commands. Add that.")
    if args.commands is not None:
        result, show = _time_commands(args), _show_commands
    elif args.scoring:
        from dfq_mm.benchmark.scoring import SHAPE, time_scoring

        result, show = time_scoring((38, 64, 64) if args.quick else SHAPE), _show_scoring
    else:
        result, show = _time_training(args), _show_training
    if args.json:
        print(json.dumps(result, indent=2))
    else:
        show(result)
    rows = result.values() if show is _show_commands else ()
    return int(any("error" in row["ours"] for row in rows))
