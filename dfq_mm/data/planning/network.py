"""Which network a plan trains, on how large an input, and how much of it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from dfq_mm.data.planning.budget import LEAST_STEPS, Budget
from dfq_mm.data.planning.encoders import DINOV2, RESNET18, Encoder
from dfq_mm.data.planning.fingerprint import Fingerprint
from dfq_mm.data.planning.geometry import Geometry, choose_geometry

# Of a U-Net of width 16 from scratch, for each pixel.
_UNET_MULTIPLY_ADDS = 53_000
# A ViT's last blocks describe the whole image, and did not help to segment it.
_SEGMENTING_DEPTH = 0.75
_MOST_TRAINED_BLOCKS = 6
_LEAST_PATCHES = 8
_PYRAMID_WIDTH = 64


@dataclass(frozen=True)
class Network:
    """A network, and how it learns.

    Attributes:
        encoder: None for a U-Net's own.
        pretrained: whether its published weights are to be loaded.
        stages: those of the encoder that the head gets, counted from 0.
        frozen_stages: how many of its first stages are not trained.
        pyramid: the settings of ``Pyramid``, where the encoder lacks shallow maps.
        width: of the decoder's finest stage.
        encoder_lr_multiplier: the encoder's learning rate, as a share of the others'.
        clip_norm: the largest norm of a step's gradient, if there is one.
    """

    encoder: Encoder | None
    pretrained: bool
    stages: list[int]
    width: int
    batch: int
    learning_rate: float
    frozen_stages: int = 0
    pyramid: dict[str, Any] | None = None
    encoder_lr_multiplier: float = 1.0
    clip_norm: float | None = None

    @property
    def head_inputs(self) -> list[int]:
        """The widths of the feature maps that a decoder gets."""
        if self.pyramid:
            return [*self.pyramid["stem_channels"], *[self.pyramid["channels"]] * len(self.stages)]
        return [self.encoder.widths[n] for n in self.stages] if self.encoder else [self.width]

    @property
    def forward_work(self) -> float:
        """The multiply-adds of a forward pass, for each pixel."""
        if self.encoder is None:
            return _UNET_MULTIPLY_ADDS * (self.width / 16) ** 2
        return self.encoder.multiply_adds * (self.stages[-1] + 1) / self.encoder.depth

    @property
    def step_work(self) -> float:
        """The same for a step. Going back through a trained stage is twice its forward pass."""
        trained = 1 - self.frozen_stages / (self.stages[-1] + 1)
        return self.batch * self.forward_work * (1 + 2 * trained)


def default_encoder(
    sources: Fingerprint, weights: str, has_weights: Callable[[Encoder], bool]
) -> tuple[Encoder | None, str]:
    """The best that can be had, or None for a U-Net's own, and where its weights come from.

    A ViT's first layer is frozen, or learns slowly, so it would see only the mean of several
    sequences.
    """
    if weights == "hub":
        best_first = [RESNET18] if sources.cases[0].channels > 1 else [DINOV2, RESNET18]
        if found := next(filter(has_weights, best_first), None):
            return found, weights
        weights = "none"
    return None if weights == "none" and sources.task == "segmentation" else RESNET18, weights


def _unet(sources: Fingerprint, budget: Budget) -> tuple[Network, Geometry]:
    network = Network(None, False, [], budget.width, budget.batch, 3e-3)
    geometry = choose_geometry(sources, budget.side, budget, network.forward_work)
    depth = min(int(math.log2(min(geometry.settings["size"]))) - 1, 5)
    return replace(network, stages=[*range(depth)]), geometry


def _learning(network: Network, encoder: Encoder, segments: bool, from_scratch: bool) -> Network:
    """An encoder without batch norm bears only a small rate, which a small batch can feed."""
    if encoder.batch_norm:
        return replace(network, encoder_lr_multiplier=0.3 if segments else 1.0)
    network = replace(network, batch=2 * network.batch // 3, clip_norm=1.0)
    if from_scratch:
        return replace(network, encoder_lr_multiplier=0.3)
    used = network.stages[-1] + 1
    return replace(
        network,
        frozen_stages=max(used // 2, used - _MOST_TRAINED_BLOCKS),
        learning_rate=network.learning_rate if segments else 1e-3,
        encoder_lr_multiplier=0.02,
    )


def _geometry(network: Network, encoder: Encoder, sources: Fingerprint, budget: Budget) -> Geometry:
    """A costly encoder gets a smaller input, so that the budget still has steps enough."""
    affordable = math.sqrt(budget.work / LEAST_STEPS / network.step_work)
    if patch := encoder.patch:
        side = patch * max(min(budget.patches, int(affordable / patch)), _LEAST_PATCHES)
    else:
        side = budget.convolutional_side * (4 if encoder.strides[0] > 2 else 3) // 3
        side = 16 * max(int(min(side, affordable)) // 16, 4)
    return choose_geometry(sources, encoder.fixed_size or side, budget, network.forward_work, patch)


def _with_decoder(network: Network, encoder: Encoder, side: int) -> Network:
    """A stem gives the maps at strides 2 and 4, where the encoder has none so fine."""
    stages = network.stages
    if not encoder.is_vit:
        coarsest = max(32 if side >= 128 else 16, encoder.strides[0])
        stages = [stage for stage in stages if encoder.strides[stage] <= coarsest]
    stem = [network.width * stride // 2 for stride in (2, 4) if stride < encoder.strides[0]]
    pyramid: dict[str, Any] = {"stem_channels": stem, "channels": _PYRAMID_WIDTH}
    if encoder.is_vit:
        pyramid["scales"] = [2, *[1] * (len(stages) - 1)]
    frozen = min(network.frozen_stages, stages[-1])
    return replace(network, stages=stages, frozen_stages=frozen, pyramid=pyramid if stem else None)


def choose_network(
    sources: Fingerprint, budget: Budget, encoder: Encoder | None, weights: str
) -> tuple[Network, Geometry]:
    """The network around ``encoder``, and its input. ``weights`` is as ``make_plan`` takes it."""
    if encoder is None:
        return _unet(sources, budget)
    segments = sources.task == "segmentation"
    if not segments:
        stages = [encoder.depth - 1]
    elif encoder.is_vit:
        stages = Encoder.thirds(math.ceil(_SEGMENTING_DEPTH * encoder.depth))
    else:
        stages = [*range(encoder.depth)]
    batch, rate = (budget.batch, 3e-3) if segments else (2 * budget.batch, 2e-3)
    network = Network(encoder, weights == "hub", stages, budget.width, batch, rate)
    network = _learning(network, encoder, segments, weights == "none")
    geometry = _geometry(network, encoder, sources, budget)
    if segments:
        network = _with_decoder(network, encoder, min(geometry.settings["size"]))
    return network, geometry


def network_reason(network: Network, sources: Fingerprint, weights: str, named: bool) -> str:
    """What the network is, and why."""
    if (encoder := network.encoder) is None:
        return "A full-resolution U-Net with instance norm, from scratch."
    head = "A classifier" if sources.task == "classification" else "A U-Net's decoder"
    if named or weights != "hub":
        start = "from scratch" if weights == "none" else "with pretrained weights"
        reason = f"{head} on {encoder.name} {start}{', as you asked' if named else ''}."
    elif encoder == DINOV2:
        reason = f"{head} on DINOv2-small (Apache-2.0), whose features change little between sites."
    else:
        several = ", whose first layer can learn to mix the sequences"
        reason = f"{head} on an ImageNet ResNet-18{several * (sources.cases[0].channels > 1)}."
    if network.frozen_stages:
        parts = "blocks" if encoder.is_vit else "stages"
        reason += (
            f" It freezes {network.frozen_stages} of {network.stages[-1] + 1} {parts}, and the rest"
            " learn slowly."
        )
    return reason
