"""A copy of a trained model that stock nnU-Net predicts with."""

import json
import shutil
from pathlib import Path
from typing import Any

import torch

from dfq_mm.data.errors import InputError
from dfq_mm.data.storage.files import atomic_path
from nnunet_plugin import STOCK_TRAINER, TRAINERS
from nnunet_plugin.block import FORMAT_VERSION, KEY
from nnunet_plugin.checkpoints import load_checkpoint
from nnunet_plugin.folders import new_folder, read_json

_FINGERPRINT = "dataset_fingerprint.json"
# What prediction reads of dataset.json, and the data's credit. Other keys may list cases or paths.
_HANDED_ON = (
    *("channel_names", "modality", "labels", "regions_class_order", "file_ending", "numTraining"),
    *("overwrite_image_reader_writer", "licence", "license", "reference", "citation"),
)
_CHECKPOINTS = ("checkpoint_final.pth", "checkpoint_best.pth", "checkpoint_latest.pth")


def export_model(model: Path, out: Path) -> list[Path]:
    """Copy every fold of ``model`` to ``out`` under the stock trainer's name.

    The network is nnU-Net's own, so the weights go unchanged. What only training needs is left
    out, and with it every case's name, patient and path. Returns the checkpoints written.
    """
    if model.name.startswith("fold_"):
        model, folds = model.parent, [model]
    else:
        folds = sorted(model.glob("fold_*"))
    sources = [fold / name for fold in folds for name in _CHECKPOINTS if (fold / name).is_file()]
    if not sources or not all((model / name).is_file() for name in ("dataset.json", "plans.json")):
        raise InputError(
            f"{model} is not a trained model. Give the folder that holds dataset.json, plans.json "
            "and fold_N, such as "
            "nnUNet_results/Dataset001_Name/nnUNetTrainerETTA__nnUNetPlans__3d_fullres."
        )
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} is not an empty folder. Choose another --out.")

    with new_folder(out.resolve()) as folder:
        for name, cleaned in (("dataset.json", _without_cases), ("plans.json", _without_paths)):
            (folder / name).write_text(json.dumps(cleaned(read_json(model / name)), indent=4))
        if (model / _FINGERPRINT).is_file():
            shutil.copyfile(model / _FINGERPRINT, folder / _FINGERPRINT)
        for source in sources:
            with atomic_path(folder / source.relative_to(model)) as temporary:
                torch.save(_for_stock_trainer(source), temporary)
    return [out / source.relative_to(model) for source in sources]


def _without_cases(description: dict[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in description.items() if key in _HANDED_ON}
    if labels := description.get(KEY, {}).get("origin", {}).get("labels"):
        kept[KEY] = {"format_version": FORMAT_VERSION, "origin": {"labels": labels}}
    return kept


def _without_paths(plans: dict[str, Any]) -> dict[str, Any]:
    """Plans that were made for pretrained weights say where those lie."""
    return {key: value for key, value in plans.items() if key != "pretrain_info"}


def _for_stock_trainer(path: Path) -> dict[str, Any]:
    checkpoint = load_checkpoint(path)
    trainer = checkpoint.get("trainer_name") if isinstance(checkpoint, dict) else None
    if trainer not in (*TRAINERS, STOCK_TRAINER):
        raise InputError(
            f"{path} was trained by {trainer}, which may build another network. Only "
            f"{', '.join(TRAINERS)} can be exported; predict with that trainer installed."
        )
    arguments = checkpoint["init_args"]
    return {
        "network_weights": checkpoint["network_weights"],
        "init_args": {
            **arguments,
            "dataset_json": _without_cases(arguments["dataset_json"]),
            "plans": _without_paths(arguments["plans"]),
        },
        "inference_allowed_mirroring_axes": checkpoint["inference_allowed_mirroring_axes"],
        "trainer_name": STOCK_TRAINER,
        "trained_with": trainer,
    }
