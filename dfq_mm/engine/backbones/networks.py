"""timm's and transformers' models behind one interface."""

import inspect
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from more_itertools import always_iterable, first
from torch import Tensor, nn

from dfq_mm.data.errors import InputError, MissingExtraError

# What lets timm's transformers take any size. Each class knows at most one, and some ignore both.
_ANY_SIZE = (
    {"dynamic_img_size": True, "strict_img_size": False},
    {"dynamic_img_size": True},
    {"strict_img_size": False},
)
# Of a config of transformers: what names code or kernels to download, and what is only bulk.
_LEFT_OUT = ("auto_map", "attn_implementation", "experts_implementation", "quantization_config")
_LEFT_OUT_PREFIXES = ("_", "id2label", "label2id", "out_features", "out_indices", *_LEFT_OUT)


@contextmanager
def _outputs_of(model: nn.Module, names: Mapping[int, str]) -> Iterator[dict[int, Tensor]]:
    outputs: dict[int, Tensor] = {}

    def keep(stage: int, _module: nn.Module, _inputs: Any, output: Any) -> None:
        outputs[stage] = output if isinstance(output, Tensor) else output[0]

    with ExitStack() as hooks:
        for stage, name in names.items():
            module = model.get_submodule(name)
            hooks.enter_context(module.register_forward_hook(partial(keep, stage)))
        yield outputs


