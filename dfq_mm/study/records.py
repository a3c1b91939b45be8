"""What a study keeps on disk about itself and about each run."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from dfq_mm.data.errors import InputError
from dfq_mm.data.storage.records import digest, folder_name, read_record, write_record
from dfq_mm.study.migrations import FIRST_SPLIT_VERSION

MANIFEST = "study.json"
RUN_RECORD = "study_run.json"  # what the run was asked to do
JOB_RECORD = "study_job.json"  # where its latest job went
FAILURE = "study_failure.json"
LOG = "job.log"

settings_digest = partial(digest, length=12, sort_keys=True)
safe_name = partial(folder_name, distinct=True)


@dataclass(frozen=True)
class RunKey:
    """One training run of a study."""

    method: str
    site: str
    seed: int

    @property
    def folder(self) -> Path:
        """The run's work directory, relative to the study's."""
        return Path("runs", safe_name(self.method), safe_name(self.site), f"seed{self.seed}")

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
    split_version: int = FIRST_SPLIT_VERSION

    def write(self, folder: Path) -> None:
        write_record(folder / MANIFEST, asdict(self))

    @classmethod
    def read(cls, folder: Path) -> "Manifest | None":
        path = folder / MANIFEST
        if not path.exists():
            return None
        try:
            return TypeAdapter(cls).validate_python(read_record(path))
        except ValidationError as error:
            raise InputError(
                f"{path} is damaged or is not dfq-mm's. Move it away and run the study again: "
                "finished runs are kept."
            ) from error
