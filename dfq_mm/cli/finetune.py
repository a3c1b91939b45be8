"""``dfq-mm finetune``."""

import argparse

from dfq_mm.api.trained_models import finetune
from dfq_mm.cli.common import add_options, call


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_options(parser, finetune, positional=["model"])


def run(args: argparse.Namespace) -> int:
    call(finetune, args).show()
    return 0
