"""``dfq-mm train`` and ``tools/train.py``."""

import argparse

from dfq_mm.cli.common import add_budget
from dfq_mm.cli.run_options import add_shared_arguments, print_run, read_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "config", help="auto, a config's path, or a shipped name such as dfq_mit-b3_fundus"
    )
    add_shared_arguments(parser)
    add_budget(parser)
    parser.add_argument(
        "--pretrained", metavar="PATH|none", help="the backbone's weights; none trains from scratch"
    )
    parser.add_argument(
        "--max-iters", type=int, metavar="N", help="the run's length; the schedule scales with it"
    )
    parser.add_argument("--seed", type=int, metavar="N")
    parser.add_argument(
        "--resume", action="store_true", help="continue from the latest checkpoint, if there is one"
    )
    parser.add_argument(
        "--like",
        metavar="RUN",
        help="take defaults, and auto's plan, from this earlier run and not from this version",
    )
    parser.add_argument("--amp", action="store_true", help="mixed precision, on a GPU")
    parser.add_argument(
        "--selection",
        choices=["source", "last", "oracle"],
        help="how the checkpoint is picked: on source validation (default), the last, or on the "
        "target site, which is labelled oracle and is no unseen score",
    )


def run(args: argparse.Namespace) -> int:
    from dfq_mm.engine.run.configs import load_config
    from dfq_mm.engine.run.terminal import terminal_output
    from dfq_mm.engine.run.training import train

    with terminal_output(args.verbose, args.launcher):
        finished = train(load_config(args.config, read_options(args)))
    print_run(finished)
    return 0
