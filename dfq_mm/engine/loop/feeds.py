"""Getting an iteration's items to the device as tensors."""

import itertools
import math
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from dfq_mm.core import Batch, EpisodeShape
from dfq_mm.core.contract.combined import Methods
from dfq_mm.data.errors import InputError
from dfq_mm.engine.datasets.multi_site import MultiSiteDataset
from dfq_mm.engine.host.tasks import Task
from dfq_mm.engine.loop.samplers import MixedTaskSampler, SiteSampler, item_sites


def _seed(*key: int) -> int:
    return int(np.random.SeedSequence(key).generate_state(1)[0])


def reseed(*key: int) -> None:
    """Set the generators of Python, numpy and torch to a function of ``key``."""
    seed = _seed(*key)
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)


class IndexBatches:
    """The items of each iteration, without end. Starting late loads nothing that is skipped.

    Where a method asks for episodes, they take the place of the loader's own sampler.
    """

    episode: EpisodeShape | None = None

    def __init__(self, loader: DataLoader, methods: Methods, seed: int) -> None:
        self.loader = loader
        self.sampler: Any = getattr(loader.batch_sampler, "sampler", loader.sampler)
        self.batch_size: int = loader.batch_size or getattr(loader.batch_sampler, "batch_size", 1)
        self.sites = int(item_sites(loader.dataset).max(initial=0)) + 1
        tasks = methods.batches(self.sites, self.batch_size)
        if tasks is None and isinstance(self.sampler, MixedTaskSampler):
            raise InputError(
                "MixedTaskSampler needs train_cfg.type='EpisodicTrainLoop', or an episodic method "
                "in train_cfg.methods."
            )
        if tasks is not None:
            stated = any(getattr(method, "states_sizes", False) for method in methods.each)
            if stated or not isinstance(self.sampler, MixedTaskSampler):
                share = getattr(self.sampler, "held_out_share", None)
                shape = tasks.shape
                self.sampler = MixedTaskSampler(
                    loader.dataset, shape.samples_per_site, shape.meta_test_size, share, seed=seed
                )
                self.sampler.max_train_sites = tasks.max_train_sites
            if self.sampler.held_out_share is None:
                self.sampler.held_out_share = tasks.held_out_share
            self.episode = self.sampler.tasks(self.batch_size).shape

    def __len__(self) -> int:
        """The iterations in an epoch."""
        if isinstance(self.sampler, SiteSampler):
            return math.ceil(len(self.sampler) / len(self.sampler.batch(0, self.batch_size)))
        return len(self.loader)

    def __iter__(self) -> Iterator[list[int]]:
        return self.starting_at(0)

    def starting_at(self, iteration: int) -> Iterator[list[int]]:
        if isinstance(self.sampler, SiteSampler):
            return (self.sampler.batch(i, self.batch_size) for i in itertools.count(iteration))
        return itertools.islice(self._epochs(), iteration, None)

    def _epochs(self) -> Iterator[list[int]]:
        assert self.loader.batch_sampler is not None
        for epoch in itertools.count():
            if hasattr(self.sampler, "set_epoch"):
                self.sampler.set_epoch(epoch)
            yield from self.loader.batch_sampler


