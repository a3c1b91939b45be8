"""``dfq-mm export``."""

import argparse

from dfq_mm.api.trained_models import export
from dfq_mm.cli.common import add_options, call


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_options(parser, export, positional=["model"])


def run(args: argparse.Namespace) -> int:
    call(export, args).show()
    return 0
