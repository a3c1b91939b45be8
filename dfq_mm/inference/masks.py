"""From the logits of a scan's slices to its mask: one way for predicting and for scoring a run."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from dfq_mm.data.preprocessing import resize_plane
from dfq_mm.data.scans import Scan
from dfq_mm.data.slicing import Slicing
from dfq_mm.inference.models import class_probabilities
from dfq_mm.metrics.protocols import Protocol, Structures, classes_from_logits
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
        outputs = (resize_plane(output, shape) for output in logits)
        classes = classes_from_logits(outputs, self.protocol, regions=regions)
        kept = {name: np.empty(0, np.float16) for name in self.cleaned}
        if self.cleaned and classes.any():
            chances, counts = class_probabilities(logits, regions), np.bincount(classes.ravel())
            for name in self.cleaned:
                members = list(self.structures[name])
                if any(counts[member] for member in members if member < len(counts)):
                    on_scan = resize_plane(chances[members].sum(axis=0), shape)
                    kept[name] = on_scan[np.isin(classes, members)].astype(np.float16)
        return SliceMask(classes, kept)

    def stack(
        self, slices: Sequence[SliceMask], scan: Scan, slicing: Slicing
    ) -> tuple[np.ndarray, np.ndarray]:
        """Masks of the scan's shape: as the network found it, and without stray pieces."""
        sliced = slicing.scan(scan)
        found = np.stack([each.classes for each in slices]).reshape(sliced.shape)
        chances = {
            name: np.concatenate([each.probabilities[name] for each in slices])
            for name in self.cleaned
        }
        kept = without_strays(found, self.structures, chances, sliced.spacing)
        on_scan = np.ascontiguousarray(slicing.undo(found))
        return on_scan, on_scan if kept is found else np.ascontiguousarray(slicing.undo(kept))
