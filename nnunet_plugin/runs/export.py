"""A copy of a trained model that stock nnU-Net predicts with."""

import shutil
from pathlib import Path
from typing import Any

import torch

from dfq_mm.data.errors import InputError
from nnunet_plugin import STOCK_TRAINER, TRAINERS
from nnunet_plugin.checkpoints import load_checkpoint
from nnunet_plugin.folders import new_folder

_DESCRIPTIONS = ("dataset.json", "plans.json", "dataset_fingerprint.json")
_CHECKPOINTS = ("checkpoint_final.pth", "checkpoint_best.pth", "checkpoint_latest.pth")


def export_model(model: Path, out: Path) -> list[Path]:
    """Copy every fold of ``model`` to ``out`` under the stock trainer's name.

    The network is nnU-Net's own, so the weights go unchanged. What only training needs is left
    out. Returns the checkpoints written.
    """
    if model.name.startswith("fold_"):
        model, folds = model.parent, [model]
    else:
        folds = sorted(model.glob("fold_*"))
    sources = [fold / name for fold in folds for name in _CHECKPOINTS if (fold / name).is_file()]
    if not sources or not all((model / name).is_file() for name in _DESCRIPTIONS[:2]):
        raise InputError(
            f"{model} is not a trained model. Give the folder that holds dataset.json, plans.json "
            "and fold_N, such as "
            "nnUNet_results/Dataset001_Name/nnUNetTrainerETTA__nnUNetPlans__3d_fullres."
        )
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} is not an empty folder. Choose another --out.")

    with new_folder(out.resolve()) as folder:
        for name in _DESCRIPTIONS:
            if (model / name).is_file():
                shutil.copyfile(model / name, folder / name)
        for source in sources:
            destination = folder / source.relative_to(model)
            destination.parent.mkdir(exist_ok=True)
            torch.save(_for_stock_trainer(source), destination)
    return [out / source.relative_to(model) for source in sources]


def _for_stock_trainer(path: Path) -> dict[str, Any]:
    checkpoint = load_checkpoint(path)
    trainer = checkpoint.get("trainer_name") if isinstance(checkpoint, dict) else None
    if trainer not in (*TRAINERS, STOCK_TRAINER):
        raise InputError(
            f"{path} was trained by {trainer}, which may build another network. Only "
            f"{', '.join(TRAINERS)} can be exported; predict with that trainer installed."
        )
    return {
        "network_weights": checkpoint["network_weights"],
        "init_args": checkpoint["init_args"],
        "inference_allowed_mirroring_axes": checkpoint["inference_allowed_mirroring_axes"],
        "trainer_name": STOCK_TRAINER,
        "trained_with": trainer,
    }
