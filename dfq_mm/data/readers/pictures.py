"""PNG, JPEG, TIFF and the other pictures, through Pillow."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from dfq_mm.data.errors import InputError
from dfq_mm.data.readers import limits

#: A coloured mask pixel has the value ``COLOUR_BASE + 0xRRGGBB``, so that blue is not grey 255.
COLOUR_BASE = 1 << 24

# The content decides, whatever the suffix. Formats that run a helper program stay out.
_FORMATS = ("PNG", "JPEG", "BMP", "TIFF", "WEBP", "GIF", "JPEG2000", "PPM")
_GREY_MODES = ("L", "I", "F", "I;16", "I;16L", "I;16B", "I;16N")


def turn_upright(array: np.ndarray, orientation: int) -> np.ndarray:
    """Apply an EXIF orientation, 1 to 8, to the first two axes."""
    if orientation in (5, 6, 7, 8):
        array = array.swapaxes(0, 1)
    flipped = {2: (1,), 3: (0, 1), 4: (0,), 6: (1,), 7: (0, 1), 8: (0,)}
    return np.flip(array, flipped.get(orientation, ()))


def read_picture(path: Path) -> tuple[np.ndarray, int]:
    """Return upright ``[H, W]`` or RGB ``[H, W, 3]`` at full depth, and the EXIF orientation."""
    if deep := _read_deep(path):
        return deep
    with _open(path) as (image, orientation):
        image = _load(image)
        if image.mode not in _GREY_MODES:
            image = image.convert("L" if image.mode in ("1", "LA") else "RGB")
        return np.asarray(image), orientation


def read_picture_mask(path: Path) -> tuple[np.ndarray, int]:
    """Return a mask's upright values ``[H, W]``, the same however it was saved, and its EXIF."""
    if deep := _read_deep(path):
        values = _narrow(deep[0])
        return (_colour_values(values) if values.ndim == 3 else values), deep[1]
    with _open(path) as (image, orientation):
        lossy = image.format in ("JPEG", "MPO")
        image = _load(image)
        if lossy or image.mode == "1":
            return np.asarray(image.convert("L")), orientation
        if image.mode in _GREY_MODES:
            return _narrow(np.asarray(image)), orientation
        rgba = np.asarray(image.convert("RGBA"))
        if image.mode == "P" and _indices_are_labels(image):
            return np.asarray(image), orientation
    values, alpha = _colour_values(rgba[..., :3]), rgba[..., 3]
    # Painting tools can leave the whole drawing in the alpha channel.
    drawn_in_alpha = values.min() == values.max() and alpha.min() != alpha.max()
    return (alpha if drawn_in_alpha else values), orientation


def write_picture(path: Path, values: np.ndarray) -> None:
    """Write mask values losslessly, in the format of the suffix."""
    if values.max() >= COLOUR_BASE:
        packed = values.astype(np.uint32)
        packed = np.where(packed >= COLOUR_BASE, packed, packed * 0x010101)
        values = np.stack([packed >> shift for shift in (16, 8, 0)], axis=-1).astype(np.uint8)
    elif values.min() < 0 or values.max() > (255 if path.suffix.lower() == ".bmp" else 65535):
        raise InputError(
            f"A {path.suffix} mask cannot hold values from {values.min()} to {values.max()}. "
            "Use label values from 0 to 255."
        )
    else:
        values = values.astype(np.uint8 if values.max() <= 255 else np.uint16)
    tiff = path.suffix.lower() in (".tif", ".tiff")
    Image.fromarray(values).save(path, compression="tiff_adobe_deflate" if tiff else None)


@contextmanager
def _open(path: Path) -> Iterator[tuple[Image.Image, int]]:
    with warnings.catch_warnings(), path.open("rb") as file:
        # Our limit replaces Pillow's warning, and odd metadata is no concern of the user's.
        warnings.simplefilter("ignore", Image.DecompressionBombWarning)
        warnings.simplefilter("ignore", UserWarning)
        try:
            image = Image.open(file, formats=_FORMATS)
        except Image.UnidentifiedImageError:
            raise OSError("it is no PNG, JPEG, BMP, TIFF or other picture") from None
        except Image.DecompressionBombError:
            raise limits.picture_too_large(path) from None
        if image.width * image.height > limits.MAX_PIXELS:
            raise limits.picture_too_large(path)
        if image.format in ("GIF", "WEBP", "PNG") and getattr(image, "is_animated", False):
            raise InputError(f"{path} is an animation. Save each frame as a picture of its own.")
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
        yield image, orientation if orientation in range(1, 9) else 1


def _load(image: Image.Image) -> Image.Image:
    # Pillow turns a TIFF while loading it and drops the tag, so nothing is turned twice.
    image.load()
    ImageOps.exif_transpose(image, in_place=True)
    return image


def _read_deep(path: Path) -> tuple[np.ndarray, int] | None:
    """Read a picture that Pillow would cut down to 8 bits; None for any other."""
    with path.open("rb") as file:
        start = file.read(26)
    # A PNG's header ends with its bit depth, and a colour type that is 0 for plain grey.
    if start.startswith(b"\x89PNG") and start[24:] in (b"\x10\2", b"\x10\4", b"\x10\6"):
        from dfq_mm.data.readers.deep_pictures import read_deep_png

        with _open(path) as (_, orientation):
            return turn_upright(read_deep_png(path), orientation), orientation
    if start.startswith((b"II", b"MM")):
        from dfq_mm.data.readers.deep_pictures import read_deep_tiff

        if stored := read_deep_tiff(path):
            return turn_upright(*stored), stored[1]
    return None


def _narrow(values: np.ndarray) -> np.ndarray:
    """Undo the stretch from 255 to 65535 that editors apply when they save at 16 bits."""
    if values.dtype.kind in "iu" and values.max() == 65535 and not (values % 257).any():
        return (values // 257).astype(np.uint8)
    return values


def _colour_values(rgb: np.ndarray) -> np.ndarray:
    red, green, blue = np.moveaxis(rgb, -1, 0)
    grey = (red == green) & (green == blue)
    if grey.all():
        return red
    if rgb.dtype.kind == "f":
        raise ValueError("a coloured mask must hold integers")
    if rgb.max() > 255:
        red, green, blue = red >> 8, green >> 8, blue >> 8
    packed = COLOUR_BASE + (red.astype(np.int32) << 16) + (green.astype(np.int32) << 8) + blue
    return np.where(grey, red, packed)


def _indices_are_labels(image: Image.Image) -> bool:
    """Labelling tools colour their indices; optimisers number the greys in any order."""
    used = np.flatnonzero(image.histogram())
    palette = np.zeros((256, 3), int)
    listed = np.reshape(image.getpalette() or [], (-1, 3))
    palette[: len(listed)] = listed
    colours = palette[used]
    if len(used) > 1 and (colours == colours[0]).all():
        return True
    black_is_not_zero = (used[~colours.any(axis=1)] != 0).any() and palette[0].any()
    return bool((colours != colours[:, :1]).any() and not black_is_not_zero)
