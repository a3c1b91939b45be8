"""``dfq-mm predict``, ``finetune`` and ``export``."""

import argparse

from dfq_mm.api import trained_models
from dfq_mm.cli.common import add_options, call


def add_arguments(parser: argparse.ArgumentParser) -> None:
    function = getattr(trained_models, parser.get_default("command"))
    add_options(parser, function, positional=["model", "inputs"])


def run(args: argparse.Namespace) -> int:
    try:
        call(getattr(trained_models, args.command), args).show()
    except trained_models.FailedInputsError as error:
        error.predictions.show()
        raise
    return 0
