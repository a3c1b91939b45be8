"""Loading a backbone's pretrained weights, or saying why not. It never falls back to scratch."""

import http.client
from collections.abc import Mapping
from typing import Any

import torch
from mmengine.logging import print_log
from mmengine.runner import CheckpointLoader
from torch import Tensor, nn

from dfq_mm.data.errors import InputError

REMEDY = (
    "Download the weights on another machine and pass --pretrained PATH, or pass "
    "--pretrained none to train from scratch."
)
_FILE_PREFIXES = ("", "backbone.", "module.", "module.backbone.")
#: The share of a backbone's parameters that a file of weights must hold.
LEAST_COVERAGE = 0.9


def is_hub_backbone(backbone: Mapping[str, Any]) -> bool:
    """Whether the backbone downloads its own weights while it is built."""
    return str(backbone.get("type")).endswith(("TIMMBackbone", "HuggingFaceBackbone"))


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


def _read(source: str) -> Any:
    try:
        if source.endswith(".safetensors") and "://" not in source:
            from safetensors import SafetensorError
            from safetensors.torch import load_file

            try:
                return load_file(source)
            except SafetensorError as error:
                raise InputError(f"{source} is damaged: {error}") from None
        return CheckpointLoader.load_checkpoint(source, "cpu")
    except (OSError, http.client.HTTPException) as error:
        raise InputError(f"cannot get the pretrained weights {source}: {error}\n{REMEDY}") from None


def _tensors(weights: Any) -> Mapping[str, Tensor]:
    for key in ("state_dict", "model"):
        if isinstance(weights, Mapping) and isinstance(weights.get(key), Mapping):
            weights = weights[key]
    return weights if isinstance(weights, Mapping) else {}


def _for_inputs(weight: Any, target: Tensor) -> Any:
    """An RGB stem for another number of channels, which still gives grey the same response."""
    is_stem = torch.is_tensor(weight) and weight.dim() == target.dim() == 4 and weight.shape[1] == 3
    if not is_stem or target.shape[1] == 3:
        return weight
    return (weight.sum(1, keepdim=True) / target.shape[1]).repeat(1, target.shape[1], 1, 1)


def load_pretrained(backbone: nn.Module, source: str, prefix: str | None = None) -> Any:
    """Load a backbone's own file, or the backbone in a whole model's checkpoint. Returns its meta.

    Raises:
        InputError: the file cannot be had, covers under 90% of the backbone's parameters, or holds
            a deeper network than this one.
    """
    content = _read(source)
    weights = _tensors(content)
    target = getattr(backbone, "timm_model", None) or getattr(backbone, "hub_model", backbone)
    tensors = target.state_dict()

    def fitting(start: str) -> dict[str, Tensor]:
        fitted = {n: _for_inputs(weights.get(start + n), tensors[n]) for n in tensors}
        return {n: v for n, v in fitted.items() if getattr(v, "shape", None) == tensors[n].shape}

    starts: tuple[str, ...] = _FILE_PREFIXES if not prefix else (prefix.rstrip(".") + ".",)
    starts += tuple(
        start + wrapper for start in starts for wrapper in ("timm_model.", "hub_model.")
    )
    start = max(starts, key=lambda start: len(fitting(start)))
    matched = fitting(start)
    names = [name for name, _ in target.named_parameters()]
    missing = [name for name in names if name not in matched]
    if len(missing) > (1 - LEAST_COVERAGE) * len(names):
        raise InputError(
            f"{source} fits only {len(names) - len(missing)} of the {len(names)} parameters of "
            f"{type(backbone).__name__}; it lacks {missing[0]}, for one. Use the weights of this "
            "size of backbone in OpenMMLab's format (mmsegmentation's "
            "tools/model_converters/mit2mmseg.py converts SegFormer's own), or pass "
            "--pretrained none to train from scratch."
        )
    parts = {name.partition(".")[0] for name in tensors}
    inside = [n.removeprefix(start) for n in weights if isinstance(n, str) and n.startswith(start)]
    unused = [name for name in inside if name.partition(".")[0] in parts and name not in tensors]
    # Two spare tensors are the ImageNet classifier.
    if len(unused) > max((1 - LEAST_COVERAGE) * len(tensors), 2):
        raise InputError(
            f"{source} holds a deeper network than this {type(backbone).__name__}: {len(unused)} "
            f"tensors, such as {unused[0]}, have no place. Use the weights of its own size."
        )
    target.load_state_dict(matched, strict=False)
    left = f"; {', '.join(missing)} start from scratch" if missing else ""
    print_log(f"Loaded {len(matched)} tensors of the backbone from {source}{left}.", "current")
    return content.get("meta") or {}


def check_covers_backbone(backbone: nn.Module, checkpoint: Any, source: str) -> None:
    """``load_from`` replaces the pretrained weights, and mmengine only warns if it fits nothing."""
    weights = {name.removeprefix("module."): v for name, v in _tensors(checkpoint).items()}
    shapes = {name: tensor.shape for name, tensor in backbone.named_parameters("backbone")}
    fitting = sum(name in weights and weights[name].shape == shapes[name] for name in shapes)
    if fitting < LEAST_COVERAGE * len(shapes):
        raise InputError(
            f"load_from={source} fits only {fitting} of the backbone's {len(shapes)} parameters. "
            "It takes a whole model's checkpoint; give a backbone's own file to --pretrained."
        )
