"""A scan through nnU-Net's own preprocessing, and its logits back on the scan's grid."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from torch import Tensor

from dfq_mm.data import tiles
from dfq_mm.data.scans import Scan
from dfq_mm.data.slicing import Slicing, slicing_of
from dfq_mm.inference.logits import logits_of
from dfq_mm.inference.patches import PreparedScan
from dfq_mm.inference.reference import appearance, geometry
from nnunet_plugin.models.resampling import placed, planned_spacing, slices_at

#: From a scan to its logits, for someone who runs the exported network.
STEPS_IN_WORDS = (
    "Unless a volume is stored in one of `orientations`, swap and reverse its axes to the first. "
    "Their letters say where the columns, rows and slices run, as nibabel's axis codes do.",
    "Read the scan as nnU-Net's `image_reader_writer` does, and reorder its axes by "
    "`transpose_forward`. Crop it to the box around its voxels that are not 0.",
    "Normalise each channel by nnU-Net's `normalization_schemes`, with `use_mask_for_norm` and "
    "`foreground_intensity_properties_per_channel`. Resample it to `spacing`.",
    "Cut patches of `patch_size` that overlap by half; a smaller scan is centred among zeros.",
    "Average each patch's logits over its mirror images along all subsets of `mirror_axes`.",
    "Blend the logits with Gaussian weights, sigma an eighth of the side. Resample them linearly "
    "to the cropped scan, and undo the cropping and the reordering.",
)
_PICTURE_SPACING = (999, 1, 1)


class PreprocessedScan(PreparedScan):
    """``data`` is ``[C, *grid]``, normalised. ``predictor`` is an ``nnUNetPredictor``, and ``turn``
    brings the scan's axes to those that its network was trained on."""

    def __init__(
        self, scan: Scan, channels: list[np.ndarray], predictor: Any, turn: Slicing
    ) -> None:
        self.scan, self._labels, self._turn = scan, predictor.label_manager, turn
        self._plans, self._configuration = predictor.plans_manager, predictor.configuration_manager
        spacing = (turn.scan(scan).spacing or (1, 1, 1)) if scan.is_volume else _PICTURE_SPACING
        properties = {"spacing": list(map(float, spacing))}
        preprocessor = self._configuration.preprocessor_class(verbose=False)
        self.data, _, self._properties = preprocessor.run_case_npy(
            np.stack([self._as_read(channel) for channel in channels]),
            *(None, properties, self._plans, self._configuration, predictor.dataset_json),
        )
        super().__init__(scan, self.data.shape[1:], self._configuration.patch_size)

    def _as_read(self, array: np.ndarray) -> np.ndarray:
        """An array of the scan's shape, as ``[Z, Y, X]`` from the plans' reader."""
        return self._turn.apply(array) if self.scan.is_volume else array[None]

    def slices(self, logits: Tensor) -> Iterator[np.ndarray]:
        """The logits of each of the scan's slices, from those on the model's grid."""
        axes, known = self._plans.transpose_forward, self._properties
        cropped = known["shape_after_cropping_and_before_resampling"]
        logits, inside = placed(logits, cropped, self._spacing, self._configuration)
        sides = zip(
            inside, known["bbox_used_for_cropping"], known["shape_before_cropping"], strict=True
        )
        places = [
            np.pad(at, (low, side - high), constant_values=np.nan)
            for at, (low, high), side in sides
        ]
        places = [
            at[::-1] if axis in self._turn.reverse else at
            for at, axis in zip(places, axes, strict=True)
        ]
        order = np.argsort([self._turn.order[axis] for axis in axes])
        regions = self._labels.has_regions
        background = logits_of(np.eye(len(logits))[0] * (not regions), regions)
        return slices_at(
            logits.permute(0, *(order + 1).tolist()), [places[axis] for axis in order], background
        )

    @property
    def _spacing(self) -> list[float]:
        """The scan's, along the model's axes."""
        return [self._properties["spacing"][axis] for axis in self._plans.transpose_forward]

    def patch(self, origin: tiles.Origin) -> np.ndarray:
        patch = tiles.cut(self.data, origin, self.box, 0)
        return patch.reshape(-1, *self.patch_size).astype(np.float32)

    def resampled(self, classes: np.ndarray) -> np.ndarray:
        axes = self._plans.transpose_forward
        crop = tuple(slice(*ends) for ends in self._properties["bbox_used_for_cropping"])
        mask = self._as_read(classes).transpose(axes)[crop].astype(np.int16)
        planned = planned_spacing(self._configuration, self._spacing)
        resample = self._configuration.resampling_fn_seg
        return np.asarray(resample(mask[None], self.grid, self._spacing, planned)[0], np.uint8)

    def measures(self) -> dict[str, float]:
        def scaled(sample: np.ndarray) -> np.ndarray:
            black, span = _grey_range(sample)
            return ((sample - black) / span).clip(0, 1)

        acquired = slicing_of(self.scan).scan(self.scan)
        looks = appearance(self.data.swapaxes(0, 1), scaled)
        return geometry(acquired.shape, acquired.spacing) | looks

    def altered(self, change: Callable[[np.ndarray], np.ndarray]) -> "PreprocessedScan":
        new, planes = copy.copy(self), self.data.swapaxes(0, 1)
        black, span = _grey_range(planes)
        changed = change(((planes - black) / span).clip(0, 1)).clip(0, 1) * span + black
        new.data = np.ascontiguousarray(changed.swapaxes(0, 1), np.float32)
        new.grid, new.features = new.data.shape[1:], {}
        return new


def _grey_range(planes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """By channel of ``[N, C, H, W]``, what counts as black, and the span from there to white.

    The mean and deviation of a z-score say nothing, so these come from its percentiles.
    """
    low, high = np.percentile(planes, [0.5, 99.5], axis=(0, 2, 3), keepdims=True)
    return low.astype(np.float32), np.maximum(high - low, 1e-6).astype(np.float32)
