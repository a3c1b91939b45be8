"""Where jobs run: submitit on this machine, or submitit on Slurm."""

import math
import os
import platform
import re
import shlex
import shutil
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import submitit
from submitit.core.utils import FailedJobError

from dfq_mm.data.cores import usable_cores
from dfq_mm.data.errors import InputError
from dfq_mm.data.gpus import assigned_gpus
from dfq_mm.data.processes import HARMLESS_FOLDER, in_harmless_folder
from dfq_mm.data.storage.records import read_record, write_record
from dfq_mm.study.job import Job, is_busy, tail
from dfq_mm.study.records import JOB_RECORD

_YEAR_IN_MINUTES = 365 * 24 * 60
_QUEUE_SECONDS = (2.0, 30.0)


@dataclass(frozen=True)
class Local:
    """This machine. ``jobs`` run at once: by default one a GPU, or one on the CPU."""

    jobs: int | None = None

    def __post_init__(self) -> None:
        _check_positive("--jobs", self.jobs)


@dataclass(frozen=True)
class Slurm:
    """One Slurm array, of which at most ``jobs`` run at once.

    ``gpus``, ``cpus`` and ``minutes`` are for each job; one that runs out of time is requeued and
    continues. ``options`` are further sbatch options, such as ``{"mem": "32G"}``. With ``wait``
    off, the study returns once the array is submitted.
    """

    partition: str | None = None
    gpus: int = 1
    cpus: int = 4
    minutes: int = 720
    jobs: int | None = None
    options: Mapping[str, str | bool] = field(default_factory=dict)
    wait: bool = True

    def __post_init__(self) -> None:
        for name in ("jobs", "cpus", "minutes"):
            _check_positive(f"--{name}", getattr(self, name))
        if self.gpus not in (0, 1):
            raise InputError(f"--gpus is {self.gpus}. A run uses 1, or 0 to train on the CPU.")
        self.time_limit()

    def time_limit(self) -> int:
        """In minutes. A ``time`` among the options wins, as it does in sbatch."""
        text = str(self.options.get("time", self.minutes))
        if text.lower() in ("unlimited", "infinite", "-1"):
            return _YEAR_IN_MINUTES
        if not (match := re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", text)):
            raise InputError(
                f"--sbatch time is {text}. Give minutes, HH:MM:SS or D-HH:MM:SS, or use --minutes."
            )
        parts = [int(part) for part in match[2].split(":")]
        units = (3600, 60, 1) if match[1] or len(parts) == 3 else (60, 1)
        seconds = sum(part * unit for part, unit in zip(parts, units, strict=False))
        return int(match[1] or 0) * 24 * 60 + math.ceil(seconds / 60) or _YEAR_IN_MINUTES


class Dispatcher:
    """Starts jobs, and knows which are alive, those of an earlier, killed study included."""

    def __init__(self, executor: Local | Slurm, logs: Path) -> None:
        if platform.system() == "Windows":
            raise InputError(
                "A study, and so the demo, starts its jobs through submitit, which needs Linux or "
                "macOS. Run it under WSL, or run `dfq-mm train` for each site and `dfq-mm report` "
                "on the folder of those runs."
            )
        if isinstance(executor, Slurm) and not all(map(shutil.which, ("sbatch", "srun", "squeue"))):
            raise InputError(
                "Slurm's sbatch, srun and squeue are not on PATH. Run this on a login node, "
                "or use --executor local."
            )
        self._executor, self._logs = executor, logs
        self._local: dict[Path, submitit.Job[None]] = {}
        self._slots: list[str] | None = None
        self._queue: dict[str, str] = {}
        self._queue_read, self._queue_pause = -float("inf"), _QUEUE_SECONDS[0]

    def activity(self, folder: Path) -> str | None:
        """``running`` or ``queued`` while a job for this run is alive."""
        if (folder in self._local and not self._local[folder].done()) or is_busy(folder):
            return "running"
        job = read_record(folder / JOB_RECORD)
        return self._slurm_activity(job["id"]) if job.get("executor") == "slurm" else None

    def start(self, jobs: Sequence[Job], alive: Sequence[Path]) -> list[Job]:
        """Start as many jobs as there is room for beside those ``alive``. Return the others."""
        if not jobs:
            return []
        if isinstance(self._executor, Slurm):
            self._start_array(jobs, self._executor)
            return []
        if self._slots is None:
            gpus = _visible_gpus() or [""]
            self._slots = [gpus[i % len(gpus)] for i in range(self._executor.jobs or len(gpus))]
        free = list(self._slots)
        for record in (read_record(folder / JOB_RECORD) for folder in alive):
            if record.get("executor") == "local" and free:
                free.remove(record["gpu"] if record["gpu"] in free else free[-1])
        for job, gpu in zip(jobs, free, strict=False):
            self._start_here(job, gpu, len(self._slots))
        return list(jobs[len(free) :])

    def log_tail(self, folder: Path) -> str:
        """The end of submitit's own log, for a job that ended without a word in its folder."""
        return tail(self._logs / f"{read_record(folder / JOB_RECORD).get('id')}_0_log.out")

    def stop(self) -> None:
        """End the jobs that this process started on this machine. Slurm's jobs go on."""
        # Job.cancel sends SIGINT, which a study started in the background ignores. A local job's
        # id is its process's, and one that is still starting may miss the first signal.
        while running := [job for job in self._local.values() if not job.done()]:
            for job in running:
                os.kill(int(job.job_id), signal.SIGTERM)
            time.sleep(0.5)

    def _start_here(self, job: Job, gpu: str, slots: int) -> None:
        # submitit's own setting takes numbers only, where ours may be UUIDs.
        environment = {"CUDA_VISIBLE_DEVICES": gpu}
        if slots > 1 and "OMP_NUM_THREADS" not in os.environ:
            environment["OMP_NUM_THREADS"] = str(max(1, usable_cores() // slots))
        executor = submitit.LocalExecutor(self._logs)
        executor.update_parameters(timeout_min=_YEAR_IN_MINUTES, stderr_to_stdout=True)
        with in_harmless_folder():
            started = executor.submit(replace(job, environment=environment))
        self._local[job.folder] = started
        write_record(
            job.folder / JOB_RECORD, {"executor": "local", "id": started.job_id, "gpu": gpu}
        )

    def _start_array(self, jobs: Sequence[Job], slurm: Slurm) -> None:
        options = {key.replace("-", "_"): value for key, value in slurm.options.items()}
        executor = submitit.SlurmExecutor(self._logs, max_num_timeout=20)
        executor.update_parameters(
            job_name="dfq-mm",
            partition=slurm.partition,
            # By this submitit tells a timeout, which counts towards the cap, from a preemption.
            time=slurm.time_limit(),
            cpus_per_task=slurm.cpus,
            # From Slurm 22.05 until 23.11, srun does not inherit it from sbatch.
            srun_args=[f"--cpus-per-task={options.get('cpus_per_task', slurm.cpus)}"],
            gpus_per_node=None if "gres" in slurm.options else slurm.gpus or None,
            array_parallelism=slurm.jobs or len(jobs),
            stderr_to_stdout=True,
            setup=[f"cd {shlex.quote(HARMLESS_FOLDER)}"],
            # submitit would send a key of its own, which clusters that track keys refuse.
            wckey=None,
            additional_parameters=options,
        )
        try:
            submitted = executor.submit_array(list(jobs))
        except FailedJobError as error:
            raise InputError(
                f"Slurm refused the jobs: {str(error).strip()}\n"
                "Check --partition, --gpus, --cpus, --minutes and --sbatch."
            ) from error
        for job, entry in zip(jobs, submitted, strict=True):
            write_record(job.folder / JOB_RECORD, {"executor": "slurm", "id": entry.job_id})
            self._queue[entry.job_id] = "PENDING"
        self._queue_read, self._queue_pause = time.monotonic(), _QUEUE_SECONDS[0]

    def _slurm_activity(self, job_id: str) -> str | None:
        # submitit asks sacct, which knows nothing on a cluster that keeps no accounts.
        if time.monotonic() - self._queue_read > self._queue_pause:
            self._read_queue()
        state = self._queue.get(job_id)
        return state and ("running" if state in ("RUNNING", "COMPLETING") else "queued")

    def _read_queue(self) -> None:
        command = ["squeue", "--noheader", "--array", f"--user={os.getuid()}", "--format=%i %T"]
        # The user's SQUEUE_* settings could filter our jobs out, and they would be taken for dead.
        environment = {k: v for k, v in os.environ.items() if not k.startswith("SQUEUE_")}
        try:
            listing = subprocess.run(
                command, env=environment, capture_output=True, text=True, check=True
            ).stdout
            self._queue = dict(line.split()[:2] for line in listing.splitlines() if " " in line)
        except FileNotFoundError:
            pass  # The folder has been copied off the cluster.
        except subprocess.CalledProcessError as error:
            # Later on, a busy controller only delays the news.
            if self._queue_read < 0:
                raise InputError(
                    f"squeue cannot say whether this study's earlier jobs still run: "
                    f"{error.stderr.strip()}\nTry again when Slurm answers."
                ) from error
        self._queue_read = time.monotonic()
        self._queue_pause = min(1.3 * self._queue_pause, _QUEUE_SECONDS[1])


def _visible_gpus() -> list[str]:
    if (gpus := assigned_gpus()) is not None:
        return gpus
    import torch

    from dfq_mm.inference.networks import chosen_device

    count = torch.cuda.device_count() if chosen_device(None).type == "cuda" else 0
    return [str(index) for index in range(count)]


def _check_positive(option: str, value: int | None) -> None:
    if value is not None and value < 1:
        raise InputError(f"{option} is {value}. Give 1 or more.")
