"""From the logits of a scan's slices to its mask: one way for predicting and for scoring a run."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dfq_mm.data import tiles
from dfq_mm.data.scans import Scan
from dfq_mm.data.slicing import Slicing
from dfq_mm.inference.logits import class_probabilities
from dfq_mm.inference.resizing import Resizing
from dfq_mm.metrics.cleaning import among
from dfq_mm.metrics.protocols import Protocol, Structures
from dfq_mm.metrics.strays import without_strays


@dataclass(frozen=True, eq=False)
class SliceMask:
    """uint8 ``classes``, and for each structure to clean its probability at each of its pixels."""

    classes: np.ndarray
    probabilities: Mapping[str, np.ndarray]


@dataclass(frozen=True)
class MaskRules:
    """``cleaned`` names the structures whose stray pieces are removed."""

    protocol: Protocol
    structures: Structures
    cleaned: Collection[str] = ()

    def slice(self, logits: np.ndarray, shape: Sequence[int], *, regions: bool) -> SliceMask:
        """One slice's logits ``[K, h, w]``, on the scan's own ``shape``."""
        resizing = Resizing(logits.shape[1:], shape)
        classes = resizing.classes(logits, self.protocol, regions=regions)
        inside = {name: np.empty(0, np.float16) for name in self.cleaned}
        if self.cleaned and classes.any():
            by_class = class_probabilities(logits, regions)
            for name in self.cleaned:
                members = list(self.structures[name])
                if len(pixels := np.flatnonzero(among(classes, members))):
                    of_structure = by_class[members].sum(axis=0)
                    inside[name] = resizing.values(of_structure, pixels).astype(np.float16)
        return SliceMask(classes, inside)


class Tile(NamedTuple):
    """The ``logits`` of one tile of ``size``, at ``origin`` in a slice's resampled ``plane``."""

    slice_index: int
    plane: tuple[int, ...]
    size: tuple[int, ...]
    origin: tiles.Origin
    logits: np.ndarray
    regions: bool


class MaskBuilder:
    """Collects a scan's slices, or their tiles, in any order. It keeps a byte for each pixel."""

    def __init__(self, rules: MaskRules, scan: Scan, slicing: Slicing) -> None:
        sliced = slicing.scan(scan)
        self._rules, self._slicing = rules, slicing
        self._shape, self._spacing = sliced.shape, sliced.spacing
        self._slices: dict[int, SliceMask] = {}
        self._tiles: dict[int, dict[tiles.Origin, Tile]] = {}

    @property
    def slice_shape(self) -> Sequence[int]:
        return self._shape[-2:]

    @property
    def is_whole(self) -> bool:
        return len(self._slices) == np.prod(self._shape[:-2])

    def add_slice(self, index: int, logits: np.ndarray, *, regions: bool) -> np.ndarray:
        """Returns the slice's classes before cleaning."""
        self._slices[index] = self._rules.slice(logits, self.slice_shape, regions=regions)
        return self._slices[index].classes

    def add_tile(self, tile: Tile) -> None:
        arrived = self._tiles.setdefault(tile.slice_index, {})
        arrived[tile.origin] = tile
        origins = tiles.origins(tile.plane, tile.size)
        if len(arrived) == len(origins):
            del self._tiles[tile.slice_index]
            logits = tile.logits
            # A plane that is one tile stays as it is, since host transforms may have resized it.
            if tile.plane != tile.size:
                logits = tiles.blend((arrived[at].logits for at in origins), tile.plane, tile.size)
            self.add_slice(tile.slice_index, logits, regions=tile.regions)

    def merge(self, other: "MaskBuilder") -> None:
        """Add what another process has collected of the same scan."""
        self._slices |= other._slices
        for arrived in other._tiles.values():
            for tile in arrived.values():
                self.add_tile(tile)

    def masks(self, only: Collection[str] | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Of the scan's shape: as the network gave it, and without stray pieces.

        ``only`` cleans fewer structures than the rules name.
        """
        rules, slices = self._rules, [self._slices[index] for index in sorted(self._slices)]
        raw = np.stack([plane.classes for plane in slices]).reshape(self._shape)
        probabilities = {
            name: np.concatenate([plane.probabilities[name] for plane in slices])
            for name in (rules.cleaned if only is None else only)
        }
        cleaned = without_strays(raw, rules.structures, probabilities, self._spacing)
        on_scan = np.ascontiguousarray(self._slicing.undo(raw))
        if cleaned is raw:
            return on_scan, on_scan
        return on_scan, np.ascontiguousarray(self._slicing.undo(cleaned))