class _Seeded(Dataset):
    """Gives each item its own random numbers, whichever worker loads it."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __getitem__(self, request: tuple[int, tuple[int, ...]]) -> Any:
        index, key = request
        reseed(*key)
        return self.dataset[index]


def _to_device(array: np.ndarray, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(array)
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


class LoaderFeed:
    """Batches through the host's dataloader, transforms and data preprocessor."""

    def __init__(self, batches: IndexBatches, task: Task, start: int, seed: int, rank: int) -> None:
        self.task = task
        stock = batches.loader
        self._sites = item_sites(stock.dataset)
        self._indices, ahead = itertools.tee(batches.starting_at(start))
        requests = (
            [(index, (seed, rank, iteration, place + 1)) for place, index in enumerate(indices)]
            for iteration, indices in enumerate(ahead, start)
        )
        loader = DataLoader(
            _Seeded(stock.dataset),
            batch_sampler=requests,  # type: ignore[arg-type]
            collate_fn=stock.collate_fn,
            num_workers=stock.num_workers,
            pin_memory=stock.pin_memory and torch.cuda.is_available(),
            prefetch_factor=stock.prefetch_factor,
            timeout=stock.timeout,
            worker_init_fn=stock.worker_init_fn,
            multiprocessing_context=stock.multiprocessing_context,
        )
        self._loaded = iter(loader)
        self._current: list[int] = []

    def __next__(self) -> Any:
        """The next batch as hooks see it."""
        self._current = next(self._indices)
        return next(self._loaded)

    def tensors(self, data: Any) -> Batch:
        """Preprocess the batch that ``next`` has just given."""
        data = self.task.model.data_preprocessor(data, True)
        inputs, samples = data["inputs"], data["data_samples"]
        sites = _to_device(self._sites[self._current], inputs.device)
        return Batch(inputs, self.task.labels(samples), sites, samples)


class CacheFeed:
    """Batches straight from the prepared cache, with no loader and no work for each sample.

    With ``resident``, the whole set lies on the device. Otherwise each batch is read from the
    memory map, through pinned memory for a GPU. ``key`` is the seed and the rank, from which
    patches are drawn just as ``LoaderFeed`` draws them.
    """

    def __init__(
        self,
        batches: IndexBatches,
        task: Task,
        start: int,
        resident: bool | None = None,
        *,
        key: tuple[int, ...] = (),
    ) -> None:
        self.task, self._key = task, key
        self._dataset: Any = batches.loader.dataset
        self._device = next(task.model.parameters()).device
        self._indices = enumerate(batches.starting_at(start), start)
        self._sites = item_sites(self._dataset)
        self._resident: list[Tensor] = []
        if self._fits() if resident is None else resident:
            self._load_all()

    @staticmethod
    def serves(loader: DataLoader, task: Task) -> bool:
        """Whether the loader and the preprocessor would give just the same tensors."""
        dataset = loader.dataset
        if not isinstance(dataset, MultiSiteDataset) or not dataset.only_packs:
            return False
        if getattr(task.model.data_preprocessor, "batch_augments", None):
            return False
        np.random.seed(0)
        inputs = task.model.data_preprocessor(loader.collate_fn([dataset[0]]), True)["inputs"]
        image, _ = dataset.sample(0, np.random.RandomState(0))
        direct = task.normalize(torch.from_numpy(image[None]).to(inputs.device))
        return direct.shape == inputs.shape and torch.allclose(direct, inputs, atol=1e-4)

    def _fits(self) -> bool:
        if self._device.type != "cuda" or self._dataset.draws_patches:
            return False
        size = len(self._dataset) * sum(part.nbytes for part in self._dataset.sample(0))
        return size < torch.cuda.mem_get_info(self._device)[0] / 8

    def _read(self, indices: list[int], iteration: int = 0) -> list[Tensor]:
        samples, random = [], np.random.RandomState(0) if self._dataset.draws_patches else None
        for place, index in enumerate(indices, start=1):
            if random is not None:
                random.seed(_seed(*self._key, iteration, place))
            samples.append(self._dataset.sample(index, random))
        images, labels = map(np.stack, zip(*samples, strict=True))
        return [_to_device(array, self._device) for array in (images, labels, self._sites[indices])]

    def _load_all(self) -> None:
        count = len(self._dataset)
        self._resident = [part.new_empty(count, *part.shape[1:]) for part in self._read([0])]
        for start in range(0, count, 256):
            indices = list(range(start, min(start + 256, count)))
            for whole, part in zip(self._resident, self._read(indices), strict=True):
                whole[start : start + 256] = part

    def __next__(self) -> Batch:
        iteration, indices = next(self._indices)
        if self._resident:
            chosen = _to_device(np.array(indices), self._device)
            images, labels, sites = (whole.index_select(0, chosen) for whole in self._resident)
        else:
            images, labels, sites = self._read(indices, iteration)
        return Batch(self.task.normalize(images), labels.long(), sites)

    def tensors(self, data: Batch) -> Batch:
        return data
