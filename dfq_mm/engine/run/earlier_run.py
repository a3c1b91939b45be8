"""Taking settings from an earlier run's checkpoint, which is read as data."""

from collections.abc import Iterator, Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from mmengine import Config

from dfq_mm.data.errors import InputError
from dfq_mm.data.layouts import load_cases
from dfq_mm.data.splits import SPLIT_VERSION
from dfq_mm.engine.auto.planner import AUTO
from dfq_mm.engine.checkpoints.files import is_whole, latest_checkpoint, read_checkpoint
from dfq_mm.engine.checkpoints.migrations import upgrade_config
from dfq_mm.engine.checkpoints.saved_config import FORMATS_WITH_CODE, dataset_block, saved_settings
from dfq_mm.engine.datasets.data_block import data_settings, set_data, site_datasets, task_of
from dfq_mm.engine.datasets.multi_site import SplitSettings
from dfq_mm.engine.host.tasks import PACKAGES, SCOPES
from dfq_mm.engine.run.selection import BEST, LAST
from dfq_mm.engine.run.training_settings import PLAN, write_out_methods

_OF_ONE_COMMAND = ("work_dir", "resume", "launcher", "experiment_name", "load_from")
# What a dataset fills in where its config is silent, and what a checkpoint means by leaving it out.
_FILLED_IN = {"slice_planes": [], "keep_small_pieces": False, "window": None}


def checkpoint_in(folder: Path) -> Path:
    """Any checkpoint of a run. The chosen weights come first, since training never removes them."""
    chosen = (folder / name for name in (BEST, LAST) if is_whole(folder / name))
    if (checkpoint := next(chosen, None) or latest_checkpoint(folder)) is None:
        raise InputError(f"--like {folder} holds no checkpoint. Name an earlier run's --work-dir.")
    return checkpoint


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
    meta = read_checkpoint(checkpoint, "meta")["meta"]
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
    data["labels"] = dataset_block(meta)["labels"]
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


def keep_preprocessing(cfg: Config | dict[str, Any], meta: Mapping[str, Any]) -> None:
    """Take from a checkpoint the preprocessing that a config leaves to its datasets."""
    if stored := dataset_block(meta).get("preprocessing"):
        filled_in = {name: stored.get(name, unset) for name, unset in _FILLED_IN.items()}
        for section in (cfg.get("data", {}), *(dataset for _, dataset in site_datasets(cfg))):
            if "preprocessing" in section:
                section["preprocessing"] = filled_in | dict(section["preprocessing"])


def _earlier_split(cfg: Config, meta: Mapping[str, Any]) -> dict[str, int]:
    """The checkpoint's version of the split, where a config leaves that open and would differ."""
    version = dataset_block(meta).get("data", {}).get("split_version", SPLIT_VERSION)
    is_open = version != SPLIT_VERSION and "split_version" not in (data_settings(cfg) or {})
    return {"split_version": version} if is_open else {}


def continue_run(cfg: Config) -> Path | None:
    """Give the config of a resumed run what it leaves open. Returns what it resumes from, if any.

    Weights without an optimiser, such as ``best.pth``, only start a new run.
    """
    if not cfg.get("resume"):
        return None
    load_from = Path(cfg.get("load_from") or "").expanduser()
    path = latest_checkpoint(cfg.get("work_dir") or "") or load_from
    if not path.is_file() or "optimizer" not in (checkpoint := read_checkpoint(path, "meta")):
        return None
    upgrade_config(cfg, checkpoint["meta"])
    keep_preprocessing(cfg, checkpoint["meta"])
    set_data(cfg, _earlier_split(cfg, checkpoint["meta"]))
    return path


def take_defaults(cfg: Config, path: Path) -> None:
    """State in a new run's config what it leaves open, as an earlier run had it."""
    checkpoint = read_checkpoint(path, "meta")
    meta = checkpoint["meta"]
    upgrade_config(cfg, meta)
    write_out_methods(cfg, checkpoint)
    block, data = dataset_block(meta), data_settings(cfg)
    if not (block and data):
        return
    split = SplitSettings.among(data)
    # The first version would train on the target's patients who are at a source too.
    if _earlier_split(cfg, meta) and not split.apply(load_cases(split.data_root)).left_out:
        set_data(cfg, _earlier_split(cfg, meta))
    # Planes that were found for other sources need not suit these.
    same_sources = block["data"]["target_site"] == data.get("target_site")
    if same_sources or not block["preprocessing"].keys() & {"slice_planes", "keep_small_pieces"}:
        keep_preprocessing(cfg, meta)
