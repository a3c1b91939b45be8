"""The files in which a run, in any host, records itself for a study's table and its report."""

import importlib.metadata
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from dfq_mm import __version__
from dfq_mm.data.cases import CaseTable
from dfq_mm.data.storage.files import write_json, write_text
from dfq_mm.data.storage.records import digest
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
        earlier = []
        for line in path.read_bytes().splitlines() if path.exists() else []:
            with suppress(ValueError):  # A kill or a power cut may have spoilt a line.
                earlier += (
                    [f"{line.decode()}\n"] if json.loads(line)["iteration"] <= iteration else []
                )
        write_text(path, "".join(earlier))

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


def setting_digests(
    shared: Mapping[str, Any], by_site: Mapping[str, Any]
) -> dict[str, dict[str, str]]:
    """A summary's ``settings``: a digest of each, so that none names a path or a case.

    Runs of one method agree on the ``shared`` ones, and those with one target site on the others.
    """

    def digests(settings: Mapping[str, Any]) -> dict[str, str]:
        flat: dict[str, Any] = {}
        for name, value in settings.items():
            is_section = isinstance(value, Mapping)
            flat |= {f"{name}.{key}": value[key] for key in value} if is_section else {name: value}
        stated = (name for name in sorted(flat) if flat[name] not in (None, [], {}))
        return {name: digest(flat[name], 8, sort_keys=True) for name in stated}

    return {"shared": digests(shared), "by_site": digests(by_site)}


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
