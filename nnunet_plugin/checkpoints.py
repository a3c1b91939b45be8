"""Reading nnU-Net's checkpoints without running code from them."""

import pickle
from pathlib import Path
from typing import Any

import numpy as np
import torch

from dfq_mm.data.errors import InputError


def load_checkpoint(path: Path) -> Any:
    """Load on the CPU. Beside tensors, only the numpy scalars of nnU-Net's log are let in."""
    scalar = np.float64(0).__reduce__()[0]
    allowed: list[Any] = [
        *((scalar, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")),
        np.dtype,
        *(type(np.dtype(kind)) for kind in ("float16", "float32", "float64", "int32", "int64")),
    ]
    # Leaving safe_globals withdraws its entries, even those that someone else had allowed.
    allowed = [entry for entry in allowed if entry not in torch.serialization.get_safe_globals()]
    try:
        with torch.serialization.safe_globals(allowed):
            return torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError) as error:
        raise InputError(
            f"{path} is damaged, or holds more than an nnU-Net checkpoint does. Copy it again from "
            "where it was trained, or move it out of the folder."
        ) from error
