"""Recognising a full disk, whichever library met it."""

import errno
import logging
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_PROBE_BYTES = 1 << 20


def lack_of_room(error: BaseException | None) -> OSError | None:
    """The full disk, spent quota or limit on a file's size that led to an error, if one did."""
    seen = []
    while error is not None and error not in seen:
        if isinstance(error, OSError) and error.errno in _NO_ROOM:
            return error
        seen.append(error)
        error = error.__cause__ or error.__context__
    return None


def try_to_grow(path: Path) -> OSError | None:
    """Add to a file that is about to be discarded, and return the error if there is no room.

    torch, NumPy and ITK report a failed write without the system's reason. This finds it out.
    """
    try:
        with path.open("ab") as file:
            file.write(os.urandom(_PROBE_BYTES))
    except OSError as error:
        return error if error.errno in _NO_ROOM else None
    return None


@contextmanager
def logs_quiet_when_full() -> Iterator[None]:
    """Keep log files and their threads from printing a traceback for each line that has no room."""
    log_hook, thread_hook = logging.Handler.handleError, threading.excepthook
    finaliser_hook = sys.unraisablehook
    logging.Handler.handleError = lambda *call: lack_of_room(sys.exc_info()[1]) or log_hook(*call)  # type: ignore
    threading.excepthook = lambda failure: lack_of_room(failure.exc_value) or thread_hook(failure)
    sys.unraisablehook = lambda failure: lack_of_room(failure.exc_value) or finaliser_hook(failure)
    try:
        yield
    finally:
        logging.Handler.handleError = log_hook  # type: ignore[method-assign]
        threading.excepthook, sys.unraisablehook = thread_hook, finaliser_hook
