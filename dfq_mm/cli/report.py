"""``dfq-mm report``: the tables and figures of a study, a run, or a folder of runs."""

import argparse
from contextlib import suppress
from pathlib import Path

from dfq_mm.display import console, say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="a study, a run, or several runs")
    parser.add_argument("--out", type=Path, metavar="DIR", help="write here and not into DIR")
    parser.add_argument("--data-root", type=Path, metavar="DIR", help="where moved data are now")
    add_report_options(parser)


def add_report_options(parser: argparse.ArgumentParser) -> None:
    """The options that ``study`` shares."""
    group = parser.add_argument_group("report")
    group.add_argument(
        "--baseline", metavar="METHOD", help="compare with this method (default: the DeepAll)"
    )
    group.add_argument(
        "--figure-sites",
        nargs="+",
        default=(),
        metavar="SITE",
        help="draw the runs on these unseen sites, or on 'all' (default: the hardest)",
    )
    group.add_argument("--no-images", action="store_true", help="leave patients' images out")
    group.add_argument(
        "--no-model-figures",
        action="store_true",
        help="skip what needs the checkpoints and the data: contours, correlations, t-SNE, and "
        "any majority mask and confidences that no earlier report has measured",
    )
    group.add_argument(
        "--confidence-seconds",
        type=_seconds,
        metavar="N",
        help="CPU time for the masks' confidences, or inf (default: 2 a run, and at least 30)",
    )


def _seconds(text: str) -> float:
    with suppress(ValueError):
        if float(text) >= 0:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is no time. Give 0 or more seconds, or inf.")


def run(args: argparse.Namespace) -> int:
    write_and_print(args.folder, args.out or args.folder, args)
    return 0


def write_and_print(folder: Path, out: Path, args: argparse.Namespace) -> None:
    from dfq_mm.study.report.console import overview
    from dfq_mm.study.report.figures.galleries import FigureOptions
    from dfq_mm.study.report.page import build_report, save_report

    options = FigureOptions(
        args.figure_sites,
        args.data_root,
        not args.no_images,
        not args.no_model_figures,
        args.confidence_seconds,
    )
    report = build_report(folder, args.baseline, options, say, out)
    page = save_report(report, out, say)
    console().print(overview(report))
    say(f"Report: {page}")
