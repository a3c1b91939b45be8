"""What a study keeps on disk about itself and about each run."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from dfq_mm.data.errors import InputError
from dfq_mm.data.storage.files import write_json

FORMAT_VERSION = 1
MANIFEST = "study.json"
RUN_RECORD = "study_run.json"  # what the run was asked to do
JOB_RECORD = "study_job.json"  # where its latest job went
FAILURE = "study_failure.json"
LOG = "job.log"


@dataclass(frozen=True)
class RunKey:
    """One training run of a study."""

    method: str
    site: str
    seed: int

    @property
    def folder(self) -> Path:
        """The run's work directory, relative to the study's."""
        return Path("runs", folder_name(self.method), folder_name(self.site), f"seed{self.seed}")

    def __str__(self) -> str:
        return f"{self.method}, {self.site}, seed {self.seed}"


@dataclass(frozen=True)
class Manifest:
    """The runs that the latest command asked for, whether or not they have finished."""

    runs: Sequence[RunKey]
    task: str
    data_root: str
    data_fingerprint: str
    baseline: str | None = None

    def write(self, folder: Path) -> None:
        write_record(folder / MANIFEST, asdict(self))

    @classmethod
    def read(cls, folder: Path) -> "Manifest | None":
        path = folder / MANIFEST
        if not path.exists():
            return None
        record = read_record(path)
        try:
            runs = [RunKey(**run) for run in record["runs"]]
            names = ("task", "data_root", "data_fingerprint", "baseline")
            return cls(runs, *(record[name] for name in names))
        except (KeyError, TypeError) as error:
            raise InputError(
                f"{path} is damaged or is not dfq-mm's. Move it away and run the study again: "
                "finished runs are kept."
            ) from error


def digest(content: object) -> str:
    """A short digest of JSON-like data."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:12]


def folder_name(text: str) -> str:
    """``text`` if it is safe as a name on any file system, else a safe form of its own."""
    safe = re.sub(r"[^A-Za-z0-9_.-]+", "-", text)[:80].strip(".-")
    return text if safe == text else f"{safe or 'name'}-{digest(text)[:6]}"


def write_record(path: Path, content: Mapping[str, Any]) -> None:
    write_json(path, {"format_version": FORMAT_VERSION, **content})


def read_record(path: Path) -> dict[str, Any]:
    """A JSON object, or an empty one if the file is missing or damaged."""
    try:
        record = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    if not isinstance(record, dict):
        return {}
    version = record.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise InputError(f"{path} was written by a newer dfq-mm. Upgrade to read it.")
    return record
