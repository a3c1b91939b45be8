"""How the engine handles mmpretrain's models."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from mmpretrain.models import ImageClassifier, MultiLabelClsHead
from mmpretrain.structures import DataSample, label_to_onehot
from torch import Tensor, nn

from dfq_mm.data.errors import InputError
from dfq_mm.data.labels import IGNORE
from dfq_mm.engine.host.tasks import Task, mean_over_flips, overriding


def _as_scores(labels: Tensor) -> Tensor:
    return torch.where(labels == IGNORE, torch.nan, labels.float())


class ClassificationTask(Task):
    """For ``ImageClassifier`` and its subclasses.

    Labels are class indices ``[B]``, or under a multi-label head ``[B, findings]`` of 1, 0 and
    ``IGNORE``.
    """

    name = "classification"
    model_type = ImageClassifier

    @property
    def swaps_channels(self) -> bool:
        return bool(getattr(self.model.data_preprocessor, "to_rgb", False))

    @property
    def network_pass(self) -> tuple[object, str]:
        return self.model.backbone, "forward"

    @property
    def sigmoid(self) -> bool:
        return isinstance(getattr(self.model, "head", None), MultiLabelClsHead)

    def classifier(self) -> nn.Module:
        head = getattr(self.model, "head", None)
        if isinstance(getattr(head, "fc", None), nn.Linear):
            return self.model.head.fc
        # A bare ClsHead has no weights: the backbone then ends in the classifier.
        for part in (head, getattr(self.model, "neck", None), self.model.backbone):
            linear = [m for m in (part.modules() if part else ()) if isinstance(m, nn.Linear)]
            if linear:
                return linear[-1]
        raise InputError("the model has no Linear layer. Name its classifier in train_cfg.")

    def labels(self, samples: Sequence[Any]) -> Tensor:
        if self.sigmoid and "gt_score" in samples[0]:
            scores = torch.stack([sample.gt_score for sample in samples])
            return scores.nan_to_num(IGNORE).round().long()
        if self.sigmoid:  # A stock multi-label dataset lists the classes that are present.
            count = self.model.head.num_classes
            return torch.stack([label_to_onehot(sample.gt_label, count) for sample in samples])
        labels = torch.cat([sample.gt_label for sample in samples])
        if len(labels) != len(samples):
            raise InputError("several classes for an image need a MultiLabelLinearClsHead.")
        return labels

    def labels_say_all(self, samples: Sequence[Any]) -> bool:
        return not getattr(self.model.data_preprocessor, "batch_augments", None)

    def samples(self, labels: Tensor) -> list[Any]:
        if self.sigmoid:
            return [DataSample(gt_score=scores) for scores in _as_scores(labels)]
        return [DataSample(gt_label=label) for label in labels.split(1)]

    def logits(self, inputs: Tensor) -> Tensor:
        return self.model(inputs, mode="tensor")

    def losses_on(self, logits: Tensor, labels: Tensor) -> dict[str, Any]:
        targets = _as_scores(labels) if self.sigmoid else labels
        return {"loss": self.model.head.loss_module(logits, targets, avg_factor=len(logits))}

    @contextmanager
    def averaging_flips(self, axes: Sequence[int]) -> Iterator[None]:
        extract, head = self.model.extract_feat, self.model.head.forward

        def averaged(inputs: Tensor) -> Tensor:
            return mean_over_flips(lambda x: head(extract(x)), inputs, axes, spatial=False)

        # The head's forward gets the images, so that its own predict packs the averaged logits.
        with (
            overriding(self.model, "extract_feat", lambda inputs: inputs),
            overriding(self.model.head, "forward", averaged),
        ):
            yield
