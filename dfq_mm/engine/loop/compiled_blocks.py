"""``torch.compile`` for a model's repeated blocks, with a way back to their own code."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from mmengine.logging import print_log

from dfq_mm.core import Batch
from dfq_mm.data.errors import first_line
from dfq_mm.engine.host.tasks import overriding
from dfq_mm.engine.loop.step_check import StepCheck, Trial


class CompiledBlocks:
    """Runs ``blocks`` compiled in training, while ``installed`` and ``active``."""

    def __init__(self, blocks: Sequence[torch.nn.Module]) -> None:
        self._blocks, self.active = blocks, bool(blocks)

    @contextmanager
    def installed(self) -> Iterator[None]:
        with ExitStack() as stack:
            if self._blocks:
                from torch._inductor import config

                # Blocks of one class share their code, and each stage, mode and size is a variant.
                stack.enter_context(torch._dynamo.config.patch(cache_size_limit=64))
                # With random numbers of its own, compiled dropout could not be compared with eager.
                stack.enter_context(config.patch(fallback_random=True))
            for block in self._blocks:
                stack.enter_context(overriding(block, "forward", self._forward(block)))
            yield

    def _forward(self, block: torch.nn.Module) -> Any:
        """Validation's batch sizes would each cost another compilation, so it runs uncompiled."""
        eager, compiled = block.forward, torch.compile(block.forward, dynamic=False)

        def forward(*args: Any, **kwargs: Any) -> Any:
            return (compiled if self.active and block.training else eager)(*args, **kwargs)

        return forward

    def set_aside(self) -> AbstractContextManager[object]:
        """A context in which the blocks run their own code."""
        return mock.patch.object(self, "active", False)

    def verify(self, check: StepCheck, trial: Trial, batch: Batch, bf16: bool) -> None:
        """Stay active only if ``trial`` compiles, and gives what it gives uncompiled."""
        with self.set_aside():
            difference = check.against(trial, batch, bf16)
        try:
            fault = difference(trial)
        except RuntimeError as error:
            fault = f"compiling failed: {first_line(error)}"
        if fault:
            self.active = False
            print_log(f"The blocks are not compiled, because {fault}.", logger="current", level=30)
