"""The CPU time and the peak memory of a Python program and all that it starts."""

import os
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from more_itertools import last

#: The folder from which this process imports ``dfq_mm``.
THIS_CHECKOUT = Path(__file__).parents[3]
_THREADS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "nnUNet_def_n_proc")
_ONE_THREAD = dict.fromkeys(_THREADS, "1") | {"CUDA_VISIBLE_DEVICES": "-1", "nnUNet_n_proc_DA": "0"}
# Linux counts a parent's peak memory as its child's too, so a small process stands between them.
_LAUNCHER = """
import resource, subprocess, sys
status = subprocess.call([sys.executable, *sys.argv[1:]], stdout=sys.stderr)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(usage.ru_utime + usage.ru_stime, usage.ru_maxrss)
sys.exit(status)
"""
MAXRSS_BYTES = 1 if sys.platform == "darwin" else 1024


class ProgramFailed(RuntimeError):
    """Its message is the last line that the program printed."""


@dataclass(frozen=True)
class Usage:
    """User and system time of all processes together, and the resident memory of the largest."""

    cpu_seconds: float
    peak_memory_mb: float


def run_python(arguments: Sequence[object], checkout: Path, folder: Path) -> Usage:
    """Run Python on one CPU thread with ``checkout``'s code, in ``folder``, which has its cache."""
    folder.mkdir(parents=True, exist_ok=True)
    path = os.pathsep.join(filter(None, [str(checkout), os.environ.get("PYTHONPATH")]))
    ended = subprocess.run(
        [sys.executable, "-c", _LAUNCHER, *map(str, arguments)],
        cwd=folder,
        env={**os.environ, **_ONE_THREAD, "PYTHONPATH": path, "DFQ_MM_CACHE": f"{folder}/cache"},
        capture_output=True,
        check=False,
    )
    (folder / "output.log").write_bytes(ended.stderr)
    if ended.returncode:
        lines = ended.stderr.decode(errors="replace").strip().splitlines()
        raise ProgramFailed(last(lines, f"exit status {ended.returncode}"))
    seconds, peak = map(float, ended.stdout.split())
    return Usage(seconds, peak * MAXRSS_BYTES / 2**20)
