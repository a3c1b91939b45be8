"""Fixes that let the OpenMMLab packages run on current Python and PyTorch, where needed."""

import glob
import importlib.machinery
import itertools
import os
import pickle
import pkgutil
import re
import sys
import types
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from http.client import HTTPException
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from urllib.error import URLError
from urllib.parse import urlparse

import mmengine.device.utils
import mmengine.runner.checkpoint
import torch
from filelock import FileLock
from mmengine.config.utils import MODULE2PACKAGE
from mmengine.dataset import InfiniteSampler
from mmengine.logging import HistoryBuffer
from mmengine.runner import CheckpointLoader, IterBasedTrainLoop
from mmengine.runner.loops import _InfiniteDataloaderIterator

from dfq_mm.data.errors import InputError
from dfq_mm.data.storage.files import atomic_path, remove_half_written
from dfq_mm.data.storage.records import digest
from dfq_mm.engine.backbones.pretrained import REMEDY
from dfq_mm.engine.checkpoints.migrations import upgrade
from dfq_mm.inference.checkpoints import NUMPY_GLOBALS, load_checkpoint
from dfq_mm.metrics.run_records import installed_versions


class _MissingOps(types.ModuleType):
    def __getattr__(self, name: str) -> Callable[..., None]:
        if name.startswith("__"):
            raise AttributeError(name)

        def missing(*_args: object, **_kwargs: object) -> None:
            raise InputError(
                f"this model calls mmcv's compiled operator {name}, which this mmcv lacks. "
                "Replace mmcv-lite by a full mmcv 2.1, or onedl-mmcv by a compiled build."
            )

        return missing


def _stand_in_for_compiled_ops() -> None:
    """mmsegmentation 1.2.2 imports ``mmcv._ext`` with its models, and mmcv-lite has none."""
    if "mmcv._ext" not in sys.modules and find_spec("mmcv._ext") is None:
        module = sys.modules["mmcv._ext"] = _MissingOps("mmcv._ext")
        module.__spec__ = importlib.machinery.ModuleSpec("mmcv._ext", None)


def _restore_find_loader() -> None:
    """mmengine up to 0.10.7 calls ``pkgutil.find_loader``, which Python 3.14 has dropped."""
    if not hasattr(pkgutil, "find_loader"):
        vars(pkgutil)["find_loader"] = lambda name: getattr(find_spec(name), "loader", None)


def set_host_device(device: torch.device) -> None:
    """mmengine picks its device as it is imported, MPS on a Mac, and has no setting for it."""
    mmengine.device.utils.DEVICE = device.type


def _history_statistic(owner: object, name: str) -> Any:
    if owner is not HistoryBuffer or name not in ("min", "max", "mean", "current"):
        raise pickle.UnpicklingError("Unsupported global: builtins.getattr")
    return getattr(HistoryBuffer, name)


def _allow_log_history() -> None:
    """torch loads weights only, which stops mmengine 0.10's resume, load_from and init_model."""
    history: list[Any] = [HistoryBuffer, (_history_statistic, "builtins.getattr")]
    torch.serialization.add_safe_globals(NUMPY_GLOBALS + history)


def _load_file(filename: str, map_location: Any = None) -> Any:
    """mmengine up to 0.10.7 leaves it to torch's version and environment whether a file runs."""
    path = os.path.expanduser(filename)
    if not os.path.isfile(path):
        raise FileNotFoundError(f"{path} can not be found.")
    # Any other library's safe_globals context may have withdrawn these entries.
    _allow_log_history()
    checkpoint = load_checkpoint(path, map_location)
    # Runner.resume (mmengine up to 0.10.7) executes meta["config"], which only mmcv 1.x wrote.
    meta = checkpoint.get("meta") if isinstance(checkpoint, dict) else None
    if isinstance(meta, dict):
        if "config" in meta:
            meta["config_text"] = meta.pop("config")
        upgrade(checkpoint)
    return checkpoint


