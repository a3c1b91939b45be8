"""``dfq-mm train`` and ``tools/train.py``."""

import argparse

from dfq_mm.api.training import train
from dfq_mm.cli.common import add_options, call
from dfq_mm.display import Displayed


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_options(parser, train, positional=["config"])
    add_local_rank(parser)


def add_local_rank(parser: argparse.ArgumentParser) -> None:
    # torch.distributed.launch passes this, and torchrun does not.
    parser.add_argument("--local-rank", "--local_rank", type=int, help=argparse.SUPPRESS)


def show_once(result: Displayed) -> None:
    """Print a result on the first rank alone."""
    from mmengine.dist import is_main_process

    if is_main_process():
        result.show()


def run(args: argparse.Namespace) -> int:
    show_once(call(train, args))
    return 0
