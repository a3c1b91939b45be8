"""One backbone for any pretrained image encoder, in both hosts."""

import json
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from mmengine.model import BaseModule
from mmengine.registry import MODELS
from more_itertools import divide
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils.flop_counter import FlopCounterMode

from dfq_mm.data.errors import InputError, first_line
from dfq_mm.data.planning.encoders import Encoder
from dfq_mm.engine.backbones.kernels import FastKernels
from dfq_mm.engine.backbones.networks import build_network
from dfq_mm.engine.backbones.pretrained import for_inputs, load_fitting, load_pretrained
from dfq_mm.engine.backbones.pyramid import Pyramid
from dfq_mm.engine.backbones.sources import find_source, full_name
from dfq_mm.engine.backbones.trimming import drop_unused, parameters_behind


@MODELS.register_module()
class PretrainedEncoder(BaseModule):
    """A convolutional network, a hierarchical transformer or a plain ViT, at any input size.

    A stage is a resolution, or a block of a plain ViT. The pretrained part is ``encoder`` and the
    new one ``pyramid``, so that ``custom_keys`` can give each its own learning rate.

    Args:
        model_name: a model of timm or of the Hugging Face hub, or a folder of either kind.
        out_indices: the stages to return, counted from 0. Later ones are dropped. By default all,
            or of a plain ViT those at a third, two thirds and the end.
        frozen_stages: how many of the first stages are not trained; -1 for all.
        in_channels: of the input. A first layer that has to mix more than grey or RGB is trained
            even in a frozen stage, unless all are frozen.
        pyramid: ``Pyramid``'s settings, to add shallow maps. ``dict()`` takes its defaults.
        pooled: after the maps, return one vector an image, for a classifier. A plain ViT's is its
            class token joined with the mean of its patches' tokens.
        pretrained: off builds the architecture alone.
        architecture: as JSON. ``SiteRunner`` fills it in, so that a checkpoint loads without the
            hub or the folder.

    Attributes:
        out_channels: of what it returns.
    """

    out_channels: list[int]

    def __init__(
        self,
        model_name: str,
        out_indices: Sequence[int] | None = None,
        frozen_stages: int = 0,
        in_channels: int = 3,
        pyramid: Mapping[str, Any] | None = None,
        pooled: bool = False,
        pretrained: bool = True,
        architecture: str | None = None,
        init_cfg: Any = None,
    ) -> None:
        super().__init__(init_cfg)
        if pooled and pyramid is not None:
            raise ValueError("pooled is for a classifier and pyramid for a decoder. Choose one")
        self.model_name, self.pooled, self.in_channels = model_name, pooled, in_channels
        described = json.loads(architecture) if architecture else None
        self.encoder = build_network(described or find_source(model_name).architecture)
        self.architecture = json.dumps(self.encoder.architecture)
        self._published_names = set(self.encoder.model.state_dict())
        self._side_multiple = 1
        self._fixed_size: int | None = None
        self.pyramid: Pyramid | None = None
        first_layers = self._take_channels()
        with torch.enable_grad():
            self._trim(out_indices, frozen_stages, first_layers)
        if pyramid is not None:
            self.pyramid = Pyramid(in_channels, self.out_channels, **pyramid)
            self.out_channels = self.pyramid.out_channels
        if pretrained:
            self.load_published(find_source(model_name).weights(), model_name)
        self.train()

    def _take_channels(self) -> list[Tensor]:
        """Give the first layer ``in_channels``. Returns its weights, if they have changed."""
        modules = list(self.encoder.modules())
        first = next((module for module in modules if isinstance(module, nn.Conv2d)), None)
        if first is None or first.in_channels == self.in_channels:
            return []
        for module in modules:
            # transformers compares its inputs with this.
            if getattr(module, "num_channels", None) == first.in_channels:
                vars(module)["num_channels"] = self.in_channels
        first.weight = nn.Parameter(for_inputs(first.weight.detach(), self.in_channels))
        first.in_channels = self.in_channels
        return [first.weight]

    def _fitted(self, images: Tensor) -> Tensor:
        """``images`` at the nearest size that the model takes."""
        unit = self._side_multiple
        size = [self._fixed_size or max(round(s / unit), 1) * unit for s in images.shape[2:]]
        is_right = size == list(images.shape[2:])
        return images if is_right else F.interpolate(images, size, mode="bilinear")

    def _example(self) -> Tensor:
        # Sides that cannot be halved evenly to the end show whether a model needs that.
        size = (2 * patch, 3 * patch) if (patch := self.encoder.patch) else (56, 88)
        return self._fitted(torch.zeros(1, self.in_channels, *size))

    def _all_stages(self) -> list[Tensor]:
        """Also finds what the model takes: any size, a multiple of 32, or only its own."""
        self.encoder.eval()
        stated, native = self.encoder.side_multiple, self.encoder.native_size
        for sizes in ((stated, None), (self.encoder.patch or 32, None), (stated, native)):
            self._side_multiple, self._fixed_size = sizes
            try:
                maps = self.encoder(self._example(), None)
            except Exception as error:  # Models refuse an input in many ways.
                cause = first_line(error)
            else:
                if all(features.dim() == 4 for features in maps):
                    return maps
                cause = "it gives no feature maps"
        raise InputError(f"{self.model_name} cannot serve as an encoder of 2D images: {cause}")

    def _trim(self, wanted: Sequence[int] | None, frozen: int, first_layers: list[Tensor]) -> None:
        """Choose the stages, drop what comes after them, and freeze the first."""
        maps = self._all_stages()
        depth = len(maps)
        if wanted is None:
            every = Encoder.thirds(depth) if self.encoder.patch else range(depth)
            wanted = [-1] if self.pooled else every
        if not wanted or not all(-depth <= n < depth for n in wanted) or not -1 <= frozen <= depth:
            raise ValueError(
                f"{self.model_name} has the stages 0 to {depth - 1}, so out_indices={list(wanted)} "
                f"with frozen_stages={frozen} does not fit it"
            )
        self.out_indices = sorted({stage % depth for stage in wanted})
        outputs = [maps[stage] for stage in self.out_indices]
        used = parameters_behind(outputs)
        if self.pooled:
            if not self.encoder.patch and self.out_indices[-1] != depth - 1:
                raise ValueError("pooled takes the last stage, unless the encoder is a plain ViT")
            vector = self.encoder(self._example(), [], pooled=True)
            used |= parameters_behind(vector) - parameters_behind(maps)
        run = partial(self.encoder, self._example(), self.out_indices, self.pooled)
        drop_unused(self.encoder, used, run)
        outputs = run()
        self.out_channels = [output.shape[1] for output in outputs]
        # DDP waits for the gradient of each parameter that asks for one.
        trained = parameters_behind(outputs) - parameters_behind(maps[:frozen])
        if frozen == -1 or frozen > self.out_indices[-1]:
            trained = set()
        elif self.in_channels > 1:
            trained.update(first_layers)
        for parameter in self.encoder.parameters():
            parameter.requires_grad_(parameter in trained)

    @property
    def has_batch_norm(self) -> bool:
        return any(isinstance(module, _BatchNorm) for module in self.encoder.modules())

    @property
    def stage_ends(self) -> list[nn.Module]:
        """For methods such as MixStyle: the blocks that end each quarter of a plain ViT."""
        blocks = self.encoder.blocks[: self.out_indices[-1] + 1] if self.encoder.patch else []
        quarters = (list(quarter) for quarter in divide(4, blocks))
        return [self.encoder.model.get_submodule(names[-1]) for names in quarters if names]

    def load_published(self, weights: Mapping[str, Tensor], source: str) -> list[str]:
        """Load weights as their library publishes them. Returns the parameters that they lack."""
        model = self.encoder.model
        dropped = self._published_names - model.state_dict().keys()
        renamed = {n: v for n, v in self.encoder.renamed(weights).items() if n not in dropped}
        advice = f"Give weights of {self.model_name}, or name their own model with --encoder."
        return load_fitting(model, renamed, source, self.model_name, advice)

    def init_weights(self) -> None:
        """The library has initialised or loaded the weights; only ``init_cfg`` may change them."""
        if isinstance(self.init_cfg, Mapping) and self.init_cfg.get("type") == "Pretrained":
            load_pretrained(self, self.init_cfg["checkpoint"], self.init_cfg.get("prefix"))
        elif self.init_cfg:
            super().init_weights()

    def train(self, mode: bool = True) -> "PretrainedEncoder":
        """Frozen parts keep their statistics, and drop nothing out."""
        super().train(mode)
        for module in self.encoder.modules():
            trained = [parameter.requires_grad for parameter in module.parameters()]
            if module.training and trained and not any(trained):
                module.eval()
        return self

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        with FastKernels():
            maps = self.encoder(self._fitted(images), self.out_indices, self.pooled)
        return tuple(self.pyramid(images, maps) if self.pyramid else maps)


