"""The entry point. Each command is a module with ``add_arguments(parser)`` and ``run(args)``."""

import argparse
import gc
import importlib
import io
import sys
from collections.abc import Sequence
from contextlib import suppress

from dfq_mm import __version__
from dfq_mm.api.mistakes import plain_errors
from dfq_mm.data.errors import InputError

COMMANDS = {
    "demo": "train and score on synthetic sites, and write a report",
    "check": "describe a data set by site and list its problems",
    "plan": "write the config that `train auto` would run on a data set",
    "train": "train on the source sites and score the unseen one",
    "test": "score a checkpoint on a site",
    "predict": "write masks or classes for new scans",
    "audit": "estimate the mean score at a new site from a few labelled predictions",
    "finetune": "improve a model on a few labelled cases of a new site",
    "export": "write a model as ONNX",
    "score": "score masks from any tool against a data set",
    "study": "run configs × target sites × seeds",
    "report": "write the tables and figures of a study or a run",
    "benchmark": "time training and prediction beside stock mmsegmentation",
    "doctor": "test this installation and its device, and describe both for a bug report",
    "gpu-check": "train, predict and time on a GPU with synthetic data, and print a table",
    "cache": "show or clear the cache of prepared cases",
    "nnunet": "install the nnU-Net trainers, prepare data for them, export a model",
}
_MODULES = dict.fromkeys(("predict", "finetune", "export"), "trained_models")
_MODULES |= {"gpu-check": "gpu_check", "audit": "score"}


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="dfq-mm", description="Medical imaging models that hold up at an unseen site."
    )
    parser.add_argument("--version", action="version", version=f"dfq-mm {__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        # Only the chosen command is imported, so that none pays for another's imports.
        if argv and argv[0] == name:
            module = importlib.import_module(f"dfq_mm.cli.{_MODULES.get(name, name)}")
            command.set_defaults(command=name, run_command=module.run)
            module.add_arguments(command)
    return parser.parse_args(argv)


def _collect_garbage_rarely() -> None:
    """Python would search the hosts' million objects many times as they load."""
    # Not gc.freeze, after which Triton's bindings report their objects as leaked at exit.
    gc.set_threshold(*gc.get_threshold()[:2], 1000)  # Young garbage goes as soon as before.


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status: 2 for a mistake that the user can put right."""
    # Output to a file on Windows has a code page, which lacks the letters of many names.
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")
    if argv is None:
        _collect_garbage_rarely()
    args = _parse(sys.argv[1:] if argv is None else argv)
    try:
        with plain_errors("nnunet" if args.command == "nnunet" else None):
            return int(args.run_command(args))
    except InputError as error:
        # The output may itself go to a full disk, and the status must still tell.
        with suppress(OSError):
            print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130
