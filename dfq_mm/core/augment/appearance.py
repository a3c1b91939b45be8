"""Augmentations that change intensities and leave the masks alone."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from dfq_mm.core.augment.base import Augmentation, Augmented, convolve, smooth_field, uniform

# Each stain's optical density in red, green and blue (Ruifrok and Johnston 2001).
_STAINS = [[0.65, 0.70, 0.29], [0.07, 0.99, 0.11], [0.27, 0.57, 0.78]]
_TO_STAINS = torch.linalg.inv(torch.tensor(_STAINS, dtype=torch.float64)).tolist()


def _per_sample(images: Tensor) -> tuple[int, ...]:
    return tuple(range(1, images.dim()))


@dataclass(frozen=True)
class Intensity(Augmentation):
    """Gamma, colour, contrast and brightness, each with ``prob``.

    Attributes:
        gamma, contrast: change by a factor between the value's inverse and the value.
        colour: likewise, for each channel's gain and for saturation. Use 1 when the channels
            are neighbouring slices.
        brightness: the largest offset.
    """

    gamma: float = 2.0
    contrast: float = 1.6
    colour: float = 1.4
    brightness: float = 0.1

    def __call__(
        self, images: Tensor, masks: Tensor | None = None, sites: Tensor | None = None
    ) -> Augmented:
        def factor(limit: float, channels: int = 1) -> Tensor:
            return self.amount(images, math.log(limit), channels).exp()

        images = images.clamp(0, 1) ** factor(self.gamma)
        if self.colour != 1 and images.shape[1] > 1:
            images = images * factor(self.colour, images.shape[1])
            images = torch.lerp(images.mean(1, keepdim=True), images, factor(self.colour))
        mean = images.mean(tuple(range(2, images.dim())), keepdim=True)
        images = torch.lerp(mean, images, factor(self.contrast))
        return (images + self.amount(images, self.brightness)).clamp(0, 1), masks


@dataclass(frozen=True)
class Sharpness(Augmentation):
    """Moves towards an in-plane Gaussian blur of ``sigma`` pixels, or as far away from it."""

    sigma: float = 1.5

    def change(self, images: Tensor, sites: Tensor | None) -> Tensor:
        radius = math.ceil(2 * self.sigma)
        steps = torch.arange(-radius, radius + 1, device=images.device, dtype=images.dtype)
        planes = images.flatten(0, -3)[None]
        count = planes.shape[1]
        kernel = (-0.5 * (steps / self.sigma) ** 2).softmax(0).expand(count, 1, 1, -1)
        blurred = convolve(convolve(planes, kernel, count), kernel.mT, count).view(images.shape)
        return torch.lerp(images, blurred, uniform(images, -1, 1)).clamp(0, 1)


@dataclass(frozen=True)
class Noise(Augmentation):
    """Gaussian noise, with a standard deviation of up to ``sigma``."""

    sigma: float = 0.05

    def change(self, images: Tensor, sites: Tensor | None) -> Tensor:
        noise = torch.randn(images.shape, device=images.device, dtype=images.dtype)
        return (images + noise * uniform(images, 0, self.sigma)).clamp(0, 1)


@dataclass(frozen=True)
class BiasField(Augmentation):
    """An MRI coil's smooth gain, between exp(±``strength``), the same for all channels."""

    strength: float = 0.5
    knots: int = 4

    def change(self, images: Tensor, sites: Tensor | None) -> Tensor:
        return (images * (self.strength * smooth_field(images, 1, self.knots)).exp()).clamp(0, 1)


@dataclass(frozen=True)
class LabelContrast(Augmentation):
    """Gives each class of the mask a brightness and a contrast of its own. It needs the masks.

    Attributes:
        strength: the largest offset. The contrast changes by a factor within exp(±``strength``).
    """

    strength: float = 0.5

    def __call__(
        self, images: Tensor, masks: Tensor | None = None, sites: Tensor | None = None
    ) -> Augmented:
        if masks is None or masks.shape[1:] != images.shape[2:]:
            return images, masks
        # Draw for all 256 possible labels: counting the classes would wait for the device.
        draws = uniform(images, -self.strength, self.strength, 2 * 256).view(len(images), 2, 256)
        values = masks.flatten(1).long().clamp(0, 255).unsqueeze(1).expand(-1, 2, -1)
        planes = draws.gather(2, values).view(-1, 1, *images.shape[-2:])
        # A scanner blurs the edges between tissues, and a sharp one would give the mask away.
        blurred = F.avg_pool2d(planes, 3, 1, 1, count_include_pad=False)
        gain, offset = blurred.view(len(images), 2, 1, *images.shape[2:]).unbind(1)
        mean = images.mean(_per_sample(images), keepdim=True)
        changed = ((images - mean) * gain.exp() + mean + offset).clamp(0, 1)
        return torch.where(self.chosen(images), changed, images), masks


