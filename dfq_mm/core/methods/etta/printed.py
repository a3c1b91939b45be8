"""ETTA-SE as its paper prints it. The other two forms say where they differ from this one."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from dfq_mm.core.contract.method import Objective, Terms
from dfq_mm.core.contract.net import Batch, Net
from dfq_mm.core.episodes.embeddings import alignment_losses, check_classifier
from dfq_mm.core.episodes.step import EpisodeSettings, episodic_losses


class PrintedForm:
    """Adapts the whole network, then aligns the classifier's input with its weights.

    Args:
        stated: the fields of ``EpisodeSettings`` that are not left to the form's ``defaults``.
    """

    defaults: ClassVar[Mapping[str, Any]] = {"max_pixels": 4096}
    alter = 0.0
    held_out_share: Sequence[float] = (0.0, 1.0)
    owns_passes = True

    def __init__(self, stated: Mapping[str, Any]) -> None:
        self.stated, self.settings = stated, EpisodeSettings(**{**self.defaults, **stated})
        self.align: Callable[..., tuple[Tensor, Tensor]] = alignment_losses

    def attach(self, net: Net) -> dict[str, nn.Module]:
        """Return what the method is to train and save, by name."""
        if "max_pixels" not in self.stated and not net.fills_memory:
            self.settings = replace(self.settings, max_pixels=None)
        if self.settings.aligns:
            check_classifier(net.classifier)
        return {}

    def episode(self, net: Net, batch: Batch, objective: Objective) -> tuple[Terms, Terms]:
        """Eq. 2: the terms of the meta-train, and those of the meta loss after the inner step."""
        assert net.episode is not None
        meta_test = slice(net.episode.meta_train_size, None)
        added: Terms = {}
        meta_test_losses: list[Tensor] = []

        def forward(_whole: slice) -> None:
            # Alignment's pass over the whole batch can give the meta-test's task loss too.
            if self.settings.task_weight_on_meta_test > 0:
                meta_test_losses.append(net.loss_of_part(batch, meta_test))
            else:
                net.logits(batch.inputs)

        def task_loss(part: slice) -> Tensor:
            if meta_test_losses:
                return meta_test_losses.pop()
            if part.start:
                return net.task_loss(batch[part].inputs, batch[part].labels, batch[part].samples)
            terms = objective(batch[part])
            added.update({name: term.detach() for name, term in terms.items() if name != "task"})
            return torch.stack(list(terms.values())).sum()

        meta = episodic_losses(
            net.module,
            net.classifier,
            task_loss=task_loss,
            forward=forward,
            labels=net.targets(batch.labels),
            shape=net.episode,
            settings=self.settings,
            sigmoid=net.sigmoid,
            loss_scale=net.loss_scale,
            trained=objective.parameters(),
            align=self.align,
        )
        # The added terms' gradients are within the task's, and their values are listed apart.
        return {"task": meta.pop("task") - sum(added.values()), **added}, meta

    def losses(self, net: Net, batch: Batch) -> Terms:
        return {}

    def after_step(self, net: Net) -> None:
        pass
