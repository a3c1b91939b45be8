"""Finding the runs in a folder, finished or not."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from dfq_mm.data.errors import InputError
from dfq_mm.data.names import bullets, fold
from dfq_mm.data.storage.records import load_object, read_record
from dfq_mm.metrics.results import SUMMARY, CaseScore, RunResults, read_results
from dfq_mm.study.records import FAILURE, RUN_RECORD, Manifest, RunKey

_FINISHED_FOLD = "checkpoint_final.pth"
_SIGNS_OF_A_RUN = {SUMMARY, "progress.json", RUN_RECORD, _FINISHED_FOLD, "checkpoint_latest.pth"}


@dataclass(frozen=True)
class Run:
    """One method on one site with one seed.

    Attributes:
        problem: why it has no ``results``, in words that name no path or case.
        differs_in: the settings by which it was given a row apart from its method's other runs.
    """

    method: str
    site: str
    seed: int | None
    folder: Path
    results: RunResults | None = None
    status: str = "finished"
    problem: str = ""
    differs_in: tuple[str, ...] = ()

    @property
    def summary(self) -> Mapping[str, Any]:
        return self.results.summary if self.results else {}

    @property
    def rows(self) -> list[CaseScore]:
        """Its scores on its own site."""
        return [row for row in self.results.rows if row.site == self.site] if self.results else []

    @property
    def validation_cases(self) -> frozenset[tuple[str, str]]:
        rows = self.results.source_rows if self.results else ()
        return frozenset((row.site, row.case) for row in rows)


@dataclass(frozen=True)
class Collection:
    runs: tuple[Run, ...]
    notes: tuple[str, ...]
    manifest: Manifest | None = None


def collect_runs(folder: Path) -> Collection:
    """The runs that a study planned, or else every scored run at or below ``folder``."""
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Name a study's or a run's folder.")
    manifest = Manifest.read(folder)
    collection = _loose_runs(folder) if manifest is None else _study_runs(folder, manifest)
    if not collection.runs and collection.notes:
        raise InputError(f"{folder} holds no scores of an unseen site:{bullets(collection.notes)}")
    if not collection.runs:
        raise InputError(
            f"{folder} holds no finished run. Name the --out of `dfq-mm study`, or the --work-dir "
            f"of `dfq-mm train`, which ends by writing {SUMMARY}."
        )
    return collection


def find_sites(names: Sequence[str], known: Sequence[str]) -> list[str]:
    """The sites that ``--figure-sites`` means."""
    known = list(dict.fromkeys(known))
    if list(names) == ["all"]:
        return known
    for name in names:
        if fold(name) not in map(fold, known):
            raise InputError(f"--figure-sites {name!r} is none of: all, {', '.join(known)}.")
    return [site for site in known if fold(site) in map(fold, names)]


def _study_runs(folder: Path, manifest: Manifest) -> Collection:
    runs = tuple(_planned_run(folder, key, manifest) for key in manifest.runs)
    others = {path.parent for path in folder.glob(f"runs/*/*/*/{SUMMARY}")}
    others -= {run.folder for run in runs}
    note = (
        f"Finished runs in this folder that the latest command did not ask for: {len(others)}. "
        "Name their configs, sites and seeds in the command to include them."
    )
    return Collection(runs, (note,) if others else (), manifest)


def _planned_run(study: Path, key: RunKey, manifest: Manifest) -> Run:
    run = Run(key.method, key.site, key.seed, study / key.folder)
    if not (run.folder / SUMMARY).exists():
        if failure := read_record(run.folder / FAILURE):
            # The other lines are the end of its log.
            ending = str(failure.get("reason", "")).partition("\n")[0]
            return replace(run, status="failed", problem=ending)
        return replace(run, status="unfinished")
    try:
        results = read_results(run.folder)
    except InputError as error:
        return replace(run, status="failed", problem=_relative(error, run.folder))
    if problem := _mismatch(results, key, manifest.data_fingerprint):
        return replace(run, status="failed", problem=problem)
    return replace(run, results=results)


def _relative(error: InputError, folder: Path) -> str:
    """Why a run's results cannot be read, without their path or anything quoted from them."""
    message = str(error).replace(f"{folder}{os.sep}", "")
    return message if "newer dfq-mm" in message else "Its result files are missing or damaged."


def _mismatch(results: RunResults, key: RunKey, fingerprint: str) -> str:
    """Why a finished run cannot stand for ``key``; empty if it can."""
    if key.site not in results.summary["sites"]:
        return f"Its results hold no scores for {key.site}."
    if results.summary.get("data_fingerprint", fingerprint) != fingerprint:
        return "The data changed between planning this run and training it."
    return ""


def _loose_runs(folder: Path) -> Collection:
    runs, notes = [], []
    for path in _run_folders(folder):
        name = os.path.relpath(path, folder.parent)
        if not (path / SUMMARY).exists():
            notes.append(f"{name} {_why_no_scores(path)}")
            continue
        try:
            results = read_results(path)
        except InputError as error:
            notes.append(f"{name} is in no table: {_relative(error, path)}")
            continue
        summary = results.summary
        label = read_record(path / RUN_RECORD).get("method") or summary.get("method")
        if not summary["sites"]:
            notes.append(f"{name} had no unseen site, and is in no table.")
        runs += [
            Run(str(label or path.name), site, summary.get("seed"), path, results)
            for site in summary["sites"]
        ]
    return Collection(_with_distinct_names(runs, folder), tuple(notes))


def _why_no_scores(folder: Path) -> str:
    if not (folder / _FINISHED_FOLD).exists() or (folder / RUN_RECORD).exists():
        return "has not finished, and is in no table."
    dice = load_object(folder / "validation" / SUMMARY).get("foreground_mean", {}).get("Dice")
    score = f", with a validation Dice of {100 * dice:.2f}" if isinstance(dice, float) else ""
    return (
        f"is a finished nnU-Net fold{score}. It is in no table, since it has scored no unseen "
        "site. Predict one, and report on the --out of `dfq-mm score`."
    )


def _run_folders(root: Path) -> Iterator[Path]:
    seen = set()
    for parent, children, files in os.walk(root, followlinks=True):
        real = os.path.realpath(parent)
        is_run = not _SIGNS_OF_A_RUN.isdisjoint(files)
        if is_run and real not in seen:
            yield Path(parent)
        wanted = (name for name in children if name != "superseded" and name[0] != ".")
        children[:] = [] if is_run or real in seen else sorted(wanted)
        seen.add(real)


def _with_distinct_names(runs: list[Run], root: Path) -> tuple[Run, ...]:
    """Name runs by their folders where method, site and seed agree: their options may not."""

    def identity(run: Run) -> tuple[object, ...]:
        kind = (run.summary.get(name) for name in ("protocol", "data_fingerprint"))
        return run.method, run.site, run.seed, run.summary.get("selection") == "oracle", *kind

    counts = Counter(map(identity, runs))
    return tuple(
        replace(run, method=f"{run.method} ({run.folder.relative_to(root).as_posix()})")
        if counts[identity(run)] > 1
        else run
        for run in runs
    )
