"""Keeping the memory of one training step for the next, on a CPU.

glibc gives a large block back to the system as soon as it is freed. The next step then has the
kernel map and clear every page again, which can take a third of its time.
"""

import ctypes
import os
import platform
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path

import torch

# The numbers of mallopt's settings, in <malloc.h>.
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4
_KEEPING = {_MMAP_MAX: 0, _TRIM_THRESHOLD: -1}
# glibc adjusts its thresholds only until one is set. These are the highest that it would reach.
_USUAL = {_MMAP_MAX: 65536, _MMAP_THRESHOLD: 32 << 20, _TRIM_THRESHOLD: 64 << 20}
_USERS_SETTINGS = ("MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_", "MALLOC_MMAP_MAX_")
# Gaps between the kept blocks can raise the peak by half. There must be room for this many peaks.
_PEAKS = 2


def _may_tune_malloc() -> bool:
    is_tuned = any(name in os.environ for name in _USERS_SETTINGS)
    is_tuned |= "glibc.malloc." in os.environ.get("GLIBC_TUNABLES", "")
    return platform.libc_ver()[0] == "glibc" and not is_tuned


def _stated_bytes(path: Path, field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", path.read_text())[0])


def _held_by_group(folder: Path) -> int:
    """By all its processes, such as a study's other runs. Cached files can be dropped."""
    with suppress(OSError, IndexError):
        stated = (folder / "memory.stat").read_text()
        return int(re.findall(r"^(?:anon|total_rss) (\d+)", stated, re.MULTILINE)[0])
    return 0


def _free_in_groups(root: Path) -> Iterator[int]:
    """Within the limits of a container or a cluster's job, in either version of control groups."""
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controller, group = line.split(":", 2)
        name = "memory.limit_in_bytes" if controller else "memory.max"
        for level in (inner := Path(group.lstrip("/")), *inner.parents):
            folder = root / "sys/fs/cgroup" / controller / level
            with suppress(OSError, ValueError):
                yield int((folder / name).read_text()) - _held_by_group(folder)


def has_room(root: Path = Path("/")) -> bool:
    """Whether this process, going by its peak so far, can afford to keep what it frees."""
    try:
        available = min(
            [_stated_bytes(root / "proc/meminfo", "MemAvailable"), *_free_in_groups(root)]
        )
        return _PEAKS * _stated_bytes(root / "proc/self/status", "VmHWM") <= available
    except (OSError, IndexError):
        return False


@contextmanager
def keeping_freed_memory(device: torch.device, wanted: bool = True) -> Iterator[Callable[[], None]]:
    """A context for a run, with a function to call after each step. Its end gives all memory back.

    The first step shows how much the run needs. If there is room, the process keeps what it frees
    from then on. It never does for a GPU, without glibc, or where the user has tuned ``malloc``.
    """
    with ExitStack() as undo:

        @cache
        def after_step() -> None:
            if wanted and device.type == "cpu" and _may_tune_malloc() and has_room():
                libc = ctypes.CDLL(None)
                undo.callback(libc.malloc_trim, 0)
                for setting in _USUAL.items():
                    undo.callback(libc.mallopt, *setting)
                for setting in _KEEPING.items():
                    libc.mallopt(*setting)

        yield after_step
