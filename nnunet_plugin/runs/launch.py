"""Running one of nnU-Net's commands in a process that ends when its caller does."""

import _thread
import errno
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from importlib.metadata import distribution
from pathlib import Path

from dfq_mm.data.errors import InputError
from dfq_mm.data.processes import python_command
from dfq_mm.data.storage.space import lack_of_room

_POLL_SECONDS = 2.0
# The log, which would tell of a full disk, lies on that disk.
_NO_ROOM_STATUS = 74


def run_command(
    command: Sequence[str],
    environment: Mapping[str, str],
    log: Path,
    on_poll: Callable[[], None] = lambda: None,
) -> None:
    """Run ``command`` from this Python's nnU-Net, whatever PATH says. ``log`` gets its output."""
    with (
        log.open("ab") as output,
        subprocess.Popen(
            [*python_command("nnunet_plugin.runs.launch"), *command],
            env={**os.environ, **environment, "PYTHONUNBUFFERED": "1", "PYTHONSAFEPATH": "1"},
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=subprocess.STDOUT,
        ) as process,
    ):
        while process.returncode is None:
            try:
                process.wait(_POLL_SECONDS)
            except subprocess.TimeoutExpired:
                on_poll()
    if process.returncode == _NO_ROOM_STATUS:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(log.parent))
    on_poll()
    if process.returncode != 0:
        ending = log.read_text(errors="replace").strip().splitlines()[-3:]
        raise InputError(
            f"{command[0]} ended with status {process.returncode}:\n  "
            + "\n  ".join(ending)
            + f"\nIts output is in {log}. The same call continues from here."
        )


def _interrupt_when_caller_ends(pipe: int) -> None:
    # The pipe closes however the caller ends, SIGKILL included. Left running, this process would
    # write over the checkpoints of the call that continues it.
    os.read(pipe, 1)
    _thread.interrupt_main()


def _main() -> None:
    # Background jobs start with SIGINT ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # On Windows, a read that waits on standard input hangs whatever else touches it, such as
    # importing NumPy or starting a worker.
    pipe = os.dup(0)
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    threading.Thread(target=_interrupt_when_caller_ends, args=[pipe], daemon=True).start()
    sys.argv = sys.argv[1:]
    try:
        distribution("nnunetv2").entry_points[sys.argv[0]].load()()
    except Exception as error:
        if lack_of_room(error):
            sys.exit(_NO_ROOM_STATUS)
        raise


if __name__ == "__main__":
    _main()
