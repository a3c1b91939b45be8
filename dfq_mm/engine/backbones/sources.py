"""From an encoder's name to its architecture, its input statistics and its weights.

Only JSON and tensors are read, so nothing in a model's folder or repository can run.
"""

import difflib
import json
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from dfq_mm.data.errors import InputError, first_line
from dfq_mm.engine.backbones.pretrained import (
    WeightsError,
    opened_safetensors,
    read_weights,
    tensors_in,
)

_IMAGENET_MEAN, _IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_SHARD_INDEX = "model.safetensors.index.json"
_WEIGHTS_FILES = (
    *("model.safetensors", _SHARD_INDEX, "open_clip_model.safetensors"),
    *("pytorch_model.bin", "model.pth", "open_clip_pytorch_model.bin"),
)
_ELSEWHERE = "Download its folder on another machine, and give that folder as the encoder."


@dataclass(frozen=True)
class Source:
    """A published model.

    Attributes:
        architecture: timm's ``architecture`` and ``model_args``, or transformers' config.
        mean, std: of the RGB inputs that it was trained on, in 0..1.
        location: a folder, a repository on the hub, or the URL of the weights, if there are any.
        files: the names that the weights may have there.
    """

    name: str
    architecture: Mapping[str, Any]
    mean: Sequence[float]
    std: Sequence[float]
    location: str | None
    files: Sequence[str] = _WEIGHTS_FILES

    def fetch(self) -> list[str]:
        """The files of its weights, downloaded from the hub but not read, or else their URL."""
        if not self.location:
            cause = f"timm has no pretrained weights for {self.name}"
            remedy = "Pass --pretrained PATH, or --pretrained none to train it from scratch."
            raise WeightsError(f"{cause}. {remedy}", cause)
        if "://" in self.location:
            return [self.location]
        for file in self.files:
            if file == _SHARD_INDEX:
                parts = sorted({*_json(self.location, file).get("weight_map", {}).values()})
            else:
                parts = [file]
            paths = [_fetch(self.location, part) for part in parts]
            if paths and all(paths):
                return [_unless_damaged(str(path)) for path in paths]
        cause = f"it lacks {self.files[0]}"
        raise WeightsError(f"{self.name} holds no weights: {cause}.", cause)

    def weights(self) -> Mapping[str, Tensor]:
        shards = (tensors_in(read_weights(file)) for file in self.fetch())
        return {name: tensor for shard in shards for name, tensor in shard.items()}


def _unless_damaged(file: str) -> str:
    with opened_safetensors(file) if file.endswith(".safetensors") else nullcontext():
        return file


def _fetch(location: str, file: str) -> Path | None:
    """A file of a folder or of a repository on the hub, or None if that has no such file."""
    if os.path.isdir(location):
        return path if (path := Path(location, file)).is_file() else None
    from huggingface_hub import _CACHED_NO_EXIST, hf_hub_download, try_to_load_from_cache

    repository, _, revision = location.partition("@")
    try:
        return Path(hf_hub_download(repository, file, revision=revision or None))
    except Exception as error:  # The hub's client has no base class of errors.
        cached = None
        with suppress(ValueError):
            cached = try_to_load_from_cache(repository, file, revision=revision or None)
        # Offline, only the cache knows that a model lacks this file.
        if cached is not _CACHED_NO_EXIST and (explained := _cause_and_remedy(error)):
            cause, remedy = explained
            raise WeightsError(f"cannot get {location}: {cause}. {remedy}", cause) from None
        return None


