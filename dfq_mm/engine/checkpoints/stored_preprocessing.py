"""Giving a checkpoint's weights the inputs that they were trained on."""

import os
from collections.abc import Mapping
from typing import Any

from mmengine import Config
from mmengine.runner import CheckpointLoader

from dfq_mm.engine.datasets.data_block import PARTS, site_datasets

# What a dataset fills in where its config is silent, and what a checkpoint means by leaving it out.
_FILLED_IN = {"slice_planes": [], "keep_small_pieces": False}


def keep_preprocessing(cfg: Config | dict[str, Any], meta: Mapping[str, Any]) -> None:
    """Take the settings that a config leaves to its datasets from a checkpoint instead."""
    stored = (meta.get("dataset_meta") or {}).get("dfq_mm", {}).get("preprocessing")
    if stored is not None:
        kept = {name: stored.get(name, absent) for name, absent in _FILLED_IN.items()}
        for _, dataset in site_datasets(cfg):
            dataset["preprocessing"] = kept | dict(dataset.get("preprocessing", {}))


def keep_runners_preprocessing(runner: Any, source: str | None, *, training: bool) -> None:
    """The same for the loaders that a runner has yet to build, and the file that it will load.

    Weights without an optimiser only start a new training, which they do not bind.
    """
    if source and os.path.isfile(os.path.expanduser(source)):
        content = CheckpointLoader.load_checkpoint(source, "cpu", logger="silent")
        loaders = {f"{part}_dataloader": getattr(runner, f"_{part}_dataloader") for part in PARTS}
        unbuilt = {name: loader for name, loader in loaders.items() if isinstance(loader, dict)}
        if not training or "optimizer" in content:
            keep_preprocessing(unbuilt, content.get("meta", {}))
