"""How long a planned run should take on this machine."""

import math
import time

import torch
from mmengine import Config

from dfq_mm.core.precision import bf16_on_cpu
from dfq_mm.engine.checkpoints.saved_config import build_saved_model
from dfq_mm.engine.datasets.data_block import task_of
from dfq_mm.engine.datasets.multi_site import plain
from dfq_mm.engine.host.tasks import SCOPES, Task
from dfq_mm.inference.networks import chosen_device

# Loading, augmentation, the loss, the optimiser and the masks, on top of the network's passes.
_OVERHEAD = 1.2


def expected_duration(cfg: Config, scored_inputs: int) -> str:
    """A sentence, from timing the config's network on a few random batches."""
    task, device = task_of(cfg), chosen_device(None)
    Task.load_host(task)
    model = build_saved_model(plain(cfg.model), SCOPES[task]).to(device)
    data = cfg.data.preprocessing
    size = [data.size] * 2 if isinstance(data.size, int) else data.size
    inputs = torch.randn(cfg.train_dataloader.batch_size, data.channels, *size, device=device)
    seconds = []
    for _ in range(4):
        started = time.perf_counter()
        with torch.autocast("cpu", enabled=bf16_on_cpu(device)):
            output = model(inputs, mode="tensor")
        output.mean().backward()
        next(model.parameters()).grad.sum().item()  # A GPU has finished only when it is read.
        seconds.append(time.perf_counter() - started)
    # A forward pass is a third of a step.
    steps = cfg.train_cfg.max_iters + scored_inputs / len(inputs) / 3
    minutes = math.ceil(min(seconds) * _OVERHEAD * steps / 60)
    del model, inputs
    torch.cuda.empty_cache()
    length = f"{minutes / 60:.1f} hours" if minutes > 90 else f"{minutes} min"
    return f"The run should take about {length} on this {'CPU' if device.type == 'cpu' else 'GPU'}."
