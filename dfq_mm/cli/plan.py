"""``dfq-mm plan``."""

import argparse
from dataclasses import fields
from pathlib import Path

from dfq_mm.api.training import train
from dfq_mm.cli.common import SETTINGS, add_options, call
from dfq_mm.data.errors import InputError
from dfq_mm.data.storage.files import write_text
from dfq_mm.data.storage.once import reading_once
from dfq_mm.display import say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data_root", metavar="DATA", help="the data set's folder, or its cases.csv")
    parser.add_argument("--out", type=Path, required=True, metavar="CONFIG.py")
    parser.add_argument(
        "--target-site", metavar="NAME|none", help="the site to leave unseen (default: none)"
    )
    add_options(parser, train, "budget", "encoder")
    parser.add_argument("--pretrained", choices=["none"], help="plan without pretrained weights")
    example = "data.val_fraction=0.2"
    parser.add_argument("--cfg-options", **SETTINGS, help=f"the split or labels, such as {example}")


@reading_once()
def run(args: argparse.Namespace) -> int:
    from dfq_mm.engine.datasets.multi_site import SplitSettings
    from dfq_mm.engine.run.configs import RunOptions, length_in_words, load_config, planned

    if args.out.suffix != ".py":
        raise InputError(f"--out {args.out} must end in .py, as a config does.")
    keys = [f"data.{key}" for key in ("labels", *(field.name for field in fields(SplitSettings)))]
    for option in args.cfg_options:
        if ".".join(option.partition("=")[0].split(".")[:2]) not in keys:
            raise InputError(
                f"plan takes only {', '.join(keys)}. Check the spelling of {option}, or put it in "
                "the config afterwards."
            )
    plan = planned(call(RunOptions, args))
    if args.out.exists() and args.out.read_bytes() != plan.text.encode():
        raise InputError(f"{args.out} holds another config. Remove it, or choose another --out.")
    write_text(args.out, plan.text)
    duration = length_in_words(load_config(args.out), plan)
    say("\n".join(plan.lines))
    for warning in plan.warnings:
        say(f"warning: {warning}")
    say(f"{duration}\nRun it with: dfq-mm train {args.out}")
    return 0
