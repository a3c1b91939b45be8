"""From a segmentation network's logits to classes on the scan's own pixels."""

import numpy as np
from scipy import special

from dfq_mm.data.labels import LabelScheme
from dfq_mm.data.preprocessing import resize_plane
from dfq_mm.data.scans import Scan
from dfq_mm.metrics.protocols import Protocol, classes_from_logits


def segment(
    logits: np.ndarray, scan: Scan, protocol: Protocol, *, regions: bool, keep_maps: bool = False
) -> tuple[np.ndarray, np.ndarray | None]:
    """Turn ``[N, K, h, w]`` into uint8 classes of ``scan.shape``, and probabilities if asked.

    This equals ``classes_from_logits(restore(...))``, but goes a slice at a time: full-size logits
    for a whole CT with a dozen organs take several gigabytes.
    """
    items, outputs, plane = len(logits), logits.shape[1], scan.shape[-2:]
    classes = np.empty((items, *plane), np.uint8)
    maps = np.empty((outputs, items, *plane), np.float32) if keep_maps else None
    for item, small in enumerate(logits):
        full = np.stack([resize_plane(output, plane) for output in small])
        classes[item] = classes_from_logits(full, protocol, regions=regions)
        if maps is not None:
            maps[:, item] = special.expit(full) if regions else special.softmax(full, axis=0)
    return classes.reshape(scan.shape), None if maps is None else maps.reshape(-1, *scan.shape)


def output_names(labels: LabelScheme, *, regions: bool) -> list[str]:
    """What each output gives the probability of. Region k paints class k + 1."""
    if not regions:
        return list(labels.classes)
    named = {min(members): name for name, members in labels.structures.items()}
    return [named.get(index, name) for index, name in enumerate(labels.classes) if index]
