"""What both hosts' trained networks need of torch."""

import hashlib
import os
from collections.abc import Callable, Mapping
from itertools import takewhile
from typing import Any

import torch

from dfq_mm.core.contract.stages import feature_maps
from dfq_mm.data.errors import InputError, first_line


def assigned_gpus() -> list[str] | None:
    """The GPUs that a scheduler or the user has given this process, if either has said."""
    if "CUDA_VISIBLE_DEVICES" not in os.environ:
        return None
    names = (name.strip() for name in os.environ["CUDA_VISIBLE_DEVICES"].split(","))
    # A GPU is a number or a UUID. Anything else, such as -1, ends the list.
    return list(takewhile(lambda name: name.isdigit() or name.startswith(("GPU-", "MIG-")), names))


def why_no_cuda() -> str:
    """What torch says when it is made to start CUDA."""
    try:
        torch.cuda.init()
    except (RuntimeError, AssertionError) as error:
        return first_line(error)
    return "torch finds no CUDA device"


def chosen_device(name: str | None) -> torch.device:
    """The named device, or a GPU if there is one. One that was assigned has to be usable."""
    if name:
        try:
            return torch.empty(0, device=name).device
        except (RuntimeError, AssertionError) as error:
            raise InputError(f"cannot use the device {name}: {first_line(error)}") from None
    if torch.cuda.is_available():
        return torch.device("cuda")
    if gpus := assigned_gpus():
        raise InputError(
            f"CUDA_VISIBLE_DEVICES assigns GPU {', '.join(gpus)}, but torch {torch.__version__} "
            f"cannot use it: {why_no_cuda()}\nTo run on the CPU, set CUDA_VISIBLE_DEVICES=-1."
        )
    return torch.device("cpu")


def device_facts(device: torch.device) -> dict[str, str | None]:
    """What ``summary.json`` says of a device."""
    gpu = torch.cuda.get_device_name(device) if device.type == "cuda" else None
    return {"device": device.type, "gpu": gpu}


def load_all_weights(
    network: torch.nn.Module, weights: Mapping[str, torch.Tensor], source: object, remedy: str
) -> None:
    """Load every tensor or refuse; mmengine only warns, and then scores a half-random model."""
    shapes = {name: tensor.shape for name, tensor in network.state_dict().items()}
    wrong = [name for name in shapes if name not in weights or weights[name].shape != shapes[name]]
    wrong += [name for name in weights if name not in shapes]
    if wrong:
        raise InputError(
            f"{source} does not fit its model: {len(wrong)} tensors differ, such as "
            f"{wrong[0]}. {remedy}"
        )
    network.load_state_dict(weights)


def channel_means(encoded: Any) -> torch.Tensor:
    """``[N, D]``: the mean of each channel of each feature map in an encoder's output."""
    return torch.cat([stage.flatten(2).mean(2) for stage in feature_maps(encoded)], 1)


def logits_and_features(
    forward: Callable[[torch.Tensor], torch.Tensor], encoder: torch.nn.Module, inputs: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """The logits of ``forward``, and the ``channel_means`` of the first pass of its ``encoder``."""
    passes = []
    with encoder.register_forward_hook(lambda *call: passes.append(channel_means(call[-1]))):
        return forward(inputs), passes[0]


def weights_digest(*states: Mapping[str, torch.Tensor]) -> str:
    digest = hashlib.sha256()
    for state in states:
        for tensor in state.values():
            digest.update(tensor.detach().cpu().float().numpy().tobytes())
    return digest.hexdigest()[:16]
