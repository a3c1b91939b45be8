"""How long a planned run should take on this machine."""

import math
import time
from collections.abc import Sequence
from typing import Any

import torch

from dfq_mm.core.precision import bf16_on_cpu
from dfq_mm.engine.checkpoints.saved_config import build_saved_model
from dfq_mm.engine.host.tasks import SCOPES, Task
from dfq_mm.inference.networks import chosen_device

# Loading, augmentation, the loss, the optimiser and the masks, on top of the network's passes.
_OVERHEAD = 1.2


def expected_duration(
    task: str, model_config: Any, batch_shape: Sequence[int], steps: int, scored_inputs: int
) -> str:
    """Such as "3 min on this CPU", from timing the network on a few random batches."""
    device = chosen_device(None)
    Task.load_host(task)
    model = build_saved_model(model_config, SCOPES[task]).to(device)
    inputs = torch.randn(*batch_shape, device=device)
    seconds = []
    for _ in range(4):
        started = time.perf_counter()
        with torch.autocast("cpu", enabled=bf16_on_cpu(device)):
            output = model(inputs, mode="tensor")
        output.mean().backward()
        if device.type == "cuda":
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - started)
    # A forward pass is a third of a step.
    work = steps + scored_inputs / len(inputs) / 3
    minutes = math.ceil(min(seconds) * _OVERHEAD * work / 60)
    del model, inputs
    torch.cuda.empty_cache()
    length = f"{minutes / 60:.1f} hours" if minutes > 90 else f"{minutes} min"
    return f"{length} on this {'CPU' if device.type == 'cpu' else 'GPU'}"
