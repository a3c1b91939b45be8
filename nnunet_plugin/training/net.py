"""An nnU-Net network and its trainer, as methods see them."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from nnunetv2.training.loss.deep_supervision import DeepSupervisionWrapper
from torch import Tensor, nn
from torch.nn import functional as F

from dfq_mm.core import Batch, Net
from dfq_mm.core.augment import Stack
from dfq_mm.data.errors import InputError
from dfq_mm.data.names import fold
from dfq_mm.data.storage.formats import PICTURE_SUFFIXES

_COLOURS = ({"r", "g", "b"}, {"red", "green", "blue"})


def _out_of_bf16(logits: Tensor) -> Tensor:
    """A CPU's autocast leaves softmax and sums in bf16, which is too coarse for a Dice."""
    return logits.float() if logits.dtype == torch.bfloat16 else logits


class TrainerNet(Net):
    """The ``Net`` of an initialised ``nnUNetTrainerDG``."""

    task = "segmentation"
    # nnU-Net's loss is cross-entropy minus Dice.
    least_loss = -1.0
    fills_memory = True

    def __init__(self, trainer: Any, sites: list[str]) -> None:
        self._trainer, self._site_names = trainer, sites
        self._compiled = trainer.network.module if trainer.is_ddp else trainer.network
        network: Any = getattr(self._compiled, "_orig_mod", self._compiled)
        super().__init__(network)
        if trainer.methods:
            if not (hasattr(network, "encoder") and hasattr(network.decoder, "seg_layers")):
                raise InputError(
                    f"{type(trainer).__name__} needs a U-Net's encoder and decoder, which "
                    f"{type(network).__name__} lacks. Use nnU-Net's default or ResEnc planners."
                )
            self.encoder = network.encoder
        self.sigmoid = trainer.label_manager.has_regions
        self.sites, self.iterations = max(len(sites), 1), trainer.schedule.iterations
        self.episode = trainer.tasks and trainer.tasks.shape
        patch = trainer.configuration_manager.patch_size
        self.example = torch.zeros(1, trainer.num_input_channels, *patch, device=trainer.device)

    @property
    def classifier(self) -> nn.Module:
        return self.module.get_submodule("decoder.seg_layers")[-1]  # type: ignore[index]

    @property
    def sequences(self) -> int:
        # A cascade's further channels hold the previous stage's mask.
        return len(self._trainer.configuration_manager.normalization_schemes)

    @property
    def is_colour(self) -> bool:
        description = self._trainer.dataset_json
        names = {fold(str(name)) for name in description.get("channel_names", {}).values()}
        pictures = description["file_ending"].lower() in PICTURE_SUFFIXES
        # One name for all three, such as rgb_to_0_1, chooses their normalisation.
        return self.sequences == 3 and (names in _COLOURS or (pictures and len(names) == 1))

    @property
    def shows_organs(self) -> bool:
        return self._trainer.anatomy().organs

    def logits(self, inputs: Tensor) -> Tensor:
        output = self.module(inputs)
        return output if isinstance(output, Tensor) else output[0]

    def task_loss(self, inputs: Tensor, labels: Tensor, samples: list[Any] | None = None) -> Tensor:
        return self._loss(self._compiled(inputs), labels)

    def loss_of_part(self, batch: Batch, part: slice) -> Tensor:
        output = self._compiled(batch.inputs)
        scales = output[part] if isinstance(output, Tensor) else [scale[part] for scale in output]
        return self._loss(scales, batch.labels[part])

    def loss_on(self, logits: Tensor, labels: Tensor) -> Tensor:
        loss = self._trainer.loss
        of_one_scale = loss.loss if isinstance(loss, DeepSupervisionWrapper) else loss
        return of_one_scale(_out_of_bf16(logits), labels if self.sigmoid else labels.unsqueeze(1))

    def _loss(self, output: Tensor | list[Tensor], labels: Tensor) -> Tensor:
        if isinstance(output, Tensor):
            return self.loss_on(output, labels)
        target = labels if self.sigmoid else labels.unsqueeze(1)
        # Deep supervision's targets, as nnU-Net's loader makes them, so that labels may change.
        coarser = [
            F.interpolate(target.float(), scale.shape[2:], mode="nearest-exact").to(target.dtype)
            for scale in output[1:]
        ]
        return self._trainer.loss([*map(_out_of_bf16, output)], [target, *coarser])

    def targets(self, labels: Tensor) -> Tensor:
        # Among classes, nnU-Net's ignore label already lies above all others.
        if not self.sigmoid:
            return labels
        if self._trainer.label_manager.ignore_label is None:
            return labels.to(torch.int8)
        return labels[:, :-1].to(torch.int8).masked_fill(labels[:, -1:].bool(), -1)

    def augmented(self, batch: Batch, stack: Stack) -> Batch:
        """Changes appearance alone, within each patch's range."""
        if not stack:
            return batch
        if stack.moves_pixels:
            raise InputError("under nnU-Net, only its own augmentations may move pixels.")
        channels = self.sequences
        images, axes = batch.inputs[:, :channels], tuple(range(2, batch.inputs.dim()))
        bounds = images.amin(axes, keepdim=True), images.amax(axes, keepdim=True)
        # Nested regions are told apart by how many hold a pixel.
        masks = batch.labels.sum(1) if self.sigmoid else batch.labels
        changed, _ = stack.within(*bounds, images, masks, batch.sites)
        return replace(batch, inputs=torch.cat([changed, batch.inputs[:, channels:]], 1))

    def batch(self, loaded: dict) -> Batch:
        """What nnU-Net's loader gave, on the device."""
        target = loaded["target"] if isinstance(loaded["target"], Tensor) else loaded["target"][0]
        names = [self._trainer.sites.get(case) for case in loaded["keys"]]
        sites = [self._site_names.index(name) if name in self._site_names else 0 for name in names]
        tensors = loaded["data"], target if self.sigmoid else target[:, 0], torch.tensor(sites)
        inputs, labels, numbers = (t.to(self._trainer.device, non_blocking=True) for t in tensors)
        return Batch(inputs, labels, numbers)

    def batches(self, part: str) -> Iterator[Batch]:
        while part == "train":
            yield self.batch(next(self._trainer.dataloader_train))
        for _ in range(self._trainer.num_val_iterations_per_epoch):
            yield self.batch(next(self._trainer.dataloader_val))
