"""``dfq-mm train`` and ``tools/train.py``."""

import argparse

from dfq_mm.api.training import train
from dfq_mm.cli.common import add_options, call
from dfq_mm.cli.run_options import add_local_rank, show_once


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_options(parser, train, positional=["config"])
    add_local_rank(parser)


def run(args: argparse.Namespace) -> int:
    show_once(call(train, args))
    return 0
