"""``dfq-mm demo``."""

import argparse
from pathlib import Path

from dfq_mm.cli.common import console, say
from dfq_mm.cli.study import show_progress
from dfq_mm.data.synthetic import make_sites
from dfq_mm.metrics.results import read_results, results_table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--out", type=Path, default=Path("demo"), metavar="DIR", help="default: demo")
    add(
        "--task",
        choices=["fundus", "ct", "histology"],
        default="fundus",
        help="fundus shows DFQ (default); ct and histology show ETTA-SE",
    )
    add("--max-iters", type=int, metavar="N", help="the length of each run")


def run(args: argparse.Namespace) -> int:
    from dfq_mm.study import run_study, write_report
    from dfq_mm.study.demo import DEMOS, save_contours

    demo, folder = DEMOS[args.task], args.out / args.task
    data = make_sites(args.task, folder / "data")
    say(
        f"Four synthetic {args.task} sites are in {data}. Training on three of them; "
        f"{demo.target_site} stays unseen."
    )
    with show_progress() as watch:
        statuses = run_study(
            demo.methods,
            data_root=data,
            out=folder,
            target_sites=[demo.target_site],
            max_iters=demo.max_iters if args.max_iters is None else args.max_iters,
            pretrained="none",
            cfg_options=demo.cfg_options,
            watch=watch,
        )
    for status in statuses:
        if status.state != "finished":
            say(f"Failed: {status.key}. {status.detail}", style="red")
            return 1
        summary = read_results(status.folder).summary
        say(f"\n{summary['method']}", style="bold")
        console().print(results_table(summary))
    if summary["task"] == "segmentation":
        save_contours(statuses[-1].folder / summary["checkpoint"], folder / "contours")
        say(f"Contours (synthetic): {folder / 'contours'}")
    say(f"Report (synthetic): {write_report(folder)}")
    return 0
