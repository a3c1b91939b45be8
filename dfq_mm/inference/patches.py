"""A preprocessed scan, from which a 2D or 3D network's patches are cut."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
from more_itertools import constrained_batches

from dfq_mm.data import tiles
from dfq_mm.data.labels import IGNORE
from dfq_mm.data.scans import Scan
from dfq_mm.inference.defaults import BATCH_SIZE

Tag = TypeVar("Tag")

# How many patches stand for a scan, by the number of a patch's axes.
_TYPICAL_PATCHES = {2: 6, 3: 2}


class Sample(NamedTuple):
    """A float32 ``patch`` ``[C, *patch_size]``, and its mask, class or findings."""

    patch: np.ndarray
    target: np.ndarray


class PreparedScan(ABC):
    """A scan on a model's ``grid`` of slices, rows and columns. A picture is one slice."""

    def __init__(self, scan: Scan, grid: Sequence[int], patch_size: Sequence[int]) -> None:
        self.scan, self.grid, self.patch_size = scan, tuple(grid), tuple(patch_size)
        #: A patch's extent on the grid. A 2D one is a slice thick.
        self.box = (1, *patch_size)[-3:]
        #: By origin, the pooled features of the patches that the network has seen so far.
        self.features: dict[tiles.Origin, np.ndarray] = {}

    @abstractmethod
    def patch(self, origin: tiles.Origin) -> np.ndarray:
        """float32 ``[C, *patch_size]``, from this place on the grid."""

    @abstractmethod
    def resampled(self, classes: np.ndarray) -> np.ndarray:
        """A mask of the scan's shape, as uint8 on the grid."""

    @abstractmethod
    def measures(self) -> dict[str, float]:
        """The ``geometry`` and the ``appearance`` of the scan, as the model cuts and scales it."""

    @abstractmethod
    def altered(self, change: Callable[[np.ndarray], np.ndarray]) -> "PreparedScan":
        """A copy, whose float32 planes ``[N, C, H, W]`` from 0 to 1 are changed or resized."""

    @property
    def origins(self) -> list[tiles.Origin]:
        """Of patches that cover the grid."""
        return tiles.origins(self.grid, self.box)

    def target(self, mask: np.ndarray, origin: tiles.Origin) -> np.ndarray:
        """The part of a ``resampled`` mask under a patch. Beyond the grid it is ignored."""
        return tiles.cut(mask, origin, self.box, IGNORE).reshape(self.patch_size).copy()

    @property
    def typical_origins(self) -> list[tiles.Origin]:
        """A few that are evenly spread: over a picture, or along the middle of a volume."""
        origins = self.origins
        if self.grid[0] > 1:
            middle = (np.subtract(self.grid, self.box)[1:] // 2).tolist()
            origins = [(depth, *middle) for depth in dict.fromkeys(at[0] for at in origins)]
        count = min(len(origins), _TYPICAL_PATCHES[len(self.patch_size)])
        return [origins[(2 * n + 1) * len(origins) // (2 * count)] for n in range(count)]

    def typical_patches(self) -> np.ndarray:
        return np.stack([self.patch(origin) for origin in self.typical_origins])

    def samples(self, truth: np.ndarray, count: int, random: np.random.RandomState) -> list[Sample]:
        """Up to ``count`` random patches. ``truth`` is the scan's mask, class or findings."""
        origins = self.origins
        origins = [origins[place] for place in random.permutation(len(origins))]
        if truth.ndim < 2:
            return [Sample(self.patch(origin), truth) for origin in origins[:count]]
        mask = self.resampled(truth)
        # Half are on a structure where there are so many, or a small one would be unlearned.
        on_structures = [at for at in origins if foreground_size(tiles.cut(mask, at, self.box))]
        chosen = list(dict.fromkeys(on_structures[: (count + 1) // 2] + origins))[:count]
        return [Sample(self.patch(origin), self.target(mask, origin)) for origin in chosen]


def in_batches(
    tagged: Iterable[tuple[PreparedScan, Tag]],
) -> Iterator[Sequence[tuple[PreparedScan, Tag]]]:
    """Runs of scans whose patches fit into one pass of the network. A larger scan is on its own."""
    return constrained_batches(
        tagged, BATCH_SIZE, get_len=lambda pair: len(pair[0].origins), strict=False
    )


def foreground_size(mask: np.ndarray) -> int:
    """The number of pixels that are neither background nor ignored."""
    return int(np.count_nonzero((mask > 0) & (mask != IGNORE)))
