"""A network behind nnU-Net's own preprocessing and sliding window, whichever runtime runs it."""

import contextlib
import io
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor

from dfq_mm.data.discovery.channels import numbered_channels
from dfq_mm.data.errors import InputError
from dfq_mm.data.names import fold
from dfq_mm.data.scans import Scan
from dfq_mm.inference.models import Model
from nnunet_plugin import STOCK_TRAINER
from nnunet_plugin.channels import fitted_channels
from nnunet_plugin.models.orientations import turn_to
from nnunet_plugin.models.scans import PreprocessedScan

_UNKNOWN_ORIENTATION = (
    "The orientation of this model's training volumes is unknown, so each scan is taken as it is "
    "stored. The mask of one that is stored otherwise is wrong."
)
_COLOURS = (["r", "g", "b"], ["red", "green", "blue"])


def reads_pictures(plans: Any) -> bool:
    """``plans`` is nnU-Net's ``PlansManager``."""
    return "2D" in plans.plans["image_reader_writer"]


def new_predictor(
    network: torch.nn.Module,
    plans: Any,
    configuration: Any,
    description: Mapping[str, Any],
    mirror_axes: Sequence[int] | None,
    device: torch.device,
) -> Any:
    """An ``nnUNetPredictor``, from nnU-Net's managers of the plans and from a dataset.json."""
    # It prints notices that are meant for nnU-Net's own commands.
    with contextlib.redirect_stdout(io.StringIO()):
        predictor = nnUNetPredictor(device=device, allow_tqdm=False)
    predictor.manual_initialization(
        network, plans, configuration, None, description, STOCK_TRAINER, mirror_axes
    )
    return predictor


class SlidingWindowModel(Model):
    """What a trained folder and its exported ONNX file share.

    Attributes:
        predictor: an ``nnUNetPredictor``.
        input_shape: of one patch, ``[C, *patch_size]``.
        orientations: in which its network saw volumes, as far as that is known.
    """

    predictor: Any
    input_shape: tuple[int, ...]
    orientations: Sequence[str]

    @abstractmethod
    def fold_weights(self) -> list[Mapping[str, torch.Tensor]]:
        """Those that go into the predictor's network in turn."""

    @property
    def takes_pictures(self) -> bool:
        return reads_pictures(self.predictor.plans_manager)

    @property
    def orientation_notes(self) -> tuple[str, ...]:
        return () if self.orientations or self.takes_pictures else (_UNKNOWN_ORIENTATION,)

    @property
    def _stated_channels(self) -> list[str]:
        names = self.predictor.dataset_json["channel_names"]
        return [str(names[number]) for number in sorted(names, key=int)]

    @property
    def _is_colour(self) -> bool:
        return self.takes_pictures and list(map(fold, self._stated_channels)) in _COLOURS

    @property
    def channel_names(self) -> Sequence[str]:
        names = self._stated_channels
        are_distinct = len(set(map(fold, names))) == len(names) > 1 and not self._is_colour
        return names if are_distinct else numbered_channels(len(names))

    def prepare(self, scan: Scan) -> PreprocessedScan:
        count, channels = self.input_shape[0], [scan.array, *scan.others]
        if not scan.is_volume and (self._is_colour or scan.array.ndim == 3):
            files = fitted_channels(scan, count)
            channels = [plane for file in files for plane in np.atleast_3d(file).transpose(2, 0, 1)]
        if scan.is_volume == self.takes_pictures or len(channels) != count:
            kinds = {False: "a picture", True: "a volume"}
            raise InputError(
                f"The model takes {kinds[not self.takes_pictures]} of {count} channels, and "
                f"{scan.path} is {kinds[scan.is_volume]} of {len(channels)}."
            )
        return PreprocessedScan(scan, channels, self.predictor, turn_to(self.orientations, scan))

    def slices(
        self, prepared: Sequence[PreprocessedScan], batch_size: int, flips: bool | None
    ) -> Iterator[np.ndarray]:
        for scan in prepared:
            # Tuned copies of a model share the predictor.
            self.predictor.list_of_parameters = self.fold_weights()
            self.predictor.use_mirroring = flips is not False
            logits = self.predictor.predict_logits_from_preprocessed_data(torch.tensor(scan.data))
            yield from scan.slices(logits)
