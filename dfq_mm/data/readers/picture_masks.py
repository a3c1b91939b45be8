"""What a picture shows as a mask, whatever its palette, transparency and polarity."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image

from dfq_mm.data.errors import InputError
from dfq_mm.data.readers import pictures
from dfq_mm.data.readers.mask_values import distinct_values, from_rgb
from dfq_mm.data.readers.segments import Annotation
from dfq_mm.data.readers.soft_edges import with_hard_edges

_WHITE_IS_ZERO, _TIFF_JPEG = 0, ("jpeg", "tiff_jpeg")
_VOID = 255
# A system's palette, such as Windows' or the web's, has white last of at least 16 colours.
_SYSTEM_WHITE = 15
_FLIPPED = "are TIFF masks in which zero is white, and were read with their border as background"


@dataclass(frozen=True)
class PictureMask:
    """Upright values ``[H, W]``, the EXIF orientation, and whether compression changed them."""

    mask: Annotation
    orientation: int
    lossy: bool = False


def read_picture_mask(path: Path) -> PictureMask:
    """Read a mask's values, the same however it was saved."""
    if deep := pictures.read_deep(path):
        if deep.colours.shape[2:] not in ((), (3,)):
            raise InputError(f"{path} has several values a pixel. Save it as one label map.")
        if deep.white:
            mask = _polarity_by_border(deep.colours, deep.white, path).moved(_to_8_bits)
            return PictureMask(mask, deep.orientation)
        values = _to_8_bits(deep.colours)
        values = from_rgb(values) if values.ndim == 3 else values
        if deep.alpha is not None:
            values = _without_transparent(values, _to_8_bits(deep.alpha), path)
        return PictureMask(Annotation(values), deep.orientation)
    with pictures.open_picture(path) as (image, orientation):
        lossy, tags = _is_lossy(image, path), dict(getattr(image, "tag_v2", {}))
        image = pictures.load_upright(image)
        if image.mode in ("1", *pictures.GREY_MODES):
            mask = Annotation(
                _to_8_bits(np.asarray(image.convert("L") if image.mode == "1" else image))
            )
            white_is_zero = tags.get(ExifTags.Base.PhotometricInterpretation) == _WHITE_IS_ZERO
            if white_is_zero and image.mode in ("1", "L"):
                mask = _white_is_zero(mask.values, tags, image.mode == "1", path)
        else:
            rgba = np.asarray(image.convert("RGBA"))
            indexed = _palette_indices(image, rgba, path) if image.mode == "P" else None
            mask = indexed or Annotation(
                _without_transparent(from_rgb(rgba[..., :3]), rgba[..., 3], path)
            )
    return PictureMask(mask, orientation, lossy)


def _is_lossy(image: Image.Image, path: Path) -> bool:
    if image.format == "WEBP":
        return b"VP8L" not in path.read_bytes()
    return image.format in ("JPEG", "MPO") or image.info.get("compression") in _TIFF_JPEG


