"""Lesions found and false positives, by the matching rule of the autoPET challenge.

A lesion is a connected piece of a structure, with 8 neighbours in a picture and 18 in a volume.
A true one is found if any of its pixels is predicted as that structure. A predicted one is a false
positive if none of its pixels is true. No piece is too small to count.
"""

import itertools
from collections.abc import Sequence

import numpy as np
import scipy  # It imports `sparse` at its first use, so prediction does not pay for that.

#: A case's true lesions, those of them that were found, and its predicted ones that touch none.
LESIONS, FOUND, FALSE_POSITIVES = "lesions", "lesions_found", "false_positives"
#: The share of the truth's pixels that are in its largest lesion.
LARGEST = "largest_lesion_share"


class Runs:
    """Two flattened masks, as stretches of pixels that have one predicted and one true class.

    Pieces are joined from these, so that a structure costs in proportion to its surface and not to
    the volume. ``strides`` are those of the axes. Each axis needs a margin that no structure has.
    """

    def __init__(self, predicted: np.ndarray, true: np.ndarray, strides: Sequence[int]) -> None:
        changes = predicted[1:] != predicted[:-1]
        changes |= true[1:] != true[:-1]
        self._starts = np.append(0, np.flatnonzero(changes) + 1)
        self._ends = np.append(self._starts[1:], len(true))
        self._classes = predicted[self._starts], true[self._starts]
        # For each side, the runs in the order of their classes, and where each class begins.
        self._by_class = [
            (np.argsort(side, kind="stable"), np.append(0, np.bincount(side, None, 256).cumsum()))
            for side in self._classes
        ]
        # Each later row that a pixel can touch: its offset, and how far to the side it reaches.
        self._rows = [
            (int(np.dot(step, strides[:-1])), int(np.count_nonzero(step) < 2))
            for step in itertools.product((0, 1, -1), repeat=len(strides) - 1)
            if step >= (0,) * len(step) and np.count_nonzero(step) <= 2
        ]

    def confusion(self) -> np.ndarray:
        """The number of pixels for each predicted and true class."""
        pairs = self._classes[0].astype(np.intp) * 256 + self._classes[1]
        return np.bincount(pairs, self._ends - self._starts, 256 * 256).reshape(256, 256)

    def count_lesions(self, members: Sequence[int]) -> dict[str, float]:
        """Of the structure that these classes make up."""
        (_, is_true), (sizes, is_found) = (self._pieces(side, members) for side in (0, 1))
        return {
            LESIONS: float(len(sizes)),
            FOUND: float(is_found.sum()),
            FALSE_POSITIVES: float((~is_true).sum()),
            LARGEST: float(sizes.max() / sizes.sum()) if len(sizes) else np.nan,
        }

    def _pieces(self, side: int, members: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        """The size of each piece on one side, and whether the other side overlaps it."""
        order, begins = self._by_class[side]
        runs = np.sort(np.concatenate([order[begins[kind] : begins[kind + 1]] for kind in members]))
        if not len(runs):
            return np.zeros(0), np.zeros(0, bool)
        starts, ends = self._starts[runs], self._ends[runs]
        graph = self._touching(starts, ends)
        _, piece = scipy.sparse.csgraph.connected_components(graph, directed=False)
        overlaps = np.isin(self._classes[1 - side][runs], members)
        return np.bincount(piece, ends - starts), np.bincount(piece, overlaps) > 0

    def _touching(self, starts: np.ndarray, ends: np.ndarray) -> "scipy.sparse.csr_matrix":
        """The graph that links each run with those that touch it."""
        offsets, reaches = np.transpose(self._rows)[:, :, None]
        first = np.searchsorted(ends, starts + offsets - reaches, side="right").T.ravel()
        counts = np.searchsorted(starts, ends + offsets + reaches).T.ravel() - first
        edges = np.append(0, counts.cumsum())
        others = np.arange(edges[-1]) + np.repeat(first - edges[:-1], counts)
        links = np.ones(len(others)), others, edges[:: len(self._rows)]
        return scipy.sparse.csr_matrix(links, shape=(len(starts),) * 2)
