"""Closed outlines in one plane as pixels: those whose centres are inside or on a line.

A polygon is ``[corners, 2]``, in rows and columns.
"""

from itertools import product

import numpy as np

_ON_THE_LINE = 0.02  # pixels by which a centre may miss a line that it is on
_SAME_OUTLINE = 0.25  # pixels by which a copy may lie off its original
_SAME_AREA = 0.25  # square pixels by which rounding may change a copy's area


def _odd_crossings(polygon: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """The pixels with an odd number of the polygon's edges to their left.

    Libraries round the corners to pixels, or test every pixel against every edge.
    """
    starts, ends = polygon, np.roll(polygon, 1, axis=0)
    first, last = np.ceil(np.sort([starts[:, 0], ends[:, 0]], axis=0)).clip(0, shape[0]).astype(int)
    counts = last - first
    edges = np.repeat(np.arange(len(starts)), counts)
    rows = np.arange(len(edges)) - (counts.cumsum() - counts - first)[edges]
    down, across = (ends - starts)[edges].T
    columns = starts[edges, 1] + (rows - starts[edges, 0]) * across / down
    crossings = np.zeros((shape[0], shape[1] + 1), bool)
    np.logical_xor.at(crossings, (rows, np.ceil(columns).clip(0, shape[1]).astype(int)), True)
    return np.logical_xor.accumulate(crossings, axis=1)[:, :-1]


def _area(polygon: np.ndarray) -> float:
    rows, columns = polygon.T
    return float(abs(rows @ np.roll(columns, 1) - columns @ np.roll(rows, 1)) / 2)


def _follows(polygon: np.ndarray, other: np.ndarray) -> bool:
    """Whether every corner of ``polygon`` lies on the outline of ``other``."""
    edges = np.roll(other, 1, axis=0) - other
    lengths = np.maximum((edges**2).sum(axis=1), 1e-12)
    for corner in polygon:
        along = (((corner - other) * edges).sum(axis=1) / lengths).clip(0, 1)
        if np.linalg.norm(other + along[:, None] * edges - corner, axis=1).min() > _SAME_OUTLINE:
            return False
    return True


def _without_copies(polygons: list[np.ndarray]) -> list[np.ndarray]:
    """A copy may start elsewhere, run the other way, or have been rounded differently."""
    bounds = np.array([[*polygon.min(axis=0), *polygon.max(axis=0)] for polygon in polygons])
    originals = []
    for index, polygon in enumerate(polygons):
        alike = np.abs(bounds[:index] - bounds[index]).max(axis=1) <= _SAME_OUTLINE
        earlier = (polygons[other] for other in np.flatnonzero(alike))
        if not any(_follows(polygon, other) and _follows(other, polygon) for other in earlier):
            originals.append(polygon)
    return originals


def _pixels(polygon: np.ndarray, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """The flat indices of the pixels that a polygon covers, and of those not on its line."""
    start = np.floor(polygon.min(axis=0)).clip(0, shape).astype(int)
    size = np.ceil(polygon.max(axis=0) + 1).clip(0, shape).astype(int) - start
    local = polygon - start
    # Tools that trace a mask put the line through the centres of its outermost pixels.
    nudges = product((-_ON_THE_LINE, _ON_THE_LINE), repeat=2)
    nudged = np.array([_odd_crossings(local + nudge, tuple(size)) for nudge in nudges])
    covered, interior = np.logical_or.reduce(nudged), np.logical_and.reduce(nudged)
    nearest = np.rint(local).astype(int)
    hit = ((np.abs(local - nearest) < _ON_THE_LINE) & (nearest >= 0) & (nearest < size)).all(1)
    covered[tuple(nearest[hit].T)], interior[tuple(nearest[hit].T)] = True, False
    rows, columns = np.nonzero(covered)
    indices = (rows + start[0]) * shape[1] + columns + start[1]
    return indices, indices[interior[covered]]


def fill(polygons: list[np.ndarray], shape: tuple[int, ...], *, xor: bool = False) -> np.ndarray:
    """The union of polygons, in which one inside another is a hole, and one in a hole an island.

    With ``xor``, polygons that merely overlap cancel too. A copy counts once either way.
    """
    polygons = sorted(_without_copies(polygons), key=_area, reverse=True)
    pixels = [_pixels(polygon, shape) for polygon in polygons]
    inside = np.zeros(shape[0] * shape[1], bool)
    if xor:
        for _, interior in pixels:
            inside[interior] ^= True
    else:
        for solid in _solid_parts(pixels, np.array([*map(_area, polygons)])):
            inside[solid] = True
    for covered, interior in pixels:
        inside[np.setdiff1d(covered, interior, assume_unique=True)] = True
    return inside.reshape(shape)


def _solid_parts(
    pixels: list[tuple[np.ndarray, np.ndarray]], areas: np.ndarray
) -> list[np.ndarray]:
    """The pixels of each polygon that is no hole, less its holes. The largest comes first."""
    spans = np.array([covered[[0, -1]] if covered.size else (0, -1) for covered, _ in pixels])
    depths: list[int] = []
    solids = {}
    for index, (covered, interior) in enumerate(pixels):
        larger = areas > areas[index] + _SAME_AREA
        spanning = (spans[:, 0] <= spans[index, 0]) & (spans[:, 1] >= spans[index, 1])
        around = [
            outer
            for outer in np.flatnonzero(larger & spanning).tolist()
            if covered.size and np.isin(covered, pixels[outer][0], kind="table").all()
        ]
        depths.append(max((depths[outer] + 1 for outer in around), default=0))
        if depths[index] % 2 == 0:
            solids[index] = covered
            continue
        for outer in solids.keys() & around:
            solids[outer] = solids[outer][~np.isin(solids[outer], interior, kind="table")]
    return [*solids.values()]
