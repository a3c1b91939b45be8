"""``dfq-mm score`` and ``audit``."""

import argparse
import json
from collections.abc import Callable
from typing import Any

from dfq_mm.api.auditing import audit
from dfq_mm.api.scoring import score
from dfq_mm.cli.common import add_options, call

_FUNCTIONS: dict[str, Callable[..., Any]] = {"score": score, "audit": audit}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    function = _FUNCTIONS[parser.get_default("command")]
    add_options(parser, function, positional=["predictions", "data"])
    parser.add_argument("--json", action="store_true", help="print the summary as JSON")


def run(args: argparse.Namespace) -> int:
    scores = call(_FUNCTIONS[args.command], args)
    if args.json:
        print(json.dumps(scores.summary, indent=2))
    else:
        scores.show()
    return 0
