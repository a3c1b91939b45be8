"""From methods, sites and seeds to runs, and what an earlier study left of each."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from dfq_mm import __version__
from dfq_mm.data.errors import InputError
from dfq_mm.data.names import examples
from dfq_mm.data.storage.records import folder_name, load_object, read_record, write_record
from dfq_mm.metrics.results import SUMMARY, RunResults, read_results
from dfq_mm.study.job import Job
from dfq_mm.study.methods import Recipe
from dfq_mm.study.migrations import comparable_settings
from dfq_mm.study.records import FAILURE, LOG, RUN_RECORD, RunKey, settings_digest


@dataclass(frozen=True)
class PlannedRun:
    """``settings`` hold all that decides the result, and no path that would change in a move."""

    key: RunKey
    study: Path
    command: tuple[str, ...]
    settings: Mapping[str, Any]
    to_resume: tuple[str, ...] = ()

    @property
    def folder(self) -> Path:
        return self.study / self.key.folder

    @property
    def job(self) -> Job:
        return Job(self.command, self.folder, settings_digest(self.settings), self.to_resume)

    def changes(self) -> list[str]:
        """The settings in which the run on disk differs from this one."""
        if not self.folder.is_dir() or not any(self.folder.iterdir()):
            return []
        record = read_record(self.folder / RUN_RECORD)
        if record.get("settings") is None:
            return ["its record of settings is missing"]
        pairs = comparable_settings(record, self.settings)
        changed = [key for key, old, new in pairs if settings_digest(old) != settings_digest(new)]
        return changed or self._changed_meanwhile()

    def results(self) -> RunResults | None:
        """The results, if they are there and whole."""
        try:
            results = read_results(self.folder)
        except InputError:
            return None
        return results if self.key.site in results.summary["sites"] else None

    def outlook(self) -> str:
        """What running the study would do with this run, in words."""
        if self._shelf(settings_digest(self.settings)).is_dir() and self.changes():
            return "restore the earlier run with these settings"
        if changes := self.changes():
            return f"train again; changed: {examples(changes)}"
        if self.results():
            return "keep"
        return "resume" if (self.folder / LOG).exists() else "train"

    def prepare(self) -> None:
        """Leave the folder ready for this run. A run with other settings is shelved, not lost."""
        if self.changes():
            recorded = read_record(self.folder / RUN_RECORD).get("digest")
            stem = str(recorded if recorded and not self._changed_meanwhile() else "unknown")
            names = (stem, *(f"{stem}-{number}" for number in range(2, 10_000)))
            shelf = next(path for path in map(self._shelf, names) if not path.exists())
            shelf.parent.mkdir(parents=True, exist_ok=True)
            self.folder.rename(shelf)
        earlier = self._shelf(settings_digest(self.settings))
        if earlier.is_dir() and not self.folder.exists():
            earlier.rename(self.folder)
        if self.results():
            return
        for name in (SUMMARY, FAILURE):
            (self.folder / name).unlink(missing_ok=True)
        record = {
            "method": self.key.method,
            "digest": settings_digest(self.settings),
            "planned_by": f"dfq-mm {__version__}",
            "command": self.command,
            "settings": self.settings,
        }
        write_record(self.folder / RUN_RECORD, record)

    def _shelf(self, name: str) -> Path:
        # The name may come from a received record, which must not choose where its files go.
        return self.study / "superseded" / self.key.folder.relative_to("runs") / folder_name(name)

    def _changed_meanwhile(self) -> list[str]:
        """Data may change while a job waits, so that it trains on others than were planned."""
        planned = read_record(self.folder / RUN_RECORD).get("settings", {}).get("data")
        used = load_object(self.folder / SUMMARY).get("data_fingerprint", planned)
        return [] if used == planned else ["data"]


def _like_earlier(run: PlannedRun, recipe: Recipe) -> PlannedRun:
    """A run that is added to a method trains as its earlier runs do, whatever defaults are now."""
    if recipe.like == "none":
        return run
    site = run.folder.parent
    for place in [site, *sorted(site.parent.glob("*"))] if recipe.like == "any site" else [site]:
        for folder in sorted(place.glob("seed*")):
            recorded = read_record(folder / RUN_RECORD).get("settings")
            if folder == run.folder or not (recorded and any(folder.glob("[!.]*.pth"))):
                continue
            where = {name: recorded.get(name) for name in ("site", "seed")}
            key = replace(run.key, site=str(where["site"]), seed=where["seed"])
            if not replace(run, key=key, settings={**run.settings, **where}).changes():
                return replace(run, command=(*run.command, f"--like={folder}"))
    return run


def plan_runs(
    recipes: Sequence[Recipe],
    split_versions: Mapping[str, int],
    seeds: Sequence[int],
    fingerprint: str,
    study: Path,
) -> list[PlannedRun]:
    """Seed by seed and site by site, so that whole comparisons are ready early.

    ``split_versions`` has the target sites, each with the version of its runs' split.
    """
    if not seeds or len(set(seeds)) < len(seeds) or not all(0 <= seed < 2**32 for seed in seeds):
        raise InputError(
            f"--seeds is {list(seeds)}. Give different numbers from 0 up, as in 0 1 2."
        )
    runs = []
    for seed, site, recipe in itertools.product(seeds, split_versions, recipes):
        key = RunKey(recipe.label, site, seed)
        # With "=", a site whose name starts with a dash is not taken for an option.
        where = (f"--target-site={site}", f"--seed={seed}", f"--work-dir={study / key.folder}")
        settings = {**recipe.settings, "data": fingerprint, "site": site, "seed": seed}
        command = (*recipe.command, *recipe.split_arguments(split_versions[site]), *where)
        run = PlannedRun(key, study, command, settings, recipe.to_resume)
        runs.append(_like_earlier(run, recipe))
    if len({str(run.key.folder).lower() for run in runs}) < len(runs):
        raise InputError("Two sites or methods differ only in case. Rename one of them.")
    return runs
