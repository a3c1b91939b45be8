"""``dfq-mm test`` and ``tools/test.py``."""

import argparse

from dfq_mm.cli.run_options import add_shared_arguments, print_run


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", help="a path, or a shipped name such as dfq_mit-b3_fundus")
    parser.add_argument("checkpoint", help="its data and target site are the defaults")
    add_shared_arguments(parser)
    parser.add_argument("--protocol", choices=["strict", "paper"])


def run(args: argparse.Namespace) -> int:
    from dfq_mm.engine.run.configs import RunOptions
    from dfq_mm.engine.run.testing import score_checkpoint

    options = RunOptions(
        data_root=args.data_root,
        target_site=args.target_site,
        work_dir=args.work_dir,
        cfg_options=args.cfg_options,
        launcher=args.launcher,
    )
    print_run(score_checkpoint(args.config, args.checkpoint, options, args.protocol))
    return 0
