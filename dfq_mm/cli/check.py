"""``dfq-mm check``."""

import argparse
import json
import os
from dataclasses import replace

from dfq_mm.api.checking import check
from dfq_mm.cli.common import add_options, call
from dfq_mm.data.checks import CheckReport
from dfq_mm.data.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_options(parser, check, "data", "labels", "config", "checkpoint", positional=["data"])
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument("--all", action="store_true", help="print every error, however many")
    sheet = parser.add_mutually_exclusive_group()
    sheet.add_argument(
        "--sheet",
        type=os.path.expanduser,
        metavar="FILE",
        help="where to save the contact sheet, as .png or .pdf (default: in the cache folder; "
        "with --json, nowhere)",
    )
    sheet.add_argument("--no-sheet", action="store_true", help="draw no contact sheet")


def run(args: argparse.Namespace) -> int:
    try:
        report = call(check, args, sheet=args.sheet or not (args.json or args.no_sheet))
    except InputError as error:
        if args.json:
            print(json.dumps(CheckReport({}, (str(error),)).to_dict(), indent=2))
        raise
    if args.json:
        print(json.dumps(report.to_dict(), indent=2))
    else:
        (replace(report, errors_shown=len(report.errors)) if args.all else report).show()
    return 2 if report.errors else 0
