"""Feature maps at several resolutions, for an encoder that lacks the fine ones."""

from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor, nn
from torch.nn import functional as F


def _layer(inputs: int, outputs: int, stride: int) -> list[nn.Module]:
    # One group a channel is instance norm, and faster than torch's own on a CPU.
    convolution = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
    return [convolution, nn.GroupNorm(outputs, outputs), nn.ReLU(inplace=True)]


class Pyramid(nn.Module):
    """A convolutional stem on the image gives the shallow maps, and the encoder the deep ones.

    Args:
        in_channels: of the image.
        widths: of the encoder's maps.
        stem_channels: of the shallow maps, at strides 2, 4 and so on.
        stem_layers: convolutions at each of those strides.
        channels: what the encoder's maps are normed and projected to: one width, or one for each.
        scales: by how much each of them is then enlarged. By default they keep their size.
    """

    def __init__(
        self,
        in_channels: int,
        widths: Sequence[int],
        stem_channels: Sequence[int] = (16, 32),
        stem_layers: int = 1,
        channels: int | Sequence[int] = 96,
        scales: Sequence[float] | None = None,
    ) -> None:
        super().__init__()
        channels = [channels] * len(widths) if isinstance(channels, int) else channels
        self.scales = list(scales or [1] * len(widths))
        if not len(channels) == len(self.scales) == len(widths):
            raise ValueError(f"the pyramid needs {len(widths)} channels and scales: one a stage")
        self.out_channels = [*stem_channels, *channels]
        self.stem = nn.ModuleList()
        for finer, width in pairwise([in_channels, *stem_channels]):
            further = (part for _ in range(stem_layers - 1) for part in _layer(width, width, 1))
            self.stem.append(nn.Sequential(*_layer(finer, width, 2), *further))
        self.projections = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(width), nn.Linear(width, narrow))
            for width, narrow in zip(widths, channels, strict=True)
        )

    def forward(self, images: Tensor, maps: Sequence[Tensor]) -> list[Tensor]:
        levels = [images]
        for level in self.stem:
            levels.append(level(levels[-1]))
        for project, scale, features in zip(self.projections, self.scales, maps, strict=True):
            deep = project(features.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
            if scale != 1:
                size = [max(round(side * scale), 1) for side in deep.shape[2:]]
                deep = F.interpolate(deep, size, mode="bilinear")
            levels.append(deep)
        return levels[1:]
