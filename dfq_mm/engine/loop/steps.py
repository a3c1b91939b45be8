"""The two ways to take a training step: eagerly, or by replaying a recording of it."""

import gc
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from numbers import Number
from typing import Any

import torch
from mmengine.hooks import Hook
from mmengine.logging import print_log
from mmengine.optim import OptimWrapper
from torch import Tensor

from dfq_mm.core import Batch
from dfq_mm.data.errors import first_line
from dfq_mm.engine.loop.compiled_blocks import CompiledBlocks
from dfq_mm.engine.loop.fast import can_fuse
from dfq_mm.engine.loop.step_changes import StepState
from dfq_mm.engine.loop.step_check import Outcome, StepCheck, gradients_of
from dfq_mm.engine.loop.sync_probe import SyncProbe

Losses = dict[str, Tensor]
Objective = Callable[[Batch], Losses]
"""Gives the values to log for a batch; ``"loss"`` is the one to minimise."""
_KNOWN_PACKAGES = ("dfq_mm", "mmengine", "mmseg", "mmpretrain")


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

    def trial(self, batch: Batch, bf16: bool) -> Outcome:
        """This rank's losses and gradients, without an update."""
        with getattr(self.model, "no_sync", nullcontext)():
            with self.optim_wrapper.optim_context(self.model), _autocast(batch, bf16):
                losses = self.objective(batch)
            # Unscaled gradients underflow in fp16, and at the scaler's first factor may overflow.
            (losses["loss"] * (256 if hasattr(self.optim_wrapper, "loss_scaler") else 1)).backward()
        return losses, gradients_of(self.optim_wrapper.optimizer)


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

    def record(self, function: Callable[[], Outcome]) -> Callable[[], Outcome]:
        """Record ``function`` without running it. Each replay refills the same outputs."""
        # Freeing an earlier run's graph would spoil the recording, and torch may not collect first.
        gc.collect()
        graph = torch.cuda.CUDAGraph()
        stream = torch.cuda.current_stream()
        generator: Any = torch.cuda.default_generators[torch.cuda.current_device()]
        spare = generator.clone_state()
        try:
            # A loader's pinning thread may call CUDA meanwhile, which the global mode forbids.
            with torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"):
                outputs = function()
        except BaseException:
            # The state stays in capture mode and then refuses to draw (PyTorch issue 171263).
            generator.graphsafe_set_state(spare)
            raise
        finally:
            # A failed recording leaves its own stream selected.
            torch.cuda.set_stream(stream)

        def replay() -> Outcome:
            graph.replay()
            return outputs

        return replay


def recorder_for(device: torch.device) -> Any:
    """The recorder for a device, or ``None`` where there is none."""
    return CudaGraphRecorder() if device.type == "cuda" else None


def bf16_when_captured(device: torch.device) -> bool:
    """Whether a captured step is in bf16 by default: on Ampere and later."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8


def _is_custom(part: object) -> bool:
    """Whether a hook or a loop runs code other than the hosts' and ours."""
    package = type(part).__module__.partition(".")[0]
    return package not in _KNOWN_PACKAGES or any(stage in vars(part) for stage in Hook.stages)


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
        return "it needs fused Adam or AdamW"
    if any(scheduler.param_name != "lr" for scheduler in runner.param_schedulers or []):
        return "a scheduler changes something other than the learning rate"
    # Such code can change a step through a global or a closure, which StepState does not see.
    custom_part = next(filter(_is_custom, (runner.train_loop, *runner.hooks)), None)
    if custom_part and not runner.train_loop.fast.capture:
        return (
            f"{type(custom_part).__name__} could change it later, unnoticed. If it does not, set "
            "train_cfg.fast.capture=True"
        )
    return None


def report_fallback(reason: str) -> None:
    print_log(f"The step is not captured, because {reason}.", logger="current", level=30)


