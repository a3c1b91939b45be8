"""Contours drawn over a scan, to judge masks by eye."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from scipy import ndimage

from dfq_mm.data.labels import IGNORE
from dfq_mm.data.scans import Scan
from dfq_mm.data.slicing import slicing_of

#: The structures' colours, in order: Okabe and Ito's, which colour-blind readers can tell apart.
COLOURS = ("#56b4e9", "#f0e442", "#009e73", "#d55e00", "#cc79a7", "#e69f00", "#0072b2")

# A structure with less than this share of the largest one's pixels gets a slice of its own.
_SMALL_SHARE = 0.05
_DASH = 5
_TEXT_SIZE = 13
_LINE_HEIGHT = 18


def draw_contours(
    scan: Scan,
    structures: Mapping[str, Sequence[int]],
    prediction: np.ndarray | None = None,
    truth: np.ndarray | None = None,
    caption: str = "",
    *,
    side: int = 384,
    slices: int = 1,
    legend: bool = True,
    focus: str | None = None,
) -> Image.Image:
    """Outline each structure of ``prediction`` and ``truth``, class indices of ``scan.shape``.

    A lone mask is drawn in the structures' colours. Beside a prediction, the truth is dashed white.
    A volume is shown in the plane that it was acquired in.

    Args:
        side: the longer side of a panel, in pixels.
        slices: how many slices of a volume to show side by side. One is the slice with most
            foreground; more are spread over the slices that have any. A slice with a small
            structure, such as a lesion beside its organ, is always among them.
        legend: whether to name the colours below the picture.
        focus: given both masks, a structure whose slice to show instead: that with most of the
            pieces that were missed, or else with most errors.
    """
    masks = [mask for mask in (prediction, truth) if mask is not None]
    if any(mask.shape != scan.shape for mask in masks):
        raise ValueError(f"The masks to draw must have the scan's shape, {scan.shape}.")
    slicing = slicing_of(scan)
    scan, masks = slicing.scan(scan), list(map(slicing.apply, masks))
    size = _panel_size(scan, side)
    chosen: list[Any] = (
        _slices_to_show(scan, structures, masks, slices, focus) if scan.is_volume else [...]
    )
    panels = []
    for index in chosen:
        shown = Image.fromarray(eight_bit(scan.array[index], scan)).convert("RGB")
        panel = np.array(shown.resize(size, Image.Resampling.BILINEAR))
        for mask, dashed in zip(masks, (False, True), strict=False):
            for number, members in enumerate(structures.values()):
                line = _outline(np.isin(mask[index], members), size, dashed)
                panel[line] = 255 if dashed else list(bytes.fromhex(_colour(number)[1:]))
        panels.append(panel)

    lines = [[(caption, "white")]] if caption else []
    if legend and masks:
        key = [(name, _colour(number)) for number, name in enumerate(structures)]
        lines.append(key + [("- - truth", "white")] * (len(masks) - 1))
    picture = _with_text(Image.fromarray(np.hstack(panels)), lines)
    if scan.is_volume:
        for place, index in enumerate(chosen):
            text = f"{slicing.plane if slicing.turns else 'slice'} {index + 1}/{scan.shape[0]}"
            ImageDraw.Draw(picture).text(
                (place * size[0] + 4, 2), text, font=_font(), stroke_width=1, stroke_fill="black"
            )
    return picture


def _colour(number: int) -> str:
    return COLOURS[number % len(COLOURS)]


def _font() -> ImageFont.FreeTypeFont:
    from matplotlib import get_data_path  # Slow to import, and only text needs it.

    # Pillow's own font has no accents.
    return ImageFont.truetype(f"{get_data_path()}/fonts/ttf/DejaVuSans.ttf", _TEXT_SIZE)


def _panel_size(scan: Scan, side: int) -> tuple[int, int]:
    """Width and height in the proportions of the patient, not of the array."""
    extent = np.multiply(scan.shape[-2:], scan.spacing[-2:] if scan.spacing else 1)
    height, width = np.maximum(np.rint(extent * side / extent.max()), 1)
    return int(width), int(height)


def _slices_to_show(
    scan: Scan,
    structures: Mapping[str, Sequence[int]],
    masks: list[np.ndarray],
    count: int,
    focus: str | None,
) -> list[int]:
    # For each mask, the pixels of each class on each slice.
    held = [np.array([np.bincount(p.ravel(), minlength=IGNORE + 1) for p in m]) for m in masks]
    members = sorted({member for group in structures.values() for member in group})
    areas = sum((one[:, members].sum(axis=1) for one in held), np.zeros(scan.shape[0], np.int64))
    if not areas.any():
        return _spread(np.arange(len(areas)), count)
    chosen = [int(areas.argmax())] if count == 1 else _spread(np.flatnonzero(areas), count)
    if focus is not None:
        wanted = _errors(masks[0], masks[1], structures[focus])
    else:
        wanted = _small_structure(held[-1], structures)
    if wanted.any() and (count == 1 or not wanted[chosen].any()):
        chosen[np.abs(np.subtract(chosen, wanted.argmax())).argmin()] = int(wanted.argmax())
    return chosen


def _spread(candidates: np.ndarray, count: int) -> list[int]:
    centres = (2 * np.arange(count) + 1) * len(candidates) // (2 * count)
    return np.unique(candidates[centres]).tolist()


def _small_structure(held: np.ndarray, structures: Mapping[str, Sequence[int]]) -> np.ndarray:
    """The area on each slice of the smallest structure, or 0 unless it is small beside another."""
    areas = [held[:, list(members)].sum(axis=1) for members in structures.values()]
    smallest = min((area for area in areas if area.any()), key=np.sum, default=areas[0])
    return smallest * (smallest.sum() < _SMALL_SHARE * max(map(np.sum, areas)))


def _errors(prediction: np.ndarray, truth: np.ndarray, members: Sequence[int]) -> np.ndarray:
    """On each slice, the pixels of a structure's missed pieces, or with none, its wrong pixels."""
    true, predicted = np.isin(truth, members), np.isin(prediction, members) & (truth != IGNORE)
    pieces, _ = ndimage.label(true, ndimage.generate_binary_structure(3, 2))
    missed = true & ~np.isin(pieces, np.unique(pieces[predicted]))
    return np.asarray((missed if missed.any() else true != predicted).sum(axis=(1, 2)))


