"""The one predictor: a scan in, a mask on that scan's grid or a class out.

Logits never outlive their slab: each slice becomes a byte a pixel as soon as it leaves the network.
Validation and testing let the host's loop run the network, so that its hooks and other metrics
work, and take the same way from there: ``slab_size``, ``blend``, ``slice_classes`` and the
protocol's cleaning.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
from scipy import special

from dfq_mm.data.errors import InputError
from dfq_mm.data.preprocessing import Preprocessing, resize_plane
from dfq_mm.data.scans import Scan, scan_from_array
from dfq_mm.data.tiles import blend, origins
from dfq_mm.engine.predicting.trained import TrainedModel, load_trained
from dfq_mm.metrics.protocols import Protocol, classes_from_logits, clean_classes

# The most that one pass's logits may take, and the scans that wait for their batch to fill.
SLAB_BYTES = 256 << 20


def slab_size(batch_size: int, preprocessing: Preprocessing, classes: int) -> int:
    """How many slices a segmentor takes at once: ``batch_size``, or fewer if they are large."""
    height, width = preprocessing.size
    return max(min(batch_size, SLAB_BYTES // (4 * classes * height * width)), 1)


def slice_classes(
    logits: np.ndarray, shape: Sequence[int], protocol: Protocol, *, regions: bool
) -> np.ndarray:
    """One slice's logits ``[K, h, w]`` as uint8 classes on the scan's own ``shape``."""
    outputs = (resize_plane(output, shape) for output in logits)
    return classes_from_logits(outputs, protocol, regions=regions)


@dataclass(frozen=True, eq=False)
class Result:
    """What a predictor makes of one scan.

    Attributes:
        mask: for segmentation, uint8 indices into ``labels.classes``, of the scan's shape.
        label: for classification, the likeliest class's name.
    """

    mask: np.ndarray | None
    label: str | None
    _probabilities: Callable[[], np.ndarray] = field(repr=False)

    @cached_property
    def probabilities(self) -> np.ndarray:
        """``[K]``, or float32 ``[K, *mask.shape]`` before cleaning, in the order of ``outputs``.

        Maps are large, so unless they were asked for at the start, this predicts a second time.
        """
        return self._probabilities()


class Predictor:
    """Predicts with one model, as its run was scored unless an option says otherwise.

    Args:
        model: from ``load_trained``.
        flips: average over the input's mirror images.
        largest_component: keep only each structure's largest part.
        fill_holes: fill each structure's holes.
        batch_size: the most pictures or slices in one pass of the network.
    """

    def __init__(
        self,
        model: TrainedModel,
        *,
        flips: bool | None = None,
        largest_component: bool | None = None,
        fill_holes: bool | None = None,
        batch_size: int = 16,
    ) -> None:
        if batch_size < 1:
            raise InputError(f"The batch size is {batch_size}. Make it 1 or more.")
        self.model, self.labels, self.flips = model, model.labels, flips
        self.segments = model.task == "segmentation"
        asked: dict[str, Any] = {"largest_component": largest_component, "fill_holes": fill_holes}
        self.protocol = replace(model.protocol, **{k: v for k, v in asked.items() if v is not None})
        slab = slab_size(batch_size, model.preprocessing, len(self.labels.classes))
        self.batch_size = slab if self.segments else batch_size

    @classmethod
    def load(
        cls, checkpoint: str | Path, *, device: str | None = None, **options: Any
    ) -> "Predictor":
        """The predictor of a file that training wrote. By default it uses a GPU if there is one."""
        return cls(load_trained(checkpoint, device), **options)

    @property
    def outputs(self) -> list[str]:
        """What each probability is of: a class, or a region. Region k paints class k + 1."""
        if not self.model.regions:
            return list(self.labels.classes)
        named = {min(members): name for name, members in self.labels.structures.items()}
        return [named.get(index, name) for index, name in enumerate(self.labels.classes) if index]

    def __call__(
        self,
        image: np.ndarray | Scan,
        spacing: Sequence[float] | None = None,
        *,
        probabilities: bool = False,
    ) -> Result:
        """Predict on a scan from ``read_scan``, or on an array as ``scan_from_array`` takes it."""
        scan = image if isinstance(image, Scan) else scan_from_array(image, spacing)
        ((_, result),) = self.each([scan], probabilities=probabilities)
        if isinstance(result, InputError):
            raise result
        return result

    def each(
        self, scans: Iterable[Scan], *, probabilities: bool = False
    ) -> Iterator[tuple[Scan, Result | InputError]]:
        """Each scan with its result, or with why it has none. Small scans share a batch."""
        for group in self._groups(scans):
            grids = [self._grid(scan) for scan in group]
            fitting = (s for s, g in zip(group, grids, strict=True) if isinstance(g, tuple))
            logits = self._logits(fitting)
            for scan, grid in zip(group, grids, strict=True):
                if isinstance(grid, InputError):
                    yield scan, grid
                else:
                    yield scan, self._result(scan, self._own(scan, grid, logits), probabilities)

    def _grid(self, scan: Scan) -> tuple[int, int] | InputError:
        try:
            return self.model.preprocessing.grid(scan)
        except InputError as error:
            return error

    def _own(
        self, scan: Scan, grid: tuple[int, int], logits: Iterator[np.ndarray]
    ) -> Iterator[np.ndarray]:
        """A scan's share of the tiles' logits; a segmentor's are blended into slices."""
        size = self.model.preprocessing.size
        for _ in range(_length(scan)):
            tiles = islice(logits, len(origins(grid, size)))
            yield from [blend(tiles, grid, size)] if self.segments else tiles

    def _groups(self, scans: Iterable[Scan]) -> Iterator[list[Scan]]:
        """Runs of scans that together fill a batch."""
        group: list[Scan] = []
        for scan in scans:
            group.append(scan)
            waiting = sum(member.array.nbytes for member in group)
            if sum(map(_length, group)) >= self.batch_size or waiting > SLAB_BYTES:
                yield group
                group = []
        if group:
            yield group

    def _logits(self, scans: Iterable[Scan]) -> Iterator[np.ndarray]:
        """Each tile's logits in turn, ``[K, h, w]`` or ``[K]``."""
        items = chain.from_iterable(map(self.model.preprocessing.inputs, scans))
        while batch := list(islice(items, self.batch_size)):
            yield from self.model.logits(np.stack(batch), self.batch_size, self.flips)

    def _result(
        self, scan: Scan, logits: Iterator[np.ndarray], keep_maps: bool
    ) -> Result | InputError:
        if not self.segments:
            stacked = np.array(list(logits), np.float64)
            if not np.isfinite(stacked).all():
                return _diverged(scan)
            chances = special.softmax(stacked, axis=1).mean(axis=0)
            return Result(None, self.labels.classes[chances.argmax()], lambda: chances)

        plane, regions, finite = scan.shape[-2:], self.model.regions, True
        classes = np.empty((_length(scan), *plane), np.uint8)
        maps = np.empty((len(self.outputs) if keep_maps else 0, *classes.shape), np.float32)
        for place, small in enumerate(logits):
            finite = finite and bool(np.isfinite(small).all())
            classes[place] = slice_classes(small, plane, self.protocol, regions=regions)
            if keep_maps and finite:
                full = np.stack([resize_plane(output, plane) for output in small])
                maps[:, place] = special.expit(full) if regions else special.softmax(full, axis=0)
        if not finite:
            return _diverged(scan)
        mask = clean_classes(classes.reshape(scan.shape), self.labels.structures, self.protocol)
        if keep_maps:
            return Result(mask, None, lambda: maps.reshape(-1, *scan.shape))
        return Result(mask, None, lambda: self(scan, probabilities=True).probabilities)


def _length(scan: Scan) -> int:
    return scan.shape[0] if scan.is_volume else 1


def _diverged(scan: Scan) -> InputError:
    return InputError(
        f"The network's output for {scan.path} is not finite. "
        "Its training diverged: use an earlier checkpoint."
    )
