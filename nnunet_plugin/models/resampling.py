"""Logits from a model's grid back on the scan's, as nnU-Net resamples them, a slice at a time.

nnU-Net resamples whole volumes, which for a hundred classes takes minutes and tens of gigabytes.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from nnunetv2.preprocessing.resampling.default_resampling import determine_do_sep_z_and_axis
from torch import Tensor

_USUAL_FUNCTION = "resample_data_or_seg_to_shape"
_USUAL_OPTIONS = {"is_seg": False, "order": 1, "order_z": 0, "force_separate_z": None}


def planned_spacing(configuration: Any, spacing: Sequence[float]) -> list[float]:
    """Of the model's grid for a scan of ``spacing``. A 2D network keeps the scan's slices."""
    return [spacing[0], *configuration.spacing][-3:]


def placed(
    logits: Tensor, shape: Sequence[int], spacing: Sequence[float], configuration: Any
) -> tuple[Tensor, list[np.ndarray]]:
    """Logits, and for each axis where on them the voxels of a scan of ``shape`` lie.

    Plans with a resampling of their own get that, for the whole volume.
    """
    planned, settings = planned_spacing(configuration, spacing), configuration.configuration
    chosen = settings["resampling_fn_probabilities"], settings["resampling_fn_probabilities_kwargs"]
    if chosen != (_USUAL_FUNCTION, _USUAL_OPTIONS):
        logits = configuration.resampling_fn_probabilities(logits, shape, planned, spacing)
        return torch.as_tensor(logits), [np.arange(side, dtype=float) for side in shape]
    places = [
        (old / new * (np.arange(new) + 0.5) - 0.5).clip(0, old - 1)
        for old, new in zip(logits.shape[1:], shape, strict=True)
    ]
    # Across thick slices nnU-Net takes the nearest one.
    is_thick, axis = determine_do_sep_z_and_axis(None, planned, spacing)
    if is_thick:
        places[axis] = np.floor(places[axis] + 0.5)
    return logits, places


def _along(values: Tensor, axis: int, places: np.ndarray) -> Tensor:
    """Linear interpolation."""
    below, above = (torch.tensor(at.astype(int)) for at in (places, np.ceil(places)))
    near = values.index_select(axis, below).float()
    if torch.equal(below, above):
        return near
    weights = torch.tensor(places % 1, dtype=torch.float32).view(-1, *[1] * (3 - axis))
    return near.lerp_(values.index_select(axis, above).float(), weights)


def slices_at(
    logits: Tensor, places: Sequence[np.ndarray], outside: np.ndarray
) -> Iterator[np.ndarray]:
    """float32 ``[K, H, W]`` from ``[K, ...]``. Where a place is NaN, the logits are ``outside``."""
    depths, rows, columns = places
    for depth in depths:
        # index_select would copy all of the logits, unless they are contiguous.
        first = int(np.nan_to_num(depth))
        values = logits[:, first : first + 2]
        for axis, along_axis in ((1, [depth - first]), (3, columns), (2, rows)):
            values = _along(values, axis, np.nan_to_num(along_axis))
        # nnU-Net keeps the precision that the logits had, and that decides between near equals.
        planes = values[:, 0].to(logits.dtype).float().numpy()
        planes[:, np.isnan(rows + depth)] = planes[..., np.isnan(columns)] = outside[:, None, None]
        yield planes
