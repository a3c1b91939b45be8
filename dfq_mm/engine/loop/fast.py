"""The settings of the fast path, and what they change in a model and its optimiser."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, fields
from typing import Any

import torch

from dfq_mm.data.errors import InputError
from dfq_mm.engine.host.tasks import Task
from dfq_mm.engine.loop.class_weights import class_weights_on_device
from dfq_mm.engine.loop.compiled_blocks import CompiledBlocks


@dataclass(frozen=True)
class FastSettings:
    """Each part of the fast path can be switched by itself.

    Attributes:
        cache: feed batches from the prepared cache, where the pipeline only packs.
        fused_attention: MiT's attention without its weights, and without copies.
        fused_optimizer: Adam and AdamW in one kernel.
        channels_last: the memory layout of images and convolutions.
        defer_logging: read losses back from the device only when they are logged.
        capture: replay the whole step as a CUDA graph. ``None`` is on where there is CUDA.
        bf16: autocast. ``None`` is on for a CPU that has it natively, and in a captured step.
        compile_blocks: ``torch.compile`` each repeated block.
        check: compare a captured or compiled step with the eager one before trusting it.
        keep_memory: on a CPU, keep the memory that a step frees for the next one, if there is room.
    """

    cache: bool = True
    fused_attention: bool = True
    fused_optimizer: bool = True
    channels_last: bool = True
    defer_logging: bool = True
    capture: bool | None = None
    bf16: bool | None = None
    compile_blocks: bool = False
    check: bool = True
    keep_memory: bool = True

    @classmethod
    def from_config(cls, fast: bool | Mapping[str, Any]) -> "FastSettings":
        """``True`` is the defaults, ``False`` is everything off, and a dict changes some."""
        names = [field.name for field in fields(cls)]
        if isinstance(fast, bool):
            return cls() if fast else cls(**dict.fromkeys(names, False))
        if not isinstance(fast, Mapping) or fast.keys() - set(names):
            raise InputError(
                f"fast must be True, False or a dict with some of {', '.join(names)}; not {fast}."
            )
        return cls(**fast)


def can_fuse(optimizer: Any) -> bool:
    """Whether ``optimizer`` has a fused kernel for the device of its parameters."""
    if type(optimizer) not in (torch.optim.Adam, torch.optim.AdamW):
        return False
    devices = ("cuda", "cpu")
    return all(p.device.type in devices for g in optimizer.param_groups for p in g["params"])


def _align_optimizer(optimizer: Any, fused: bool) -> None:
    """Set the kernel, and lay any resumed state out as its parameters are, which fusing assumes."""
    if fused:
        # As Adam(fused=True) does. Without it, a gradient scaler waits for the device at each step.
        optimizer._step_supports_amp_scaling = True
    for group in optimizer.param_groups:
        if fused:
            group.update(fused=True, foreach=False)
        for parameter in group["params"]:
            state = optimizer.state.get(parameter, {})
            for name, value in state.items():
                if name == "step" and group.get("fused"):
                    state[name] = torch.as_tensor(value).to(parameter.device, torch.float32)
                elif torch.is_tensor(value) and value.dim() > 1 and value.shape == parameter.shape:
                    state[name] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)


@contextmanager
def sped_up(task: Task, optim_wrapper: Any, fast: FastSettings) -> Iterator[CompiledBlocks]:
    """A context in which the model and optimiser run as ``fast`` says. Checkpoint keys stay."""
    optimizer = optim_wrapper.optimizer
    _align_optimizer(optimizer, fast.fused_optimizer and can_fuse(optimizer))
    blocks = CompiledBlocks(task.blocks() if fast.compile_blocks else [])
    with (
        task.fast_modules(fused_attention=fast.fused_attention),
        class_weights_on_device(task.model),
        blocks.installed(),
    ):
        yield blocks