def _as_map(tokens: Tensor, images: Tensor, stride: int) -> Tensor:
    """The patches' tokens as ``[B, C, h, w]``. Class and register tokens come before them."""
    rows, columns = (-(-side // stride) for side in images.shape[2:])
    return tokens[:, -rows * columns :].unflatten(1, (rows, columns)).permute(0, 3, 1, 2)


def _class_and_mean(tokens: Tensor, images: Tensor, patch: int) -> Tensor:
    patches = _as_map(tokens, images, patch)
    has_class_token = tokens.shape[1] > patches.shape[2] * patches.shape[3]
    return torch.cat([tokens[:, 0], patches.mean((2, 3))][not has_class_token :], 1)


class Network(nn.Module, ABC):
    """A library's ``model``, at first without trained weights.

    Attributes:
        architecture: all that is needed to build it again.
        patch: the side of a plain ViT's patches. None for a model with stages.
        blocks: the names of a plain ViT's blocks.
        side_multiple: what it needs an input's sides to be divisible by.
        native_size: the side of the inputs that it was made for.
    """

    model: Any
    architecture: Mapping[str, Any]
    patch: int | None
    blocks: list[str]
    side_multiple: int
    native_size: int

    @abstractmethod
    def forward(
        self, images: Tensor, stages: Sequence[int] | None, pooled: bool = False
    ) -> list[Tensor]:
        """The maps of those stages or blocks, or of all. ``pooled`` adds a vector an image."""

    @abstractmethod
    def renamed(self, weights: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """Weights as they are published, under the names that ``model`` has for them."""


class TimmNetwork(Network):
    def __init__(self, architecture: Mapping[str, Any]) -> None:
        super().__init__()
        import timm

        name = architecture["architecture"]
        if name not in timm.list_models():
            raise InputError(f"timm {timm.__version__} has no {name}. A later timm may have it.")
        settings = {**architecture.get("model_args", {}), "pretrained": False, "num_classes": 0}
        build, self.architecture = (
            partial(timm.models.model_entrypoint(name), **settings),
            architecture,
        )
        for any_size in _ANY_SIZE:
            with suppress(TypeError):
                self.model = build(**any_size)
                break
        else:
            self.model = build()
        stages = getattr(self.model, "feature_info", None)
        self.stages = list(getattr(stages, "info", stages) or ())
        if not self.stages:
            raise InputError(f"timm does not say where the feature maps of {name} are.")
        # A few, such as HRNet, name modules that only their form for features has.
        self.gives_maps = self.stages[0]["module"] not in dict(self.model.named_modules())
        if self.gives_maps:
            self.model = build(features_only=True)
        strides = {stage["reduction"] for stage in self.stages}
        self.patch = strides.pop() if len(strides) == 1 else None
        self.blocks = [stage["module"] for stage in self.stages] if self.patch else []
        embedding = getattr(self.model, "patch_embed", None)
        is_strict = hasattr(embedding, "strict_img_size")
        self.side_multiple = self.patch or (self.stages[0]["reduction"] if is_strict else 1)
        built_for = getattr(embedding, "img_size", None)
        self.native_size = (built_for or self.model.pretrained_cfg["input_size"])[-1]

    def forward(
        self, images: Tensor, stages: Sequence[int] | None, pooled: bool = False
    ) -> list[Tensor]:
        stages = range(len(self.stages)) if stages is None else stages
        if self.gives_maps:
            every = self.model(images)
            return [every[n] for n in stages] + ([every[-1].mean((2, 3))] if pooled else [])
        with _outputs_of(self.model, {n: self.stages[n]["module"] for n in stages}) as outputs:
            last = self.model.forward_features(images)
        maps = [self._channels_first(outputs[n], images, self.stages[n]) for n in stages]
        if not pooled:
            return maps
        if self.patch and last.dim() == 3:
            # A ViT that was trained on its mean token has its last norm in the head.
            tokens = (getattr(self.model, "fc_norm", None) or nn.Identity())(last)
            return [*maps, _class_and_mean(tokens, images, self.patch)]
        return [*maps, self.model.forward_head(last, pre_logits=True)]

    def _channels_first(self, output: Tensor, images: Tensor, stage: Mapping[str, Any]) -> Tensor:
        if output.dim() == 3:
            return _as_map(output, images, stage["reduction"])
        stated = getattr(self.model, "output_fmt", None) == "NHWC"
        channels_last = stated or output.shape[1] != stage["num_chs"]
        return output.permute(0, 3, 1, 2) if channels_last else output

    def renamed(self, weights: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        convert = getattr(sys.modules[type(self.model).__module__], "checkpoint_filter_fn", None)
        # The converters take the weights to be of this model, and may fail in any way on others.
        with suppress(Exception):
            return convert(dict(weights), self.model) if convert else weights
        return weights


class TransformersNetwork(Network):
    def __init__(self, architecture: Mapping[str, Any]) -> None:
        super().__init__()
        try:
            import transformers
        except ModuleNotFoundError:
            raise MissingExtraError("this encoder needs transformers", "hf") from None
        self.architecture = {
            key: value
            for key, value in architecture.items()
            if not key.startswith(_LEFT_OUT_PREFIXES)
        }
        kind = architecture["model_type"]
        if kind == "vit_mae":
            self.architecture["mask_ratio"] = 0.0
        if kind not in transformers.CONFIG_MAPPING:
            raise InputError(
                f"transformers {transformers.__version__} has no model of the type {kind}, and "
                "code that comes with a model is never run."
            )
        # Such a model builds another within it, and may download that.
        composite = any(key.endswith(("backbone", "_config")) for key in self.architecture)
        config = None if composite else transformers.AutoConfig.for_model(**self.architecture)
        classes = transformers.MODEL_MAPPING.get(type(config), None)
        model_class: Any = first(always_iterable(classes), None)
        if getattr(model_class, "main_input_name", None) != "pixel_values":
            raise InputError(f"a model of the type {kind} is not an image encoder.")
        # transformers 5 follows the precision in the config, in which small updates are lost.
        self.model = model_class(config).float()
        self.native_size = first(always_iterable(getattr(config, "image_size", None)), 224)
        arguments = inspect.signature(self.model.forward).parameters
        self.options = dict.fromkeys(arguments.keys() & {"interpolate_pos_encoding"}, True)
        if kind == "swin" and "kwargs" in arguments:
            # Otherwise a small input shrinks its windows, which their position bias does not fit.
            self.options["always_partition"] = True
        self.blocks, self.patch = [], None
        if not any(hasattr(config, name) for name in ("depths", "hidden_sizes")):
            for name, module in self.model.named_modules():
                depth = getattr(config, "num_hidden_layers", None)
                if isinstance(module, nn.ModuleList) and len(module) == depth:
                    self.blocks = [f"{name}.{block}" for block in range(len(module))]
                    self.patch = first(always_iterable(getattr(config, "patch_size", None)), None)
                    break
        self.side_multiple = self.patch or 1

    def forward(
        self, images: Tensor, stages: Sequence[int] | None, pooled: bool = False
    ) -> list[Tensor]:
        if self.patch:
            options: dict[str, Any] = dict(self.options)
            if self.architecture["model_type"] == "vit_mae":
                # A masked autoencoder sorts its patches by this noise.
                count = images.shape[2:].numel() // self.patch**2
                options["noise"] = torch.arange(count, device=images.device).expand(
                    images.shape[0], -1
                )
            stages = range(len(self.blocks)) if stages is None else stages
            with _outputs_of(self.model, {n: self.blocks[n] for n in stages}) as outputs:
                last = self.model(images, **options).last_hidden_state
            maps = [_as_map(outputs[n], images, self.patch) for n in stages]
            return [*maps, _class_and_mean(last, images, self.patch)] if pooled else maps
        output = self.model(images, output_hidden_states=True, **self.options)
        states = output.get("reshaped_hidden_states") or output.hidden_states
        # A stage ends with the last map of its size.
        ends = list(
            {tuple(state.shape[2:]): state for state in states if state is not images}.values()
        )
        maps = ends if stages is None else [ends[n] for n in stages]
        if not pooled:
            return maps
        vector = output.get("pooler_output")
        return [*maps, ends[-1].mean((2, 3)) if vector is None else vector.flatten(1)]

    def renamed(self, weights: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        from transformers import AutoConfig
        from transformers.utils import logging

        with ExitStack() as restore:
            restore.callback(logging.set_verbosity, logging.get_verbosity())
            if logging.is_progress_bar_enabled():
                restore.callback(logging.enable_progress_bar)
            logging.set_verbosity_error()
            logging.disable_progress_bar()
            model, loading = type(self.model).from_pretrained(
                None,
                config=AutoConfig.for_model(**self.architecture),
                state_dict=dict(weights),
                ignore_mismatched_sizes=True,
                output_loading_info=True,
            )
        mismatched = (first(always_iterable(entry)) for entry in loading["mismatched_keys"])
        absent = {*loading["missing_keys"], *mismatched}
        spare = dict.fromkeys(loading["unexpected_keys"], torch.empty(0))
        return spare | {n: tensor for n, tensor in model.state_dict().items() if n not in absent}


def build_network(architecture: Mapping[str, Any]) -> Network:
    return (TimmNetwork if "architecture" in architecture else TransformersNetwork)(architecture)
