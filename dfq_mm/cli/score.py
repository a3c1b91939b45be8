"""``dfq-mm score``: score masks from any tool against a data set."""

import argparse
import json
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from dfq_mm import __version__
from dfq_mm.cli.common import console
from dfq_mm.cli.data_options import add_data_arguments, read_labels, with_progress
from dfq_mm.data.cases import CaseTable
from dfq_mm.data.errors import InputError
from dfq_mm.data.layouts import load_cases
from dfq_mm.data.storage.cache import content_digest
from dfq_mm.data.storage.files import write_json
from dfq_mm.data.storage.locks import locked_folder
from dfq_mm.data.storage.records import load_object
from dfq_mm.data.storage.shelf import Shelf
from dfq_mm.data.synthetic import is_synthetic
from dfq_mm.metrics import results
from dfq_mm.metrics.protocols import ABSENT, PROTOCOLS, get_protocol
from dfq_mm.metrics.scoring import MISSING, VALUES, score_folder


def add_absent(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--absent",
        choices=ABSENT,
        help="a structure in neither mask is left out of the means, or scores Dice 1 and distance "
        "0 (default: skip, but perfect under the paper protocol)",
    )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("predictions", type=Path, help="a folder of masks, named after their cases or images")
    add_data_arguments(parser)
    add("--protocol", choices=tuple(PROTOCOLS), default="strict")
    add_absent(parser)
    add(
        "--site",
        action="append",
        default=[],
        help="score this site; may be repeated (default: every site that has a prediction)",
    )
    add(
        "--split",
        choices=("train", "val", "test", "all"),
        help="the cases to score (default: a site's test cases, or all if none is marked)",
    )
    add(
        "--values",
        choices=VALUES,
        default="auto",
        help="whether predictions hold class indices or the values of the data set's masks",
    )
    add(
        "--missing",
        choices=MISSING,
        default="error",
        help="for a case with no prediction: stop, score an empty mask, or leave it out",
    )
    for flag in ("--largest-component", "--fill-holes"):
        add(flag, action=argparse.BooleanOptionalAction, help="overrule the protocol's clean-up")
    add("--out", type=Path, help="a folder for cases.csv and summary.json")
    add("--method", help="a name for these predictions in reports")
    add("--json", action="store_true", help="print the summary as JSON")


def _check_out(out: Path, data_root: Path) -> None:
    """The scores are called cases.csv, as are a data set's table and a training run's results."""
    if out.resolve() == data_root.resolve():
        raise InputError(f"--out {out} is the data set's own folder. Choose another.")
    taken = any((out / name).exists() for name in (results.CASES, results.SUMMARY))
    summary = load_object(out / results.SUMMARY) or load_object(out / results.EARLIER_SUMMARY)
    if taken and summary.get("host") != "score":
        raise InputError(
            f"--out {out} holds a cases.csv or summary.json that `dfq-mm score` did not write. "
            "Choose another folder."
        )


def _keep_other_scores(out: Path, about: dict[str, Any]) -> None:
    """Move aside a cases.csv that someone has edited, or that scores other predictions."""
    cases, earlier = out / results.CASES, load_object(out / results.LOCAL)
    same = all(earlier.get(key) == about[key] for key in ("predictions", "data_root"))
    if cases.is_file() and not (same and earlier.get("cases_digest") == content_digest(cases)):
        shelf = Shelf(out)
        for name in (results.CASES, results.EARLIER_SUMMARY, results.LOCAL):
            shelf.move(out / name)
        print(f"The earlier scores are kept in {shelf.folder}.", file=sys.stderr)


def _score(args: argparse.Namespace, table: CaseTable) -> dict[str, Any]:
    protocol = get_protocol(
        args.protocol,
        largest_component=args.largest_component,
        fill_holes=args.fill_holes,
        absent=args.absent,
    )
    scored = score_folder(
        args.predictions,
        table,
        labels=read_labels(args),
        protocol=protocol,
        sites=args.site,
        split=args.split,
        values=args.values,
        missing=args.missing,
        progress=with_progress,
    )
    sites = list(dict.fromkeys(row.site for row in scored.rows))
    about = {
        "host": "score",
        "method": args.method or args.predictions.resolve().name,
        "target_site": sites[0] if len(sites) == 1 else None,
        "predictions": str(args.predictions.resolve()),
        "data_root": str(args.data.resolve()),
        "synthetic": is_synthetic(table.root),
        "distance_unit": scored.distance_unit,
        "largest_component": protocol.largest_component,
        "fill_holes": protocol.fill_holes,
        "absent": protocol.absent,
        "missing": {"treated_as": args.missing, "cases": [str(case) for case in scored.missing]},
        "warnings": [*table.notes, *scored.warnings],
        "versions": {"dfq-mm": __version__},
    }
    if args.out:
        _keep_other_scores(args.out, about)
    summary = results.write_results(
        args.out, scored.rows, task="segmentation", protocol=protocol.name, run=about
    )
    if args.out:
        local, digest = args.out / results.LOCAL, content_digest(args.out / results.CASES)
        write_json(local, load_object(local) | {"cases_digest": digest})
    return summary


def run(args: argparse.Namespace) -> int:
    table = load_cases(args.data)
    with ExitStack() as stack:
        if args.out:
            stack.enter_context(locked_folder(args.out, "--out"))
            _check_out(args.out, table.root)
            results.withdraw_summary(args.out)
        summary = _score(args, table)
    for warning in summary["warnings"]:
        print(f"warning: {warning}", file=sys.stderr)
    if args.json:
        print(json.dumps(summary, indent=2))
        return 0
    console().print(results.results_table(summary))
    if args.out:
        print(f"Scores by case: {args.out / results.CASES}")
    return 0
