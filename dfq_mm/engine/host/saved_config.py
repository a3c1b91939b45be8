"""Reading the config inside a checkpoint as data. mmengine would execute it."""

import ast
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from mmengine.registry import Registry

from dfq_mm.data.errors import InputError
from dfq_mm.engine.host.datasets import plain

STARTED_FROM = "sites_of_starting_weights"
WEIGHT_SOURCES = ("init_cfg", "pretrained", "checkpoint_path", "architecture")
_NOT_FOR_INFERENCE = ("init_cfg", "train_cfg", "checkpoint_path", "pretrained_cfg_overlay")


def _literal(node: ast.expr) -> Any:
    """``ast.literal_eval``, with ``dict(...)`` allowed as well."""
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and node.func.id == "dict":
        positional = [_literal(argument) for argument in node.args]
        return dict(*positional, **{str(word.arg): _literal(word.value) for word in node.keywords})
    if isinstance(node, ast.Dict):
        pairs = zip(node.keys, node.values, strict=True)
        return {_literal(key): _literal(value) for key, value in pairs if key is not None}
    if isinstance(node, ast.List | ast.Tuple):
        items = [_literal(item) for item in node.elts]
        return items if isinstance(node, ast.List) else tuple(items)
    return ast.literal_eval(node)


def saved_settings(meta: Mapping[str, Any]) -> dict[str, Any]:
    """The top-level settings of a checkpoint's config that are plain data."""
    settings = {}
    with suppress(SyntaxError, TypeError, ValueError):
        for statement in ast.parse(meta.get("cfg", "")).body:
            if isinstance(statement, ast.Assign) and isinstance(statement.targets[0], ast.Name):
                with suppress(TypeError, ValueError):
                    settings[statement.targets[0].id] = _literal(statement.value)
    return settings


def for_inference(model: Any, registry: Registry) -> Any:
    """A model's config without what trains or downloads, and with registered types only.

    A registry takes any other name as a Python object to import and call, such as ``os.system``.
    """
    if isinstance(model, list | tuple):
        return type(model)(for_inference(item, registry) for item in model)
    if not isinstance(model, dict):
        return model
    dropped = (*_NOT_FOR_INFERENCE, "sampler", "_scope_", "trust_remote_code")
    kept = {key: for_inference(v, registry) for key, v in model.items() if key not in dropped}
    if "pretrained" in kept:
        kept["pretrained"] = False if isinstance(kept["pretrained"], bool) else None
    if "type" in kept:
        name = str(kept["type"]).removeprefix(f"{registry.scope}.")
        if name not in registry.module_dict and name not in registry.root.module_dict:
            raise InputError(
                f"its model uses {name!r}, which {registry.scope} has not registered. If that is a "
                "module of your own, import it in Python before you load the checkpoint."
            )
        if name in ("TIMMBackbone", "HuggingFaceBackbone"):
            kept["pretrained"] = False
    return kept


def sites_seen(meta: Mapping[str, Any]) -> list[str]:
    """The sites that a checkpoint's weights were trained on, in its own run or before it."""
    block = (meta.get("dataset_meta") or {}).get("dfq_mm", {})
    return [*block.get("source_sites", []), *meta.get(STARTED_FROM, [])]


def differences(saved: Any, current: Any, ignored: tuple[str, ...], key: str) -> list[str]:
    """``KEY: saved → current`` wherever two sections differ, but for ``ignored`` prefixes."""
    if not (isinstance(saved, Mapping) and isinstance(current, Mapping)):
        return [] if plain(saved) == plain(current) else [f"{key}: {saved} → {current}"]
    return [
        found
        for name in sorted({*saved, *current}, key=str)
        if not str(name).startswith(ignored)
        for found in differences(saved.get(name), current.get(name), ignored, f"{key}.{name}")
    ]
