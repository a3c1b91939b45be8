"""What runs inside a submitit job: one command, in one run's folder."""

import os
import signal
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from submitit.helpers import Checkpointable

from dfq_mm.data.storage.locks import is_locked
from dfq_mm.data.storage.records import read_record, write_record
from dfq_mm.study.records import FAILURE, LOG, RUN_RECORD

_LOCK = ".job.lock"
_SUMMARY = "summary.json"
_STARTED = ("last_checkpoint", "iter_*.pth", "epoch_*.pth")
_TAIL_BYTES, _TAIL_LINES = 4000, 8


@dataclass(frozen=True)
class Job(Checkpointable):
    """``command`` continues from its last checkpoint, so a requeued job just runs it again.

    ``digest`` is that of the settings for which the job was submitted. ``to_resume`` is added
    to the command once the run has a checkpoint. The command runs in ``working_directory``, from
    which a config's relative paths lead, unless the job's machine has no such folder.
    """

    command: tuple[str, ...]
    folder: Path
    digest: str
    to_resume: tuple[str, ...] = ()
    environment: Mapping[str, str] = field(default_factory=dict)
    working_directory: str = field(default_factory=os.getcwd)

    def __call__(self) -> None:
        # submitit ignores SIGTERM, which on Slurm announces a requeue. Elsewhere it means stop.
        if os.environ.get("SUBMITIT_EXECUTOR") == "local":
            signal.signal(signal.SIGTERM, signal.default_int_handler)
        with _locked(self.folder, wait=True) as lock:
            # A job left queued by a killed study may find its run finished, or planned anew.
            planned = read_record(self.folder / RUN_RECORD).get("digest")
            if planned != self.digest or (self.folder / _SUMMARY).exists():
                return
            (self.folder / FAILURE).unlink(missing_ok=True)
            # A full disk or a kill may come between a checkpoint and its entry in last_checkpoint.
            started = any(any(self.folder.glob(name)) for name in _STARTED)
            with (self.folder / LOG).open("ab") as log:
                start = log.tell()
                # The command inherits the lock, which so outlives this process if that is killed.
                status = subprocess.call(
                    self.command + (self.to_resume if started else ()),
                    cwd=self.working_directory if os.path.isdir(self.working_directory) else None,
                    env={**os.environ, "PYTHONUNBUFFERED": "1", **self.environment},
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=subprocess.STDOUT,
                    pass_fds=[lock],
                )
            if not (self.folder / _SUMMARY).exists():
                record_failure(self.folder, f"{_ending(status)}\n{tail(self.folder / LOG, start)}")


def is_busy(folder: Path) -> bool:
    """Whether a job, or a command started by hand, is at work in a run's folder."""
    if is_locked(folder):
        return True
    if not (folder / _LOCK).exists():
        return False
    try:
        with _locked(folder, wait=False):
            return False
    except BlockingIOError:
        return True


def record_failure(folder: Path, reason: str) -> None:
    write_record(folder / FAILURE, {"reason": reason.strip()})


def tail(path: Path, start: int = 0) -> str:
    """The last lines of a log from byte ``start`` on; empty if there is no log."""
    with suppress(OSError), path.open("rb") as log:
        log.seek(max(start, path.stat().st_size - _TAIL_BYTES))
        lines = log.read().decode(errors="replace").splitlines()
        return "\n".join([line for line in lines if line.strip()][-_TAIL_LINES:])
    return ""


def _ending(status: int) -> str:
    if status == -signal.SIGKILL:
        return "Killed, which often means that memory ran out."
    if status < 0:
        return f"Stopped by signal {-status}."
    return f"Ended with status {status}." if status else "Ended without writing results."


@contextmanager
def _locked(folder: Path, *, wait: bool) -> Iterator[int]:
    # Not filelock, which keeps its descriptor from child processes. Imported here because Windows
    # lacks it, and can still write reports.
    import fcntl

    with (folder / _LOCK).open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except BlockingIOError:
            raise
        except OSError:
            # Some cluster file systems have no locks; there Slurm's queue says what is running.
            pass
        yield file.fileno()
