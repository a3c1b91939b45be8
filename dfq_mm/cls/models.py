"""The classifier of ETTA-SE's histology experiments."""

from collections.abc import Sequence
from typing import Any

from mmengine.model import BaseModule
from mmpretrain.models import LinearClsHead
from mmpretrain.registry import MODELS
from torch import Tensor, nn
from torchvision.models import alexnet


@MODELS.register_module()
class AlexNetFc7(BaseModule):
    """torchvision's AlexNet up to fc7, under torchvision's keys so that its ImageNet weights load.

    mmpretrain's own AlexNet has other widths, and no published weights.
    """

    def __init__(self, dropout: float = 0.5, init_cfg: Any = None) -> None:
        super().__init__(init_cfg)
        network = alexnet(num_classes=1, dropout=dropout)
        self.features, self.avgpool = network.features, network.avgpool
        self.classifier = network.classifier[:-1]

    def forward(self, images: Tensor) -> tuple[Tensor]:
        return (self.classifier(self.avgpool(self.features(images)).flatten(1)),)


@MODELS.register_module()
class BottleneckClsHead(LinearClsHead):
    """A linear bottleneck, whose output is the embedding, and a linear classifier.

    There is no ReLU between them, so that embeddings of two classes can point opposite ways.
    """

    def __init__(
        self, num_classes: int, in_channels: int, width: int = 512, **options: Any
    ) -> None:
        super().__init__(num_classes, width, **options)
        self.bottleneck = nn.Linear(in_channels, width)

    def pre_logits(self, feats: Sequence[Tensor]) -> Tensor:
        return self.bottleneck(feats[-1])
