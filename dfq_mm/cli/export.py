"""``dfq-mm export``: a checkpoint as ONNX."""

import argparse
from pathlib import Path

from dfq_mm.display import say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", type=Path, metavar="CHECKPOINT")
    parser.add_argument("--out", type=Path, required=True, metavar="MODEL.onnx")


def run(args: argparse.Namespace) -> int:
    from dfq_mm.inference.export import export

    exported = export(args.checkpoint, args.out)
    if exported.shelf:
        say(f"Earlier files of these names: {exported.shelf}")
    say(f"Model: {exported.model}\nHow to prepare its input: {exported.description}")
    return 0
