"""mmengine parts for both tasks. Importing this registers them, and applies ``compat``."""

from dfq_mm.engine import compat
from dfq_mm.engine.backbones.encoder import PretrainedEncoder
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

__all__ = [
    "EpisodicTrainLoop",
    "FlipAveragingHook",
    "HuggingFaceBackbone",
    "MixedTaskSampler",
    "PretrainedEncoder",
    "RDWTLossHook",
    "RunRecordHook",
    "SelectionHook",
    "SiteBalancedSampler",
    "SiteRunner",
    "SiteTrainLoop",
    "UnseenGapHook",
    "WholeCaseSampler",
]
