"""Loading a backbone's pretrained weights, or saying why not. It never falls back to scratch."""

import http.client
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from mmengine.logging import print_log
from mmengine.runner import CheckpointLoader
from torch import Tensor, nn

from dfq_mm.data.errors import InputError
from dfq_mm.engine.host.type_names import HUB_BACKBONES

REMEDY = (
    "Download the weights on another machine and pass --pretrained PATH, or pass "
    "--pretrained none to train from scratch."
)
_FILE_PREFIXES = ("", "backbone.", "module.", "module.backbone.")
_WRAPPERS = ("timm_model.", "hub_model.", "encoder.model.")
#: The share of a backbone's parameters that a file of weights must hold.
LEAST_COVERAGE = 0.9


class WeightsError(InputError):
    """Weights cannot be had. ``cause`` says why, without the file's name or the remedy."""

    def __init__(self, message: str, cause: str = "") -> None:
        super().__init__(message)
        self.cause = cause or message


def is_hub_backbone(backbone: Mapping[str, Any]) -> bool:
    """Whether the backbone downloads its own weights while it is built."""
    return str(backbone.get("type")).endswith(HUB_BACKBONES)


def set_pretrained(model: Any, source: str) -> None:
    """Point a model's config at a weights file or URL, or with ``"none"`` at nothing."""
    if (backbone := model.get("backbone")) is None:
        raise InputError("--pretrained needs a config whose model has a backbone.")
    if "pretrained" in model:
        model["pretrained"] = None
    if is_hub_backbone(backbone):
        backbone["pretrained"] = False
    elif "pretrained" in backbone:
        backbone["pretrained"] = None
    scratch = source.lower() == "none"
    backbone["init_cfg"] = None if scratch else {"type": "Pretrained", "checkpoint": source}


def take_pretrained(model: Any) -> dict[str, Any] | None:
    """Remove the backbone's ``Pretrained`` initialiser from a model's config, and return it."""
    backbone = model.get("backbone", {})
    initializer = backbone.get("init_cfg")
    if isinstance(model.get("pretrained"), str):
        return {"checkpoint": model.pop("pretrained")}
    if isinstance(initializer, Mapping) and initializer.get("type") == "Pretrained":
        return dict(backbone.pop("init_cfg"))
    return None


@contextmanager
def opened_safetensors(source: str) -> Iterator[Any]:
    """Opening reads only the header, and checks the file's length against it."""
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(source, "pt") as file:
            yield file
    except SafetensorError as error:
        raise WeightsError(f"{source} is damaged: {error}", f"it is damaged: {error}") from None


def read_weights(source: str) -> Any:
    if os.path.isdir(source):
        raise InputError(
            f"{source} is a folder, and --pretrained takes a file of weights. A model's folder "
            "goes to auto's --encoder, or is the model_name of a PretrainedEncoder."
        )
    try:
        if source.endswith(".safetensors") and "://" not in source:
            with opened_safetensors(source) as file:
                names = file.keys()
                return {name: file.get_tensor(name) for name in names}
        return CheckpointLoader.load_checkpoint(source, "cpu")
    except (OSError, http.client.HTTPException) as error:
        raise InputError(f"cannot get the pretrained weights {source}: {error}\n{REMEDY}") from None


def tensors_in(weights: Any) -> Mapping[str, Tensor]:
    for key in ("state_dict", "model"):
        if isinstance(weights, Mapping) and isinstance(weights.get(key), Mapping):
            weights = weights[key]
    return weights if isinstance(weights, Mapping) else {}


def for_inputs(weight: Tensor, channels: int) -> Tensor:
    """A first layer for another number of channels, which still gives grey the same response.

    Each three channels, such as a sequence's neighbouring slices, get a share of the RGB filters.
    """
    if channels % weight.shape[1]:
        weight = weight.sum(1, keepdim=True)
    copies = channels // weight.shape[1]
    return weight.repeat(1, copies, 1, 1) / copies


