"""Giving each pixel of a smoothed, anti-aliased or JPEG mask one of the colours that were drawn.

The drawn colours, or *levels*, are those of *even* areas, where a pixel is like its neighbours.
Any other pixel is a blend of the levels on either side, and goes to the nearer one: for two
levels, that is a cut at half.

A label map may also have evenly rising values, even in thin nested rings. There each value is an
area or an unbroken band, whereas smoothing leaves values that occur only as scattered pixels,
wherever an outline bends.
"""

from itertools import combinations_with_replacement, product
from pathlib import Path

import numpy as np

from dfq_mm.data.errors import InputError
from dfq_mm.data.readers.mask_values import JPEG_DRIFT, from_rgb, is_colour, runs, to_rgb

# Differences of colour, in the channel that differs most and with white at 255.
_LEAST_CONTRAST = 64  # between two drawn colours
_SAME_LEVEL = 12  # within an even area
_RINGING = 48  # the overshoot of JPEG or Lanczos resampling beside an edge
_NARROW_EDGE = 80  # across three pixels of an edge that was smoothed only a little
_LEAST_EVEN_SHARE = 0.1  # of a drawn colour's pixels, in even areas
_LEAST_BLENDED_SHARE = 0.8  # of the other colours' pixels, on edges
_LEAST_PLAIN_SHARE = 0.4  # of all pixels, with a drawn colour
_MANY_SCATTERED = 8  # colours that occur only as isolated pixels
_SHORTEST_LINE, _WIDEST_EDGE, _CHROMA_REACH = 12, 12, 6  # pixels
# To luma and halved chroma, since JPEG keeps only the luma at full resolution.
_LUMA_FIRST = np.array([[0.299, 0.587, 0.114], [-0.084, -0.166, 0.25], [0.25, -0.209, -0.041]]).T


def with_hard_edges(values: np.ndarray, source: Path, *, lossy: bool = False) -> np.ndarray | None:
    """Integer ``values`` of a picture or volume with hard edges; None if they have them already.

    Args:
        lossy: Whether the file's compression is known to have changed its values.

    Raises:
        InputError: The colour of a small structure is lost.
    """
    low, high = int(values.min()), int(values.max())
    if low == high or not (lossy or (high - low >= _LEAST_CONTRAST and _has_specks(values))):
        return None
    box = _drawn_box(values)
    pixels = _MaskColours(values[box], lossy)
    areas = pixels.levels()
    levels = pixels.with_strokes(areas) if len(areas) else areas
    if not (lossy or (len(areas) and pixels.are_smoothed(levels, values.size))):
        return None
    unsure = len(levels) < 2 or not all(map(pixels.is_visible, levels[len(areas) :]))
    if unsure or (not lossy and pixels.has_faint_class(levels)):
        cause = "JPEG's lossy compression" if lossy else "smoothing"
        raise InputError(
            f"{source} holds classes that {cause} has blurred beyond telling them apart. Export "
            "the mask again as PNG with hard edges."
        )
    codes = from_rgb(np.rint(levels * pixels.unit).astype(np.int32))
    if 0 <= codes.min() <= codes.max() <= 255:
        codes = codes.astype(np.uint8)
    inside = codes[pixels.nearest(levels)]
    # Outside the box there is only background, which the box has in its first pixel.
    whole = np.full(values.shape, inside[tuple(0 for _ in box)])
    whole[box] = inside
    return whole


def _has_specks(values: np.ndarray) -> bool:
    """Whether many values come only in short runs. This rules out most label maps cheaply."""
    run_values, lengths = runs(values)
    _, index, counts = np.unique(run_values, return_inverse=True, return_counts=True)
    short = np.bincount(index, lengths) <= 2 * counts
    return len(counts) >= 4 and short.mean() >= 0.2


def _drawn_box(values: np.ndarray) -> tuple[slice, ...]:
    """The bounding box of what differs from the first pixel, with a margin of even background."""
    drawn, axes = values != values.flat[0], range(values.ndim)
    spans = (np.flatnonzero(drawn.any(axis=tuple(set(axes) - {axis}))) for axis in axes)
    return tuple(slice(max(span[0] - 3, 0), span[-1] + 4) for span in spans)


def _filtered(array: np.ndarray, extreme: np.ufunc, axes: tuple[int, ...]) -> np.ndarray:
    """A minimum or maximum filter, three wide, along each of ``axes``. SciPy's is slower."""
    for axis in axes:
        lines = np.moveaxis(array, axis, 0)
        result = lines.copy(order="K")
        extreme(result[1:], lines[:-1], out=result[1:])
        extreme(result[:-1], lines[1:], out=result[:-1])
        array = np.moveaxis(result, 0, axis)
    return array


