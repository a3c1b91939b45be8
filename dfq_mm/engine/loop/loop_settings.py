"""Finding the mistakes in ``train_cfg`` that need neither a network nor data to show."""

import inspect
from collections.abc import Mapping
from typing import Any

from dfq_mm.core.augment import build_augmentations
from dfq_mm.core.contract.combined import Methods, as_list
from dfq_mm.core.settings import check_keys
from dfq_mm.engine.host.tasks import Task
from dfq_mm.engine.loop.episodic_loop import with_etta
from dfq_mm.engine.loop.fast import FastSettings
from dfq_mm.engine.loop.loops import SiteTrainLoop


def check_loop(train_cfg: Mapping[str, Any], task: str, sites: int, batch_size: int) -> None:
    """Raise the ``ValueError`` that one of our loops would, with that many source sites.

    Any other loop is not checked.
    """
    settings = dict(train_cfg)
    if (kind := settings.pop("type", None)) == "EpisodicTrainLoop":
        settings = with_etta(settings)
    elif kind != "SiteTrainLoop":
        return
    settings.pop("_scope_", None)
    _runner, _dataloader, *keys = inspect.signature(SiteTrainLoop).parameters
    check_keys(settings, keys, "train_cfg.")
    FastSettings.from_config(settings.get("fast", True))
    build_augmentations(settings.get("augmentations"))
    Task.load_host(task)  # It registers the methods that need a head.
    methods = Methods(as_list(settings.get("methods")))
    methods.check_task(task)
    methods.batches(sites, batch_size)
