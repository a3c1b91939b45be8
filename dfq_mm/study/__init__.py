"""Leave-one-site-out studies and their reports."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dfq_mm.study.executors import Local, Slurm
    from dfq_mm.study.methods import Variant
    from dfq_mm.study.methods import Variant as Method  # noqa: F401
    from dfq_mm.study.report.page import write_report
    from dfq_mm.study.runner import run_study

__all__ = ["Local", "Slurm", "Variant", "run_study", "write_report"]

_MODULES = {
    "Local": "executors",
    "Slurm": "executors",
    "Variant": "methods",
    "run_study": "runner",
    "write_report": "report.page",
}


def __getattr__(name: str) -> Any:
    name = "Variant" if name == "Method" else name  # Its name in the manual of 0.2.0.
    # Every job imports this package, and needs neither matplotlib nor the data readers.
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
