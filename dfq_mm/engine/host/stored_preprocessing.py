"""Giving a checkpoint's weights the inputs that they were trained on."""

from collections.abc import Mapping
from typing import Any

from mmengine import Config

from dfq_mm.engine.host.data_block import site_datasets

# What a dataset fills in where its config is silent, and what a checkpoint means by leaving it out.
_FILLED_IN = {"slice_planes": [], "keep_small_pieces": False}


def keep_preprocessing(cfg: Config, meta: Mapping[str, Any]) -> None:
    """Take the settings that a config leaves to its datasets from a checkpoint instead."""
    stored = (meta.get("dataset_meta") or {}).get("dfq_mm", {}).get("preprocessing")
    if stored is None:
        return
    for section in (cfg.get("data", {}), *(dataset for _, dataset in site_datasets(cfg))):
        if stated := section.get("preprocessing"):
            kept = {name: stored.get(name, absent) for name, absent in _FILLED_IN.items()}
            section["preprocessing"] = kept | dict(stated)
