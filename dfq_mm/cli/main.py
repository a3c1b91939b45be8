"""The entry point. Each command is a module with ``add_arguments(parser)`` and ``run(args)``."""

import argparse
import importlib
import sys
import warnings
from collections.abc import Sequence
from contextlib import suppress

from dfq_mm import __version__
from dfq_mm.data.errors import InputError
from dfq_mm.data.processes import safe_path_for_children
from dfq_mm.data.storage.space import lack_of_room, logs_quiet_when_full

COMMANDS = {
    "demo": "train and score on synthetic sites, and write a report",
    "check": "describe a data set by site and list its problems",
    "plan": "write the config that `train auto` would run on a data set",
    "train": "train on the source sites and score the unseen one",
    "test": "score a checkpoint on a site",
    "predict": "write masks or classes for new scans",
    "finetune": "improve a checkpoint on a few labelled cases of a new site",
    "export": "write a checkpoint as ONNX",
    "score": "score masks from any tool against a data set",
    "study": "run configs × target sites × seeds",
    "report": "write the tables and figures of a study or a run",
    "benchmark": "time training and prediction beside stock mmsegmentation",
    "doctor": "test this installation and its device, and describe both for a bug report",
    "cache": "show or clear the cache of prepared cases",
    "nnunet": "install the nnU-Net trainers, prepare data for them, export a model",
}

_EXTRA_OF_PACKAGE = {
    **dict.fromkeys(("mmengine", "mmcv", "mmseg", "mmpretrain", "ftfy", "regex", "timm"), "mm"),
    "nnunetv2": "nnunet",
    **dict.fromkeys(("onnx", "onnxruntime", "onnxscript"), "onnx"),
    "transformers": "hf",
}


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
            module = importlib.import_module(f"dfq_mm.cli.{name}")
            module.add_arguments(command)
            command.set_defaults(run_command=module.run)
    return parser.parse_args(argv)


def _refuse(message: object) -> int:
    # The output may itself go to a full disk, and the status must still tell.
    with suppress(OSError):
        print(f"error: {message}", file=sys.stderr)
    return 2


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status: 2 for a mistake that the user can put right."""
    args = _parse(sys.argv[1:] if argv is None else argv)
    # The hosts' notices about their own internals, on which a user cannot act.
    for message in ("`torch.jit", "``build_loss``", "pkg_resources is", "For binary segmentation"):
        warnings.filterwarnings("ignore", message)
    try:
        with logs_quiet_when_full(), safe_path_for_children():
            return int(args.run_command(args))
    except InputError as error:
        return _refuse(error)
    except (PermissionError, FileExistsError, IsADirectoryError, NotADirectoryError) as error:
        return _refuse(f"{error}. Choose another path.")
    except ModuleNotFoundError as error:
        extra = _EXTRA_OF_PACKAGE.get((error.name or "").partition(".")[0])
        if extra is None:
            raise
        return _refuse(
            f"this command needs {error.name}. In the dfq-mm checkout, run: "
            f"pip install '.[{extra}]'"
        )
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130
    except Exception as error:
        if (full := lack_of_room(error)) is None:
            raise
        file = f" for {full.filename}" if full.filename else ""
        return _refuse(
            f"there is no room on the disk{file} ({full.strerror}). "
            "What was saved before is intact. Free some space and repeat the command, for `train` "
            "with --resume. `dfq-mm cache --clear` frees what the cache takes."
        )
