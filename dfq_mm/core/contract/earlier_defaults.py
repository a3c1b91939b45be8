"""The defaults that methods had before runs recorded them, for the hosts' migrations."""

from collections.abc import Mapping, Sequence
from typing import Any

from dfq_mm.core.contract.combined import FORMAT_VERSION, Spec, class_and_settings

#: Version 0.1.0 recorded none of these, and 0.2.0 all but ``alteration``.
EARLIER_DEFAULTS: dict[str, dict[str, Any]] = {
    "ETTA": {"form": "printed", "alteration": "colour"},
    "RDWT": {"reduction": "sum"},
}


def upgraded_record(record: Mapping[str, Any], specs: Sequence[Spec]) -> dict[str, Any]:
    """A stored ``Methods.record`` with every default that its run trained with.

    Args:
        record: empty for a checkpoint that has none, whose methods are then taken to be ``specs``.
        specs: the methods that are to resume. A subclass had its parent's defaults.
    """
    earlier: dict[str, dict[str, Any]] = {}
    for kind, _ in map(class_and_settings, specs):
        tables = (EARLIER_DEFAULTS.get(parent.__name__) for parent in kind.__mro__)
        earlier[kind.__name__] = next(filter(None, tables), {})
    recorded = record.get("defaults", earlier)
    defaults = {name: {**earlier.get(name, {}), **recorded[name]} for name in recorded}
    empty = {"format_version": FORMAT_VERSION, "state": {}, "moments": []}
    return {**empty, **record, "defaults": defaults}
