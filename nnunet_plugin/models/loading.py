"""Opening a folder that nnU-Net trained, or the ONNX file that was exported from one."""

import copy
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from more_itertools import first
from nnunetv2.utilities.get_network_from_plans import get_network_from_plans
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from dfq_mm.data.errors import InputError
from dfq_mm.data.names import bullets
from dfq_mm.inference.checkpoints import load_checkpoint
from dfq_mm.inference.networks import chosen_device, load_all_weights, weights_digest
from dfq_mm.inference.onnx_file import OnnxFile, reading_settings
from dfq_mm.metrics.protocols import get_protocol
from nnunet_plugin.models.bf16 import for_predicting
from nnunet_plugin.models.export import without_training_state
from nnunet_plugin.models.exported import ExportedFolder
from nnunet_plugin.models.labels import folder_labels
from nnunet_plugin.models.plans import read_checked
from nnunet_plugin.models.records import TrainingRecord, planned_reference
from nnunet_plugin.models.sliding import new_predictor, reads_pictures
from nnunet_plugin.models.trained import TrainedFolder

# nnU-Net's resampling takes up to a minute for a volume.
_MOST_VOLUMES = 48
# The masks that are read for their orientation, each time that a model without a record opens.
_MASKS_LOOKED_AT = 12


def load_exported(file: OnnxFile) -> ExportedFolder:
    with reading_settings(file.path):
        return ExportedFolder(file)


def load_folder(path: str | Path, device: str | None = None) -> TrainedFolder:
    """Of a model's folder, one of its folds, or the work directory of a run or a fine-tuning."""
    path = Path(os.path.abspath(path))
    places = [path, path.parent] if path.name.startswith("fold_") else [path]
    within = sorted(plans.parent for plans in path.glob("*/Dataset*/*/plans.json"))
    if len(within) > 1:
        raise InputError(f"{path} holds several models. Name one:{bullets(list(map(str, within)))}")
    for folder in (place for place in places + within if (place / "plans.json").is_file()):
        folds = [path] if folder == path.parent else sorted(folder.glob("fold_*"))
        for name in ("checkpoint_final.pth", "checkpoint_best.pth"):
            if files := [fold / name for fold in folds if (fold / name).is_file()]:
                return _oriented(_load(folder, files, device))
    raise InputError(
        f"{path} is a folder, but not one that nnU-Net trained: that has plans.json and "
        "fold_N/checkpoint_final.pth. Nor does it hold a best.pth."
    )


def _oriented(model: TrainedFolder) -> TrainedFolder:
    """Without a record, the masks of its validation or its raw data set show the orientation."""
    if model.orientations or model.takes_pictures:
        return model
    folders = [fold / "validation" for fold in model.checkpoints]
    folders += [Path(root, "labelsTr") for root in model.source_roots()]
    ending = model.predictor.dataset_json["file_ending"]
    masks = first(filter(None, (sorted(folder.glob(f"*{ending}")) for folder in folders)), [])
    model = model.oriented_like(masks[:: len(masks) // _MASKS_LOOKED_AT + 1])
    return replace(model, notes=(*model.orientation_notes, *model.notes))


def _load(folder: Path, files: Sequence[Path], device_name: str | None) -> TrainedFolder:
    description, device = read_checked(folder / "dataset.json"), chosen_device(device_name)
    description.setdefault("channel_names", description.get("modality"))  # Its earlier name.
    plans = PlansManager(read_checked(folder / "plans.json"))
    saved = [without_training_state(load_checkpoint(file), file) for file in files]
    configuration = plans.get_configuration(saved[0]["init_args"]["configuration"])
    if configuration.previous_stage_name:
        raise InputError(f"{folder} is a cascade's second stage. Use nnUNetv2_predict.")
    channels, manager = len(description["channel_names"]), plans.get_label_manager(description)
    network = get_network_from_plans(
        configuration.network_arch_class_name,
        configuration.network_arch_init_kwargs,
        configuration.network_arch_init_kwargs_req_import,
        *(channels, manager.num_segmentation_heads),
        allow_init=False,
        deep_supervision=False,
    )
    networks = [copy.deepcopy(network).to(device).eval() for _ in files]
    for member, checkpoint, file in zip(networks, saved, files, strict=True):
        remedy = "Its trainer builds another network than the plans state. Use nnUNetv2_predict."
        load_all_weights(member, checkpoint.pop("network_weights"), file, remedy)
    mirror_axes = saved[0]["inference_allowed_mirroring_axes"]
    network = for_predicting(network, device)
    predictor = new_predictor(network, plans, configuration, description, mirror_axes, device)

    pictures, labels = reads_pictures(plans), folder_labels(description, manager)
    weights = weights_digest(networks[0].state_dict())
    record = TrainingRecord.read(files[0].parent, weights)
    is_recorded = record and record.weights == weights and "brightness" in record.reference.ranges
    lacks_record = (
        "This model has no record of its training data for these weights, so its confidence is not "
        "calibrated and some flags cannot be raised. "
        f"`dfq-mm nnunet record {files[0].parent}` makes one."
    )
    return TrainedFolder(
        path=folder,
        networks=networks,
        task="segmentation",
        labels=labels.user,
        protocol=get_protocol(),
        regions=manager.has_regions,
        input_shape=(channels, *configuration.patch_size),
        reference=record.reference if record else planned_reference(folder, description, pictures),
        notes=() if is_recorded else (lacks_record,),
        tuning_batch=min(max(configuration.batch_size, 2), TrainedFolder.tuning_batch),
        most_cases=TrainedFolder.most_cases if pictures else _MOST_VOLUMES,
        predictor=predictor,
        checkpoints={file.parent: rest for file, rest in zip(files, saved, strict=True)},
        folder_labels=labels,
        marks=record.marks if record else (),
        orientations=record.orientations if record else (),
    )