def _cause_and_remedy(error: Exception) -> tuple[str, str] | None:
    """Why the hub gave no file. None if the model only lacks that file."""
    from huggingface_hub import errors

    if isinstance(error, errors.GatedRepoError):
        return "it is gated", "Accept its terms on huggingface.co, and run `hf auth login`."
    reason = error.__cause__ or error
    status = getattr(getattr(reason, "response", None), "status_code", None)
    is_local = isinstance(error, errors.LocalEntryNotFoundError)
    is_unknown = isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError)
    # A mirror of the hub may give only the status.
    if is_unknown or (is_local and status == 404):
        return (
            "there is no such folder, and no such model on the Hugging Face hub",
            "Check the name. For a private model, run `hf auth login`.",
        )
    if is_local and status:
        return f"the hub refuses it (HTTP {status})", f"Check the name. {_ELSEWHERE}"
    if is_local:
        offline = isinstance(reason, errors.OfflineModeIsEnabled)
        why = "HF_HUB_OFFLINE is set" if offline else first_line(reason)
        return f"the hub cannot be reached ({why}), and it is not in the cache", _ELSEWHERE
    if isinstance(error, errors.EntryNotFoundError):
        return None
    return first_line(error).rstrip("."), _ELSEWHERE


def _json(location: str, file: str) -> dict[str, Any]:
    if (path := _fetch(location, file)) is None:
        return {}
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise InputError(f"the {file} of {location} is damaged: {error}") from None


def _registered(name: str) -> Source:
    """A model that timm knows by name. Its architecture needs no network."""
    import timm

    architecture, _, tag = name.partition(".")
    known = timm.list_pretrained()
    if not timm.is_model(architecture) or (tag and not timm.is_model_pretrained(name)):
        close = difflib.get_close_matches(name, known, n=3, cutoff=0.5)
        raise InputError(
            f"there is no encoder {name}: it is no folder, and no model of timm {timm.__version__}."
            + (f" timm has {', '.join(close)}." if close else "")
            + " A Hugging Face model is named with its owner, as in facebook/dinov2-small."
        )
    stated = timm.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
    location = stated.hf_hub_id or stated.url or None
    files = [file for file in _WEIGHTS_FILES if file != _SHARD_INDEX]
    if own_file := stated.hf_hub_filename:
        files = [own_file.replace("pytorch_model.bin", "model.safetensors"), own_file]
    return Source(name, {"architecture": architecture}, stated.mean, stated.std, location, files)


def _from_files(location: str) -> Source:
    config = _json(location, "config.json")
    architecture: dict[str, Any]
    if "architecture" in config:
        architecture = {key: config[key] for key in ("architecture", "model_args") if key in config}
        stated = config.get("pretrained_cfg", config)
        mean, std = stated.get("mean"), stated.get("std")
    elif "model_type" in config:
        # Of a model of images and text, such as CLIP, the part that sees.
        architecture = config.get("vision_config") or config
        if "model_type" not in architecture:
            architecture["model_type"] = f"{config['model_type']}_vision_model"
        stated = _json(location, "preprocessor_config.json")
        if stated.get("do_normalize") is False:
            stated = {"image_mean": [0.0] * 3, "image_std": [1.0] * 3}
        mean, std = stated.get("image_mean"), stated.get("image_std")
    else:
        raise InputError(
            f"{location} has no config.json of timm or transformers, so its architecture is "
            "unknown. Name the architecture with --encoder, and its weights with --pretrained."
        )
    return Source(location, architecture, mean or _IMAGENET_MEAN, std or _IMAGENET_STD, location)


def full_name(name: str | Path) -> str:
    """A folder's absolute path, or a name without the prefixes that mean nothing more."""
    import timm

    name = re.sub(r"^(hf[_-]hub|local-dir):", "", str(name))
    if os.path.isdir(folder := os.path.expanduser(name)):
        return os.path.abspath(folder)
    short = name.removeprefix("timm/")
    return short if timm.is_model_pretrained(short) or short in timm.list_models() else name


def find_source(name: str | Path) -> Source:
    """``name`` is a folder, a model of timm, or one on the Hugging Face hub."""
    name = full_name(name)
    if os.path.isfile(os.path.expanduser(name)):
        raise InputError(
            f"the encoder {name} is a file. Give the folder that holds it and its config.json, or "
            "name the architecture with --encoder and this file with --pretrained."
        )
    if os.path.isdir(name) or re.fullmatch(r"\w[\w.-]*/[\w.-]+(@.+)?", name):
        return _from_files(name)
    if "/" in name or os.sep in name:
        raise InputError(f"there is no folder {name} to take the encoder from.")
    return _registered(name)
