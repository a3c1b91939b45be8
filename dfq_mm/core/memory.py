"""Keeping the memory of one training step for the next, on a CPU.

glibc gives a large block back to the system as soon as it is freed. The next step then has the
kernel map and clear every page again, which can take a third of its time.
"""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import torch

# The numbers of mallopt's settings, in <malloc.h>.
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4
_KEEPING = {_MMAP_MAX: 0, _TRIM_THRESHOLD: -1}
# glibc adjusts its thresholds only until one is set. These are the highest that it would reach.
_USUAL = {_MMAP_MAX: 65536, _MMAP_THRESHOLD: 32 << 20, _TRIM_THRESHOLD: 64 << 20}
_USERS_SETTINGS = ("MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_", "MALLOC_MMAP_MAX_")


def _may_tune_malloc() -> bool:
    is_tuned = any(name in os.environ for name in _USERS_SETTINGS)
    is_tuned |= "glibc.malloc." in os.environ.get("GLIBC_TUNABLES", "")
    return platform.libc_ver()[0] == "glibc" and not is_tuned


@contextmanager
def keeping_freed_memory(device: torch.device) -> Iterator[None]:
    """A context in which the process keeps what it frees, and which gives it all back at its end.

    It does nothing for a GPU, without glibc, or where the user has tuned ``malloc``.
    """
    if device.type != "cpu" or not _may_tune_malloc():
        yield
        return
    libc = ctypes.CDLL(None)
    for setting in _KEEPING.items():
        libc.mallopt(*setting)
    try:
        yield
    finally:
        for setting in _USUAL.items():
            libc.mallopt(*setting)
        libc.malloc_trim(0)
