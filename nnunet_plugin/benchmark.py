"""The time and the peak memory of a training step, beside the stock trainer's on the same plan."""

import gc
import io
import os
import statistics
import time
import timeit
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from functools import partial
from tempfile import TemporaryDirectory
from typing import Any
from unittest import mock

import torch
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from torch.profiler import ProfilerActivity, profile

from dfq_mm.data.errors import InputError
from dfq_mm.inference.networks import chosen_device
from nnunet_plugin import STOCK_TRAINER, trainers
from nnunet_plugin.block import KEY, with_settings
from nnunet_plugin.folders import Folders, read_json

_COMPARED = (STOCK_TRAINER, "nnUNetTrainerRDWT", "nnUNetTrainerETTA", "nnUNetTrainerETTA_RDWT")


@dataclass(frozen=True)
class StepCost:
    trainer: str
    seconds: float
    peak_bytes: int


def peak_bytes(trainer: Any, batch: dict) -> int:
    """The most tensor memory alive during a step, with the weights and the optimiser's state.

    The trainer must have taken a step before, so that the optimiser has its state.
    """
    trainer.optimizer.zero_grad(set_to_none=True)
    if trainer.device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        trainer.train_step(batch)
        return torch.cuda.max_memory_allocated()
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # it reports a missing GPU as an error
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        trainer.train_step(batch)
    events = profiler.profiler.kineto_results.events()  # type: ignore[union-attr]
    alive = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        if event.name() == "[memory]":
            alive += event.nbytes()
            peak = max(peak, alive)
    kept = [*trainer.network.parameters()]
    kept += [tensor for state in trainer.optimizer.state.values() for tensor in state.values()]
    return peak + sum(tensor.nbytes for tensor in kept)


@contextmanager
def _leaving_no_results() -> Iterator[None]:
    with (
        TemporaryDirectory() as results,
        mock.patch.dict(os.environ, nnUNet_results=results, nnUNet_n_proc_DA="0"),
        redirect_stdout(io.StringIO()),
    ):
        yield


def step_costs(
    dataset_id: int,
    configuration: str,
    plans_name: str = "nnUNetPlans",
    settings: Sequence[str] = (),
    steps: int = 5,
    device: str | None = None,
) -> list[StepCost]:
    """Each trainer's median step on one batch of fold 0, without the loading. Stock comes first."""
    folders = Folders.from_environment()
    planned = [path for path in folders.with_id(dataset_id) if path.parent == folders.preprocessed]
    if not planned:
        raise InputError(f"data set {dataset_id} has no plans. Run nnUNetv2_plan_and_preprocess.")
    plans = read_json(planned[0] / f"{plans_name}.json")
    usable = [name for name in plans["configurations"] if "cascade" not in name]
    if configuration not in usable:
        raise InputError(f"the configuration is {configuration}. Choose from {', '.join(usable)}.")
    description = read_json(planned[0] / "dataset.json")
    description[KEY] = with_settings(description.get(KEY, {}), settings)
    if batch_size := description[KEY].get("batch_size"):
        plans["configurations"][configuration]["batch_size"] = batch_size
    on = chosen_device(device)
    # A step ends by reading its loss, so the GPU has finished. On a CPU, other work must not count.
    clock = time.perf_counter if on.type == "cuda" else time.process_time

    costs = []
    for name in _COMPARED:
        kind = nnUNetTrainer if name == STOCK_TRAINER else getattr(trainers, name)
        with _leaving_no_results():
            trainer = kind({**plans, "continue_training": False}, configuration, 0, description, on)
            trainer.initialize()
            batch = next(trainer.get_dataloaders()[0])
            step = partial(trainer.train_step, batch)
            _warm_up, *laps = timeit.repeat(step, gc.enable, clock, max(steps, 1) + 1, number=1)
            costs.append(StepCost(name, statistics.median(laps), peak_bytes(trainer, batch)))
        del trainer, step
        gc.collect()
    return costs
