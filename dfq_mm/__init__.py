"""Domain generalisation for medical images: DFQ and ETTA-SE.

Importing this package has no side effects. ``dfq_mm.seg`` and ``dfq_mm.cls`` register the parts
with mmsegmentation and mmpretrain.
"""

import importlib
from typing import Any

__version__ = "0.3.0"


def __getattr__(name: str) -> Any:
    if name != "Predictor":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module("dfq_mm.inference.predictor").Predictor
