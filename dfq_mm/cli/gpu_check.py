"""``dfq-mm gpu-check``: try the whole product on a GPU, and print a Markdown table."""

import argparse
import os
import sys
import tempfile
from collections import Counter
from pathlib import Path

from dfq_mm.data.errors import InputError
from dfq_mm.doctor.examination import describe_machine
from dfq_mm.doctor.gpu_check.rows import ROWS, WORDS, chosen_rows, run_rows
from dfq_mm.doctor.gpu_check.setting import FULL, TINY, Setting


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    for option, verb in (("--only", "run only"), ("--skip", "leave out")):
        help_text = f"{verb} these rows: each a whole name or half of one, such as train or nnunet"
        add(option, nargs="+", action="extend", default=[], metavar="ROW", help=help_text)
    add("--cpu", action="store_true", help="run on the CPU, at tiny sizes")
    add("--compile", action="store_true", help="let nnU-Net compile its network, which is slow")
    add("--log", default="gpu-check.log", metavar="FILE", help="default: gpu-check.log")
    parser.epilog = (
        f"The rows are {', '.join(row.name for row in ROWS)}. A model that a chosen row needs is "
        "always trained. Exits with status 1 if a row failed, or there is no GPU."
    )


def _print_row(*cells: str) -> None:
    plain = (" ".join(cell.split()).replace("|", "\\|") for cell in cells)
    # At once, so that a crash in the driver shows how far it got.
    print(f"| {' | '.join(plain)} |", flush=True)


def run(args: argparse.Namespace) -> int:
    if unknown := [word for word in (*args.only, *args.skip) if word not in WORDS]:
        raise InputError(f"there is no row {unknown[0]}. Choose from: {', '.join(WORDS)}.")
    if not (rows := chosen_rows(args.only, args.skip)):
        raise InputError("--only and --skip leave no row to run.")
    if args.cpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = "-1"  # mmengine takes any GPU that it sees.
    import torch

    from dfq_mm.inference.networks import chosen_device, why_no_cuda

    if not (args.cpu or torch.cuda.is_available()):
        print(f"There is no usable GPU: {why_no_cuda()}", file=sys.stderr)
        print("`dfq-mm doctor` says more, and --cpu runs a tiny form.", file=sys.stderr)
        return 1
    device, sizes = chosen_device("cpu" if args.cpu else None), TINY if args.cpu else FULL
    log_path, verdicts = Path(args.log).expanduser(), Counter[str]()
    log_path.parent.mkdir(parents=True, exist_ok=True)
    with (
        log_path.open("w", buffering=1, encoding="utf-8", errors="backslashreplace") as log,
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
    ):
        print(*(f"- {fact.subject}: {fact.text}" for fact in describe_machine()), "", sep="\n")
        _print_row("Check", "Result", "Seconds", "Measured")
        _print_row("---", "---", "---:", "---")
        setting = Setting(Path(folder), device, sizes, args.compile)
        for outcome in run_rows(rows, setting, log):
            _print_row(outcome.row.name, outcome.verdict, f"{outcome.seconds:.0f}", outcome.text)
            verdicts[outcome.verdict] += 1
    counts = ", ".join(f"{count} {verdict}" for verdict, count in verdicts.items())
    print(f"\n{counts}. The full output, with any traceback, is in {log_path}.")
    return 1 if verdicts["FAILED"] or not verdicts["ok"] else 0
