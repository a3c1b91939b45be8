"""PNG, JPEG, TIFF and the other pictures, through Pillow."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from dfq_mm.data.errors import InputError
from dfq_mm.data.readers import limits
from dfq_mm.data.readers.deep_pictures import DeepPicture, read_deep_png, read_deep_tiff
from dfq_mm.data.readers.mask_values import COLOUR_BASE, to_rgb

# The content decides, whatever the suffix. Formats that run a helper program stay out.
_FORMATS = ("PNG", "JPEG", "BMP", "TIFF", "WEBP", "GIF", "JPEG2000", "PPM")
GREY_MODES = ("L", "I", "F", "I;16", "I;16L", "I;16B", "I;16N")


def turn_upright(array: np.ndarray, orientation: int) -> np.ndarray:
    """Apply an EXIF orientation, 1 to 8, to the first two axes."""
    if orientation in (5, 6, 7, 8):
        array = array.swapaxes(0, 1)
    flipped = {2: (1,), 3: (0, 1), 4: (0,), 6: (1,), 7: (0, 1), 8: (0,)}
    return np.flip(array, flipped.get(orientation, ()))


def read_picture(path: Path) -> tuple[np.ndarray, int]:
    """Return the upright pixels at full depth and without alpha, and the EXIF orientation.

    They are ``[H, W]``, RGB ``[H, W, 3]``, or ``[H, W, C]`` for a TIFF with other channels.
    """
    if deep := read_deep(path):
        return deep.colours, deep.orientation
    with open_picture(path) as (image, orientation):
        image = load_upright(image)
        if image.mode not in GREY_MODES:
            image = image.convert("L" if image.mode in ("1", "LA") else "RGB")
        return np.asarray(image), orientation


def read_header(path: Path) -> tuple[tuple[int, int], int]:
    """Return the stored width and height, and the EXIF orientation."""
    with open_picture(path) as (image, orientation):
        # Pillow gives a TIFF the size that it will have when upright.
        swapped = image.format == "TIFF" and orientation > 4
        return (image.height, image.width) if swapped else image.size, orientation


def has_drawn_alpha(path: Path) -> bool:
    """Whether a picture has an alpha channel that is not the same all over."""
    if deep := read_deep(path):
        return deep.alpha is not None and bool(np.ptp(deep.alpha))
    with open_picture(path) as (image, _):
        return "A" in image.getbands() and bool(np.ptp(np.asarray(image.getchannel("A"))))


def write_picture(path: Path, values: np.ndarray) -> None:
    """Write mask values losslessly, in the format of the suffix."""
    if values.max() >= COLOUR_BASE:
        values = to_rgb(values).astype(np.uint8)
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
def open_picture(path: Path) -> Iterator[tuple[Image.Image, int]]:
    """A picture that has not been decoded yet, and its EXIF orientation."""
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


def load_upright(image: Image.Image) -> Image.Image:
    # Pillow turns a TIFF while loading it and drops the tag, so nothing is turned twice.
    image.load()
    ImageOps.exif_transpose(image, in_place=True)
    return image


def read_deep(path: Path) -> DeepPicture | None:
    """Read, and turn upright, a picture of which Pillow would lose a part; None for any other."""
    with path.open("rb") as file:
        start = file.read(26)
    deep = None
    # A PNG's header ends with its bit depth, and a colour type that is 0 for plain grey.
    if start.startswith(b"\x89PNG") and start[24:] in (b"\x10\2", b"\x10\4", b"\x10\6"):
        deep = read_deep_png(path, read_header(path)[1])
    elif start.startswith((b"II", b"MM")):
        deep = read_deep_tiff(path)
    if deep is None:
        return None
    alpha = None if deep.alpha is None else turn_upright(deep.alpha, deep.orientation)
    return replace(deep, colours=turn_upright(deep.colours, deep.orientation), alpha=alpha)
