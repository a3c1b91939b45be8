"""Flip averaging at test time."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from mmengine.hooks import Hook
from mmengine.registry import HOOKS

from dfq_mm.data.errors import InputError
from dfq_mm.data.slicing import mirrorable
from dfq_mm.engine.datasets.mirroring import dataset_planes
from dfq_mm.engine.host.tasks import Task


@HOOKS.register_module()
class FlipAveragingHook(Hook):
    """Averages predictions over mirror images in validation and testing; ``predict`` follows it.

    Args:
        axes: -1 is left to right, -2 top to bottom. Two axes make four passes. Sagittal slices
            have no left and right, so -1 is left out for them.
    """

    def __init__(self, axes: Sequence[int] = (-1,)) -> None:
        if not set(axes) <= {-1, -2}:
            raise InputError(f"FlipAveragingHook: axes may hold -1 and -2, not {axes}.")
        self.axes = tuple(axes)
        self._stack = ExitStack()

    def before_test(self, runner: Any) -> None:
        self._average(runner.model, runner.test_dataloader)

    def before_val(self, runner: Any) -> None:
        self._average(runner.model, runner.val_dataloader)

    def _average(self, model: Any, loader: Any) -> None:
        axes = mirrorable(self.axes, dataset_planes(loader.dataset))
        self._stack.enter_context(Task.of(model).averaging_flips(axes))

    def after_test(self, runner: Any) -> None:
        self._stack.close()

    after_val = after_test
