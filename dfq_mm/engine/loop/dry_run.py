"""One forward pass before training, which finds what the model cannot take."""

import re
from dataclasses import replace
from typing import Any

import torch
from mmengine.logging import print_log
from torch.utils._python_dispatch import TorchDispatchMode

from dfq_mm.data.errors import InputError, first_line
from dfq_mm.engine.host.tasks import Task
from dfq_mm.engine.loop.fast import FastSettings

# There the channels-last backward of a padded avg_pool2d is wrong (PyTorch issue 188344).
_WRONG_PADDED_POOLING = ("cuda",)


class _PoolingWatch(TorchDispatchMode):
    """Notes an average pooling that must not be channels-last, be it a module or a function."""

    is_faulty = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten.avg_pool2d.default and len(args) > 3 and any(args[3]):
            self.is_faulty |= args[0].device.type in _WRONG_PADDED_POOLING
        return func(*args, **(kwargs or {}))


def _refusal(error: Exception, shape: str) -> InputError:
    if re.search("out of memory|can't allocate memory|not enough memory|ALLOC_FAILED", str(error)):
        return InputError(
            f"memory ran out on two {shape} images. Free the device, or choose a smaller size "
            f"or network. {first_line(error)}"
        )
    if re.search("CUDA|cuDNN|CUDNN|CUBLAS|HIP error|same device", str(error)):
        return InputError(
            f"the first pass failed on the GPU: {first_line(error)}\n`dfq-mm doctor` tests the GPU."
        )
    return InputError(f"the model cannot take the {shape} images of this config: {error}")


def _lay_out(model: torch.nn.Module, layout: torch.memory_format) -> None:
    for module in model.modules():
        if isinstance(module, torch.nn.Conv2d | torch.nn.ConvTranspose2d):
            module.weight.data = module.weight.data.contiguous(memory_format=layout)


@torch.no_grad()
def dry_run(task: Task, loader: Any, fast: FastSettings, distributed: bool) -> FastSettings:
    """Refuse an input that the model cannot take, and move it to channels-last if it allows."""
    model = task.model.eval()
    # Two images, since some views of one image work in any layout.
    data = model.data_preprocessor(loader.collate_fn([loader.dataset[0], loader.dataset[0]]), True)

    # Instance norm copies its input to the usual layout, which on a CPU costs more than is gained.
    if data["inputs"].is_cpu and any(type(m) is torch.nn.InstanceNorm2d for m in model.modules()):
        fast = replace(fast, channels_last=False)

    def failure(layout: torch.memory_format) -> Exception | None:
        try:
            # DDP has already laid its gradient buckets out as the weights were.
            if fast.channels_last and not distributed:
                _lay_out(model, layout)
            model(data["inputs"].contiguous(memory_format=layout), data["data_samples"], "loss")
        except (AssertionError, RuntimeError) as error:
            return error
        return None

    if fast.channels_last:
        with _PoolingWatch() as pooling:
            runs = failure(torch.channels_last) is None
        if runs and not pooling.is_faulty:
            return fast
    error = failure(torch.contiguous_format)
    if error is not None:
        raise _refusal(error, "×".join(map(str, data["inputs"].shape[1:]))) from error
    if fast.channels_last:
        print_log("This model cannot run channels-last, and keeps its own layout.", "current")
    return replace(fast, channels_last=False)