@dataclass(frozen=True)
class StainJitter(Augmentation):
    """Changes the amounts of haematoxylin, eosin and DAB in RGB pictures (Tellez et al. 2018).

    Attributes:
        strength: each stain's density is scaled by 1 ± this, and shifted by ± this.
    """

    strength: float = 0.05

    def change(self, images: Tensor, sites: Tensor | None) -> Tensor:
        if images.shape[1] != 3:
            raise ValueError(f"StainJitter needs RGB images, not {images.shape[1]} channels")
        density = -(images + 2).log()
        scale, shift = (uniform(images, -self.strength, self.strength, 3) for _ in range(2))
        change = _mixed(_mixed(density, _TO_STAINS) * scale + shift, _STAINS)
        return ((-density - change).exp() - 2).clamp(0, 1)


def _mixed(images: Tensor, matrix: list[list[float]]) -> Tensor:
    """Each pixel's row vector times a matrix. Plain numbers need no copy to the device."""
    channels = images.unbind(1)
    columns = zip(*matrix, strict=True)
    return torch.stack([sum(map(torch.mul, channels, column)) for column in columns], 1)  # type: ignore[arg-type, misc]


@dataclass(frozen=True)
class AmplitudeMix(Augmentation):
    """Mixes in the low-frequency Fourier amplitude of another site's sample (FedDG, RAM-DSIR).

    The phase, which holds the shapes, is kept. A batch from one site mixes within that site.

    Attributes:
        band: the highest frequency that is mixed, in cycles a pixel.
        max_share: the other sample's share is uniform up to this.
    """

    band: float = 0.05
    max_share: float = 1.0

    def change(self, images: Tensor, sites: Tensor | None) -> Tensor:
        count, device = len(images), images.device
        preference = torch.rand(count, count, device=device) - torch.eye(count, device=device)
        if sites is not None:
            preference = preference + 2 * (sites.unsqueeze(1) != sites)
        height, width = images.shape[-2:]
        low = (torch.fft.fftfreq(height, device=device).abs() <= self.band).unsqueeze(1) & (
            torch.fft.rfftfreq(width, device=device) <= self.band
        )
        spectrum = torch.fft.rfft2(images)
        amplitude = spectrum.abs()
        share = uniform(images, 0, self.max_share) * low
        mixed = torch.lerp(amplitude, amplitude[preference.argmax(1)], share)
        gain = mixed / amplitude.clamp(min=1e-6)
        return torch.fft.irfft2(spectrum * gain, (height, width)).clamp(0, 1)


@dataclass(frozen=True)
class GIN(Augmentation):
    """Maps intensities through a new random shallow network for each sample (Ouyang et al.).

    The result is blended with the input and given its mean and spread, which keeps it in range
    where the paper matches the Frobenius norm of standardised images.

    Attributes:
        layers, width: of the network. Each layer's kernel is 1 or 3 wide, at random.
        mix_channels: off when the channels are neighbouring slices, which then share one mapping.
    """

    layers: int = 4
    width: int = 2
    mix_channels: bool = True

    def change(self, images: Tensor, sites: Tensor | None) -> Tensor:
        count, channels, *spatial = images.shape
        axes = _per_sample(images)
        spread, mean = torch.std_mean(images, axes, keepdim=True)
        standard = (images - mean) / (spread + 1e-5)
        # Samples lie along the channel axis, so that each has its own group of kernels.
        if self.mix_channels:
            mapped = self._network(standard.reshape(1, -1, *spatial), count, channels)
            mapped = mapped.reshape(images.shape)
        else:
            mapped = self._network(standard.transpose(0, 1), count, 1).transpose(0, 1)
        blend = torch.lerp(standard, self._standardize(mapped), uniform(images, 0, 1))
        return (self._standardize(blend) * spread + mean).clamp(0, 1)

    @staticmethod
    def _standardize(images: Tensor) -> Tensor:
        spread, mean = torch.std_mean(images, _per_sample(images), keepdim=True)
        return (images - mean) / (spread + 1e-5)

    def _network(self, x: Tensor, count: int, channels: int) -> Tensor:
        axes = x.dim() - 2
        centre = F.pad(x.new_ones([1] * axes), [1, 1] * axes)
        widths = [channels, *[self.width] * (self.layers - 1), channels]
        for layer in range(self.layers):
            kernels = x.new_empty(count, widths[layer + 1], widths[layer], *[3] * axes).normal_()
            kernels = kernels * torch.where(
                uniform(kernels, 0, 1) < 0.5, centre, 1 / 3 ** (axes / 2)
            )
            x = convolve(x, kernels.flatten(0, 1), count)
            x = x + x.new_empty(x.shape[1], *[1] * axes).normal_()
            if layer < self.layers - 1:
                x = F.leaky_relu(x)
        return x
