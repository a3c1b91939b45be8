"""Samplers that know each item's site. A batch is a function of the seed and the iteration."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from mmengine.dataset import ClassBalancedDataset, RepeatDataset
from mmengine.dist import get_dist_info, sync_random_seed
from mmengine.registry import DATA_SAMPLERS
from torch.utils.data import ConcatDataset, Sampler

from dfq_mm.core import MixedTasks
from dfq_mm.data.errors import InputError


def item_sites(dataset: Any) -> np.ndarray:
    """Each item's site, numbered from 0. A stock dataset is one site, also in a ConcatDataset."""
    if hasattr(dataset, "item_sites"):
        return np.unique(dataset.item_sites, return_inverse=True)[1]
    if isinstance(dataset, RepeatDataset):
        return np.tile(item_sites(dataset.dataset), dataset.times)
    if isinstance(dataset, ClassBalancedDataset):
        return item_sites(dataset.dataset)[dataset.repeat_indices]
    if isinstance(dataset, ConcatDataset):
        parts, first = [], 0
        for number, part in enumerate(dataset.datasets, start=1):
            if len(part) == 0:  # type: ignore[arg-type]
                raise InputError(
                    f"dataset {number} of the ConcatDataset is empty. Check its paths."
                )
            parts.append(item_sites(part) + first)
            first = parts[-1].max() + 1
        return np.concatenate(parts)
    return np.zeros(len(dataset), dtype=np.int64)


class SiteSampler(Sampler):
    """What the site-aware samplers share."""

    def __init__(self, dataset: Any, seed: int | None) -> None:
        if len(dataset) == 0:
            raise InputError("the training dataset is empty. Check its paths.")
        sites = item_sites(dataset)
        self.members = [np.flatnonzero(sites == site).tolist() for site in range(sites.max() + 1)]
        self.seed = sync_random_seed() if seed is None else seed
        self.rank, self.world_size = get_dist_info()
        self._length = math.ceil(len(dataset) / self.world_size)

    def __len__(self) -> int:
        return self._length

    def batch(self, iteration: int, batch_size: int) -> list[int]:
        """This rank's items at an iteration."""
        raise NotImplementedError


@DATA_SAMPLERS.register_module()
class SiteBalancedSampler(SiteSampler):
    """Takes the sites in turn, and goes through each site's items in ever new random orders.

    A small site therefore counts as much as a large one. It works with the stock loops too.

    Args:
        dataset: a multi-site dataset, or a ``ConcatDataset`` with one dataset for each site.
        shuffle: off keeps each site's own order.
        seed: the runner passes its own.
    """

    def __init__(self, dataset: Any, shuffle: bool = True, seed: int | None = None) -> None:
        super().__init__(dataset, seed)
        self.shuffle = shuffle
        self._start, self._finite = 0, False
        self._orders: dict[int, tuple[tuple[int, int], np.ndarray]] = {}

    def _item(self, position: int) -> int:
        turn, site = divmod(position, len(self.members))
        members = self.members[site]
        lap, place = divmod(turn * self.world_size + self.rank, len(members))
        if not self.shuffle:
            return members[place]
        if site not in self._orders or self._orders[site][0] != (self.seed, lap):
            order = np.random.default_rng([self.seed, site, lap]).permutation(len(members))
            self._orders[site] = (self.seed, lap), order
        return members[self._orders[site][1][place]]

    def batch(self, iteration: int, batch_size: int) -> list[int]:
        return [self._item(iteration * batch_size + place) for place in range(batch_size)]

    def seek(self, position: int) -> None:
        """Start the next pass as if ``position`` items had been drawn."""
        self._start = position

    def set_epoch(self, epoch: int) -> None:
        """For ``EpochBasedTrainLoop``, which needs a pass to end."""
        self._start, self._finite = epoch * len(self), True

    def __iter__(self) -> Iterator[int]:
        items = map(self._item, itertools.count(self._start))
        return itertools.islice(items, len(self) if self._finite else None)


@DATA_SAMPLERS.register_module()
class MixedTaskSampler(SiteSampler):
    """Draws the episodes of ETTA-SE (Eq. 3) for an episodic method. Each rank has its own.

    Args:
        dataset: a multi-site dataset, or a ``ConcatDataset`` with one dataset for each site.
        samples_per_site: meta-train samples from each site that is not held out. By default the
            dataloader's ``batch_size`` is shared evenly between those sites and the meta-test.
        meta_test_size: by default the same as ``samples_per_site``.
        held_out_share: the held-out site's share of the meta-test: a number, or the bounds of a
            uniform distribution. 1 is plain task sampling. By default the method's.
        shuffle: only there because stock sampler configs have it; episodes are always random.
        seed: the runner passes its own.
    """

    def __init__(
        self,
        dataset: Any,
        samples_per_site: int | None = None,
        meta_test_size: int | None = None,
        held_out_share: float | Sequence[float] | None = None,
        shuffle: bool = True,
        seed: int | None = None,
    ) -> None:
        super().__init__(dataset, seed)
        self.samples_per_site = samples_per_site
        self.meta_test_size = meta_test_size
        self.held_out_share = held_out_share
        self.max_train_sites: int | None = None
        self.tasks(1)

    def tasks(self, batch_size: int) -> MixedTasks:
        """How episodes are composed at the dataloader's batch size."""
        per_site = self.samples_per_site
        if per_site is None:
            per_site = max(batch_size // max(len(self.members), 2), 1)
        meta_test = per_site if self.meta_test_size is None else self.meta_test_size
        share = (0.0, 1.0) if self.held_out_share is None else self.held_out_share
        try:
            return MixedTasks(len(self.members), per_site, meta_test, share, self.max_train_sites)
        except ValueError as error:
            raise InputError(f"MixedTaskSampler: {error}") from None

    def batch(self, iteration: int, batch_size: int) -> list[int]:
        number = iteration * self.world_size + self.rank
        return self.tasks(batch_size).draw(self.members, self.seed, number)

    def __iter__(self) -> Iterator[int]:
        raise InputError("MixedTaskSampler needs train_cfg = dict(type='EpisodicTrainLoop', ...).")


@DATA_SAMPLERS.register_module()
class WholeCaseSampler(Sampler):
    """For scoring: gives each rank whole cases in order, so that none waits for another's tiles.

    Args:
        dataset: a multi-site dataset.
        seed: the runner passes one.
    """

    def __init__(self, dataset: Any, seed: int | None = None) -> None:
        rank, world_size = get_dist_info()
        cases = [(item["site"], item["case"]) for item in dataset.data_list]
        cases_of_rank = set(list(dict.fromkeys(cases))[rank::world_size])
        self._items = [index for index, case in enumerate(cases) if case in cases_of_rank]

    def __len__(self) -> int:
        return len(self._items)

    def __iter__(self) -> Iterator[int]:
        return iter(self._items)
