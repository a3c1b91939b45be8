"""The time and the peak memory of a training step, beside the stock trainer's on the same plan."""

import gc
import io
import os
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from functools import partial
from tempfile import TemporaryDirectory
from unittest import mock

from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

from dfq_mm.benchmark.measuring import median_milliseconds, peak_tensor_bytes
from dfq_mm.core.memory import keeping_freed_memory
from dfq_mm.data.errors import InputError
from dfq_mm.inference.networks import chosen_device
from nnunet_plugin import STOCK_TRAINER, trainers
from nnunet_plugin.block import KEY, with_settings
from nnunet_plugin.folders import Folders, read_json

_COMPARED = (STOCK_TRAINER, "nnUNetTrainerRDWT", "nnUNetTrainerETTA", "nnUNetTrainerETTA_RDWT")


@dataclass(frozen=True)
class StepCost:
    trainer: str
    milliseconds: float
    peak_bytes: int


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
    plans["continue_training"] = False

    costs = []
    for name in _COMPARED:
        trainer_class = nnUNetTrainer if name == STOCK_TRAINER else getattr(trainers, name)
        with (
            TemporaryDirectory() as results,
            mock.patch.dict(os.environ, nnUNet_results=results, nnUNet_n_proc_DA="0"),
            redirect_stdout(io.StringIO()),
        ):
            trainer = trainer_class({**plans}, configuration, 0, description, chosen_device(device))
            trainer.initialize()
            step = partial(trainer.train_step, next(trainer.get_dataloaders()[0]))
            # As in each trainer's own run_training.
            with keeping_freed_memory(trainer.device, name != STOCK_TRAINER) as after_step:
                step()
                after_step()
                milliseconds = median_milliseconds(step, max(steps, 1))
            costs.append(StepCost(name, milliseconds, peak_tensor_bytes(step, trainer.optimizer)))
        del trainer, step
        gc.collect()
    return costs
