"""One writer to a folder, by a lock that ends with its process, however that ends."""

import errno
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import filelock

from dfq_mm.data.errors import InputError

LOCK, LEASE = ".dfq-mm.lock", ".dfq-mm.lease"
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP)
# A killed process takes a moment to let go, and so does one that only asks ``is_locked``.
_WAIT_SECONDS = 2.0
_LEASE_SECONDS = 30.0


@contextmanager
def locked_folder(folder: str | Path, option: str = "--work-dir") -> Iterator[Path]:
    """Hold a folder against other processes. It is made if need be, and goes again if left empty.

    Raises:
        InputError: Another process holds it. The remedy is to choose another ``option``.
    """
    folder = Path(folder)
    made = [path for path in (folder, *folder.parents) if not path.exists()]
    with ExitStack() as cleanup:
        for path in reversed(made):
            cleanup.callback(_try_to, path.rmdir)
        folder.mkdir(parents=True, exist_ok=True)
        try:
            _acquire(folder, cleanup)
        except filelock.Timeout:
            raise InputError(
                f"another run is using {folder}. Wait for it, or choose another {option}."
            ) from None
        yield folder


def is_locked(folder: Path) -> bool:
    """Whether a live process holds a folder. Where the file system has no locks, it cannot tell."""
    if not (folder / LOCK).exists():
        return False
    try:
        with filelock.FileLock(folder / LOCK, timeout=0, fallback_to_soft=False):
            return False
    except OSError as error:
        return isinstance(error, filelock.Timeout)


def _acquire(folder: Path, cleanup: ExitStack) -> None:
    try:
        # filelock's own fallback would stay locked for ever after a kill on another machine.
        cleanup.enter_context(
            filelock.FileLock(folder / LOCK, _WAIT_SECONDS, fallback_to_soft=False)
        )
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
        # Its holder keeps renewing a lease, so only watching it for a whole term shows it dead.
        lease = filelock.SoftFileLease(
            folder / LEASE, lease_duration=_LEASE_SECONDS, timeout=_LEASE_SECONDS + _WAIT_SECONDS
        )
        cleanup.enter_context(lease)
    cleanup.callback(_try_to, (folder / LOCK).unlink)


def _try_to(remove: Callable[[], None]) -> None:
    with suppress(OSError):
        remove()
