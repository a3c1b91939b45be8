"""The time and the peak memory of a repeated step, whichever host takes it."""

import os
import statistics
import sys
import time
from collections.abc import Callable
from itertools import accumulate, pairwise

import torch
from torch.profiler import ProfilerActivity, profile

from dfq_mm.benchmark.commands.children import MAXRSS_BYTES


class Stopwatch:
    """Times blocks of ``block_steps`` steps after ``warm_up`` steps. It starts when it is made.

    It waits for the GPU only between blocks, so that the steps within one overlap as usual.
    """

    def __init__(self, warm_up: int = 1, block_steps: int = 1) -> None:
        self.warm_up, self.block_steps, self.steps = warm_up, block_steps, 0
        #: The clock's seconds, by the number of steps taken until then.
        self.readings = {0: self._now()}

    @staticmethod
    def _now() -> float:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return time.perf_counter()

    def count_step(self) -> None:
        self.steps += 1
        timed_steps = self.steps - self.warm_up
        if self.steps == 1 or (timed_steps >= 0 and timed_steps % self.block_steps == 0):
            self.readings[self.steps] = self._now()

    def block_milliseconds(self) -> list[float]:
        """The mean time of a step in each block."""
        ends = [seconds for steps, seconds in self.readings.items() if steps >= self.warm_up]
        return [1000 * (end - start) / self.block_steps for start, end in pairwise(ends)]

    def milliseconds(self) -> float:
        """The time of a step in the median block."""
        return statistics.median(self.block_milliseconds())


def median_milliseconds(step: Callable[[], object], repeats: int) -> float:
    """The time of ``step()``, which is first called once to warm up."""
    stopwatch = Stopwatch()
    for _ in range(1 + repeats):
        step()
        stopwatch.count_step()
    return stopwatch.milliseconds()


def peak_process_bytes() -> int:
    """The peak so far of the GPU's allocator, with any graph's pool, or else of this process."""
    if torch.cuda.is_available():
        return torch.cuda.max_memory_reserved()
    if sys.platform == "win32":
        import psutil

        return psutil.Process().memory_info().peak_wset
    import resource

    return MAXRSS_BYTES * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def peak_tensor_bytes(step: Callable[[], object], optimizer: torch.optim.Optimizer) -> int:
    """The most tensor memory alive during ``step()``, with the weights and the optimiser's state.

    A step must have been taken before, so that the optimiser has its state.
    """
    optimizer.zero_grad(set_to_none=True)
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    if weights[0].is_cuda:
        torch.cuda.reset_peak_memory_stats()
        step()
        return torch.cuda.max_memory_allocated()
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # It reports a missing GPU as an error.
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        step()
    events = profiler.profiler.kineto_results.events()  # type: ignore[union-attr]
    in_order = sorted(events, key=lambda event: event.start_ns())
    alive = accumulate(event.nbytes() for event in in_order if event.name() == "[memory]")
    states = [tensor for state in optimizer.state.values() for tensor in state.values()]
    return max(alive, default=0) + sum(tensor.nbytes for tensor in (*weights, *states))
