"""Overlap and surface distances of two masks, with MedPy's definitions."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from dfq_mm.data.errors import InputError
from dfq_mm.data.labels import IGNORE
from dfq_mm.metrics.lesions import Runs

DISTANCES = ("asd", "assd", "hd95")
SCORES = ("dice", *DISTANCES)
#: Beside a structure's scores: whether each mask holds it, as 0 or 1.
IN_TRUTH, IN_PREDICTION = "in_truth", "in_prediction"

# Up to this many of the finest steps away, trying each neighbour is faster than a k-d tree.
_REACH = 3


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
    (scores,) = score_groups(predicted, true, [(1,)], spacing)
    return {name: scores[name] for name in SCORES}


def score_groups(
    prediction: np.ndarray,
    truth: np.ndarray,
    groups: Iterable[Sequence[int]],
    spacing: Sequence[float] | float | None = None,
) -> list[dict[str, float]]:
    """``score_case`` for each group of classes, with ``IN_TRUTH``, ``IN_PREDICTION`` and lesions.

    The arrays of class indices are walked a fixed number of times, however many groups there are.
    Pixels where the truth is IGNORE belong to no group on either side.
    """
    check_shapes(prediction, truth)
    grid = _Grid(truth.shape, _axis_scale(spacing, truth.ndim))
    predicted, true = grid.flat(prediction), grid.flat(truth)
    predicted[true == IGNORE] = IGNORE
    runs = Runs(predicted, true, grid.strides.tolist())
    confusion = runs.confusion()
    sides = _Surfaces(predicted, grid), _Surfaces(true, grid)

    scored = []
    for group in groups:
        members = sorted(set(group))
        predicted_size, true_size = confusion[members].sum(), confusion[:, members].sum()
        if predicted_size and true_size:
            outline, true_outline = (side.of(members) for side in sides)
            outward = grid.nearest(outline, true_outline)
            pooled = np.concatenate([outward, grid.nearest(true_outline, outline)])
            dice = _dice(confusion, members)
            values = [dice, outward.mean(), pooled.mean(), np.percentile(pooled, 95)]
        else:
            values = [0, np.nan, np.nan, np.nan] if predicted_size or true_size else [1, 0, 0, 0]
        values += [true_size > 0, predicted_size > 0]
        names, lesions = (*SCORES, IN_TRUTH, IN_PREDICTION), runs.count_lesions(members)
        scored.append(dict(zip(names, map(float, values), strict=True)) | lesions)
    return scored


def dice_of_groups(
    prediction: np.ndarray, truth: np.ndarray, groups: Iterable[Sequence[int]]
) -> list[float]:
    """The Dice alone, of uint8 class indices. It is NaN for a group that is in neither array."""
    predicted = np.where(truth == IGNORE, np.uint8(IGNORE), prediction)
    confusion = Runs(predicted.ravel(), truth.ravel(), [1]).confusion()
    return [_dice(confusion, sorted(set(group))) for group in groups]


def _dice(confusion: np.ndarray, members: Sequence[int]) -> float:
    sizes = confusion[members, :].sum() + confusion[:, members].sum()
    return float(2 * confusion[np.ix_(members, members)].sum() / sizes) if sizes else np.nan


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
    return np.broadcast_to(scale, axes)


class _Grid:
    """A case's pixels as one flat index, with a margin, so that a neighbour is an offset away."""

    def __init__(self, shape: Sequence[int], scale: np.ndarray) -> None:
        radius = _REACH * scale.min()
        self._scale, self._margin = scale, np.ceil(radius / scale).astype(int)
        self._shape = tuple(np.add(shape, 2 * self._margin))
        self.strides = np.append(np.cumprod(self._shape[:0:-1], dtype=np.intp)[::-1], 1)
        steps = np.argwhere(np.ones(2 * self._margin + 1)) - self._margin
        lengths = np.linalg.norm(steps * scale, axis=1)
        order = np.argsort(lengths)[: np.count_nonzero(lengths <= radius)]
        self._neighbours = list(zip(steps[order] @ self.strides, lengths[order], strict=True))
        self._marked = np.zeros(np.prod(self._shape), bool)

    def flat(self, classes: np.ndarray) -> np.ndarray:
        if classes.dtype not in (np.uint8, bool):
            classes = np.where((classes >= 0) & (classes < IGNORE), classes, IGNORE)
        padded = np.full(self._shape, IGNORE, np.uint8)
        padded[tuple(slice(margin, -margin) for margin in self._margin)] = classes
        return padded.ravel()

    def nearest(self, points: np.ndarray, others: np.ndarray) -> np.ndarray:
        """The distance from each point to the nearest of the others, in no particular order."""
        distances = []
        self._marked[others] = True
        for offset, length in self._neighbours:
            is_hit = self._marked[points + offset]
            distances.append(np.full(np.count_nonzero(is_hit), length))
            points = points[~is_hit]
            if not len(points):
                break
        else:
            from scipy.spatial import KDTree  # Slow to import, and prediction needs none.

            tree = KDTree(self._places(others), 32, compact_nodes=False, balanced_tree=False)
            distances.append(tree.query(self._places(points))[0])
        self._marked[others] = False
        return np.concatenate(distances)

    def _places(self, points: np.ndarray) -> np.ndarray:
        return np.stack(np.unravel_index(points, self._shape), axis=1) * self._scale


class _Surfaces:
    """The pixels of each class that share a face with another class or the array's edge."""

    def __init__(self, classes: np.ndarray, grid: _Grid) -> None:
        self._classes, self._strides = classes, grid.strides
        on_border = np.zeros(len(classes), bool)
        for stride in grid.strides:
            differs = classes[stride:] != classes[:-stride]
            on_border[stride:] |= differs
            on_border[:-stride] |= differs
        points = np.flatnonzero(on_border)
        owners = classes[points]
        self._points = points[np.argsort(owners, kind="stable")]
        self._starts = np.append(0, np.bincount(owners, minlength=256).cumsum())

    def of(self, members: Sequence[int]) -> np.ndarray:
        """The surface of some classes taken together."""
        starts = self._starts
        points = np.concatenate([self._points[starts[k] : starts[k + 1]] for k in members])
        if len(members) == 1:
            return points
        foreign = ~np.isin(np.arange(256), members)
        offsets = (*self._strides, *-self._strides)
        return points[np.any([foreign[self._classes[points + by]] for by in offsets], axis=0)]