def _load_url(url: str, map_location: Any = None, model_dir: str | None = None) -> Any:
    """mmengine up to 0.10.7 opens downloads through torch.hub, whose default is to allow code.

    torch.hub, up to 2.14, also caches a download that was cut short. Here a file enters the cache
    only once it has been read, and one that cannot be read is downloaded again.
    """
    folder = Path(model_dir or Path(torch.hub.get_dir(), "checkpoints"))
    name = Path(urlparse(url).path).name
    # torch.hub goes by the name, which tells two files apart only if it holds their hash.
    path = folder / (name if re.search(r"[-_][0-9a-f]{6,}\.", name) else f"{digest(url, 8)}-{name}")
    unusable = suppress(FileNotFoundError, InputError)
    with unusable:
        return _load_file(str(path), map_location)
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{path}.lock"):
        with unusable:  # Another process may have held the lock to download it.
            return _load_file(str(path), map_location)
        remove_half_written(folder, f"{glob.escape(path.name)}*")
        with atomic_path(path) as temporary:
            try:
                torch.hub.download_url_to_file(url, str(temporary), progress=sys.stderr.isatty())
                return _load_file(str(temporary), map_location)
            except (InputError, URLError, HTTPException, ConnectionError, TimeoutError) as error:
                cause = str(error).replace(str(temporary), "the download")
                raise InputError(
                    f"cannot get {url}: {cause}\nThe same command tries again. {REMEDY}"
                ) from None


def _seek_on_resume() -> None:
    """Up to mmengine 0.10.7, ``IterBasedTrainLoop`` resumes by loading every past batch."""
    stock_run = IterBasedTrainLoop.run
    advances = any("Advance dataloader" in str(text) for text in stock_run.__code__.co_consts)
    # onedl-mmengine skips them by itself.
    if not advances or hasattr(_InfiniteDataloaderIterator, "skip_iter"):
        return

    def run(loop: Any) -> Any:
        loader = loop.dataloader
        sampler = getattr(loader, "sampler", None)
        seekable = type(sampler) is InfiniteSampler or hasattr(sampler, "seek")
        if loop.iter > 0 and seekable and loader.batch_size:
            position = loop.iter * loader.batch_size
            if isinstance(sampler, InfiniteSampler):
                sampler.indices = itertools.islice(sampler._indices_of_rank(), position, None)
            else:
                loader.sampler.seek(position)
            dropped = itertools.repeat(None, loop.iter)
            loop.dataloader_iterator = itertools.chain(dropped, _InfiniteDataloaderIterator(loader))
        return stock_run(loop)

    IterBasedTrainLoop.run = run


def _suit_onedl() -> None:
    """Two faults of onedl-mmengine 0.10.12."""
    # It looks for a "mmseg::" base under the original's name, and failing that as a module.
    if installed_versions(["onedl-mmsegmentation"]):
        MODULE2PACKAGE["mmseg"] = "mmseg"
    # What it cannot read as data from an object store, it runs.
    if hasattr(loaders := mmengine.runner.checkpoint, "_safe_torch_load"):
        loaders._safe_torch_load = partial(loaders._safe_torch_load, weights_only=True)


def apply() -> None:
    """Install the fixes. ``dfq_mm.engine`` does so once, when it is imported."""
    _stand_in_for_compiled_ops()
    _restore_find_loader()
    # For mmengine's own Runner, with our parts in it. SiteRunner sets the device itself.
    if mmengine.device.get_device() == "mps":
        set_host_device(torch.device("cpu"))
    _allow_log_history()
    # These two are for every version: no checkpoint may run code.
    CheckpointLoader.register_scheme("", _load_file, force=True)
    CheckpointLoader.register_scheme(("http://", "https://"), _load_url, force=True)
    # Its loaders of torchvision://, open-mmlab:// and mmcls:// call this directly.
    mmengine.runner.checkpoint.load_from_http = _load_url
    _seek_on_resume()
    _suit_onedl()
