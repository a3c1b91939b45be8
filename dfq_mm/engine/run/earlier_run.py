"""Taking settings from an earlier run's checkpoint, which is read as data."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from mmengine import Config

from dfq_mm.data.errors import InputError
from dfq_mm.data.layouts import load_cases
from dfq_mm.data.splits import SPLIT_VERSION
from dfq_mm.engine.auto.planner import AUTO
from dfq_mm.engine.checkpoints.saved_config import FORMATS_WITH_CODE, keep_head, saved_settings
from dfq_mm.engine.checkpoints.stored_preprocessing import keep_preprocessing
from dfq_mm.engine.datasets.data_block import (
    data_settings,
    set_data,
    share_data,
    site_datasets,
    task_of,
)
from dfq_mm.engine.datasets.multi_site import SplitSettings, saved_split_version
from dfq_mm.engine.host.tasks import PACKAGES, SCOPES
from dfq_mm.engine.predicting.trained import read_checkpoint
from dfq_mm.engine.run.resuming import latest_checkpoint
from dfq_mm.engine.run.selection import BEST, LAST, is_whole
from dfq_mm.engine.run.training_settings import PLAN, write_out_methods

_OF_ONE_COMMAND = ("work_dir", "resume", "launcher", "experiment_name", "load_from")


def checkpoint_in(folder: Path) -> Path:
    """Any checkpoint of a run. The chosen weights come first, since training never removes them."""
    chosen = (folder / name for name in (BEST, LAST) if is_whole(folder / name))
    if (found := next(chosen, None) or latest_checkpoint(folder)) is None:
        raise InputError(f"--like {folder} holds no checkpoint. Name an earlier run's --work-dir.")
    return found


def _texts(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """Each string in a config, with the name of its setting."""
    if isinstance(value, str):
        yield key, value
    elif isinstance(value, Mapping):
        for name, item in value.items():
            yield from _texts(item, str(name))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _texts(item, key)


def _could_run_code(key: str, text: str) -> bool:
    """A registry imports a name that it does not know, and some parts unpickle a named file."""
    module, dot, _ = text.replace(":", ".").replace("-", "").partition(".")
    if dot and text.rpartition(".")[2] in (*FORMATS_WITH_CODE, "py"):
        return True
    is_name = module.isidentifier() and (bool(dot) or key.endswith(("type", "scope_")))
    return is_name and (module == "__main__" or find_spec(module) is not None)


def stored_plan(checkpoint: Path, options: Sequence[str]) -> Config:
    """The config that ``auto`` planned for a run, with the options of that run's command.

    It may name code only where this command's ``options`` name the same.
    """
    meta = read_checkpoint(checkpoint).get("meta", {})
    settings = saved_settings(meta)
    method = settings.get("method")
    if not (PLAN in settings or method == AUTO or f"method={method}" in options):
        raise InputError(
            f"{checkpoint} belongs to a run of {method}, not of {AUTO}. Name that run's config, "
            "or use another --work-dir."
        )
    for name in _OF_ONE_COMMAND:
        settings.pop(name, None)
    # The runner gave each dataset a copy of the data block, which options would not reach.
    data = settings.get("data", {})
    for _, dataset in site_datasets(settings):
        for key in data:
            dataset.pop(key, None)
    # mmengine sorts the keys of the config that it saves, and so reorders the structures.
    data["labels"] = meta["dataset_meta"]["dfq_mm"]["labels"]
    built = {**settings, "data": data.get("pipeline"), "method": None, "custom_imports": None}
    for key, text in _texts(built):
        if _could_run_code(key, text) and not any(text in option for option in options):
            raise InputError(
                f"the plan in {checkpoint} names {text}, which could run code. If the run is "
                "yours, repeat its --cfg-options."
            )
    cfg = Config(settings)
    cfg.custom_imports = {"imports": [PACKAGES[task_of(cfg)]]}
    cfg.default_scope = SCOPES[task_of(cfg)]
    return cfg


def take_defaults(cfg: Config, checkpoint: Path) -> None:
    """State in a new run's config what it leaves open, as an earlier run had it."""
    content = read_checkpoint(checkpoint)
    meta = content.get("meta", {})
    write_out_methods(cfg, content)
    keep_head(cfg.model, meta)
    block, data = meta.get("dataset_meta", {}).get("dfq_mm"), data_settings(cfg)
    if not (block and data):
        return
    version = saved_split_version(block["data"])
    if "split_version" not in data and version != SPLIT_VERSION:
        split = SplitSettings.among(data)
        # The first version would train on the target's patients who are at a source too.
        if not split.apply(load_cases(split.data_root)).left_out:
            set_data(cfg, {"split_version": version})
    same_sources = block["data"]["target_site"] == data.get("target_site")
    # Planes that were found for other sources need not suit these.
    if same_sources or not any(
        map(block["preprocessing"].get, ("slice_planes", "keep_small_pieces"))
    ):
        share_data(shared := copy.deepcopy(cfg))
        keep_preprocessing(shared, meta)
        _, dataset = next(site_datasets(shared))
        set_data(cfg, {"preprocessing": dataset["preprocessing"]})
