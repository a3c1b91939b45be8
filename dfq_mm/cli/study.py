"""``dfq-mm study``: configs × target sites × seeds, ending in a report."""

import argparse
import shlex
import signal
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from rich.live import Live

from dfq_mm.api.training import train
from dfq_mm.cli.common import SETTINGS, add_options, call
from dfq_mm.cli.report import add_report_options, write_and_print
from dfq_mm.data.errors import InputError
from dfq_mm.display import console, say
from dfq_mm.study.executors import Local, Slurm
from dfq_mm.study.methods import PROGRAM, StudyOptions, Variant
from dfq_mm.study.progress import RunStatus, progress_table
from dfq_mm.study.report.collect import find_sites
from dfq_mm.study.runner import Study, Watcher, carry_out, exclusive, plan_study


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "configs",
        nargs="*",
        metavar="CONFIG",
        help="a config's path or shipped name, auto, or nnunet:TRAINER:CONFIGURATION",
    )
    add("--data-root", type=Path, required=True, metavar="DIR", help="the data set")
    add("--out", type=Path, required=True, metavar="DIR", help="the study's folder")
    add("--seeds", type=int, nargs="+", default=[0], metavar="N", help="default: 0")
    add("--target-sites", nargs="+", metavar="SITE", help="leave only these out (default: each)")
    add(
        "--variant",
        nargs="+",
        action="append",
        default=[],
        metavar=("LABEL CONFIG", "KEY=VALUE"),
        help="one more method: a config with options of its own; may be repeated",
    )
    add("--dry-run", action="store_true", help="print what would run, and write nothing")

    training = parser.add_argument_group("training")
    add_options(training, train, "budget", "encoder", "max_iters", "pretrained", "amp", "selection")
    add = training.add_argument
    add("--cfg-options", **SETTINGS, help="overrides for every config")
    add("--nnunet-options", **SETTINGS, help="the same for nnU-Net")

    add = parser.add_argument_group("where to run").add_argument
    add("--executor", choices=("local", "slurm"), default="local", help="default: local")
    add("--jobs", type=int, metavar="N", help="runs at once (default: one a GPU; on Slurm, all)")
    add("--partition", metavar="NAME", help="Slurm: the partition")
    add("--gpus", type=int, metavar="N", help="Slurm: GPUs a job, 1 (default) or 0")
    add("--cpus", type=int, metavar="N", help="Slurm: CPUs a job (default: 4)")
    add("--minutes", type=int, metavar="N", help="Slurm: time before a requeue (default: 720)")
    add("--sbatch", nargs="+", metavar="KEY=VALUE", help="Slurm: more options, such as mem=32G")
    add("--no-wait", action="store_true", help="Slurm: submit and return")
    add_report_options(parser)


def run(args: argparse.Namespace) -> int:
    if any(len(words) < 2 for words in args.variant):
        raise InputError("--variant takes a label, a config, and then any KEY=VALUE options.")
    variants = [Variant(config, label, tuple(options)) for label, config, *options in args.variant]
    executor = _executor(args)
    study = plan_study([*args.configs, *variants], call(StudyOptions, args))
    find_sites(args.figure_sites, [run.key.site for run in study.runs])
    if args.dry_run:
        _print_plan(study, commands=True)
        return 0

    with exclusive(study.folder):
        _print_plan(study, commands=False)
        try:
            with _terminate_as_interrupt(), show_progress() as watch:
                statuses = carry_out(study, executor, watch)
        except KeyboardInterrupt:
            jobs = "Slurm's jobs go on" if args.executor == "slurm" else "Finished runs are kept"
            say(f"{jobs}. The same command continues the study.")
            raise
        if any(status.state in ("queued", "running") for status in statuses):
            say("Submitted. The same command shows progress and writes the report.")
            return 0
        write_and_print(study.folder, study.folder, args)
    failed = [status for status in statuses if status.state == "failed"]
    for status in failed:
        say(f"\nFailed: {status.key}. {status.detail}", style="red")
        say(f"Its folder: {status.folder}")
    if failed:
        say(f"\n{len(failed)} of {len(statuses)} runs failed. The same command retries.")
    return 1 if failed else 0


def _executor(args: argparse.Namespace) -> Local | Slurm:
    names = ("partition", "gpus", "cpus", "minutes")
    resources = {name: getattr(args, name) for name in names if getattr(args, name) is not None}
    if args.executor == "slurm":
        pairs = (option.partition("=") for option in args.sbatch or ())
        options = {key: value if sign else True for key, sign, value in pairs}
        return Slurm(**resources, jobs=args.jobs, options=options, wait=not args.no_wait)
    if resources or args.sbatch or args.no_wait:
        name = next(iter(resources), "sbatch" if args.sbatch else "no-wait")
        raise InputError(f"--{name} is for Slurm. Add --executor slurm, or leave it out.")
    return Local(args.jobs)


def _print_plan(study: Study, *, commands: bool) -> None:
    outlooks = [run.outlook() for run in study.runs]
    for run, outlook in zip(study.runs, outlooks, strict=True):
        if commands or outlook not in ("keep", "train"):
            say(f"{run.key}: {outlook}")
        if commands and outlook.startswith(("train", "resume")):
            say(f"  {shlex.join(('dfq-mm', *run.command[len(PROGRAM) :]))}", style="dim")
    if any(run.changes() for run in study.runs):
        say(f"Changed runs move to {study.folder / 'superseded'}")
    say(f"Runs: {len(outlooks)}, of which finished: {outlooks.count('keep')}")


@contextmanager
def show_progress() -> Iterator[Watcher]:
    """A live table on a terminal, and a line for each change in a log."""
    if (screen := console()).is_terminal:
        with Live(console=screen, auto_refresh=False) as live:
            yield lambda runs: live.update(
                progress_table(runs, max(3, screen.height - 8)), refresh=True
            )
        return
    states: dict[object, str] = {}

    def log_changes(statuses: Sequence[RunStatus]) -> None:
        for status in statuses:
            if states.setdefault(status.key, status.state) != status.state:
                states[status.key] = status.state
                score = f", {status.detail}" if status.state == "finished" else ""
                say(f"{status.key}: {status.state}{score}")

    yield log_changes


@contextmanager
def _terminate_as_interrupt() -> Iterator[None]:
    """Make `kill` stop this machine's jobs as Ctrl-C does."""
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
