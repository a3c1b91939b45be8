"""Running a study: configs × target sites × seeds, continued wherever it was left."""

import os
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path

import filelock

from dfq_mm.data.case_facts.patients import find_patients
from dfq_mm.data.errors import InputError, check_choice
from dfq_mm.data.layouts import load_cases
from dfq_mm.data.splits import SPLIT_VERSION
from dfq_mm.data.storage.files import write_text
from dfq_mm.data.storage.records import read_record
from dfq_mm.study.executors import Dispatcher, Local, Slurm
from dfq_mm.study.job import record_failure
from dfq_mm.study.methods import Recipe, StudyOptions, Variant, resolve_methods
from dfq_mm.study.plan import PlannedRun, plan_runs
from dfq_mm.study.progress import RunStatus, run_status
from dfq_mm.study.records import FAILURE, JOB_RECORD, Manifest

Watcher = Callable[[Sequence[RunStatus]], None]
_POLL_SECONDS = 0.5


@dataclass(frozen=True)
class Study:
    """A study as planned. Nothing has been written yet."""

    folder: Path
    manifest: Manifest
    recipes: Sequence[Recipe]
    runs: Sequence[PlannedRun]


def run_study(
    methods: Sequence[str | Path | Variant],
    *,
    data_root: str | Path,
    out: str | Path,
    seeds: Sequence[int] = (0,),
    target_sites: Sequence[str] | None = None,
    max_iters: int | None = None,
    pretrained: str | Path | None = None,
    cfg_options: Sequence[str] = (),
    nnunet_options: Sequence[str] = (),
    selection: str | None = None,
    amp: bool = False,
    baseline: str | None = None,
    budget: str | None = None,
    encoder: str | Path | None = None,
    executor: Local | Slurm | None = None,
    watch: Watcher | None = None,
) -> list[RunStatus]:
    """Train and score every method on every target site with every seed, and say how each ended.

    The arguments are the options of ``dfq-mm study``; ``watch`` is called with every run's status
    as the study goes on. A failed run raises nothing. ``write_report(out)`` makes the report.
    """
    training = (max_iters, pretrained, cfg_options, nnunet_options, selection, amp)
    options = StudyOptions(
        Path(data_root), Path(out), seeds, target_sites, *training, baseline, budget, encoder
    )
    study = plan_study(methods, options)
    with exclusive(study.folder):
        return carry_out(study, executor or Local(), watch or (lambda statuses: None))


def plan_study(methods: Sequence[str | Path | Variant], options: StudyOptions) -> Study:
    """Resolve and check everything, so that a mistake shows now and not in each job."""
    data_root, out = options.data_root.resolve(), options.out.resolve()
    table = load_cases(data_root)
    if len(table.sites) < 2:
        raise InputError(f"{data_root} has one site, and leaving one out takes two or more.")
    if out.is_relative_to(data_root):
        raise InputError(f"--out {out} lies inside the data, which it would change. Move it out.")
    earlier = Manifest.read(out)  # Refuses a file of that name that is not ours to replace.
    chosen = {table.find_site(name) for name in options.target_sites or table.sites}
    sites = [site for site in table.sites if site in chosen]
    options = replace(options, data_root=data_root, out=out)
    recipes = resolve_methods(methods, options, table, sites)
    if options.baseline is not None:
        check_choice("--baseline", options.baseline, [recipe.label for recipe in recipes])
    fingerprint = table.fingerprint()
    # All the runs of a study share the split that it began with.
    goes_on = earlier and earlier.data_fingerprint == fingerprint
    version = earlier.split_version if earlier and goes_on else SPLIT_VERSION
    split_versions = dict.fromkeys(sites, version)
    if version != SPLIT_VERSION:
        # But the first version would train on a target's patients who are at a source too.
        sharing = {site for site, _ in find_patients(table).at_several_sites}
        split_versions |= dict.fromkeys(sharing & chosen, SPLIT_VERSION)
    runs = plan_runs(recipes, split_versions, options.seeds, fingerprint, out)
    keys = [run.key for run in runs]
    manifest = Manifest(keys, table.task, str(data_root), fingerprint, options.baseline, version)
    return Study(out, manifest, recipes, runs)


def exclusive(folder: Path) -> AbstractContextManager[object]:
    """Hold the folder against other studies. The lock ends with the process, however that ends."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        return filelock.FileLock(folder / ".study.lock").acquire(timeout=0)
    except filelock.Timeout as error:
        raise InputError(
            f"Another study is writing to {folder}. Wait for it, or choose another --out."
        ) from error


def carry_out(study: Study, executor: Local | Slurm, watch: Watcher) -> list[RunStatus]:
    """Start what has not finished, and wait for it. The caller holds ``exclusive``."""
    dispatcher = Dispatcher(executor, study.folder / "submitit")
    alive = _adopt_live_jobs(study, dispatcher)
    for recipe in study.recipes:
        for path, text in recipe.files.items():
            write_text(path, text)
    for run in study.runs:
        if run.folder not in alive:
            run.prepare()
    study.manifest.write(study.folder)

    runs = {run.folder: run for run in study.runs}
    statuses = {
        folder: run_status(run.key, folder, "finished" if run.results() else "queued")
        for folder, run in runs.items()
    }
    waiting = [
        run.job for f, run in runs.items() if statuses[f].state == "queued" and f not in alive
    ]
    adopted = set(alive)
    try:
        while True:
            for folder in list(alive):
                state = dispatcher.activity(folder)
                if state is None:
                    alive.remove(folder)
                    # The job of a killed study may be dying too, and its run is owed one attempt.
                    if folder in adopted and not runs[folder].results():
                        adopted.remove(folder)
                        runs[folder].prepare()
                        waiting.insert(0, runs[folder].job)
                        state = "queued"
                    else:
                        state = _outcome(runs[folder], dispatcher)
                statuses[folder] = run_status(runs[folder].key, folder, state)
            left = dispatcher.start(waiting, alive)
            alive += [job.folder for job in waiting[: len(waiting) - len(left)]]
            waiting = left
            watch(list(statuses.values()))
            if not (alive or waiting) or (isinstance(executor, Slurm) and not executor.wait):
                return list(statuses.values())
            time.sleep(_POLL_SECONDS * (1 if isinstance(executor, Local) else 4))
    finally:
        dispatcher.stop()


def _adopt_live_jobs(study: Study, dispatcher: Dispatcher) -> list[Path]:
    """Jobs outlive a killed study. Starting them again would put two writers in one folder."""
    alive = [run for run in study.runs if dispatcher.activity(run.folder)]
    for run in alive:
        if changes := run.changes():
            job = read_record(run.folder / JOB_RECORD)
            stop = "scancel" if job.get("executor") == "slurm" else "kill"
            raise InputError(
                f"An earlier job is still at work on {run.key}, with other settings "
                f"({changes[0]}). Wait for it, or end it with: {stop} {job.get('id')}"
            )
    return [run.folder for run in alive]


def _outcome(run: PlannedRun, dispatcher: Dispatcher) -> str:
    os.listdir(run.folder)  # Makes NFS notice the files that another node has just written.
    if run.results() and not run.changes():
        return "finished"
    if run.changes():
        record_failure(run.folder, "The data changed between planning this run and training it.")
    elif not (run.folder / FAILURE).exists():
        reason = "The job ended without results: it was cancelled or killed, or lost its node."
        record_failure(run.folder, f"{reason}\n{dispatcher.log_tail(run.folder)}")
    return "failed"