class CapturedStep:
    """Augmentation, forward, backward, clipping and the update, replayed over fixed buffers.

    The first few steps are real, eager ones that warm up and are probed for obstacles. Then the
    step is recorded and, if ``verify``, its replay is compared with it. After an obstacle, a
    difference, or a change to what the step is made from, every step goes to ``fallback``.

    Args:
        augmentations: gives those that the objective applies, to be watched as the model is.

    Attributes:
        obstacle: why it has given up, if it has.
    """

    WARM_UP = 3

    def __init__(
        self,
        recorder: Any,
        fallback: EagerStep,
        *,
        bf16: bool,
        blocks: CompiledBlocks,
        check: StepCheck,
        verify: bool = True,
        augmentations: Callable[[], object] = tuple,
    ) -> None:
        self.objective, self.optim_wrapper = fallback.objective, fallback.optim_wrapper
        self.recorder, self.fallback, self._bf16 = recorder, fallback, bf16
        self.blocks, self.check, self.verify = blocks, check, verify
        self.obstacle: str | None = None
        self._groups = self.optim_wrapper.optimizer.param_groups
        self._buffers: Batch | None = None
        self._replay: Callable[[], Outcome] | None = None
        self._steps = 0
        self._augmentations = augmentations
        self._state: StepState | None = None

    @property
    def captured(self) -> bool:
        return self._replay is not None

    @property
    def bf16(self) -> bool:
        return self.fallback.bf16 if self.obstacle else self._bf16

    def give_up(self, reason: str) -> None:
        if not self.obstacle:
            report_fallback(reason)
            self.obstacle, self._replay = reason, None

    def _parts(self) -> dict[str, Any]:
        wrapper = self.fallback.optim_wrapper
        return {
            "model": self.fallback.model,
            "methods": self.check.methods,
            "augmentations": self._augmentations(),
            "optim_wrapper": wrapper,
            "optim_wrapper.clip_grad": wrapper.clip_grad_kwargs,
            "optim_wrapper.accumulative_counts": wrapper._accumulative_counts,
            "optimizer.param_groups": wrapper.optimizer.param_groups,
            "optimizer.state": wrapper.optimizer.state,
        }

    def _changed(self, kind: type = object) -> str | None:
        """The first thing of that kind that has changed since the latest step that ran Python."""
        changes = self._state.changes(self._parts()) if self._state else ()
        return next((name for name, value in changes if isinstance(value, kind)), None)

    def _fill(self, batch: Batch) -> bool:
        """Copy the batch and the learning rates to the fixed buffers, if the shapes allow."""
        tensors = batch.inputs, batch.labels, batch.sites
        rates = torch.tensor([group["lr"] for group in self._groups], dtype=torch.float32)
        if self._buffers is None:
            self._buffers = Batch(batch.inputs.clone(), batch.labels.clone(), batch.sites.clone())
            self._rates = rates.to(batch.inputs.device)
        buffers = self._buffers.inputs, self._buffers.labels, self._buffers.sites
        if any(a.shape != b.shape for a, b in zip(tensors, buffers, strict=True)):
            return False
        for buffer, tensor in zip(buffers, tensors, strict=True):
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

    def _body(self) -> Outcome:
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
        gradients = gradients_of(wrapper.optimizer)
        wrapper.optimizer.zero_grad(set_to_none=True)
        return _detached(losses), gradients

    def _warm_up(self) -> Losses:
        probe = SyncProbe(self._rates.device)
        with self.recorder.warming_up(), ExitStack() as probing:
            # The first step sets the optimiser up, which is allowed to touch the host.
            if self._steps == 1:
                # The probe cannot see into compiled code.
                probing.enter_context(self.blocks.set_aside())
                probing.enter_context(probe)
            losses, _ = self._body()
        if probe.obstacle:
            self.give_up(probe.obstacle)
        elif counter := self._changed(Number):
            self.give_up(f"it changes {counter}, which a replay would not")
        return losses

    def _twice(self, step: Callable[[], Outcome], batch: Batch) -> Outcome:
        """The second of two steps, which also shows whether the first left the right state."""
        for _ in range(2):
            self._fill(batch)
            outcome = step()
        return outcome

    def _record(self, batch: Batch) -> str | None:
        """Record the step, and say what is wrong with the recording, if anything."""
        difference = None
        if self.verify:
            # First, so that the eager step's memory is not needed beside the recording's.
            with self.recorder.warming_up():
                difference = self.check.against(partial(self._twice, self._body), batch, self.bf16)
        try:
            # On other data, so that a recording that ignored its buffers would not pass.
            self._fill(Batch(batch.inputs.flip(-1), batch.labels.roll(1, 0), batch.sites))
            with self.check.at_another_step():
                self._replay = replay = self.recorder.record(self._body)
            fault = difference(partial(self._twice, replay)) if difference else None
        except RuntimeError as error:
            return f"recording failed: {first_line(error)}"
        self._fill(batch)
        return fault and f"in a replay {fault}"

    def __call__(self, batch: Batch) -> Losses:
        if not self.obstacle and (name := self._changed()):
            self.give_up(f"{name} has changed during the run")
        if self.obstacle or not self._fill(batch):
            return self.fallback(batch)
        if self._steps == self.WARM_UP and (fault := self._record(batch)):
            self.give_up(fault)
            return self.fallback(batch)
        losses = self._warm_up() if self._replay is None else self._replay()[0]
        if self._steps <= self.WARM_UP:
            self._state = StepState(self._parts(), self._rates.device)
        self._steps += 1
        # What OptimWrapper.backward and the schedulers' wrapper of step() would have counted.
        self.optim_wrapper._inner_count += 1
        if hasattr(self.optim_wrapper, "_global_step"):
            self.optim_wrapper._global_step += 1
        return losses
