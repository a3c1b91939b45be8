"""``dfq-mm score``."""

import argparse
import json

from dfq_mm.api.scoring import score
from dfq_mm.cli.common import add_options, call


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_options(parser, score, positional=["predictions", "data"])
    parser.add_argument("--json", action="store_true", help="print the summary as JSON")


def run(args: argparse.Namespace) -> int:
    scores = call(score, args)
    if args.json:
        print(json.dumps(scores.summary, indent=2))
    else:
        scores.show()
    return 0
