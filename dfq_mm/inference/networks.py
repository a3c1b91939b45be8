"""What both hosts' trained networks need of torch."""

import hashlib
from collections.abc import Mapping

import torch

from dfq_mm.data.errors import InputError


def chosen_device(name: str | None) -> torch.device:
    """The named device, or a GPU if there is one."""
    try:
        return torch.empty(
            0, device=name or ("cuda" if torch.cuda.is_available() else "cpu")
        ).device
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"cannot use the device {name}: {str(error).splitlines()[0]}") from None


def weights_digest(*states: Mapping[str, torch.Tensor]) -> str:
    digest = hashlib.sha256()
    for state in states:
        for tensor in state.values():
            digest.update(tensor.detach().cpu().float().numpy().tobytes())
    return digest.hexdigest()[:16]
