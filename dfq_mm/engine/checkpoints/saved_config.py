"""Reading the config inside a checkpoint as data. mmengine would execute it."""

import ast
import logging
from collections.abc import Mapping
from contextlib import AbstractContextManager, suppress
from typing import Any
from unittest import mock

from mmengine import ConfigDict, DefaultScope
from mmengine.logging import MMLogger
from mmengine.registry import MODELS, Registry

from dfq_mm.data.errors import InputError
from dfq_mm.data.storage.literals import read_literal
from dfq_mm.data.storage.records import paired_settings
from dfq_mm.engine.datasets.multi_site import plain
from dfq_mm.engine.host.tasks import SCOPES
from dfq_mm.engine.host.type_names import HUB_BACKBONES, imported, with_names

#: In a checkpoint's meta: the sites of the weights that it began with, the marks of the images
#: that it has seen, and a digest of each site's files.
STARTED_FROM, SEEN, DATA_RECORD = "sites_of_starting_weights", "dfq_mm_seen", "dfq_mm_data"
#: In its runtime information: the defaults that ``RDWTLossHook`` and ``DFQHead`` trained with.
WHITENING_DEFAULTS, HEAD_REDUCTION = "dfq_mm_whitening_defaults", "dfq_mm_head_reduction"
#: Stands for each path in a checkpoint that is made to be handed on.
LOCAL_PATH = "<local path>"
WEIGHT_SOURCES = ("init_cfg", "pretrained", "checkpoint_path", "architecture")
NOT_FOR_INFERENCE = (
    *("init_cfg", "train_cfg", "sampler", "class_weight", "_scope_"),
    *("checkpoint_path", "pretrained_cfg_overlay", "trust_remote_code"),
)
# transformers takes such a setting as the name of a kernel to download and import.
_KERNEL_KEYS = ("attn_implementation", "experts_implementation")
# Several parts pass a file's name to mmengine.load, which runs code from these formats.
FORMATS_WITH_CODE = ("pkl", "pickle", "yaml", "yml")


def dataset_block(meta: Mapping[str, Any]) -> dict[str, Any]:
    """What a multi-site dataset says of its split, labels and preprocessing. Empty for others."""
    return (meta.get("dataset_meta") or {}).get("dfq_mm") or {}


def saved_settings(meta: Mapping[str, Any]) -> dict[str, Any]:
    """The top-level settings of a checkpoint's config that are plain data."""
    settings = {}
    with suppress(SyntaxError, TypeError, ValueError):
        for statement in ast.parse(meta.get("cfg", "")).body:
            if isinstance(statement, ast.Assign) and isinstance(statement.targets[0], ast.Name):
                with suppress(TypeError, ValueError):
                    settings[statement.targets[0].id] = read_literal(statement.value)
    task = "segmentation" if "decode_head" in settings.get("model", ()) else "classification"
    return with_names(settings, task, SCOPES[task])


def _for_inference(model: Any) -> Any:
    """A model's config without what trains, downloads or unpickles."""
    if isinstance(model, list | tuple):
        return type(model)(map(_for_inference, model))
    if isinstance(model, str) and model.rpartition(".")[2] in FORMATS_WITH_CODE:
        raise InputError(f"its model would open {model}, which could run code.")
    if not isinstance(model, dict):
        return model
    settings = {
        key: _for_inference(value)
        for key, value in model.items()
        if key not in NOT_FOR_INFERENCE and not str(key).lstrip("_").startswith(_KERNEL_KEYS)
    }
    if "pretrained" in settings:
        settings["pretrained"] = False if isinstance(settings["pretrained"], bool) else None
    if str(settings.get("type")).endswith(HUB_BACKBONES):
        settings["pretrained"] = False
    return settings


def _registered_names_only(scope: str) -> AbstractContextManager[object]:
    """A registry takes any other name as a Python object to import, such as ``os.system``.

    Names reach it not only as ``type``, but as ``norm_layer``, ``conv_type`` and others.
    """

    def get(registry: Registry, key: str) -> Any:
        name = str(key).removeprefix(f"{scope}.")
        for each in (registry, registry.root.children.get(scope, registry), registry.root):
            each.import_from_location()
            if name in each.module_dict:
                return each.module_dict[name]
            if any(entry is imported(name) for entry in each.module_dict.values()):
                return imported(name)
        raise InputError(
            f"its model uses {key!r}, which {scope} has not registered. If that is a "
            "module of your own, import it in Python before you load the checkpoint."
        )

    return mock.patch.object(Registry, "get", get)


def build_saved_model(model: Any, scope: str) -> Any:
    """Build a checkpoint's model from registered parts. Nothing that it names is imported."""
    # mmpretrain's TIMMBackbone would print its shapes, and add them to the latest run's log.
    quiet = mock.patch.object(MMLogger, "isEnabledFor", lambda _, level: level >= logging.WARNING)
    with quiet, DefaultScope.overwrite_default_scope(scope), _registered_names_only(scope):
        return MODELS.children[scope].build(ConfigDict(_for_inference(model)))


def sites_seen(meta: Mapping[str, Any]) -> list[str]:
    """The sites that a checkpoint's weights were trained on, in its own run or before it."""
    return [*dataset_block(meta).get("source_sites", []), *meta.get(STARTED_FROM, [])]


def differences(saved: Any, current: Any, ignored: tuple[str, ...], key: str) -> list[str]:
    """``KEY: saved → current`` wherever two sections differ, but for ``ignored`` prefixes."""
    pairs = paired_settings(saved, current, key, ignored=ignored)
    changed = (pair for pair in pairs if plain(pair[1]) not in (plain(pair[2]), LOCAL_PATH))
    return [f"{name}: {old} → {new}" for name, old, new in changed]
