"""Starting Python without running the user's files.

``python -m`` and ``python -c`` look for modules in the working directory first, where a user's
``statistics.py`` would be imported in place of the standard library's.
"""

import os
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager

#: A working directory in which Python finds only what it would have found anyway.
HARMLESS_FOLDER = sysconfig.get_path("stdlib")
_SAFE_PATH = "PYTHONSAFEPATH"


def python_command(module: str) -> tuple[str, ...]:
    """As ``python -m module``, but the working directory is searched last, or not at all.

    It is searched if this process searches it, so that the child finds the same user's modules.
    """
    last = [""] if {"", os.getcwd()} & set(sys.path) else []
    return (
        sys.executable,
        "-c",
        f"import sys; sys.path[:] = [*filter(None, sys.path), *{last}]; import runpy; "
        f"runpy.run_module({module!r}, run_name='__main__', alter_sys=True)",
    )


@contextmanager
def safe_path_for_children() -> Iterator[None]:
    """For the Pythons that libraries start, such as ``multiprocessing``. They heed it from 3.11."""
    already_set = _SAFE_PATH in os.environ
    os.environ.setdefault(_SAFE_PATH, "1")
    try:
        yield
    finally:
        if not already_set:
            os.environ.pop(_SAFE_PATH, None)


@contextmanager
def in_harmless_folder() -> Iterator[None]:
    """For a library that starts ``python -m``, and lets us choose neither command nor folder."""
    before = os.getcwd()
    os.chdir(HARMLESS_FOLDER)
    try:
        yield
    finally:
        os.chdir(before)
