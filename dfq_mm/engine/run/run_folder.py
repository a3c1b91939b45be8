"""Writing to a run's folder without losing what is already there."""

import tempfile
import time
from pathlib import Path
from typing import Any

from mmengine.dist import barrier
from mmengine.hooks import Hook

from dfq_mm.data.cases import CaseTable
from dfq_mm.data.errors import InputError
from dfq_mm.data.storage.files import write_text
from dfq_mm.metrics.results import CASES, SOURCE_CASES, SUMMARY
from dfq_mm.metrics.run_records import LOSSES, PROGRESS

_HEADER = "# The resolved config of a dfq-mm run.\n"
_WEIGHTS = ("iter_*.pth", "epoch_*.pth", "best.pth", "last.pth")
_RESULTS = (SUMMARY, CASES, SOURCE_CASES)
_RECORDS = ("last_checkpoint", "gap.jsonl", LOSSES, PROGRESS)


def _matching(folder: Path, patterns: tuple[str, ...]) -> list[Path]:
    return [path for pattern in patterns for path in folder.glob(pattern)]


def holds_a_run(folder: Path) -> bool:
    """Whether training has left weights there."""
    return bool(_matching(folder, _WEIGHTS))


def check_work_dir(work_dir: Path, table: CaseTable) -> None:
    """A run writes a ``cases.csv`` of scores, which must not replace a case table."""
    scores = work_dir / CASES
    foreign = scores.is_file() and not scores.read_bytes().startswith(b"site,case,structure")
    if foreign or work_dir.resolve() == table.root.resolve():
        raise InputError(f"{work_dir} holds a data set. Choose another --work-dir.")


class RunFolderHook(Hook):
    """Takes the folder over at the last moment, once nothing in the config can still be refused.

    A new run moves an earlier one to a subfolder. ``config_text`` is saved as ``config.py``.
    """

    priority = "HIGHEST"

    def __init__(self, config_text: str) -> None:
        self.config_text = config_text

    def before_train(self, runner: Any) -> None:
        # Another rank may still be reading load_from in this folder.
        barrier()
        if runner.rank == 0:
            self._take_over(runner, Path(runner.work_dir))
        barrier()

    def _take_over(self, runner: Any, folder: Path) -> None:
        config = folder / "config.py"
        if config.exists() and not config.read_bytes().startswith(_HEADER.encode()):
            config = folder / "config_resolved.py"
        if runner.iter == 0 and _matching(folder, _WEIGHTS + _RESULTS):
            prefix = time.strftime("previous-%Y%m%d-%H%M%S-")
            aside = Path(tempfile.mkdtemp(prefix=prefix, dir=folder))
            aside.chmod(folder.stat().st_mode)
            for path in _matching(folder, (*_WEIGHTS, *_RESULTS, *_RECORDS, config.name)):
                path.rename(aside / path.name)
            runner.logger.warning(f"This is a new run. The earlier one's files are now in {aside}.")
        write_text(config, _HEADER + self.config_text)
