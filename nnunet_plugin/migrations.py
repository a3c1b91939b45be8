"""What earlier versions stored under nnU-Net, in today's form. No other module knows of them."""

from collections.abc import Mapping
from typing import Any

from dfq_mm.core.contract.combined import as_list

# Up to 0.2.0, the settings of these two methods had keys of their own in the block.
_METHOD_OF_KEY = {"episodes": "ETTA", "whitening": "RDWT"}
# What 0.2.0 and earlier left out of the state of ``dfq-mm nnunet run``.
_FIRST_RUN_STATE = {"split_version": 1, "trained_on": dict.fromkeys(("device", "gpu", "precision"))}


def upgraded_block(block: Mapping[str, Any]) -> dict[str, Any]:
    """The ``dfq_mm`` block of a dataset.json, or a part of one."""
    upgraded = dict(block)
    for key, method in _METHOD_OF_KEY.items():
        if not (settings := upgraded.pop(key, None)):
            continue
        by_method = upgraded.get("method_settings", {})
        if isinstance(settings, Mapping):
            settings = {**by_method.get(method, {}), **settings}
        upgraded["method_settings"] = {**by_method, method: settings}
        # Those keys did not reach a method in the list, and today they would reach a bare name.
        if method in (listed := as_list(upgraded.get("methods"))):
            upgraded["methods"] = [{"type": spec} if spec == method else spec for spec in listed]
    return upgraded


def upgraded_run_state(state: Mapping[str, Any]) -> dict[str, Any]:
    """The contents of nnunet_run.json."""
    return {**_FIRST_RUN_STATE, **state, "settings": upgraded_block(state.get("settings") or {})}


def recorded_defaults(record: Mapping[str, Any], trainer: str) -> Mapping[str, Any]:
    """Of a checkpoint's methods. 0.1.0 recorded none, and named each trainer for its methods."""
    return record.get("defaults", {name: {} for name in ("RDWT", "ETTA") if name in trainer})
