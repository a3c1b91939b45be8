"""What the commands that read a config share."""

import argparse
from dataclasses import fields
from typing import Any

from dfq_mm.metrics.finished_run import FinishedRun


def add_local_rank(parser: argparse.ArgumentParser) -> None:
    # torch.distributed.launch passes this, and torchrun does not.
    parser.add_argument("--local-rank", "--local_rank", type=int, help=argparse.SUPPRESS)


def read_options(args: argparse.Namespace) -> Any:
    """The ``RunOptions`` among the parsed arguments."""
    from dfq_mm.engine.run.configs import RunOptions

    return RunOptions(
        **{f.name: getattr(args, f.name) for f in fields(RunOptions) if f.name in args}
    )


def show_once(run: FinishedRun) -> None:
    """Print a run's result on the first rank alone."""
    from mmengine.dist import is_main_process

    if is_main_process():
        run.show()
