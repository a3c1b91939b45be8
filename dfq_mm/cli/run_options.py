"""The arguments and the closing lines that ``train`` and ``test`` share."""

import argparse
from dataclasses import fields
from typing import Any

from dfq_mm.cli.common import SETTINGS
from dfq_mm.display import console, say


def add_shared_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data-root", metavar="DIR", help="a data folder, or a cases.csv")
    parser.add_argument(
        "--target-site", metavar="NAME|none", help="the site to score; none trains on every site"
    )
    parser.add_argument("--work-dir", metavar="DIR", help="where the results go")
    example = "train_dataloader.batch_size=8"
    parser.add_argument("--cfg-options", **SETTINGS, help=f"change the config, such as {example}")
    parser.add_argument("--launcher", choices=["none", "pytorch", "slurm", "mpi"], default="none")
    parser.add_argument("--verbose", action="store_true", help="print mmengine's whole log")
    # torch.distributed.launch passes this, and torchrun does not.
    parser.add_argument("--local-rank", "--local_rank", type=int, help=argparse.SUPPRESS)


def read_options(args: argparse.Namespace) -> Any:
    """The ``RunOptions`` among the parsed arguments."""
    from dfq_mm.engine.run.configs import RunOptions

    return RunOptions(
        **{f.name: getattr(args, f.name) for f in fields(RunOptions) if f.name in args}
    )


def print_run(run: Any) -> None:
    """Print a finished run's scores, and where they are."""
    from dfq_mm.metrics.results import results_table

    if run.summary is None:
        return
    if run.summary["sites"]:
        console().print(results_table(run.summary))
    if run.curve:
        say(f"{run.advice}\nLearning curve: {run.curve}")
    say(f"Checkpoint: {run.checkpoint}\nScores: {run.work_dir / 'summary.json'}")
