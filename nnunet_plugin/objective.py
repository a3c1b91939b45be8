"""One step's loss terms for an nnU-Net network. The mathematics is in ``dfq_mm.core``."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from dfq_mm.core import EpisodeSettings, EpisodeShape, WhiteningSettings, episodic_losses

#: nnU-Net's outputs and targets: a list, finest first, under deep supervision.
Scales = Tensor | Sequence[Tensor]
Loss = Callable[[Scales, Scales], Tensor]


class EncoderWhitening:
    """A hook that computes the whitening term from the encoder's stages, while it is recording."""

    def __init__(self, encoder: nn.Module, settings: WhiteningSettings) -> None:
        self.settings = settings
        self.terms: list[Tensor] | None = None
        # The hook stays in place, because torch.compile does not notice one that comes and goes.
        encoder.register_forward_hook(self._hook)

    @contextmanager
    def recording(self) -> Iterator[list[Tensor]]:
        self.terms = []
        try:
            yield self.terms
        finally:
            self.terms = None

    def _hook(self, _encoder: nn.Module, _inputs: Any, stages: Sequence[Tensor]) -> None:
        if self.terms is None:
            return
        # The loss keeps fp32 copies of the largest feature maps. Recomputing them in the backward
        # pass, half a batch at a time and after the decoder's have been freed, keeps to the plan.
        halves = zip(*(stage.chunk(2) for stage in stages), strict=True)
        losses = [
            checkpoint(self._loss, *half, use_reentrant=False) * len(half[0]) for half in halves
        ]
        self.terms.append(torch.stack(losses).sum() / len(stages[0]))

    def _loss(self, *stages: Tensor) -> Tensor:
        return self.settings.loss(stages)


def supervised_terms(
    network: nn.Module, loss: Loss, whitening: EncoderWhitening | None, data: Tensor, target: Scales
) -> dict[str, Tensor]:
    """nnU-Net's own loss as ``segmentation`` and, where there is one, the ``whitening`` term."""
    if whitening is None:
        return {"segmentation": loss(network(data), target)}
    with whitening.recording() as recorded:
        output = network(data)
    return {"segmentation": loss(output, target), "whitening": recorded[0]}


@dataclass(frozen=True)
class EpisodicObjective:
    """ETTA-SE on a bare network, whose last segmentation layer holds the prototypes."""

    network: Any
    loss: Loss
    whitening: EncoderWhitening | None
    shape: EpisodeShape
    settings: EpisodeSettings
    regions: bool
    ignore_label: int | None

    def __call__(
        self, data: Tensor, target: Scales, loss_scale: Tensor | None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """The objective, and the terms that add up to it."""
        terms: dict[str, Tensor] = {}
        adapted: list[Scales] = []

        def forward(part: slice) -> None:
            output = self.network(data[part])
            if self.settings.task_weight_on_meta_test > 0:
                adapted.append(output)

        def task_loss(part: slice) -> Tensor:
            wanted = _samples(target, part)
            if part.start == 0:
                found = supervised_terms(
                    self.network, self.loss, self.whitening, data[part], wanted
                )
                terms.update({name: term.detach() for name, term in found.items()})
                return torch.stack(list(found.values())).sum()
            # Alignment has already passed the meta-test through the fast weights, and a second
            # graph of it would not fit the plan.
            output = _samples(adapted[0], part) if adapted else self.network(data[part])
            return self.loss(output, wanted)

        weighted = episodic_losses(
            self.network,
            self.network.decoder.seg_layers[-1],
            task_loss=task_loss,
            forward=forward,
            labels=self._labels(target if isinstance(target, Tensor) else target[0]),
            shape=self.shape,
            settings=self.settings,
            sigmoid=self.regions,
            loss_scale=loss_scale,
        )
        total = torch.stack(list(weighted.values())).sum()
        terms.update({name: term.detach() for name, term in weighted.items() if name != "task"})
        return total, terms

    def _labels(self, target: Tensor) -> Tensor:
        if not self.regions:
            # nnU-Net's ignore label lies above every class, so alignment already passes over it.
            return target[:, 0]
        if self.ignore_label is None:
            return target.to(torch.int8)
        return target[:, :-1].to(torch.int8).masked_fill(target[:, -1:].bool(), -1)


def _samples(scales: Scales, part: slice) -> Scales:
    return scales[part] if isinstance(scales, Tensor) else [scale[part] for scale in scales]
