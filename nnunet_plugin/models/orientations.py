"""How volumes are stored, which most of nnU-Net's readers hand to the network as it is.

An orientation is three letters, such as LPS: the sides of the patient towards which a file's
columns, rows and slices run.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from dfq_mm.data.consensus import are_stray
from dfq_mm.data.errors import InputError
from dfq_mm.data.readers.images import grid_of
from dfq_mm.data.scans import Scan, read_scan
from dfq_mm.data.slicing import Slicing

#: What the readers that do reorient turn every volume to.
REORIENTED = "RAS"
# Where the axes of a ``Scan`` run, and where they run if reversed.
_FORWARDS, _BACKWARDS = "SPL", "IAR"


def _stored_as(scan: Scan) -> str:
    # The places of a cube's corners, turned back to the file's axes.
    corners = grid_of(scan).to_stored(np.indices((2, 2, 2))).reshape(3, 8).T
    steps = corners[[1, 2, 4]] - corners[0]
    return "".join((_FORWARDS if s.sum() > 0 else _BACKWARDS)[np.abs(s).argmax()] for s in steps)


def usual_orientations(volumes: Iterable[Path]) -> list[str]:
    """The commonest first, and without those of only one or two odd files."""
    counts: Counter[str] = Counter()
    for file in volumes:
        with suppress(InputError):
            counts[_stored_as(read_scan(file))] += 1
    ranked = counts.most_common()
    return [name for name, count in ranked if not are_stray(count, ranked[0][1])]


def turn_to(orientations: Sequence[str], scan: Scan) -> Slicing:
    """To the first of the orientations that a network knows, unless the scan's is among them.

    If none is known, a file stays as it is stored.
    """
    if not scan.is_volume:
        return Slicing()
    stored = _stored_as(scan)
    known = orientations or [stored if scan.grid else REORIENTED]
    sides = (stored if stored in known else known[0])[::-1]
    order = tuple((_FORWARDS + _BACKWARDS).index(side) % 3 for side in sides)
    return Slicing(order=order, reverse=tuple(n for n in range(3) if sides[n] in _BACKWARDS))
