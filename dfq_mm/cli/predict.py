"""``dfq-mm predict``."""

import argparse

from dfq_mm.api.trained_models import FailedInputsError, predict
from dfq_mm.cli.common import add_options, call


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_options(parser, predict, positional=["model", "inputs"])


def run(args: argparse.Namespace) -> int:
    try:
        call(predict, args).show()
    except FailedInputsError as error:
        error.predictions.show()
        raise
    return 0