@torch.random.fork_rng(devices=[])
def describe_encoder(name: str | Path, pretrained: bool = False) -> Encoder:
    """What a plan needs to know of an encoder. ``pretrained`` also makes sure of its weights."""
    source = find_source(name := full_name(name))
    architecture = json.dumps(source.architecture)
    backbone = PretrainedEncoder(
        name, pooled=True, pretrained=pretrained, architecture=architecture
    ).eval()
    side = backbone._fixed_size or 14 * (backbone.encoder.patch or 16)
    example = torch.zeros(1, 3, side, side)
    with FlopCounterMode(display=False) as counter:
        maps = backbone.encoder(example, None)
    mean, std = (torch.tensor(values).expand(3) * 255 for values in (source.mean, source.std))
    return Encoder(
        name=name,
        patch=backbone.encoder.patch,
        widths=tuple(features.shape[1] for features in maps),
        strides=tuple(round(example.shape[-1] / features.shape[-1]) for features in maps),
        pooled_width=backbone.out_channels[-1],
        mean=tuple(round(value, 3) for value in mean.tolist()),
        std=tuple(round(value, 3) for value in std.tolist()),
        multiply_adds=round(counter.get_total_flops() / 2 / example[0, 0].numel()),
        batch_norm=backbone.has_batch_norm,
        fixed_size=backbone._fixed_size,
    )
