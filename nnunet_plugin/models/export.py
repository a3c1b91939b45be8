"""A copy of a trained model that stock nnU-Net predicts with, and that names no case or path."""

import json
import os
import re
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from dfq_mm.data.errors import InputError
from dfq_mm.data.storage.files import atomic_path
from dfq_mm.inference.checkpoints import load_checkpoint
from nnunet_plugin import STOCK_TRAINER, TRAINERS
from nnunet_plugin.block import FORMAT_VERSION, KEY
from nnunet_plugin.folders import new_folder, read_json
from nnunet_plugin.models.records import FINGERPRINT, RECORD, TrainingRecord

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
    files = [fold / name for fold in folds for name in _CHECKPOINTS if (fold / name).is_file()]
    if not files or not all((model / name).is_file() for name in ("dataset.json", "plans.json")):
        raise InputError(
            f"{model} is not a trained model. Give the folder that holds dataset.json, plans.json "
            "and fold_N, such as "
            "nnUNet_results/Dataset001_Name/nnUNetTrainerETTA__nnUNetPlans__3d_fullres."
        )
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} is not an empty folder. Choose another --out.")
    write_model(model, out, ((file.relative_to(model), _of_known_trainer(file)) for file in files))
    return [out / file.relative_to(model) for file in files]


def lay_out_for_slicer(exported: Path) -> Path:
    """The folder to give 3D Slicer's nnUNet extension, which is added to ``exported`` if need be.

    The extension takes the first dataset.json below its folder, and reads the data set, trainer,
    plans and configuration from the names above that. By default it runs the final checkpoint of
    fold 0, and it takes only numbered folds.
    """
    exported, plans = exported.resolve(), read_json(exported / "plans.json")
    folds = sorted(exported.glob("fold_*"))
    weights = [next(fold / n for n in _CHECKPOINTS if (fold / n).is_file()) for fold in folds]
    wanted = stock_folder(plans, load_checkpoint(weights[0]))
    if exported.parts[-2:] == wanted.parts and weights[0] == exported / "fold_0" / _CHECKPOINTS[0]:
        return exported
    files = {Path(name): exported / name for name in ("dataset.json", "plans.json")}
    files |= {Path(f"fold_{n}", _CHECKPOINTS[0]): file for n, file in enumerate(weights)}
    with new_folder(exported / wanted) as folder:
        for name, file in files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            try:
                os.link(file, folder / name)
            except OSError:  # Some file systems have no hard links.
                shutil.copyfile(file, folder / name)
    return exported / wanted.parent


def stock_folder(plans: Mapping[str, Any], checkpoint: Mapping[str, Any]) -> Path:
    """Where stock nnU-Net looks for this model, within ``nnUNet_results``."""
    names = plans["dataset_name"], plans["plans_name"], checkpoint["init_args"]["configuration"]
    dataset, *parts = (re.sub(r"[\\/:]|^\.", "-", str(name)) for name in names)
    return Path(dataset, "__".join([STOCK_TRAINER, *parts]))


def write_model(
    model: Path,
    out: Path,
    checkpoints: Iterable[tuple[Path, Mapping[str, Any]]],
    record: TrainingRecord | None = None,
) -> None:
    """Write ``out`` whole or not at all: the folder ``model``, with these checkpoints by their
    relative paths, and with ``record`` in place of its folds' records."""
    with new_folder(out.resolve()) as folder:
        for name, cleaned in (("dataset.json", _without_cases), ("plans.json", _without_paths)):
            (folder / name).write_text(json.dumps(cleaned(read_json(model / name)), indent=4))
        for path, checkpoint in checkpoints:
            with atomic_path(folder / path) as temporary:
                torch.save(checkpoint, temporary)
        folds = list(folder.glob("fold_*"))
        for copied in (Path(FINGERPRINT), *(Path(fold.name, RECORD) for fold in folds)):
            if (model / copied).is_file():
                shutil.copyfile(model / copied, folder / copied)
        if record:
            record.write(folds)


def without_training_state(checkpoint: Any, path: Path) -> dict[str, Any]:
    """What the stock trainer's prediction reads of the checkpoint from ``path``."""
    try:
        arguments = checkpoint["init_args"]
        return {
            "network_weights": checkpoint["network_weights"],
            "init_args": {
                **arguments,
                "dataset_json": _without_cases(arguments.get("dataset_json", {})),
                "plans": _without_paths(arguments.get("plans", {})),
            },
            "inference_allowed_mirroring_axes": checkpoint.get("inference_allowed_mirroring_axes"),
            "trainer_name": STOCK_TRAINER,
            "trained_with": checkpoint.get("trained_with") or checkpoint.get("trainer_name"),
        }
    except (KeyError, TypeError) as error:
        raise InputError(f"{path} is not a checkpoint of nnU-Net ({error!r}).") from None


def _without_cases(description: Mapping[str, Any]) -> dict[str, Any]:
    public = {key: value for key, value in description.items() if key in _HANDED_ON}
    if labels := description.get(KEY, {}).get("origin", {}).get("labels"):
        public[KEY] = {"format_version": FORMAT_VERSION, "origin": {"labels": labels}}
    return public


def _without_paths(plans: Mapping[str, Any]) -> dict[str, Any]:
    """Plans that were made for pretrained weights say where those lie."""
    return {key: value for key, value in plans.items() if key != "pretrain_info"}


def _of_known_trainer(path: Path) -> dict[str, Any]:
    checkpoint = load_checkpoint(path)
    trainer = checkpoint.get("trainer_name") if isinstance(checkpoint, dict) else None
    if trainer not in (*TRAINERS, STOCK_TRAINER):
        raise InputError(
            f"{path} was trained by {trainer}, which may build another network. Only "
            f"{', '.join(TRAINERS)} can be exported; predict with that trainer installed."
        )
    return without_training_state(checkpoint, path)
