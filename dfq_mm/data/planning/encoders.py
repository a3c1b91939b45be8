"""What a plan knows of a pretrained encoder."""

import math
from dataclasses import dataclass
from statistics import mean


@dataclass(frozen=True)
class Encoder:
    """As ``describe_encoder`` measures it. A stage is a resolution, or a block of a plain ViT.

    Attributes:
        name: a model of timm or of the Hugging Face hub, or a folder.
        patch: the side of a plain ViT's patches. None for any other encoder.
        widths, strides: of each stage.
        pooled_width: of the vector that a classifier gets.
        mean, std: of the RGB inputs that it was trained on, in 0..255.
        multiply_adds: of a forward pass, for each pixel of an input of about 224².
        batch_norm: whether it has any. Those without bear only a small learning rate.
        fixed_size: the side to which it resizes every input, if it takes no other.
    """

    name: str
    patch: int | None
    widths: tuple[int, ...]
    strides: tuple[int, ...]
    pooled_width: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    multiply_adds: int
    batch_norm: bool
    fixed_size: int | None = None

    @property
    def is_vit(self) -> bool:
        return self.patch is not None

    @property
    def depth(self) -> int:
        return len(self.widths)

    @staticmethod
    def thirds(depth: int) -> list[int]:
        """The blocks, counted from 0, at a third of a ViT's depth, two thirds, and its end."""
        return sorted({math.ceil(depth * third / 3) - 1 for third in (1, 2, 3)})

    def statistics(self, channels: int) -> tuple[list[float], list[float]]:
        """The mean and std of each input channel. Each three get those of red, green and blue."""
        if channels % 3 == 0:
            return list(self.mean) * (channels // 3), list(self.std) * (channels // 3)
        return [round(mean(self.mean), 3)] * channels, [round(mean(self.std), 3)] * channels


RESNET18 = Encoder(
    name="resnet18.a1_in1k",
    patch=None,
    widths=(64, 64, 128, 256, 512),
    strides=(2, 4, 8, 16, 32),
    pooled_width=512,
    mean=(123.675, 116.28, 103.53),
    std=(58.395, 57.12, 57.375),
    multiply_adds=36_144,
    batch_norm=True,
)
DINOV2 = Encoder(
    name="vit_small_patch14_dinov2.lvd142m",
    patch=14,
    widths=(384,) * 12,
    strides=(14,) * 12,
    pooled_width=768,
    mean=RESNET18.mean,
    std=RESNET18.std,
    multiply_adds=110_040,
    batch_norm=False,
)
