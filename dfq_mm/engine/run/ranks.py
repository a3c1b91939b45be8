"""Scoring on several ranks: one network for all, and whole cases for each."""

from typing import Any

from mmengine.dataset import DefaultSampler
from mmengine.dist import broadcast
from mmengine.hooks import Hook
from torch.nn.parallel import DistributedDataParallel

from dfq_mm.engine.datasets.multi_site import MultiSiteDataset
from dfq_mm.engine.loop.samplers import WholeCaseSampler
from dfq_mm.engine.predicting.metric import BaseCaseMetric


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
