"""Recognising a full disk, whichever library met it."""

import errno
import logging
import os
import re
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# torch.save and numpy.save report a short write without the system's reason.
_SHORT_WRITE = re.compile(
    r"PytorchStreamWriter failed writing|inline_container.*unexpected pos|requested and \d+ written"
)
_PROBE_BYTES = 1 << 20


def lack_of_room(error: BaseException | None) -> OSError | None:
    """The full disk, spent quota or limit on a file's size that led to an error, if one did."""
    seen = []
    while error is not None and error not in seen:
        if isinstance(error, OSError) and error.errno in _NO_ROOM:
            return error
        seen.append(error)
        error = error.__cause__ or error.__context__
    if any(isinstance(e, RuntimeError | OSError) and _SHORT_WRITE.search(str(e)) for e in seen):
        return OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    return None


def try_to_grow(path: Path) -> OSError | None:
    """Add to a file that is about to be discarded, and return the error if there is no room."""
    try:
        with path.open("ab") as file:
            file.write(os.urandom(_PROBE_BYTES))
    except OSError as error:
        return error if error.errno in _NO_ROOM else None
    return None


@contextmanager
def logs_quiet_when_full() -> Iterator[None]:
    """Keep log files and their threads from printing a traceback for each line that has no room."""
    stock = logging.Handler.handleError, threading.excepthook, sys.unraisablehook

    def handle_error(handler: logging.Handler, record: logging.LogRecord) -> None:
        if lack_of_room(sys.exc_info()[1]) is None:
            stock[0](handler, record)

    def unless_full(hook: Any) -> Any:
        return lambda failure: lack_of_room(failure.exc_value) or hook(failure)

    def install(*hooks: Any) -> None:
        logging.Handler.handleError, threading.excepthook, sys.unraisablehook = hooks  # type: ignore[method-assign]

    install(handle_error, *map(unless_full, stock[1:]))
    try:
        yield
    finally:
        install(*stock)
