"""``dfq-mm test`` and ``tools/test.py``."""

import argparse

from dfq_mm.api.scoring import score
from dfq_mm.api.training import train
from dfq_mm.cli.common import add_options, call
from dfq_mm.cli.train import add_local_rank, show_once


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", help="a path, or a shipped name such as dfq_mit-b3_fundus")
    parser.add_argument("checkpoint", help="its data and target site are the defaults")
    parser.add_argument("--target-site", help="the site to score")
    parser.add_argument("--work-dir", help="for the results (default: beside the checkpoint)")
    add_options(parser, train, "data_root", "cfg_options", "launcher", "verbose")
    add_local_rank(parser)
    parser.add_argument("--protocol", choices=["strict", "paper"])
    add_options(parser, score, "absent")


def run(args: argparse.Namespace) -> int:
    from dfq_mm.engine.run.configs import RunOptions
    from dfq_mm.engine.run.terminal import terminal_output
    from dfq_mm.engine.run.testing import score_checkpoint

    options = call(RunOptions, args)
    with terminal_output(args.verbose, args.launcher):
        scored = score_checkpoint(args.config, args.checkpoint, options, args.protocol, args.absent)
    show_once(scored)
    return 0
