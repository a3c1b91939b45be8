"""``dfq-mm export``: a checkpoint as ONNX."""

import argparse
from pathlib import Path

from dfq_mm.data.errors import InputError
from dfq_mm.data.storage.shelf import Shelf
from dfq_mm.display import say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", type=Path, metavar="CHECKPOINT")
    parser.add_argument("--out", type=Path, required=True, metavar="MODEL.onnx")


def run(args: argparse.Namespace) -> int:
    if args.out.suffix != ".onnx":
        raise InputError(f"--out {args.out} must end in .onnx.")
    if args.checkpoint.is_dir():
        raise InputError("export takes a checkpoint. For nnU-Net, use dfq-mm nnunet export.")
    from dfq_mm.engine.predicting.export import export
    from dfq_mm.engine.predicting.trained import load_trained

    shelf = Shelf(args.out.parent)
    description = export(load_trained(args.checkpoint, "cpu"), args.out, shelf)
    if shelf.folder:
        say(f"Earlier files of these names: {shelf.folder}")
    say(f"Model: {args.out}\nHow to prepare its input: {description}")
    return 0
