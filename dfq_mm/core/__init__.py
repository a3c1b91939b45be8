"""The mathematics of DFQ and ETTA-SE, in plain PyTorch."""

from dfq_mm.core.episodes.alignment import prototype_alignment_loss, sample_alignment_loss
from dfq_mm.core.episodes.fast_weights import run_through
from dfq_mm.core.episodes.step import EpisodeSettings, episodic_losses
from dfq_mm.core.episodes.tasks import Episode, EpisodeShape, MixedTasks
from dfq_mm.core.whitening import WhiteningSettings, correlation, dwt_loss, rdwt_loss, standardize

__all__ = [
    "Episode",
    "EpisodeSettings",
    "EpisodeShape",
    "MixedTasks",
    "WhiteningSettings",
    "correlation",
    "dwt_loss",
    "episodic_losses",
    "prototype_alignment_loss",
    "rdwt_loss",
    "run_through",
    "sample_alignment_loss",
    "standardize",
]
