"""mmengine parts for both tasks. Importing this registers them, and applies ``compat``."""

import importlib
import sys

from dfq_mm.engine import compat
from dfq_mm.engine.backbones.hub import HuggingFaceBackbone
from dfq_mm.engine.loop.episodic_loop import EpisodicTrainLoop
from dfq_mm.engine.loop.gap_hook import UnseenGapHook
from dfq_mm.engine.loop.loops import SiteTrainLoop
from dfq_mm.engine.loop.samplers import MixedTaskSampler, SiteBalancedSampler, WholeCaseSampler
from dfq_mm.engine.loop.whitening_hook import RDWTLossHook
from dfq_mm.engine.predicting.flip_hook import FlipAveragingHook
from dfq_mm.engine.run.records import RunRecordHook
from dfq_mm.engine.run.runner import SiteRunner
from dfq_mm.engine.run.selection import SelectionHook

compat.apply()

# Version 0.1.0 released these modules directly under this package, and those paths still import.
for _moved in (
    "host.tasks",
    "loop.episodic_loop",
    "loop.loops",
    "predicting.trained",
    "run.configs",
    "run.testing",
    "run.training",
):
    _name, _module = _moved.partition(".")[2], importlib.import_module(f"{__name__}.{_moved}")
    globals()[_name] = sys.modules[f"{__name__}.{_name}"] = _module
predict = sys.modules[f"{__name__}.predict"] = importlib.import_module("dfq_mm.inference.predict")

__all__ = [
    "EpisodicTrainLoop",
    "FlipAveragingHook",
    "HuggingFaceBackbone",
    "MixedTaskSampler",
    "RDWTLossHook",
    "RunRecordHook",
    "SelectionHook",
    "SiteBalancedSampler",
    "SiteRunner",
    "SiteTrainLoop",
    "UnseenGapHook",
    "WholeCaseSampler",
]
