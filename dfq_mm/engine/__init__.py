"""mmengine parts for both tasks. Importing this registers them, and applies ``compat``."""

from dfq_mm.engine import compat
from dfq_mm.engine.episodic_loop import EpisodicTrainLoop
from dfq_mm.engine.flip_hook import FlipAveragingHook
from dfq_mm.engine.gap_hook import UnseenGapHook
from dfq_mm.engine.hub_backbone import HuggingFaceBackbone
from dfq_mm.engine.loops import SiteTrainLoop
from dfq_mm.engine.records import RunRecordHook
from dfq_mm.engine.runner import SiteRunner
from dfq_mm.engine.samplers import MixedTaskSampler, SiteBalancedSampler
from dfq_mm.engine.selection import SelectionHook
from dfq_mm.engine.whitening_hook import RDWTLossHook

compat.apply()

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
]
