"""Writing to a run's folder without losing what is already there."""

import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from mmengine.dist import barrier
from mmengine.hooks import Hook

from dfq_mm.data.cases import CaseTable
from dfq_mm.data.errors import InputError
from dfq_mm.data.storage.files import remove_half_written, write_text
from dfq_mm.data.storage.locks import locked_folder
from dfq_mm.data.storage.records import folder_name
from dfq_mm.engine.run.ranks import is_first_rank
from dfq_mm.metrics.learning_curve import PICTURE, VALIDATIONS
from dfq_mm.metrics.results import (
    CASES,
    EARLIER_SUMMARY,
    LOCAL,
    SOURCE_CASES,
    SUMMARY,
    replacing_summary,
)
from dfq_mm.metrics.run_records import LOSSES, PROGRESS

_HEADER = "# The resolved config of a dfq-mm run.\n"
_WEIGHTS = ("iter_*.pth", "epoch_*.pth", "best.pth", "last.pth")
_RESULTS = (SUMMARY, EARLIER_SUMMARY, LOCAL, CASES, SOURCE_CASES)
_RECORDS = ("last_checkpoint", "gap.jsonl", LOSSES, PROGRESS, VALIDATIONS, PICTURE)


def _matching(folder: Path, patterns: tuple[str, ...]) -> list[Path]:
    return [path for pattern in patterns for path in folder.glob(pattern)]


def default_work_dir(method: str) -> Path:
    """A run on a multi-site dataset goes into a folder below this, named for its target site."""
    return Path("work_dirs", folder_name(method))


def holds_a_run(folder: Path) -> bool:
    """Whether training has left weights there."""
    return bool(_matching(folder, _WEIGHTS))


def check_work_dir(work_dir: Path, table: CaseTable) -> None:
    """A run writes a ``cases.csv`` of scores, which must not replace a case table."""
    scores = work_dir / CASES
    foreign = scores.is_file() and not scores.read_bytes().startswith(b"site,case,structure")
    if foreign or work_dir.resolve() == table.root.resolve():
        raise InputError(f"{work_dir} holds a data set. Choose another --work-dir.")


@contextmanager
def holding(work_dir: Path, launcher: str | None) -> Iterator[None]:
    """On the first rank, lock the folder and set its summary aside.

    The other ranks write nothing until they have met the first, and so need no lock.
    """
    with ExitStack() as stack:
        if is_first_rank(launcher):
            stack.enter_context(locked_folder(work_dir))
            stack.enter_context(replacing_summary(work_dir))
        yield


class RunFolderHook(Hook):
    """Makes room in the folder just before training, so that a refused config changes nothing.

    A new run moves an earlier one to a subfolder, and one that trains on moves the earlier scores.
    ``config_text`` is saved as ``config.py``.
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
        remove_half_written(folder, "*.pth")
        tests = (path.parent for path in folder.glob(f"test_*/{SUMMARY}"))
        scores = [*_matching(folder, _RESULTS), *(t for t in tests if not holds_a_run(t))]
        if runner.iter == 0 and _matching(folder, _WEIGHTS + _RESULTS):
            others = _matching(folder, (*_WEIGHTS, *_RECORDS, config.name))
            aside = _move_aside(folder, scores + others)
            runner.logger.warning(f"This is a new run. The earlier one's files are now in {aside}.")
        elif scores and 0 < runner.iter < runner.max_iters:
            aside = _move_aside(folder, scores)
            runner.logger.warning(f"Training goes on. The earlier scores are now in {aside}.")
        write_text(config, _HEADER + self.config_text)


def _move_aside(folder: Path, paths: list[Path]) -> Path:
    aside = Path(tempfile.mkdtemp(prefix=time.strftime("previous-%Y%m%d-%H%M%S-"), dir=folder))
    aside.chmod(folder.stat().st_mode)
    for path in paths:
        path.rename(aside / (SUMMARY if path.name == EARLIER_SUMMARY else path.name))
    return aside
