"""The files in which a run, in any host, records itself for a study's table and its report."""

import importlib.metadata
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from dfq_mm import __version__
from dfq_mm.data.cases import CaseTable
from dfq_mm.data.storage.files import write_json, write_text
from dfq_mm.data.synthetic import is_synthetic

FORMAT_VERSION = 1
LOSSES, PROGRESS = "losses.jsonl", "progress.json"


def _line(iteration: int, values: Mapping[str, Any]) -> str:
    # JSON has no NaN and no infinity.
    values = {
        name: None if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in values.items()
    }
    return json.dumps({"format_version": FORMAT_VERSION, "iteration": iteration, **values}) + "\n"


class IterationLog:
    """A JSON line for each logged iteration. Opening it drops what a resumed run will redo."""

    def __init__(self, path: Path, iteration: int) -> None:
        self.path = path
        lines = path.read_text(encoding="utf-8").splitlines(keepends=True) if path.exists() else []
        whole = [line for line in lines if line.endswith("\n")]
        write_text(path, "".join(x for x in whole if json.loads(x)["iteration"] <= iteration))

    def append(self, iteration: int, values: Mapping[str, Any]) -> None:
        with self.path.open("a", encoding="utf-8") as file:
            file.write(_line(iteration, values))


def write_losses(folder: str | Path, losses: Mapping[int, Mapping[str, float]]) -> None:
    """The whole of ``losses.jsonl``, by iteration, for a host that keeps its own history."""
    write_text(Path(folder, LOSSES), "".join(_line(*entry) for entry in losses.items()))


def write_progress(
    folder: str | Path, iteration: int, max_iters: int, eta_seconds: float | None, **more: float
) -> None:
    progress = {"iteration": iteration, "max_iters": max_iters, "eta_seconds": eta_seconds, **more}
    write_json(Path(folder, PROGRESS), {"format_version": FORMAT_VERSION, **progress})


def installed_versions(packages: Iterable[str]) -> dict[str, str]:
    return {
        name: distribution.version
        for name in packages
        for distribution in importlib.metadata.distributions(name=name)
    }


@dataclass(frozen=True, kw_only=True)
class RunFacts:
    """What every host's ``summary.json`` says of a run."""

    method: str
    data_root: str | Path
    target_site: str | None
    source_sites: Sequence[str]
    seed: int | None
    selection: str
    checkpoint: str
    iteration: int | None

    def describe(self, table: CaseTable, packages: Iterable[str]) -> dict[str, Any]:
        """For ``write_results``, with the versions of those ``packages`` that are installed."""
        return {
            **asdict(self),
            "source_sites": list(self.source_sites),
            "data_root": str(Path(self.data_root).resolve()),
            "data_fingerprint": table.fingerprint(),
            "synthetic": is_synthetic(table.root),
            "versions": {"dfq-mm": __version__, **installed_versions(packages)},
        }
