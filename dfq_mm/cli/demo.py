"""``dfq-mm demo``."""

import argparse
from pathlib import Path

from dfq_mm.cli.study import show_progress
from dfq_mm.data.synthetic import make_sites
from dfq_mm.display import console, say
from dfq_mm.metrics.results import read_results, results_table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--out", type=Path, default=Path("demo"), metavar="DIR", help="default: demo")
    add(
        "--task",
        choices=["fundus", "ct", "histology"],
        default="fundus",
        help="fundus shows auto (default); ct and histology show ETTA-SE",
    )
    add("--max-iters", type=int, metavar="N", help="the length of each run")


def run(args: argparse.Namespace) -> int:
    from dfq_mm.study import Local, run_study, write_report
    from dfq_mm.study.demo import DEMOS, outcome, plan_methods, review_unseen, save_contours

    demo, folder = DEMOS[args.task], args.out / args.task
    data = make_sites(demo.sites, folder / "data")
    say(
        f"Four synthetic {args.task} sites are in {data}. Training on three of them; "
        f"{demo.target_site} stays unseen. {demo.story}"
    )
    methods, plan = plan_methods(demo, data, folder / "plan.py")
    say("\n".join(["", *plan, ""] if plan else []))
    with show_progress() as watch:
        statuses = run_study(
            methods,
            data_root=data,
            out=folder,
            target_sites=[demo.target_site],
            max_iters=demo.max_iters if args.max_iters is None else args.max_iters,
            pretrained="none",
            cfg_options=demo.cfg_options,
            executor=Local(jobs=len(methods)),
            watch=watch,
        )
    runs = []
    for status in statuses:
        if status.state != "finished":
            say(f"Failed: {status.key}. {status.detail}", style="red")
            return 1
        runs.append(read_results(status.folder))
        say(f"\n{status.key.method}", style="bold")
        console().print(results_table(runs[-1].summary))
    say("\n".join(["", *outcome(*runs)]), style="bold")
    say("That is one seed on synthetic images, which says nothing about real ones.\n")
    checkpoint = runs[-1].folder / runs[-1].summary["checkpoint"]
    if runs[-1].summary["task"] == "segmentation":
        save_contours(checkpoint, folder / "contours")
        say(f"Contours: {folder / 'contours'}")
    say(f"Review of the unseen site: {review_unseen(checkpoint, folder / 'predictions')}")
    say(f"Report: {write_report(folder)}")
    return 0
