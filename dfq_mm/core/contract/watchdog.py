"""Noticing that a run is not learning its task, and saying what to do about it."""

import math
from collections import Counter
from collections.abc import Callable, Mapping

_REMEDIES = {
    "rdwt": "Lower the whitening weight, or set its reduction to 'relative'",
    "dwt": "Lower the whitening weight",
    "sample_alignment": "Lower sample_weight, or use form='projected' with its own weights",
    "prototype_alignment": "Lower prototype_weight, or use form='projected' with its own weights",
}


class Watchdog:
    """Warns once of each trouble that has lasted a quarter of the run, or 1,000 steps.

    Args:
        iterations: the length of the run.
        warn: takes each message.
    """

    #: Whether the first loss that it sees is already that of a trained network.
    resumed = False

    def __init__(self, iterations: int, warn: Callable[[str], object]) -> None:
        self.patience = min(max(iterations // 4, 10), 1000)
        self.warn = warn
        self._first_loss: float | None = None
        self._outweighed: Counter[str] = Counter()
        self._warned_of: set[str] = set()

    def _once(self, subject: str, message: str) -> None:
        if subject not in self._warned_of:
            self._warned_of.add(subject)
            self.warn(message)

    def losses(self, task: float, added: Mapping[str, float]) -> None:
        """Take one step's task loss, which is 0 for a perfect prediction, and its added terms."""
        if not math.isfinite(task + sum(added.values())):
            return
        self._first_loss = first = self._first_loss or task
        # Once the task loss has halved, any term may exceed it, so warn only of a huge one.
        limit = task if task > first / 2 and not self.resumed else 10 * first
        for name, value in added.items():
            if name.startswith("task_"):
                continue
            change = 1 if abs(value) > limit else -1
            self._outweighed[name] = max(self._outweighed[name] + change, 0)
            if self._outweighed[name] >= self.patience:
                self._once(
                    name,
                    f"loss_{name} has outweighed the task loss for {self.patience} steps "
                    f"({value:.3g} against {task:.3g}), and may keep the network from learning the "
                    f"task. {_REMEDIES.get(name, 'Lower its weight')}.",
                )

    def validated(self, iteration: int, background_only: bool) -> None:
        """Take whether a validation found no foreground at all. An early one may well not."""
        if background_only and iteration >= self.patience:
            self._once(
                "background",
                f"After {iteration} steps, validation predicts background only. Lower the weights "
                "of added terms and compare with plain training. If that fails too, train longer, "
                "and check the labels with `dfq-mm check`.",
            )
