"""Keeping local paths out of the checkpoints that are handed on, and still finding their data.

In place of the data's path, such a checkpoint holds a random key. What the key stands for is noted
in the run's folder and, for a checkpoint that is copied out of that, in the user's cache.
"""

import os
import uuid
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from dfq_mm.data.storage.cache import cache_root
from dfq_mm.data.storage.literals import config_source
from dfq_mm.data.storage.records import digest, load_object, read_record, write_record
from dfq_mm.engine.checkpoints.saved_config import (
    LOCAL_PATH,
    NOT_FOR_INFERENCE,
    dataset_block,
    saved_settings,
)
from dfq_mm.metrics.results import SUMMARY

_KEY, _LOCATIONS = "dfq_mm_data_key", ".data_locations.json"
_PATH_SETTINGS = ("data_root", "work_dir", "load_from", "checkpoint", "out_dir", "save_dir")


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
    stated = os.path.expanduser(dataset_block(meta).get("data", {}).get("data_root") or LOCAL_PATH)
    trained = folder / load_object(folder / SUMMARY).get("started_from", Path(checkpoint).name)
    summary = load_object(trained.parent / SUMMARY)
    in_summary = summary.get("data_root") if summary.get("checkpoint") == trained.name else None
    paths += [stated, in_summary] if os.path.isabs(stated) else [in_summary, stated]
    existing = (os.path.abspath(path) for path in paths if path and os.path.exists(path))
    return list(dict.fromkeys(existing))


def training_data(checkpoint: str | Path, meta: Mapping[str, Any]) -> dict[str, Any]:
    """The settings of a checkpoint's split. They have a ``data_root`` if the data can be found."""
    data = {k: v for k, v in dataset_block(meta).get("data", {}).items() if k != "data_root"}
    roots = data_roots(checkpoint, meta)
    return data | {"data_root": roots[0]} if roots else data


def _is_local(text: object, setting: str) -> bool:
    if not isinstance(text, str) or "://" in text:
        return False
    on_disk = os.sep in text and os.path.exists(text)
    return setting in _PATH_SETTINGS or on_disk or os.path.isabs(os.path.expanduser(text))


def _without_paths(value: Any, setting: str, needed: bool) -> Any:
    """``needed``: whether ``value`` is a part of the model that building the network reads."""
    if isinstance(value, dict):
        unneeded = {*NOT_FOR_INFERENCE, "pretrained", *["model_name"] * ("architecture" in value)}
        return {
            name: _without_paths(item, name, needed and name not in unneeded)
            for name, item in value.items()
        }
    if isinstance(value, list | tuple):
        return type(value)(_without_paths(item, setting, needed) for item in value)
    return LOCAL_PATH if not needed and _is_local(value, setting) else value


def remove_local_paths(checkpoint: dict[str, Any], folder: str | Path) -> None:
    """Change a checkpoint that is about to be saved in ``folder``."""
    meta = checkpoint["meta"]
    data_root = dataset_block(meta).get("data", {}).get("data_root")
    if data_root not in (None, LOCAL_PATH):
        meta[_KEY] = _note_location(data_root, Path(folder))
    # mmengine keeps a second copy of the config and the dataset's description in its message hub.
    runtime = checkpoint.get("message_hub", {}).get("runtime_info", {})
    for copy in (meta, runtime):
        if "cfg" in copy:
            settings = saved_settings(copy).items()
            copy["cfg"] = config_source(
                {k: _without_paths(v, k, k == "model") for k, v in settings}
            )
        if "data" in dataset_block(copy):
            dataset_block(copy)["data"]["data_root"] = LOCAL_PATH
    for name in runtime:
        if name.startswith(("last_ckpt", "best_ckpt", "publish_ckpt")):
            runtime[name] = LOCAL_PATH