def _to_8_bits(values: np.ndarray) -> np.ndarray:
    """Undo the stretch from 255 to 65535 that editors apply when they save at 16 bits."""
    if values.dtype.kind in "iu" and values.max() == 65535 and not (values % 257).any():
        return (values // 257).astype(np.uint8)
    return values


def _border(array: np.ndarray) -> np.ndarray:
    return np.concatenate([array[0], array[-1], array[:, 0], array[:, -1]])


def _polarity_by_border(shown: np.ndarray, white: int, path: Path) -> Annotation:
    """The greys that a viewer shows, or the stored numbers if more of their border is zero."""
    stored = white - shown
    if np.count_nonzero(_border(stored)) >= np.count_nonzero(_border(shown)):
        return Annotation(shown)
    return Annotation(stored, notes=((path, _FLIPPED),), literal=shown)


def _white_is_zero(
    shown: np.ndarray, tags: dict[int, Any], one_bit: bool, path: Path
) -> Annotation:
    """A mask from a TIFF whose stored numbers are the reverse of the greys that it shows.

    tifffile marks every boolean array so, and ImageJ every mask with an inverting look-up table:
    both mean the numbers. Other 1-bit files mean the greys, since that is the fax format's custom.
    Either is reversed only if it would have foreground all along its border.
    """
    from_array = one_bit and str(tags.get(ExifTags.Base.Software)).startswith("tifffile")
    means_numbers = from_array or str(tags.get(ExifTags.Base.ImageDescription)).startswith("ImageJ")
    if not (means_numbers or one_bit):
        return _polarity_by_border(shown, 255, path)
    intended, reverse = (255 - shown, shown) if means_numbers else (shown, 255 - shown)
    flipped = distinct_values(intended) == [0, 255] and _border(intended).all()
    values = reverse if flipped else intended
    notes = ((path, _FLIPPED),) if flipped else ()
    return Annotation(values, notes=notes, literal=None if values is shown else shown)


def _without_transparent(values: np.ndarray, alpha: np.ndarray, path: Path) -> np.ndarray:
    """``values`` without what is transparent. An eraser leaves the colour, and clears the alpha."""
    plain = values.min() == values.max()
    if alpha.min() == alpha.max():
        if not (alpha.any() or plain):
            raise InputError(
                f"{path} is wholly transparent, yet holds a drawing. Save it without transparency "
                "if the drawing counts, or as a black picture if it was erased."
            )
        return values if alpha.any() else np.zeros(values.shape, np.uint8)
    hard = with_hard_edges(alpha, path)
    opacity = alpha if hard is None else hard
    seen = opacity != 0
    on_clear_layer = _border(seen).mean() < 0.5
    # Painting tools can leave the whole drawing in the alpha channel.
    tinted = values.flat[0] > 255 and len(distinct_values(opacity)) == 2
    if (plain and not tinted) or (on_clear_layer and not values[seen].any()):
        return opacity
    hidden = values[~seen]
    if on_clear_layer and hidden.size and hidden.min() == hidden.max() and not values[seen].all():
        return values  # Black is a class here, so the background keeps its hidden colour.
    return np.where(seen, values, 0)


def _palette_indices(image: Image.Image, rgba: np.ndarray, path: Path) -> Annotation | None:
    """A palette picture's indices, if these are its labels and not a numbering of its colours."""
    indices, palette = np.asarray(image), np.zeros((256, 3), int)
    listed = np.reshape(image.getpalette() or [], (-1, 3))
    palette[: len(listed)] = listed
    if (palette == np.arange(255, -1, -1)[:, None]).all():
        return None if _border(indices).all() else Annotation(indices, literal=255 - indices)
    used, clear = distinct_values(indices), rgba[..., 3] == 0
    layers = (rgba[..., 3], from_rgb(rgba[..., :3])) if len(used) > 3 else ()
    if any(with_hard_edges(layer, path) is not None for layer in layers):
        return None
    # Labelling tools show the void label as transparent.
    erased = clear & (indices != _VOID)
    if len(used) == 1 or (palette[used] != palette[used[0]]).any():
        blank = (indices != 0) & (clear | ~rgba[..., :3].any(axis=2))
        coloured_first = np.ptp(palette[0]) > 0 and not clear[indices == 0].all()
        # A PNG optimiser reorders the palette, so the background may not be index 0.
        misplaced = blank.sum() > (0 if coloured_first else np.count_nonzero(indices == 0))
        if not _is_label_palette(palette, used) or (misplaced and palette[0].any()):
            return None
    colours = {index: int(palette[index] @ (1 << 16, 1 << 8, 1)) for index in used}
    return Annotation(np.where(erased, 0, indices), palette=colours)


def _is_label_palette(palette: np.ndarray, used: list[int]) -> bool:
    """Whether it is a labelling tool's, which also colours the indices that a mask lacks."""
    coloured = np.ptp(palette, axis=1) > 0
    white = np.flatnonzero((palette == 255).all(axis=1))
    of_system = not palette[0].any() and white.size and white[0] >= _SYSTEM_WHITE
    return bool(coloured[used].any() or (coloured.any() and not of_system))
