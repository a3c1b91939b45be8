"""Handing losses to the hooks without making the host wait for the device at every step."""

import math
from collections.abc import Collection
from typing import Any

import torch
from mmengine.hooks import Hook
from torch import Tensor

from dfq_mm.core.contract.watchdog import Watchdog
from dfq_mm.data.errors import InputError


class _NotYetRead(dict):
    """Empty to mmengine's logging, which reads every item, but a hook may ask for one by name."""

    def __init__(self, names: list[str], values: Tensor) -> None:
        super().__init__()
        self._names, self._values = names, values

    def __missing__(self, name: str) -> Tensor:
        if name not in self._names:
            raise KeyError(name)
        return self._values[self._names.index(name)]


class LossLog:
    """Keeps each step's losses on the device until they are due, then logs all of them."""

    def __init__(self, message_hub: Any, tolerate_overflow: bool, watchdog: Watchdog) -> None:
        self.watchdog = watchdog
        self.message_hub = message_hub
        self.tolerate_overflow = tolerate_overflow
        self._pending: list[tuple[list[str], Tensor]] = []

    def outputs(
        self, losses: dict[str, Tensor], added: Collection[str], iteration: int, due: bool
    ) -> dict[str, Any]:
        """What ``after_train_iter`` should get. ``added`` names the methods' terms."""
        self._pending.append(
            (list(losses), torch.stack([v.float().mean() for v in losses.values()]))
        )
        if not due:
            return _NotYetRead(*self._pending[-1])
        steps = [dict(zip(names, values.tolist(), strict=True)) for names, values in self._pending]
        self._pending.clear()
        if not self.tolerate_overflow and not math.isfinite(steps[-1]["loss"]):
            raise InputError(
                f"the loss is {steps[-1]['loss']} at iteration {iteration + 1}: training has "
                "diverged. Lower the learning rate, or set optim_wrapper.clip_grad."
            )
        for step in steps:
            # DFQHead and RDWTLossHook put their term among the model's own.
            terms = {
                name.partition("loss_")[2]: value
                for name, value in step.items()
                if name in added or name.endswith("loss_rdwt")
            }
            self.watchdog.losses(step["loss"] - sum(terms.values()), terms)
        for step in steps[:-1]:
            for name, value in step.items():
                self.message_hub.update_scalar(f"train/{name}", value)
        return {name: torch.tensor(value) for name, value in steps[-1].items()}


class BackgroundHook(Hook):
    """Tells the watchdog whether validation found any foreground, under any metric."""

    def __init__(self, watchdog: Watchdog) -> None:
        self.watchdog = watchdog
        self._blank = True

    def after_val_iter(
        self, runner: Any, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        self._blank = self._blank and all(
            "pred_sem_seg" in sample and not sample.pred_sem_seg.data.any() for sample in outputs
        )

    def after_val_epoch(self, runner: Any, metrics: Any = None) -> None:
        self.watchdog.validated(runner.iter, self._blank)
        self._blank = True
