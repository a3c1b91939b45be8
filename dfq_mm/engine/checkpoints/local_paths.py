"""Keeping local paths out of the checkpoints that are handed on, and still finding their data.

In place of the data's path, such a checkpoint holds a random key. What the key stands for is noted
in the run's folder and, for a checkpoint that is copied out of that, in the user's cache.
"""

import ast
import os
import uuid
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from dfq_mm.data.storage.cache import cache_root
from dfq_mm.data.storage.records import digest, load_object, read_record, write_record
from dfq_mm.engine.checkpoints.saved_config import LOCAL_PATH, NOT_FOR_INFERENCE
from dfq_mm.engine.datasets.multi_site import saved_split_version
from dfq_mm.metrics.results import SUMMARY

_KEY, _LOCATIONS = "dfq_mm_data_key", ".data_locations.json"
_PATH_SETTINGS = ("data_root", "work_dir", "load_from", "checkpoint", "out_dir", "save_dir")


def _block(meta: Mapping[str, Any]) -> dict[str, Any]:
    return (meta.get("dataset_meta") or {}).get("dfq_mm") or {}


def _cached_location(key: str) -> Path:
    return cache_root() / "data-locations" / f"{digest(key, 24)}.json"


def _note_location(data_root: str, folder: Path) -> str:
    """Returns the key. The relative path serves when the run and its data are moved together."""
    root = os.path.abspath(os.path.expanduser(data_root))
    paths = [root]
    with suppress(ValueError):  # Windows has no relative path to another drive.
        paths.append(os.path.relpath(os.path.realpath(root), folder.resolve()))
    known = read_record(folder / _LOCATIONS).get("locations", {})
    key = next((key for key in known if known[key] == paths), uuid.uuid4().hex)
    write_record(folder / _LOCATIONS, {"locations": known | {key: paths}})
    with suppress(OSError):
        write_record(_cached_location(key), {"locations": {key: paths[:1]}})
    return key


def data_roots(checkpoint: str | Path, meta: Mapping[str, Any]) -> list[str]:
    """The existing places where a checkpoint's training data may be, the likeliest first."""
    folder, key = Path(checkpoint).resolve().parent, str(meta.get(_KEY))
    paths = []
    for record in (folder / _LOCATIONS, _cached_location(key)):
        noted = read_record(record).get("locations", {}).get(key, ())
        paths += [folder / path for path in noted]
    # A periodic checkpoint holds the path as it was typed, as does any that has no key.
    stated = os.path.expanduser(_block(meta).get("data", {}).get("data_root") or LOCAL_PATH)
    trained = folder / load_object(folder / SUMMARY).get("started_from", Path(checkpoint).name)
    summary = load_object(trained.parent / SUMMARY)
    in_summary = summary.get("data_root") if summary.get("checkpoint") == trained.name else None
    paths += [stated, in_summary] if os.path.isabs(stated) else [in_summary, stated]
    existing = (os.path.abspath(path) for path in paths if path and os.path.exists(path))
    return list(dict.fromkeys(existing))


def training_data(checkpoint: str | Path, meta: Mapping[str, Any]) -> dict[str, Any]:
    """The settings of a checkpoint's split. They have a ``data_root`` if the data can be found."""
    data = {k: v for k, v in _block(meta).get("data", {}).items() if k != "data_root"}
    data["split_version"] = saved_split_version(data)
    roots = data_roots(checkpoint, meta)
    return data | {"data_root": roots[0]} if roots else data


def _is_local(text: object, setting: str) -> bool:
    if not isinstance(text, str) or "://" in text:
        return False
    on_disk = os.sep in text and os.path.exists(text)
    return setting in _PATH_SETTINGS or on_disk or os.path.isabs(os.path.expanduser(text))


def _settings_in(node: ast.AST, setting: str) -> list[tuple[str, ast.AST]]:
    """A node's values, each with the name of the setting that it is, or is an item of."""
    if isinstance(node, ast.Assign):
        return [(ast.unparse(node.targets[0]), node.value)]
    if isinstance(node, ast.Dict):
        names = (str(getattr(key, "value", "")) for key in node.keys)
        return list(zip(names, node.values, strict=True))
    return [
        (str(child.arg), child.value) if isinstance(child, ast.keyword) else (setting, child)
        for child in ast.iter_child_nodes(node)
    ]


def _blank_paths(node: ast.AST, setting: str = "", needed: bool = False) -> None:
    """``needed``: whether ``node`` is a part of the model that building the network reads."""
    if isinstance(node, ast.Constant) and not needed and _is_local(node.value, setting):
        node.value = LOCAL_PATH
    settings, unneeded = _settings_in(node, setting), {*NOT_FOR_INFERENCE, "pretrained"}
    if "architecture" in dict(settings):
        unneeded.add("model_name")
    for name, value in settings:
        is_model = isinstance(node, ast.Assign) and name == "model"
        _blank_paths(value, name, is_model or (needed and name not in unneeded))


def remove_local_paths(checkpoint: dict[str, Any], folder: str | Path) -> None:
    """Change a checkpoint that is about to be saved in ``folder``."""
    meta = checkpoint["meta"]
    data_root = _block(meta).get("data", {}).get("data_root")
    if data_root not in (None, LOCAL_PATH):
        meta[_KEY] = _note_location(data_root, Path(folder))
    # mmengine keeps a second copy of the config and the dataset's description in its message hub.
    runtime = checkpoint.get("message_hub", {}).get("runtime_info", {})
    for copy in (meta, runtime):
        if "cfg" in copy:
            _blank_paths(config := ast.parse(copy["cfg"]))
            copy["cfg"] = ast.unparse(config) + "\n"
        if "data" in _block(copy):
            _block(copy)["data"]["data_root"] = LOCAL_PATH
    for name in runtime:
        if name.startswith(("last_ckpt", "best_ckpt", "publish_ckpt")):
            runtime[name] = LOCAL_PATH
