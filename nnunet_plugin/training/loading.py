"""Batches that are episodes, cut and augmented by nnU-Net's own loader."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from batchgenerators.dataloading.single_threaded_augmenter import SingleThreadedAugmenter
from nnunetv2.training.dataloading.data_loader import nnUNetDataLoader

from dfq_mm.core import MixedTasks


class EpisodeLoader(nnUNetDataLoader):
    """A stock loader in all but the choice of cases, which follows mixed task sampling."""

    def __init__(
        self, stock: nnUNetDataLoader, sites: Mapping[str, str], tasks: MixedTasks
    ) -> None:
        # Taking over a finished loader keeps whatever the plans and other trainers put into it.
        self.__dict__.update(vars(stock))
        self.batch_size = tasks.shape.size
        self.tasks = tasks
        self.members = [
            [case for case in self.indices if sites.get(case, "") == site]
            for site in sorted({sites.get(case, "") for case in self.indices})
        ]
        self._stock_rule = getattr(self, stock.get_do_oversample.__name__)
        self._places = np.arange(self.batch_size)
        self.get_do_oversample = self._oversample_anywhere

    def get_indices(self) -> list[str]:
        self._places = np.random.permutation(self.batch_size)
        # numpy's global generator is the one that nnU-Net seeds anew in each worker.
        return self.tasks.draw(self.members, int(np.random.randint(2**31 - 1)), 0)

    def _oversample_anywhere(self, index: int) -> bool:
        # nnU-Net centres a batch's last patches on foreground. Those are the meta-test here, and
        # the segmentation loss would never get one.
        return self._stock_rule(self._places[index])


def make_episodic(augmenter: Any, sites: Mapping[str, str], tasks: MixedTasks) -> None:
    """Have nnU-Net's training augmenter deliver episodes from now on."""
    if isinstance(augmenter, SingleThreadedAugmenter):
        augmenter.data_loader = EpisodeLoader(augmenter.data_loader, sites, tasks)
    else:
        augmenter.generator = EpisodeLoader(augmenter.generator, sites, tasks)
        augmenter.restart()
