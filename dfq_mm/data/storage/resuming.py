"""The checks by which any host refuses to continue a run otherwise than it began."""

from collections.abc import Sequence
from typing import Any

from dfq_mm.data.errors import InputError
from dfq_mm.data.storage.records import paired_settings


def check_same_settings(run: object, before: Any, now: Any, ignored: tuple[str, ...] = ()) -> None:
    """Compare nested settings, but for keys with an ``ignored`` prefix. ``run`` is its path."""
    pairs = paired_settings(before, now, ignored=ignored)
    if changes := [f"{key}: {old} → {new}" for key, old, new in pairs if old != new]:
        raise InputError(
            f"{run} belongs to a run with other settings ({'; '.join(changes[:3])}). "
            "Repeat the first run's options, or choose another --work-dir."
        )


def check_same_data(run: object, changes: Sequence[str]) -> None:
    """``changes`` says in words what differs from the data that ``run`` began with."""
    if changes:
        raise InputError(
            f"the data have changed since the run in {run} began: {'; '.join(changes)}. "
            "Put them back as they were, or start a new run."
        )
