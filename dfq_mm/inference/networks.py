"""What both hosts' trained networks need of torch."""

import hashlib
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import torch

from dfq_mm.core.contract.stages import feature_maps
from dfq_mm.data.errors import InputError, first_line
from dfq_mm.data.gpus import assigned_gpus, listed_gpu
from dfq_mm.display import warn

_TO_USE_CPU = "To choose the CPU, set CUDA_VISIBLE_DEVICES=-1."
# It suits every extra. pip forgets an extra's bounds once that is installed.
_TORCH = '"torch<2.16"'


def chosen_device(name: str | None) -> torch.device:
    """The device of every command and host: the named one, or else CUDA's, or else the CPU.

    Apple's MPS is never taken unasked, since nothing has been tested on it. A GPU that torch
    cannot use is an error if it was asked for or torch would take it, and otherwise a warning.
    """
    if name:
        device = _named_device(name)
    elif torch.cuda.is_available():
        device = torch.device("cuda")
    elif gpus := assigned_gpus():
        raise InputError(
            f"CUDA_VISIBLE_DEVICES assigns GPU {', '.join(gpus)}, but torch {torch.__version__} "
            f"cannot use it: {why_no_cuda()}\n{_TO_USE_CPU}"
        )
    else:
        device = torch.device("cpu")
        if gpus is None:
            _warn_of_unused_gpu()
    if device.type == "cuda":
        _check_kernels(device)
    return device


def _named_device(name: str) -> torch.device:
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        has_no_cuda = name.startswith("cuda") and not torch.cuda.is_available()
        cause = why_no_cuda() if has_no_cuda else first_line(error)
        raise InputError(f"cannot use the device {name}: {cause}") from None


def _check_kernels(device: torch.device) -> None:
    """torch calls a GPU available even if the build has no kernels for it."""
    major, minor = torch.cuda.get_device_capability(device)
    # A kernel is tried only in doubt: that holds GPU memory, also in a process that only waits.
    if any(f"sm_{major}{older}" in torch.cuda.get_arch_list() for older in range(minor + 1)):
        return
    try:
        torch.ones(1, device=device).add(1).item()
    except RuntimeError as error:
        raise InputError(
            f"torch {torch.__version__} cannot run on the {torch.cuda.get_device_name(device)}: "
            f"{first_line(error)}{_remedy()}\n{_TO_USE_CPU}"
        ) from None


def _remedy() -> str:
    """Further lines, on how to make torch use the GPU that the driver lists, if it lists one."""
    if (gpu := listed_gpu()) is None:
        return ""
    built_for = torch.version.cuda
    if built_for and int(float(built_for)) <= gpu.newest_cuda and not torch.cuda.is_available():
        advice = "Try restarting the machine."
        if gpus := assigned_gpus():
            advice = f"Check that `nvidia-smi -L` lists GPU {gpus[0]}. If so, restart the machine."
        return f"\nThe driver is new enough for CUDA {built_for}. {advice}"
    return (
        f"\nInstall the torch for a {gpu}:\n  pip uninstall -y torch torchvision\n  pip install "
        f"{_TORCH} torchvision --index-url https://download.pytorch.org/whl/{gpu.torch_build}"
    )


def why_no_cuda() -> str:
    """What torch says when it is made to start CUDA, and the remedy."""
    cause = "torch finds no CUDA device"
    try:
        torch.cuda.init()
    except (RuntimeError, AssertionError) as error:
        # Its advice, which follows on the same line, is vaguer than ours.
        cause = first_line(error).partition(" Please ")[0]
    return cause + _remedy()


def unused_gpu() -> str | None:
    """What to tell the user if the driver lists a GPU that torch does not find."""
    if torch.cuda.is_available() or (gpu := listed_gpu()) is None:
        return None
    return (
        f"this machine has a {gpu}, but runs use the CPU, and `auto` plans for it. "
        f"torch {torch.__version__} says: {why_no_cuda()}\n{_TO_USE_CPU}"
    )


@cache
def _warn_of_unused_gpu() -> None:
    if message := unused_gpu():
        warn([message])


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
    means = [stage.flatten(2).mean(2, dtype=torch.float32) for stage in feature_maps(encoded)]
    return torch.cat(means, 1)


def logits_and_features(
    forward: Callable[[torch.Tensor], torch.Tensor], encoder: torch.nn.Module, inputs: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The logits of ``forward``, and the ``channel_means`` of its ``encoder`` on the inputs.

    Its first pass gives those. There are none if it saw only parts, as under a sliding window.
    """
    passes: list[torch.Tensor] = []

    def note(_encoder: torch.nn.Module, arguments: Any, encoded: Any) -> None:
        if not passes and arguments[0].shape[2:] == inputs.shape[2:]:
            passes.append(channel_means(encoded))

    with encoder.register_forward_hook(note):
        logits = forward(inputs)
    return logits, passes[0] if passes else None


def weights_digest(*states: Mapping[str, torch.Tensor]) -> str:
    digest = hashlib.sha256()
    for state in states:
        for tensor in state.values():
            digest.update(tensor.detach().cpu().float().numpy().tobytes())
    return digest.hexdigest()[:16]