def eight_bit(values: np.ndarray, scan: Scan, mask: np.ndarray | None = None) -> np.ndarray:
    """Some of a scan's values, for a screen. A ``mask`` that lies in a CT's air gets its window."""
    if not scan.is_volume and values.dtype == np.uint8:
        return values
    sample = values.ravel()[:: 17 if values.size > 1 << 20 else 1]
    low, high = np.percentile(sample, (0.5, 99.5))
    if low == high:
        low, high = float(values.min()), float(values.max())
    if scan.is_volume and low < -900 and high > 0:
        # Air is -1000 in CT, where the whole range would leave the organs one grey.
        in_air = mask is not None and mask.any() and np.median(values[mask > 0]) < -200
        low, high = -1000 if in_air else -200, 300
    scaled = (values.astype(np.float32) - np.float32(low)) / np.float32((high - low) or 1)
    return np.rint(scaled.clip(0, 1) * 255).astype(np.uint8)


def _outline(region: np.ndarray, size: tuple[int, int], dashed: bool) -> np.ndarray:
    source = Image.fromarray(region.astype(np.uint8) * 255)
    if size[0] >= source.width:
        inside = np.asarray(source.resize(size, Image.Resampling.BILINEAR)) > 127
    else:
        # A lesion smaller than a pixel of the panel must still show.
        inside = np.asarray(source.convert("F").resize(size, Image.Resampling.BOX)) > 0
    line = inside & ~ndimage.binary_erosion(inside, iterations=2)
    if dashed:
        rows, columns = np.indices(line.shape, sparse=True)
        gaps = (rows // _DASH + columns // _DASH) % 2 == 1
        # The gaps would swallow a tiny lesion, so that is drawn whole.
        pieces, _ = ndimage.label(inside, np.ones((3, 3)))
        line &= ~gaps | (np.bincount(pieces.ravel()) < (3 * _DASH) ** 2)[pieces]
    return line


def _with_text(picture: Image.Image, lines: list[list[tuple[str, str]]]) -> Image.Image:
    """Add lines of coloured phrases below a picture, wrapping between phrases."""
    font, placed, top = _font(), [], picture.height
    for line in lines:
        left = 4.0
        for phrase, colour in line:
            text = " ".join(phrase.encode("utf-8", "replace").decode().split())
            if left > 4 and left + font.getlength(text) > picture.width:
                left, top = 4.0, top + _LINE_HEIGHT
            placed.append(((left, top + 1), text, colour))
            left += font.getlength(text) + _TEXT_SIZE
        top += _LINE_HEIGHT
    canvas = Image.new("RGB", (picture.width, top))
    canvas.paste(picture)
    for corner, text, colour in placed:
        ImageDraw.Draw(canvas).text(corner, text, fill=colour, font=font)
    return canvas
