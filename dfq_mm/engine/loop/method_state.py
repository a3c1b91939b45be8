"""Keeping the methods' own state in mmengine's checkpoints."""

from typing import Any

from mmengine.hooks import Hook

from dfq_mm.core.contract.combined import Methods, Spec
from dfq_mm.core.contract.earlier_defaults import upgraded_record

_KEY = "dfq_mm_methods"


def resumed_record(runner: Any, specs: list[Spec]) -> dict[str, Any] | None:
    """What ``Methods`` takes as ``saved``."""
    return (
        upgraded_record(runner.message_hub.pop_info(_KEY, {}), specs) if runner.iter > 0 else None
    )


class MethodStateHook(Hook):
    """Adds the methods' record to each checkpoint, with their state if it can be resumed.

    It goes among the message hub's runtime information, which every way of resuming restores.
    """

    priority = "HIGHEST"
    methods: Methods | None = None

    def before_save_checkpoint(self, runner: Any, checkpoint: dict[str, Any]) -> None:
        if self.methods is None:
            return
        record = self.methods.record()
        if "optimizer" in checkpoint:
            checkpoint["optimizer"] = self.methods.without_own(checkpoint["optimizer"])
        else:
            # Weights alone are not resumed, but keep the defaults that they trained with.
            record |= {"state": {}, "moments": []}
        checkpoint["message_hub"]["runtime_info"][_KEY] = record
