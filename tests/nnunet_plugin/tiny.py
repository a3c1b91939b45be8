"""A preprocessed synthetic data set and small plans for it, written without nnU-Net's pools."""

import copy
import json

import numpy as np
import torch
from nnunetv2.training.dataloading.nnunet_dataset import nnUNetDatasetBlosc2
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

from nnunet_plugin import trainers

DATASET = "Dataset007_Tiny"
CLASSES = {"background": 0, "shell": 1, "core": 2}
REGIONS = {"background": 0, "whole": [1, 2], "core": [2]}


def configuration(axes, residual, batch_size, side, widths):
    stages = len(widths)
    kind = "ResidualEncoderUNet" if residual else "PlainConvUNet"
    return {
        "data_identifier": "cases",
        "batch_size": batch_size,
        "patch_size": [side] * axes,
        "batch_dice": True,
        "normalization_schemes": ["ZScoreNormalization"],
        "use_mask_for_norm": [False],
        "architecture": {
            "network_class_name": f"dynamic_network_architectures.architectures.unet.{kind}",
            "arch_kwargs": {
                "n_stages": stages,
                "features_per_stage": list(widths),
                "conv_op": f"torch.nn.Conv{axes}d",
                "kernel_sizes": [[3] * axes] * stages,
                "strides": [[1] * axes] + [[2] * axes] * (stages - 1),
                "n_blocks_per_stage" if residual else "n_conv_per_stage": [2] * stages,
                "n_conv_per_stage_decoder": [1 if residual else 2] * (stages - 1),
                "conv_bias": True,
                "norm_op": f"torch.nn.InstanceNorm{axes}d",
                "norm_op_kwargs": {"affine": True},
                "dropout_op": None,
                "nonlin": "torch.nn.LeakyReLU",
                "nonlin_kwargs": {"inplace": True},
            },
            "_kw_requires_import": ["conv_op", "norm_op", "dropout_op", "nonlin"],
        },
    }


def write_cases(folders, sites="ABCDE", ignore=False):
    """Three balls a site, of which the last is for validation."""
    root = folders.preprocessed / DATASET
    (root / "cases").mkdir(parents=True)
    rng = np.random.default_rng(0)
    radius = np.linalg.norm(np.indices((16, 16, 16)) - 7.5, axis=0)[None]
    mask = (radius < 6).astype(np.int8) + (radius < 3)
    if ignore:
        mask[..., :5] = 3
    classes = {1: [1], 2: [2], (1, 2): [1, 2], (2,): [2]}
    names = [f"{site}_{number}" for site in sites for number in range(3)]
    locations = {key: np.argwhere(np.isin(mask, values)) for key, values in classes.items()}
    if ignore:
        locations[-1, 0, 1, 2] = np.argwhere(mask < 3)
    for name in names:
        image = (radius < 6) * 1.0 + (radius < 3) + rng.normal(0, 0.3, radius.shape)
        nnUNetDatasetBlosc2.save_case(
            image.astype(np.float32),
            mask,
            {"class_locations": locations},
            str(root / "cases" / name),
            chunks=mask.shape,
            blocks=mask.shape,
        )
    fold = {"train": [n for n in names if n[-1] != "2"], "val": [n for n in names if n[-1] == "2"]}
    (root / "splits_final.json").write_text(json.dumps([fold]))
    (root / "dataset_fingerprint.json").write_text("{}")
    return mask, names


def build(
    name,
    block=None,
    *,
    axes=2,
    residual=False,
    regions=False,
    ignore=False,
    cascade=False,
    batch_size=4,
    side=16,
    widths=(4, 8, 8, 8),
    fold=0,
    labels=CLASSES,
):
    """A trainer on the CPU, not yet initialised. ``name`` follows "nnUNetTrainer"."""
    plan = configuration(axes, residual, batch_size, side, widths)
    plans = {
        "dataset_name": DATASET,
        "plans_name": "plans",
        "label_manager": "LabelManager",
        "configurations": {"tiny": {**plan, **({"previous_stage": "low"} if cascade else {})}},
        "continue_training": False,
    }
    description = {
        "channel_names": {"0": "intensity"},
        "labels": {**(REGIONS if regions else labels), **({"ignore": 3} if ignore else {})},
        **({"regions_class_order": [1, 2]} if regions else {}),
        "file_ending": ".nii.gz",
        "dfq_mm": {"site_pattern": "^([A-Z])_", "seed": 0, **copy.deepcopy(block or {})},
    }
    kind = getattr(trainers, f"nnUNetTrainer{name}") if name else nnUNetTrainer
    trainer = kind(plans, "tiny", fold, description, torch.device("cpu"))
    trainer.logger.plot_progress_png = lambda folder: None  # seconds for each epoch
    return trainer


def started(name, block=None, **plan):
    trainer = build(name, block, **plan)
    torch.manual_seed(0)
    trainer.initialize()
    trainer.dataloader_train, trainer.dataloader_val = trainer.get_dataloaders()
    return trainer


def flat(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors])
