"""Planning and training with nnU-Net in this process, where its commands would start a dozen."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from nnunetv2.experiment_planning.dataset_fingerprint.fingerprint_extractor import (
    DatasetFingerprintExtractor,
)
from nnunetv2.experiment_planning.experiment_planners.default_experiment_planner import (
    ExperimentPlanner,
)
from nnunetv2.preprocessing.preprocessors.default_preprocessor import DefaultPreprocessor

from dfq_mm.doctor.gpu_check.setting import Result, Setting
from nnunet_plugin.datasets.prepare import PrepareOptions, prepare
from nnunet_plugin.folders import Folders, read_json
from nnunet_plugin.models.loading import load_folder
from nnunet_plugin.trainers import nnUNetTrainerETTA

_CONFIGURATION, _PLANS, _EPOCHS = "3d_fullres", "nnUNetPlans", 4


@contextmanager
def _in_this_process(folders: Folders) -> Iterator[None]:
    with ExitStack() as stack:
        # The planner takes this number of threads, and fails on 0.
        variables = {**folders.environment(), "nnUNet_n_proc_DA": "1"}
        stack.enter_context(mock.patch.dict(os.environ, variables))
        for pool in ("multiprocessing.context.SpawnContext.Pool", "nnunetv2.utilities.utils.Pool"):
            stack.enter_context(mock.patch(pool, side_effect=lambda *_, **__: ThreadPool(1)))
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        yield


def _planned(dataset: Path) -> Any:
    extractor = DatasetFingerprintExtractor(1)
    # It would draw 100 million voxels from any data set, however small.
    extractor.num_foreground_voxels_for_intensitystats = 100_000
    extractor.show_progress_bar = False
    extractor.run()
    ExperimentPlanner(1).plan_experiment()
    DefaultPreprocessor(verbose=False).run(1, _CONFIGURATION, _PLANS, 1)
    return {**read_json(dataset / f"{_PLANS}.json"), "continue_training": False}


def train(setting: Setting, name: str) -> Result:
    steps, root = setting.sizes.models[name].steps, setting.folder / name
    block = (f"max_iters={steps}", f"iterations_per_epoch={steps // _EPOCHS}", "seed=0")
    with _in_this_process(folders := Folders.under(root)):
        options = PrepareOptions(1, "Site4", block, name="Check", folds=1)
        raw = prepare(setting.training_sites(name), options, folders).folder
        plans = _planned(dataset := root / "nnUNet_preprocessed" / raw.name)
        os.environ.update(nnUNet_n_proc_DA="0", nnUNet_compile=str(setting.compiles))
        description = read_json(dataset / "dataset.json")
        trainer = nnUNetTrainerETTA(plans, _CONFIGURATION, 0, description, setting.device)
        trainer.logger.plot_progress_png = lambda folder: None  # A second for each epoch.
        if setting.device.type == "cuda":
            torch.set_num_threads(1)  # As nnUNetv2_train does. More would slow its augmentation.
        trainer.run_training()
    model, log = Path(trainer.output_folder_base), trainer.logger.get_checkpoint()
    load_folder(model, str(setting.device)).record_training_data()
    learned = setting.learned(name, log["train_losses"], "validation Dice", log["mean_fg_dice"][-1])
    precision = trainer.recipe.precision(setting.device)
    how = f"{steps} steps of nnUNetTrainerETTA in 3D, on {setting.device.type} in {precision}"
    how += ", compiled" if hasattr(trainer.network, "_orig_mod") else ", not compiled"
    return Result(f"{how}; {learned.measured}", learned.faults, model)
