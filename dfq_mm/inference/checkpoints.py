"""Opening any host's checkpoint without running code from it."""

import pickle
import re
from pathlib import Path
from typing import Any

import numpy as np
import torch

from dfq_mm.data.errors import InputError

#: What the hosts' logs pickle of numpy. Version 2 renamed its core module, and both names occur.
NUMPY_GLOBALS: list[Any] = [
    np.ndarray,
    np.dtype,
    *(type(np.dtype(code)) for code in "?bBhHiIlLqQefdU"),
    *(
        (value.__reduce__()[0], f"numpy.{core}.multiarray.{name}")
        for name, value in (("_reconstruct", np.zeros(0)), ("scalar", np.float64(0)))
        for core in ("core", "_core")
    ),
]


def load_checkpoint(path: str | Path, map_location: Any = "cpu") -> Any:
    """Tensors, plain data and numpy's values. A file with anything else is refused."""
    if torch.__version__ < "2.6":
        raise InputError(
            f"torch {torch.__version__} cannot open {path} safely. Run: pip install 'torch>=2.6'"
        )
    # Leaving safe_globals withdraws its entries, even those that someone else had allowed.
    allowed = [kind for kind in NUMPY_GLOBALS if kind not in torch.serialization.get_safe_globals()]
    try:
        with torch.serialization.safe_globals(allowed):
            return torch.load(path, map_location, weights_only=True)
    except pickle.UnpicklingError as error:
        culprit = re.search(r"(?:GLOBAL|Unsupported global:) (?:GLOBAL )?([\w.]+)", str(error))
        if culprit is None:
            raise InputError(f"{path} is not a PyTorch checkpoint of plain weights.") from None
        raise InputError(
            f"{path} is refused: beside weights it holds {culprit[1]}, which could run code. "
            "Ask its author for a file without that."
        ) from None
    except (torch.cuda.OutOfMemoryError, PermissionError):
        raise
    except (RuntimeError, EOFError, LookupError, ValueError, OSError) as error:
        raise InputError(f"{path} is damaged, or is no PyTorch checkpoint: {error}") from None
