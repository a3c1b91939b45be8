"""Running on several ranks: which is the first, and scoring with one network, by whole cases."""

import os
from typing import Any

from mmengine.dataset import DefaultSampler
from mmengine.dist import broadcast, get_rank, is_distributed
from mmengine.hooks import Hook
from torch.nn.parallel import DistributedDataParallel

from dfq_mm.engine.datasets.multi_site import MultiSiteDataset
from dfq_mm.engine.loop.samplers import WholeCaseSampler
from dfq_mm.engine.predicting.metric import BaseCaseMetric

_RANK_VARIABLES = {"pytorch": "RANK", "slurm": "SLURM_PROCID", "mpi": "OMPI_COMM_WORLD_RANK"}


def is_first_rank(launcher: str | None) -> bool:
    """Also before the processes have met, when only the launcher knows."""
    variable = _RANK_VARIABLES.get(str(launcher), "")
    return (get_rank() if is_distributed() else int(os.environ.get(variable, 0))) == 0


class SameBuffersHook(Hook):
    """Validates with rank 0's BatchNorm statistics, which are those that a checkpoint gets."""

    # After any hook that swaps in averaged weights.
    priority = "LOWEST"

    def before_val_epoch(self, runner: Any) -> None:
        for buffer in runner.model.buffers():
            broadcast(buffer)


def shard_by_case(loop: Any) -> Any:
    """Deal a scoring loop's items out by case, so that ranks exchange scores and not slices.

    Stock metrics and sharded models need as many items on each rank, so with those the loop stays
    as it is. So it does where a rank would get no case.
    """
    loader, runner = loop.dataloader, loop.runner
    if (
        isinstance(runner.model, DistributedDataParallel)
        and isinstance(loader.dataset, MultiSiteDataset)
        and type(loader.sampler) is DefaultSampler
        and all(isinstance(metric, BaseCaseMetric) for metric in loop.evaluator.metrics)
        and len(loader.dataset.cases) >= runner.world_size
    ):
        loader.batch_sampler.sampler = WholeCaseSampler(loader.dataset)
    return loop
