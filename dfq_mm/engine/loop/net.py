"""An mmsegmentation or mmpretrain model and its run, as methods see them."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from dfq_mm.core import Batch, Net
from dfq_mm.core.augment import Stack
from dfq_mm.core.contract.stages import named_module
from dfq_mm.data.preprocessing import Preprocessing
from dfq_mm.engine.host.tasks import Task

_ITEMS_LOOKED_AT = 8


class ModelNet(Net):
    """The ``Net`` of a ``SiteTrainLoop``.

    Attributes:
        logged: the model's own terms and accuracy in the step's first pass.
    """

    def __init__(self, loop: Any, classifier: str | None) -> None:
        self.host: Task = loop.task
        super().__init__(self.host.model)
        self._loop, self._classifier = loop, classifier
        self.task, self.sigmoid = self.host.name, self.host.sigmoid
        self.encoder = self.host.model.backbone
        self.sites, self.episode = loop.batches.sites, loop.batches.episode
        self.iteration, self.iterations = loop.iter, loop.max_iters
        self.logged: dict[str, Tensor] = {}
        wrapper = loop.runner.model
        # A whole step goes through DDP as one forward pass; other wrappers see each pass.
        self._model = self.module if isinstance(wrapper, DistributedDataParallel) else wrapper
        loader = loop.batches.loader
        self._example = self._preprocessed(loader.collate_fn([loader.dataset[0]]))
        self.example = self._example.inputs

    def _preprocessed(self, data: Any) -> Batch:
        data = self.host.model.data_preprocessor(data, False)
        labels = self.host.labels(data["data_samples"])
        return Batch(data["inputs"], labels, labels.new_zeros(len(labels)), data["data_samples"])

    @cached_property
    def classifier(self) -> nn.Module:
        name = self._classifier
        return named_module(self.module, name) if name else self.host.classifier()

    @cached_property
    def _preprocessing(self) -> Preprocessing | None:
        """That of our own datasets, also within a wrapper. A stock dataset has none."""
        dataset = self._loop.batches.loader.dataset
        while inner := getattr(dataset, "datasets", None) or getattr(dataset, "dataset", None):
            dataset = inner[0] if isinstance(inner, list) else inner
        return getattr(dataset, "preprocessing", None)

    @cached_property
    def _is_grey(self) -> bool:
        """Whether most of a few items have one image in all their channels."""
        loader = self._loop.batches.loader
        places = range(0, len(loader.dataset), len(loader.dataset) // _ITEMS_LOOKED_AT + 1)
        items = (self._preprocessed(loader.collate_fn([loader.dataset[i]])) for i in places)
        images = (self.host.denormalize(item.inputs) for item in items)
        return 2 * sum(bool((image - image[:, :1]).abs().max() < 0.01) for image in images) > len(
            places
        )

    @property
    def is_colour(self) -> bool:
        stated = self._preprocessing
        stacked = stated is not None and (stated.slices > 1 or bool(stated.others))
        return super().is_colour and not stacked and not self._is_grey

    @property
    def sequences(self) -> int:
        if self._preprocessing:
            return 1 + len(self._preprocessing.others)
        return 1 if self._is_grey else super().sequences

    def logits(self, inputs: Tensor) -> Tensor:
        # A few heads read the samples' sizes even here.
        return self._model(inputs, self.host.samples(self._example.labels) * len(inputs), "tensor")

    def task_loss(self, inputs: Tensor, labels: Tensor, samples: list[Any] | None = None) -> Tensor:
        losses = self._model(inputs, samples or self.host.samples(labels), mode="loss")
        parts = self.host.total_loss(losses)
        self.logged = self.logged or {name: value.detach() for name, value in parts.items()}
        return parts["loss"]

    def loss_on(self, logits: Tensor, labels: Tensor) -> Tensor:
        return self.host.total_loss(self.host.losses_on(logits, labels))["loss"]

    def targets(self, labels: Tensor) -> Tensor:
        return self.host.targets(labels)

    def augmented(self, batch: Batch, stack: Stack) -> Batch:
        if not stack:
            return batch
        masks = batch.labels if self.task == "segmentation" else None
        images = self.host.denormalize(batch.inputs)
        low, high = (bound.view(-1, 1, 1, 1) for bound in images.flatten(1).aminmax(dim=1))
        # A stock pipeline may give Hounsfield units, z-scores or 0..1 where 0..255 is usual.
        usual = (low > -0.01) & (high < 1.01) & (high > 1.5 / 255)
        bounds = torch.where(usual, 0, low), torch.where(usual, 1, high)
        images, masks = stack.within(*bounds, images, masks, batch.sites)
        batch = replace(batch, inputs=self.host.normalize(images))
        moved = masks is not None and stack.moves_pixels
        return replace(batch, labels=masks, samples=None) if moved else batch  # type: ignore[arg-type]

    def batches(self, part: str) -> Iterator[Batch]:
        if part == "train":
            feed = self._loop.new_feed(0)
            while True:
                yield feed.tensors(next(feed))
        elif self.validates:
            loaded = self._loop.runner.val_dataloader
            yield from map(self._on_input_grid, map(self._preprocessed, loaded))

    @property
    def validates(self) -> bool:
        runner = self._loop.runner
        # Under selection="oracle" that loader holds the target site.
        return (
            bool(runner.val_loop) and getattr(runner.val_dataloader.dataset, "part", "") != "test"
        )

    def _on_input_grid(self, batch: Batch) -> Batch:
        """A stock validation pipeline resizes the image, but not its mask."""
        if self.task != "segmentation" or batch.labels.shape[1:] == batch.inputs.shape[2:]:
            return batch
        labels = torch.nn.functional.interpolate(
            batch.labels[:, None].float(), batch.inputs.shape[2:], mode="nearest-exact"
        )
        return replace(batch, labels=labels[:, 0].long(), samples=None)
