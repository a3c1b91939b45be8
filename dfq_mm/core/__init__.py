"""The methods and their mathematics, in plain PyTorch."""

from dfq_mm.core import methods
from dfq_mm.core.contract.method import Method
from dfq_mm.core.contract.net import Batch, Net
from dfq_mm.core.episodes.alignment import prototype_alignment_loss, sample_alignment_loss
from dfq_mm.core.episodes.fast_weights import run_through
from dfq_mm.core.episodes.step import EpisodeSettings, episodic_losses
from dfq_mm.core.episodes.tasks import Episode, EpisodeShape, MixedTasks
from dfq_mm.core.whitening import WhiteningSettings, correlation, dwt_loss, rdwt_loss, standardize

__all__ = [
    "Batch",
    "Episode",
    "EpisodeSettings",
    "EpisodeShape",
    "Method",
    "MixedTasks",
    "Net",
    "WhiteningSettings",
    "correlation",
    "dwt_loss",
    "episodic_losses",
    "methods",
    "prototype_alignment_loss",
    "rdwt_loss",
    "run_through",
    "sample_alignment_loss",
    "standardize",
]
