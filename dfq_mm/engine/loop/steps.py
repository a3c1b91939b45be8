"""The two ways to take a training step: eagerly, or by replaying a recording of it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from mmengine.logging import print_log
from mmengine.optim import OptimWrapper
from torch import Tensor

from dfq_mm.core import Batch
from dfq_mm.engine.loop.fast import can_fuse
from dfq_mm.engine.loop.sync_probe import SyncProbe

Losses = dict[str, Tensor]
Objective = Callable[[Batch], Losses]
"""Gives the values to log for a batch; ``"loss"`` is the one to minimise."""


def _autocast(batch: Batch, bf16: bool) -> Any:
    if not bf16:
        return nullcontext()
    # Cached casts would be made once, in the recording, from weights that then move on.
    return torch.autocast(batch.inputs.device.type, torch.bfloat16, cache_enabled=False)


def _detached(losses: Losses) -> Losses:
    return {name: value.detach() for name, value in losses.items()}


class EagerStep:
    """The stock step: the optimiser wrapper handles AMP, accumulation, clipping and DDP."""

    def __init__(self, objective: Objective, model: Any, optim_wrapper: Any, bf16: bool) -> None:
        self.objective, self.model, self.optim_wrapper = objective, model, optim_wrapper
        self.bf16 = bf16

    def __call__(self, batch: Batch) -> Losses:
        with self.optim_wrapper.optim_context(self.model), _autocast(batch, self.bf16):
            losses = self.objective(batch)
        self.optim_wrapper.update_params(losses["loss"])
        return _detached(losses)


class CudaGraphRecorder:
    """Records a function's kernels once, and launches them again as one."""

    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()

    @contextmanager
    def warming_up(self) -> Iterator[None]:
        """Lazy set-up has to happen before the recording, and off the default stream."""
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            yield
        torch.cuda.current_stream().wait_stream(self._stream)

    def record(self, function: Callable[[], Losses]) -> Callable[[], Losses]:
        """Record ``function`` without running it. Each replay refills the same outputs."""
        graph = torch.cuda.CUDAGraph()
        stream = torch.cuda.current_stream()
        try:
            # A loader's pinning thread may call CUDA meanwhile, which the global mode forbids.
            with torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"):
                outputs = function()
        finally:
            # A failed recording leaves its own stream selected.
            torch.cuda.set_stream(stream)

        def replay() -> Losses:
            graph.replay()
            return outputs

        return replay


def recorder_for(device: torch.device) -> Any:
    """The recorder for a device, or ``None`` where there is none."""
    return CudaGraphRecorder() if device.type == "cuda" else None


def capture_obstacle(runner: Any) -> str | None:
    """Why this run's step cannot be captured, as far as its settings tell."""
    wrapper = runner.optim_wrapper
    if runner.distributed:
        return "training is distributed"
    if type(wrapper) is not OptimWrapper:
        return f"{type(wrapper).__name__} decides on the host; use OptimWrapper with fast.bf16"
    if wrapper._accumulative_counts > 1:
        return "gradients are accumulated"
    if not can_fuse(wrapper.optimizer) or not wrapper.optimizer.param_groups[0]["fused"]:
        return "it needs fused Adam or AdamW, and for those torch 2.4 or later"
    if any(scheduler.param_name != "lr" for scheduler in runner.param_schedulers or []):
        return "a scheduler changes something other than the learning rate"
    return None


def report_fallback(reason: str) -> None:
    print_log(f"The step is not captured, because {reason}.", logger="current", level=30)


class CapturedStep:
    """Augmentation, forward, backward, clipping and the update, replayed over fixed buffers.

    The first few steps are real, eager ones that warm up and are probed for obstacles. After an
    obstacle, every step goes to ``fallback``.
    """

    WARM_UP = 3

    def __init__(
        self,
        objective: Objective,
        optim_wrapper: Any,
        recorder: Any,
        fallback: EagerStep,
        *,
        bf16: bool,
        probe: bool = True,
    ) -> None:
        self.objective, self.optim_wrapper, self.bf16 = objective, optim_wrapper, bf16
        self.recorder, self.fallback, self.probe = recorder, fallback, probe
        self._groups = optim_wrapper.optimizer.param_groups
        self._buffers: Batch | None = None
        self._replay: Callable[[], Losses] | None = None
        self._steps = 0
        self._given_up = False

    @property
    def captured(self) -> bool:
        return self._replay is not None

    def give_up(self, reason: str) -> None:
        if not self._given_up:
            report_fallback(reason)
        self._given_up, self._replay = True, None

    def _fill(self, batch: Batch) -> bool:
        """Copy the batch and the learning rates to the fixed buffers, if the shapes allow."""
        given = batch.inputs, batch.labels, batch.sites
        rates = torch.tensor([group["lr"] for group in self._groups], dtype=torch.float32)
        if self._buffers is None:
            self._buffers = Batch(batch.inputs.clone(), batch.labels.clone(), batch.sites.clone())
            self._rates = rates.to(batch.inputs.device)
        buffers = self._buffers.inputs, self._buffers.labels, self._buffers.sites
        if any(a.shape != b.shape for a, b in zip(given, buffers, strict=True)):
            return False
        for buffer, tensor in zip(buffers, given, strict=True):
            buffer.copy_(tensor)
        self._rates.copy_(rates.pin_memory() if self._rates.is_cuda else rates, non_blocking=True)
        return True

    @contextmanager
    def _rates_on_device(self) -> Iterator[None]:
        """Schedulers and checkpoints keep plain numbers, which a recording would freeze."""
        saved = [{key: group[key] for key in ("lr", "capturable")} for group in self._groups]
        for group, rate in zip(self._groups, self._rates, strict=True):
            group.update(lr=rate, capturable=rate.is_cuda)
        try:
            yield
        finally:
            for group, settings in zip(self._groups, saved, strict=True):
                group.update(settings)

    def _body(self) -> Losses:
        assert self._buffers is not None
        wrapper = self.optim_wrapper
        with _autocast(self._buffers, self.bf16):
            losses = self.objective(self._buffers)
        losses["loss"].backward()
        if wrapper.clip_grad_kwargs:
            trained = [p for group in self._groups for p in group["params"] if p.grad is not None]
            norm = wrapper.clip_func(trained, **wrapper.clip_grad_kwargs)
            if norm is not None:
                losses[wrapper.grad_name] = norm
        with self._rates_on_device():
            wrapper.optimizer.step()
        wrapper.optimizer.zero_grad(set_to_none=True)
        return _detached(losses)

    def _warm_up(self) -> Losses:
        probe = SyncProbe(self._rates.device)
        # The first step sets the optimiser up, which is allowed to touch the host.
        with (
            self.recorder.warming_up(),
            probe if self.probe and self._steps == 1 else nullcontext(),
        ):
            losses = self._body()
        if probe.obstacle:
            self.give_up(probe.obstacle)
        return losses

    def __call__(self, batch: Batch) -> Losses:
        if self._given_up or not self._fill(batch):
            return self.fallback(batch)
        if self._steps == self.WARM_UP:
            try:
                self._replay = self.recorder.record(self._body)
            except RuntimeError as error:
                self.optim_wrapper.optimizer.zero_grad(set_to_none=True)
                self.give_up(f"recording failed: {str(error).splitlines()[0]}")
                return self.fallback(batch)
        losses = self._warm_up() if self._replay is None else self._replay()
        self._steps += 1
        # What OptimWrapper.backward and the schedulers' wrapper of step() would have counted.
        self.optim_wrapper._inner_count += 1
        return losses
