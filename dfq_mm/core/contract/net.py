"""A host's network, as a method sees it."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from dfq_mm.core.augment import Stack
from dfq_mm.core.contract.hooks import Hooked, Tap
from dfq_mm.core.contract.stages import find_stages
from dfq_mm.core.episodes.tasks import EpisodeShape
from dfq_mm.core.ranks import average_over_ranks


@dataclass(frozen=True)
class Batch:
    """A batch on the device. ``batch[2:5]`` is a part of it.

    Attributes:
        inputs: the images as the network takes them, ``[B, C, *spatial]``.
        labels: as the host's loss takes them; ``Net.targets`` gives them one form for all hosts.
        sites: each sample's source site, numbered from 0.
        samples: the host's own record of each sample, if any. Drop it when you change the labels.
    """

    inputs: Tensor
    labels: Tensor
    sites: Tensor
    samples: list[Any] | None = None

    def __getitem__(self, part: slice) -> "Batch":
        samples = self.samples and self.samples[part]
        return Batch(self.inputs[part], self.labels[part], self.sites[part], samples)

    def reordered(self, order: Tensor) -> "Batch":
        """The samples at the places ``order``."""
        return Batch(self.inputs[order], self.labels[order], self.sites[order])


class Net(Hooked, ABC):
    """The adapter to a host's network and run. mmengine and nnU-Net each have one subclass.

    Attributes:
        encoder: the part whose output is the feature maps.
        task: ``"segmentation"`` or ``"classification"``.
        sigmoid: whether each output of the classifier is a sigmoid of its own.
        example: one input, for finding shapes.
        sites: the number of source sites.
        episode: the order of each batch, if a method asked for episodes.
        iteration, iterations: the steps done, and those of the whole run.
        loss_scale: during a step under fp16, the gradient scaler's factor.
        least_loss: the task loss of a perfect prediction.
        latest_loss: in ``Method.losses``, that pass's task loss above ``least_loss``, detached.
        fills_memory: whether the batch was sized to fill the device.
    """

    encoder: nn.Module
    task: str
    sigmoid: bool
    example: Tensor
    sites: int
    iterations: int
    episode: EpisodeShape | None = None
    iteration = 0
    loss_scale: Tensor | None = None
    least_loss = 0.0
    latest_loss: Tensor
    fills_memory = False

    @property
    @abstractmethod
    def classifier(self) -> nn.Module:
        """The last layer. Its input is the embedding."""

    @abstractmethod
    def logits(self, inputs: Tensor) -> Tensor:
        """The network's finest output."""

    @abstractmethod
    def task_loss(self, inputs: Tensor, labels: Tensor, samples: list[Any] | None = None) -> Tensor:
        """Run the network, and return the host's own loss."""

    @abstractmethod
    def loss_on(self, logits: Tensor, labels: Tensor) -> Tensor:
        """The host's own loss on outputs such as the classifier gives, with no pass."""

    def loss_of_part(self, batch: Batch, part: slice) -> Tensor:
        """The task loss of a part, ending in a pass over the whole. A host may do both in one."""
        loss = self.task_loss(batch[part].inputs, batch[part].labels, batch[part].samples)
        self.logits(batch.inputs)
        return loss

    @abstractmethod
    def targets(self, labels: Tensor) -> Tensor:
        """Class indices ``[B, *spatial]`` or, with ``sigmoid``, 0 and 1 as ``[B, K, *spatial]``.

        Any other value is to be ignored.
        """

    @abstractmethod
    def augmented(self, batch: Batch, stack: Stack) -> Batch:
        """The batch after augmentations, which get its images in 0..1."""

    @abstractmethod
    def batches(self, part: str) -> Iterator[Batch]:
        """Batches of the source sites: ``"train"`` without end, or one round of ``"val"``."""

    @property
    def is_colour(self) -> bool:
        """Whether the images' channels are red, green and blue."""
        return self.example.shape[1] == 3

    @property
    def sequences(self) -> int:
        """Unless they are colours, the channels are this many images, such as T2 and ADC.

        Each may take several channels in a row, for neighbouring slices.
        """
        return self.example.shape[1]

    @property
    def shows_organs(self) -> bool:
        """Whether the labels are organs in volumes, known by shape and place at any contrast."""
        return False

    @property
    def validates(self) -> bool:
        """Whether the source sites have validation cases."""
        return True

    @cached_property
    def stages(self) -> Sequence[nn.Module]:
        """The encoder's last module at each resolution, shallowest first.

        An encoder with one resolution may name them itself, as its ``stage_ends``.
        """
        return getattr(self.encoder, "stage_ends", None) or find_stages(self.encoder, self.rehearse)

    def rehearse(self) -> Tensor:
        """The logits of ``example``, from a pass that changes no weight or statistic."""
        with self.evaluating():
            return self.logits(self.example)

    def rehearsed(self, tap: Tap) -> Tap:
        """What ``tap`` holds after a pass of ``example``, for sizing a head."""
        with self.stepping():
            self.rehearse()
            return copy(tap)

    def validation_loss(self) -> float:
        """The task loss on source validation above ``least_loss``."""
        with self.evaluating():
            losses = [self.task_loss(b.inputs, b.labels, b.samples) for b in self.batches("val")]
        return average_over_ranks(torch.stack(losses).mean()).item() - self.least_loss

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """A context in which the network is in evaluation mode and records no gradients."""
        modes = {module: module.training for module in self.module.modules()}
        self.module.eval()
        try:
            with torch.no_grad():
                yield
        finally:
            for module, training in modes.items():
                module.training = training
