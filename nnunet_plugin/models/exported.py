"""The ONNX file of an nnU-Net model. ONNX Runtime runs the network, and nnU-Net all around it."""

from collections.abc import Mapping
from typing import Any

import torch
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from dfq_mm.data.errors import InputError
from dfq_mm.inference.exported import ExportedModel
from dfq_mm.inference.onnx_file import OnnxFile
from nnunet_plugin.models.plans import checked
from nnunet_plugin.models.sliding import SlidingWindowModel, new_predictor

# What prediction reads of plans.json and dataset.json. Other keys may name data, cases or paths.
_PLANS = (
    *("image_reader_writer", "label_manager", "transpose_forward", "transpose_backward"),
    "foreground_intensity_properties_per_channel",
)
_DATASET = ("channel_names", "labels", "regions_class_order")
_CONFIGURATION = "exported"


def exported_plans(predictor: Any) -> dict[str, Any]:
    """Of an ``nnUNetPredictor``: what ``ExportedFolder`` needs to make another."""
    plans = {key: value for key, value in predictor.plans_manager.plans.items() if key in _PLANS}
    configuration = dict(predictor.configuration_manager.configuration)
    for key in ("inherits_from", "data_identifier"):
        configuration.pop(key, None)
    return {
        "plans": plans | {"configurations": {_CONFIGURATION: configuration}},
        "dataset": {k: value for k, value in predictor.dataset_json.items() if k in _DATASET},
    }


class _OnnxNetwork(torch.nn.Module):
    def __init__(self, file: OnnxFile) -> None:
        super().__init__()
        self.file = file

    def forward(self, patches: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(self.file.run(patches.numpy())[0])


class ExportedFolder(ExportedModel, SlidingWindowModel):
    """The file's plans are checked as a folder's are, since it may be a stranger's."""

    def __init__(self, file: OnnxFile) -> None:
        super().__init__(file)
        settings = file.settings.preprocessing
        plans = PlansManager(checked(settings["plans"], file.path))
        self.predictor = new_predictor(
            _OnnxNetwork(file),
            plans,
            plans.get_configuration(_CONFIGURATION),
            checked(settings["dataset"], file.path),
            settings["mirror_axes"] or None,
            torch.device("cpu"),
        )
        self.orientations = settings["orientations"]
        self.notes = self.orientation_notes

    def check_flips(self, flips: bool | None) -> None:
        if flips and not self.predictor.allowed_mirroring_axes:
            raise InputError(
                f"{self.file.path} has no axes to mirror. Leave out --flips here. If its model was "
                "trained with mirroring, make another file with `dfq-mm export --flips`."
            )

    def fold_weights(self) -> list[Mapping[str, torch.Tensor]]:
        """The graph holds the mean of the folds, so there is one pass, with nothing to load."""
        return [{}]