def _distances(colours: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """From each of ``[N, 3]`` to the nearest of ``[K, 3]``."""
    return np.abs(colours[:, None] - levels).max(axis=2).min(axis=1)


def _distances_from_blends(colours: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """How far each colour is from being a blend of two levels."""
    least = np.full(len(colours), np.inf)
    for start, end in combinations_with_replacement(levels, 2):
        step = end - start
        shares = ((colours - start) @ step / max(step @ step, 1)).clip(0, 1)
        least = np.minimum(least, np.abs(colours - start - np.outer(shares, step)).max(axis=1))
    return least


def _nearest_pure_colours(colours: np.ndarray, background: np.ndarray) -> np.ndarray:
    """The corners of the RGB cube that faint strokes were most likely drawn in."""
    low, high = colours.min(axis=1, keepdims=True), colours.max(axis=1, keepdims=True)
    brighter = colours.mean(axis=1, keepdims=True) > background.mean()
    return 255.0 * np.where(high - low > _RINGING, colours > (low + high) / 2, brighter)


class _MaskColours:
    """A mask as indices into its distinct colours, with what each pixel's neighbours are like."""

    def __init__(self, values: np.ndarray, lossy: bool) -> None:
        distinct = np.unique(runs(values)[0])
        coloured, top = is_colour(int(distinct[-1])), int(distinct[-1])
        self.lossy, self.grey = lossy, not coloured
        #: The stored values in one step of 255 to white.
        self.unit = 1.0 if coloured or top < 2 * 255 else top / 255
        self.colours = to_rgb(distinct) / self.unit
        self.index = np.searchsorted(distinct, values)
        self.counts = np.bincount(self.index.ravel())
        #: For each pixel, the range of its 3 × 3 neighbourhood, and whether it lies on a slope.
        self.spread = np.zeros(values.shape, np.float32)
        self.between = np.zeros(values.shape, bool)
        for channel in self.colours.T[: 3 if coloured else 1]:
            plane = channel.astype(np.float32)[self.index]
            low, high = (
                _filtered(plane, extreme, (-1, -2)) for extreme in (np.minimum, np.maximum)
            )
            np.maximum(self.spread, high - low, out=self.spread)
            if values.ndim == 3:
                low, high = _filtered(low, np.minimum, (0,)), _filtered(high, np.maximum, (0,))
            self.between |= (low < plane) & (plane < high)
        self.even = self.spread <= _SAME_LEVEL * lossy
        if values.ndim == 3 and not lossy:
            # Smoothing across slices leaves even areas too, which differ from the next slice.
            plain = self.index == self.counts.argmax()
            alike = self.index[1:] == self.index[:-1]
            self.even[1:] &= alike | plain[:-1] | plain[1:]
            self.even[:-1] &= alike | plain[1:] | plain[:-1]

    def _count(self, chosen: np.ndarray) -> np.ndarray:
        """How many of the ``chosen`` pixels have each colour."""
        return np.bincount(self.index[chosen], minlength=len(self.colours))

    def levels(self) -> np.ndarray:
        """The colours of the even areas as ``[K, 3]``, the most common first."""
        levels = self._levels_among(self.even, [])
        if self.lossy and levels:
            # JPEG's ringing covers a small area from edge to edge.
            rough = (self.spread <= _RINGING) & self._apart_from(levels)
            if rough.any() and not self.grey:
                rough = _filtered(rough, np.minimum, (-1, -2))
            levels = self._levels_among(rough, levels)
            levels += self._grey_of_lines(levels) if self.grey else []
        return np.reshape(levels, (-1, 3))

    def _apart_from(self, levels: list[np.ndarray]) -> np.ndarray:
        """The pixels that are further from every level than ringing takes them."""
        return (_distances(self.colours, np.array(levels)) > _RINGING)[self.index]

    def _grey_of_lines(self, levels: list[np.ndarray]) -> list[np.ndarray]:
        """The grey of lines under three pixels wide, if they share one. Faded white lines vary."""
        heights = _distances(self.colours, levels[0][None])[self.index]
        opened = _filtered(_filtered(heights, np.minimum, (-1, -2)), np.maximum, (-1, -2))
        ridges = (heights - opened > _RINGING) & self._apart_from([*levels, np.full(3, 255)])
        greys = self.colours[self.index[ridges]]
        if len(greys) < _SHORTEST_LINE:
            return []
        median = np.median(greys, axis=0)
        return [median] if np.mean(np.abs(greys - median) <= JPEG_DRIFT) >= 0.8 else []

    def _levels_among(self, even_pixels: np.ndarray, levels: list[np.ndarray]) -> list[np.ndarray]:
        radius = JPEG_DRIFT if self.lossy else _SAME_LEVEL
        share = _LEAST_EVEN_SHARE if self.lossy else _LEAST_EVEN_SHARE / 4
        even = self._count(even_pixels)
        unclaimed = even.copy()
        while unclaimed.any():
            colour = self.colours[unclaimed.argmax()]
            apart = _distances(self.colours, colour[None])
            near = apart <= radius / 2
            # A gentle slope is even too, but a level stands out from the values beside it.
            beside = even[~near & (apart <= 1.25 * radius)].sum()
            is_level = even[near].sum() >= max(share * self.counts[near].sum(), beside)
            unclaimed[apart <= (_RINGING if self.lossy else radius) if is_level else near] = 0
            if is_level:
                # Rounding and JPEG leave white at 254, and give greys a tint.
                colour = np.full(3, colour.mean()) if np.ptp(colour) <= radius / 2 else colour
                snap = radius if self.lossy else radius / 2
                ends = [colour <= snap, abs(colour - 255) <= snap]
                levels.append(np.select(ends, [0, 255], colour))
        return levels

    def with_strokes(self, levels: np.ndarray) -> np.ndarray:
        """``levels``, and the colours of what is too thin to have an even area."""
        # A dark palette's colours lie closer to each other's blends.
        dark = not (self.grey or self.lossy) and _LEAST_CONTRAST < levels.max() < 160
        margin = _LEAST_CONTRAST / 2 if dark else _LEAST_CONTRAST
        while True:
            odd = _distances_from_blends(self.colours, levels) > margin
            counts = self.counts
            if odd.any():
                broad = _filtered(odd[self.index], np.minimum, (-1, -2))
                counts = self._count(broad | ~self._where_levels_meet(levels))
            odd &= counts > 0
            pure = _nearest_pure_colours(self.colours[odd], levels[0])
            new = _distances(pure, levels) > _LEAST_CONTRAST
            if not new.any():
                return levels
            corners, index = np.unique(pure[new], axis=0, return_inverse=True)
            votes = np.bincount(index.ravel(), counts[odd][new])
            levels = np.vstack([levels, corners[votes.argmax()]])

    def _where_levels_meet(self, levels: np.ndarray) -> np.ndarray:
        """There JPEG joins the luma of one side with the chroma of the other, into a new colour."""
        meeting = np.zeros(self.index.shape, np.uint8)
        for level in levels if len(levels) > 1 and not self.grey else ():
            area = (_distances(self.colours, level[None]) <= _RINGING)[self.index]
            meeting += _filtered(area, np.maximum, (-1, -2) * _CHROMA_REACH)
        return meeting > (1 if self.lossy else 2)

    def is_visible(self, stroke: np.ndarray) -> bool:
        """Whether some pixel comes close to a colour that ``with_strokes`` has guessed."""
        if self.grey:
            return True
        lumas = np.abs((self.colours - stroke) @ _LUMA_FIRST[:, 0])
        close = _distances(self.colours, stroke[None]) <= (112 if self.lossy else _LEAST_CONTRAST)
        return bool((close & (lumas <= JPEG_DRIFT if self.lossy else True)).any())

    def has_faint_class(self, levels: np.ndarray) -> bool:
        """Whether a spot of no level's colour is too broad to be a speck that smoothing faded.

        For its height, a speck has steeper sides than an edge between two areas.
        """
        from scipy import ndimage

        # Resampling ripples a small area of a third grey. Beside one class, that may be a speck.
        if self.grey and len(levels) > 2 and self.index.ndim == 2:
            rough = (self.spread <= 2 * _SAME_LEVEL) & self._apart_from([*levels])
            if self.spread.max() >= _NARROW_EDGE and self._levels_among(rough, []):
                return True
        heights = _distances(self.colours, levels[:1])[self.index]
        spots, count = ndimage.label(heights > _SAME_LEVEL)
        numbers = np.arange(1, count + 1)
        tops = ndimage.maximum(heights, spots, numbers)
        steepness = ndimage.maximum(self.spread, spots, numbers) / tops
        off_level = np.abs(tops[:, None] - _distances(levels, levels[:1])).min(axis=1)
        whole = off_level <= _SAME_LEVEL
        if not whole.any():
            return False
        broad = ndimage.maximum(_filtered(heights, np.minimum, (-1, -2)), spots, numbers) > tops / 2
        gentle = steepness <= 1.15 * np.median(steepness[whole])
        return bool((broad & gentle & (off_level > _LEAST_CONTRAST)).any())

    def are_smoothed(self, levels: np.ndarray, size: int) -> bool:
        """Whether the values that have no even area are blends or ringing, and not classes.

        ``size`` counts the pixels of the whole mask, with the background around these.
        """
        solid = self._count(self.even) >= _LEAST_EVEN_SHARE * self.counts
        distances = _distances(self.colours, levels)
        if self.counts[distances > _SAME_LEVEL].sum() > (1 - _LEAST_PLAIN_SHARE) * size:
            return False
        ringing = distances <= _RINGING
        # The ridge of a thin stroke lies beside its blends.
        on_slope = _filtered(self.between & ~solid[self.index], np.maximum, (-1, -2))
        explained = np.where(ringing, self.counts, self._count(on_slope))
        blended = explained[~solid].sum() >= _LEAST_BLENDED_SHARE * self.counts[~solid].sum()
        if np.count_nonzero(~solid) < 2 or not blended or not self._are_edges(~ringing):
            return False
        lone = self._isolated_pixels()
        scattered = 2 * self._count(lone) > self.counts
        # JPEG's noise, saved again without loss, surrounds more than one level.
        noisy = np.ptp(self.colours[scattered], axis=0).max() > 127 if scattered.any() else False
        if noisy and scattered.sum() >= max(_MANY_SCATTERED, len(scattered) / 2):
            return True
        at_bends = (2 * self._count(lone & self.between) > self.counts).any()
        return bool(at_bends and self._mostly_soft(solid[self.index]))

    def _isolated_pixels(self) -> np.ndarray:
        """The pixels with at most one neighbour of their value in their plane."""
        *_, height, width = self.index.shape
        margins = [(0, 0)] * (self.index.ndim - 2) + [(1, 1)] * 2
        padded = np.pad(self.index, margins, constant_values=-1)
        alike = np.zeros(self.index.shape, np.uint8)
        for row, column in product(range(3), repeat=2):
            alike += padded[..., row : row + height, column : column + width] == self.index
        return alike <= 2

    def _are_edges(self, blends: np.ndarray) -> bool:
        """Whether these colours lie near even areas, unlike the greys of a photograph."""
        from scipy.ndimage import maximum_filter

        reach = max(_WIDEST_EDGE, max(self.index.shape) // 40)
        near = maximum_filter((self.spread <= _SAME_LEVEL) & ~blends[self.index], 2 * reach + 1)
        return bool(self._count(near)[blends].sum() >= 0.95 * self.counts[blends].sum())

    def _mostly_soft(self, solid: np.ndarray) -> bool:
        """Whether ``solid`` areas border on blends more often than on each other."""
        balance = 0
        for axis in (-1, -2):
            index, firm = np.moveaxis(self.index, axis, 0), np.moveaxis(solid, axis, 0)
            balance += int(np.sum(firm[1:] != firm[:-1]))
            balance -= int(np.sum(firm[1:] & firm[:-1] & (index[1:] != index[:-1])))
        return balance > 0

    def nearest(self, levels: np.ndarray) -> np.ndarray:
        """Each pixel's place in ``levels``."""
        costs = np.linalg.norm((self.colours[:, None] - levels) @ _LUMA_FIRST, axis=2)
        chosen = costs.argmin(axis=1).astype(np.int16)[self.index]
        if len(levels) <= 2 or self.lossy:
            return chosen
        from scipy.ndimage import distance_transform_edt

        # An edge from 0 to 255 passes 128, so only the two levels that lie closest may claim it.
        sure = ~self.between | ~np.isin(chosen, chosen[~self.between])
        present = np.unique(chosen)
        away = [distance_transform_edt(~(sure & (chosen == level)))[~sure] for level in present]
        rivals = present[np.argsort(away, axis=0, kind="stable")[:2]]
        best = costs[self.index[~sure], rivals].argmin(axis=0)
        chosen[~sure] = np.take_along_axis(rivals, best[None], axis=0)[0]
        return chosen
