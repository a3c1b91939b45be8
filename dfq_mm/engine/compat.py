"""Fixes that let the OpenMMLab packages run on current PyTorch, each guarded by its condition."""

import importlib.machinery
import importlib.util
import itertools
import os
import pickle
import re
import sys
import types
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from mmengine.dataset import InfiniteSampler
from mmengine.dist import barrier, is_main_process
from mmengine.logging import HistoryBuffer
from mmengine.runner import CheckpointLoader, IterBasedTrainLoop
from mmengine.runner.loops import _InfiniteDataloaderIterator

from dfq_mm.data.errors import InputError


class _MissingOps(types.ModuleType):
    def __getattr__(self, name: str) -> Callable[..., None]:
        if name.startswith("__"):
            raise AttributeError(name)

        def missing(*_args: object, **_kwargs: object) -> None:
            raise InputError(
                f"this model calls mmcv's compiled operator {name}, which mmcv-lite lacks. "
                "Uninstall mmcv-lite and install a full mmcv 2.1."
            )

        return missing


def _stand_in_for_compiled_ops() -> None:
    """mmsegmentation 1.2.2 imports ``mmcv._ext`` with its models, and mmcv-lite has none."""
    if "mmcv._ext" not in sys.modules and importlib.util.find_spec("mmcv._ext") is None:
        module = sys.modules["mmcv._ext"] = _MissingOps("mmcv._ext")
        module.__spec__ = importlib.machinery.ModuleSpec("mmcv._ext", None)


def _history_statistic(owner: object, name: str) -> Any:
    if owner is not HistoryBuffer or name not in ("min", "max", "mean", "current"):
        raise pickle.UnpicklingError("Unsupported global: builtins.getattr")
    return getattr(HistoryBuffer, name)


def _allow_log_history() -> None:
    """torch ≥ 2.6 loads weights only, but mmengine 0.10 pickles its log history beside them."""
    if torch.__version__ < "2.6":
        return
    rebuilders: dict[str, Any] = {
        "_reconstruct": np.zeros(0).__reduce__()[0],
        "scalar": np.float64(0).__reduce__()[0],
    }
    allowed: list[Any] = [HistoryBuffer, np.ndarray, np.dtype]
    allowed += {type(np.dtype(code)) for code in "?bBhHiIlLqQefdU"}
    # numpy 2 renamed its core module, and checkpoints of either age must open.
    for core, (name, function) in itertools.product(("core", "_core"), rebuilders.items()):
        allowed.append((function, f"numpy.{core}.multiarray.{name}"))
    allowed.append((_history_statistic, "builtins.getattr"))
    torch.serialization.add_safe_globals(allowed)


def _loaded_safely(source: str, load: Callable[..., Any]) -> Any:
    try:
        # Before torch 2.6 there is no way to allow the log history without allowing code.
        checkpoint = load(weights_only=torch.__version__ >= "2.6")
    except pickle.UnpicklingError as error:
        found = re.search(r"(?:GLOBAL|Unsupported global:) (?:GLOBAL )?([\w.]+)", str(error))
        if found is None:
            raise InputError(f"{source} is not a PyTorch checkpoint of plain weights.") from None
        raise InputError(
            f"{source} is refused: beside weights it holds {found[1]}, which could run code. "
            "Ask its author for a file with the state_dict alone."
        ) from None
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, EOFError, KeyError, IndexError, ValueError) as error:
        raise InputError(f"{source} is damaged, or is no PyTorch checkpoint: {error}") from None
    # Runner.resume executes meta["config"] as Python. Only mmcv 1.x wrote that key.
    meta = checkpoint.get("meta") if isinstance(checkpoint, dict) else None
    if isinstance(meta, dict) and "config" in meta:
        meta["config_text"] = meta.pop("config")
    return checkpoint


def _load_file(filename: str, map_location: Any = None) -> Any:
    path = os.path.expanduser(filename)
    if not os.path.isfile(path):
        raise FileNotFoundError(f"{path} can not be found.")
    return _loaded_safely(path, lambda **safety: torch.load(path, map_location, **safety))


def _load_url(url: str, map_location: Any = None, model_dir: str | None = None) -> Any:
    """mmengine 0.10 opens downloads through torch.hub, whose default is to allow code."""

    def download(**safety: bool) -> Any:
        return torch.hub.load_state_dict_from_url(
            url, model_dir, map_location, progress=sys.stderr.isatty(), **safety
        )

    if not is_main_process():
        barrier()
    checkpoint = _loaded_safely(url, download)
    if is_main_process():
        barrier()
    return checkpoint


def _seek_on_resume() -> None:
    """mmengine 0.10's ``IterBasedTrainLoop`` resumes by loading and dropping every past batch."""
    stock_run = IterBasedTrainLoop.run
    if not any("Advance dataloader" in str(constant) for constant in stock_run.__code__.co_consts):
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


def apply() -> None:
    """Install the fixes. ``dfq_mm.engine`` does so once, when it is imported."""
    _stand_in_for_compiled_ops()
    _allow_log_history()
    CheckpointLoader.register_scheme("", _load_file, force=True)
    CheckpointLoader.register_scheme(("http://", "https://"), _load_url, force=True)
    _seek_on_resume()