def _fitting(weights: Mapping[str, Any], targets: Mapping[str, Tensor]) -> dict[str, Tensor]:
    fitting = {}
    for name, target in targets.items():
        if torch.is_tensor(weight := weights.get(name)):
            if weight.dim() == target.dim() == 4 and weight.shape[1] in (1, 3):
                weight = for_inputs(weight, target.shape[1])
            if weight.shape == target.shape:
                fitting[name] = weight
    return fitting


def load_fitting(
    network: nn.Module, weights: Mapping[str, Any], source: str, label: str, advice: str
) -> list[str]:
    """Load the weights that fit. Returns the parameters that they lack.

    Raises:
        InputError: they cover under 90% of the parameters, or are those of a deeper network.
    """
    tensors = network.state_dict()
    matched = _fitting(weights, tensors)
    names = [name for name, _ in network.named_parameters()]
    missing = [name for name in names if name not in matched]
    if len(missing) > (1 - LEAST_COVERAGE) * len(names):
        raise InputError(
            f"{source} fits only {len(names) - len(missing)} of the {len(names)} parameters of "
            f"{label}; it lacks {missing[0]}, for one. {advice} Or pass --pretrained none to "
            "train from scratch."
        )
    parts = {name.partition(".")[0] for name in tensors}
    unused = [name for name in weights if name.partition(".")[0] in parts and name not in tensors]
    # Two spare tensors are the ImageNet classifier.
    if len(unused) > max((1 - LEAST_COVERAGE) * len(tensors), 2):
        raise InputError(
            f"{source} holds a deeper network than {label}: {len(unused)} tensors, such as "
            f"{unused[0]}, have no place. {advice}"
        )
    network.load_state_dict(matched, strict=False)
    return missing


def _advice(backbone: nn.Module) -> str:
    if hasattr(backbone, "timm_model") or hasattr(backbone, "hub_model"):
        return "Use the weights of the backbone's model_name, or change that to their model."
    advice = "Use the weights of this size of backbone, in OpenMMLab's format."
    if type(backbone).__name__ == "MixVisionTransformer":
        advice += " mmsegmentation's tools/model_converters/mit2mmseg.py converts SegFormer's own."
    return advice


def load_pretrained(backbone: Any, source: str, prefix: str | None = None) -> Any:
    """Load a backbone's own file, or the backbone in a whole model's checkpoint. Returns its meta.

    Raises:
        InputError: the file cannot be had, or is of another network.
    """
    content = read_weights(source)
    weights = {name: value for name, value in tensors_in(content).items() if isinstance(name, str)}
    starts: tuple[str, ...] = _FILE_PREFIXES if not prefix else (prefix.rstrip(".") + ".",)
    starts += tuple(start + wrapper for start in starts for wrapper in _WRAPPERS)
    is_encoder = hasattr(backbone, "load_published")
    target = backbone.encoder.model if is_encoder else backbone
    target = getattr(target, "timm_model", None) or getattr(target, "hub_model", target)

    def within(start: str) -> dict[str, Any]:
        return {n.removeprefix(start): v for n, v in weights.items() if n.startswith(start)}

    inside = max(map(within, starts), key=lambda part: len(_fitting(part, target.state_dict())))
    if is_encoder:
        missing = backbone.load_published(inside, source)
    else:
        label = f"this {type(backbone).__name__}"
        missing = load_fitting(target, inside, source, label, _advice(backbone))
    left = f"; {', '.join(missing)} start from scratch" if missing else ""
    print_log(f"Loaded the backbone from {source}{left}.", "current")
    return content.get("meta") or {}


def check_covers_backbone(backbone: nn.Module, checkpoint: Any, source: str) -> None:
    """``load_from`` replaces the pretrained weights, and mmengine only warns if it fits nothing."""
    weights = {name.removeprefix("module."): v for name, v in tensors_in(checkpoint).items()}
    shapes = {name: tensor.shape for name, tensor in backbone.named_parameters("backbone")}
    fitting = sum(name in weights and weights[name].shape == shapes[name] for name in shapes)
    if fitting < LEAST_COVERAGE * len(shapes):
        raise InputError(
            f"load_from={source} fits only {fitting} of the backbone's {len(shapes)} parameters. "
            "It takes a whole model's checkpoint; give a backbone's own file to --pretrained."
        )
