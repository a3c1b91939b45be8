"""``dfq_mm.train``."""

import multiprocessing
import random
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Literal

import numpy as np

from dfq_mm.api.arguments import api_function
from dfq_mm.data.storage.once import reading_once
from dfq_mm.metrics.finished_run import FinishedRun


@api_function
def train(
    data_root: str | Path | None = None,
    *,
    config: str | Path = "auto",
    target_site: str | None = None,
    work_dir: str | Path | None = None,
    budget: Literal["quick", "full"] | None = None,
    encoder: str | Path | None = None,
    pretrained: str | Path | None = None,
    max_iters: int | None = None,
    seed: int | None = None,
    resume: bool = False,
    like: str | Path | None = None,
    amp: bool = False,
    selection: Literal["source", "last", "oracle"] | None = None,
    cfg_options: Sequence[str] = (),
    launcher: Literal["none", "pytorch", "slurm", "mpi"] = "none",
    verbose: bool = False,
) -> FinishedRun:
    """Train on the source sites, and score the unseen one. None keeps what the config says.

    Args:
        data_root: the data set's folder, or its cases.csv
        config: auto, which plans the run from the data, a config's path, or a shipped name such as
            dfq_mit-b3_fundus
        target_site: the site to leave unseen and score; "none" trains on every site
        work_dir: the folder for the results (default: under work_dirs)
        budget: for auto: minutes on two cores (default), or as much as the device allows
        encoder: for auto: a timm or Hugging Face model, such as facebook/dinov2-small, or a folder
            that holds one
        pretrained: a file of weights for the backbone; "none" trains from scratch
        max_iters: the run's length in steps; the schedule scales with it
        seed: of the initial weights, the batches and the augmentation
        resume: continue from the latest checkpoint, if there is one
        like: take defaults, and auto's plan, from this earlier run and not from this version
        amp: train in mixed precision, on a GPU
        selection: how the checkpoint is picked: on source validation (default), the last, or on
            the target site, which is labelled oracle and is no unseen score
        cfg_options: changes to the config, each such as "train_dataloader.batch_size=8"
        launcher: what started the processes of a distributed run
        verbose: show mmengine's log, which otherwise goes only to its file
    """
    options = {name: value for name, value in locals().items() if name not in ("config", "verbose")}
    from dfq_mm.engine.run import configs, training
    from dfq_mm.engine.run.terminal import terminal_output

    with _restoring_process_settings(), terminal_output(verbose, launcher), reading_once():
        return training.train(configs.load_config(config, configs.RunOptions(**options)))


@contextmanager
def _restoring_process_settings() -> Iterator[None]:
    """mmengine's runner seeds the random generators and changes these for the whole process."""
    import cv2
    import torch

    with torch.random.fork_rng(devices=[]), ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(cv2.setNumThreads, cv2.getNumThreads())
        stack.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
        start_method = multiprocessing.get_start_method(allow_none=True)
        stack.callback(multiprocessing.set_start_method, start_method, force=True)
        yield
