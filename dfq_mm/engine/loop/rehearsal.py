"""One forward pass before training, which finds what the model cannot take."""

from dataclasses import replace
from typing import Any

import torch
from mmengine.logging import print_log

from dfq_mm.data.errors import InputError
from dfq_mm.engine.host.tasks import Task
from dfq_mm.engine.loop.fast import FastSettings


def _lay_out(model: torch.nn.Module, layout: torch.memory_format) -> None:
    for module in model.modules():
        if isinstance(module, torch.nn.Conv2d | torch.nn.ConvTranspose2d):
            module.weight.data = module.weight.data.contiguous(memory_format=layout)


@torch.no_grad()
def rehearse(task: Task, loader: Any, fast: FastSettings, distributed: bool) -> FastSettings:
    """Refuse an input that the model cannot take, and move it to channels-last if it allows."""
    model = task.model.eval()
    data = model.data_preprocessor(loader.collate_fn([loader.dataset[0]]), True)

    def failure(layout: torch.memory_format) -> Exception | None:
        # DDP has already laid its gradient buckets out as the weights were.
        if fast.channels_last and not distributed:
            _lay_out(model, layout)
        try:
            model(data["inputs"].contiguous(memory_format=layout), data["data_samples"], "loss")
        except (AssertionError, RuntimeError) as error:
            return error
        return None

    if fast.channels_last and failure(torch.channels_last) is None:
        return fast
    error = failure(torch.contiguous_format)
    if error is not None:
        shape = "×".join(map(str, data["inputs"].shape[1:]))
        raise InputError(f"the model cannot take the {shape} images of this config: {error}")
    if fast.channels_last:
        print_log("This model cannot run channels-last, and keeps its own layout.", "current")
    return replace(fast, channels_last=False)
