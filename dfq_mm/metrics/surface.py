"""Overlap and surface distances of two masks, with MedPy's definitions."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike
from scipy import ndimage
from scipy.spatial import KDTree

from dfq_mm.data.errors import InputError

DISTANCES = ("asd", "assd", "hd95")
SCORES = ("dice", *DISTANCES)


def score_case(
    prediction: ArrayLike, truth: ArrayLike, spacing: Sequence[float] | float | None = None
) -> dict[str, float]:
    """Score one structure of one picture or volume.

    Args:
        prediction, truth: boolean arrays of one shape; any other non-zero value counts as true.
        spacing: the size of a pixel along each array axis. Distances are in its unit, or in
            pixels without it.

    Returns:
        ``dice`` (0 to 1); ``asd``, the mean distance from the prediction's surface to the
        truth's; ``assd`` and ``hd95``, the mean and 95th percentile of both directions pooled.
        Two empty masks score Dice 1 and distances 0. One empty mask scores Dice 0 and has NaN
        distances.

    Raises:
        InputError: the shapes differ, or the spacing is not one positive number an axis.
    """
    predicted = np.atleast_1d(np.asarray(prediction, dtype=bool))
    true = np.atleast_1d(np.asarray(truth, dtype=bool))
    check_shapes(predicted, true)
    scale = _axis_scale(spacing, true.ndim)
    predicted_size, true_size = np.count_nonzero(predicted), np.count_nonzero(true)
    if predicted_size == true_size == 0:
        return {"dice": 1.0, **dict.fromkeys(DISTANCES, 0.0)}
    if predicted_size == 0 or true_size == 0:
        return {"dice": 0.0, **dict.fromkeys(DISTANCES, float("nan"))}

    predicted_points, true_points = _surface(predicted) * scale, _surface(true) * scale
    outward = _nearest(predicted_points, true_points)
    pooled = np.concatenate([outward, _nearest(true_points, predicted_points)])
    return {
        "dice": float(2 * np.count_nonzero(predicted & true) / (predicted_size + true_size)),
        "asd": float(outward.mean()),
        "assd": float(pooled.mean()),
        "hd95": float(np.percentile(pooled, 95)),
    }


def check_shapes(prediction: np.ndarray, truth: np.ndarray) -> None:
    if prediction.shape != truth.shape:
        raise InputError(
            f"The prediction has shape {prediction.shape} and the truth {truth.shape}. "
            "Resample the prediction to the truth's grid."
        )


def _axis_scale(spacing: Sequence[float] | float | None, axes: int) -> np.ndarray:
    scale = np.asarray(1.0 if spacing is None else spacing, dtype=np.float64)
    if scale.shape not in ((), (axes,)) or not np.all(np.isfinite(scale) & (scale > 0)):
        raise InputError(
            f"The spacing {spacing} does not fit a mask with {axes} axes. "
            "Give one positive number an axis, in the array's order."
        )
    return scale


def _surface(mask: np.ndarray) -> np.ndarray:
    """Coordinates of the pixels that share a face with the background or the array's edge."""
    (box,) = ndimage.find_objects(mask.astype(np.uint8))
    padded = np.pad(mask[box], 1)
    core = (slice(1, -1),) * mask.ndim
    # Shifted views erode many times faster than ndimage.binary_erosion.
    interior = padded[core].copy()
    for axis in range(mask.ndim):
        for shifted in (slice(None, -2), slice(2, None)):
            interior &= padded[(*core[:axis], shifted, *core[axis + 1 :])]
    return np.argwhere(padded[core] ^ interior) + np.array([side.start for side in box])


def _nearest(points: np.ndarray, others: np.ndarray) -> np.ndarray:
    return KDTree(others, leafsize=32, balanced_tree=False).query(points)[0]
