"""The pictures that Pillow would cut down to 8 bits or cannot open: 16-bit colour, and more."""

from pathlib import Path

import imagecodecs
import numpy as np
import tifffile

from dfq_mm.data.errors import InputError
from dfq_mm.data.readers import limits


def read_deep_png(path: Path) -> np.ndarray:
    """Return ``[H, W]`` or ``[H, W, 3]``, without alpha."""
    return _without_alpha(imagecodecs.png_decode(path.read_bytes()))


def read_deep_tiff(path: Path) -> tuple[np.ndarray, int] | None:
    """Return the stored pixels and the orientation tag; None if the file is one for Pillow."""
    with tifffile.TiffFile(path) as file:
        page = file.pages.first
        if page.imagewidth * page.imagelength > limits.MAX_PIXELS:
            raise limits.picture_too_large(path)
        # Further pages of another size are thumbnails or pyramid levels, and can be passed over.
        further = len(file.pages) > 1 and file.pages[1].shape == page.shape
        if further or page.imagedepth > 1 or page.samplesperpixel > 4:
            raise InputError(
                f"{path} is a stack of pages or channels. Save it as NIfTI or NRRD if it is a "
                "volume, or else as one grey or RGB file a picture."
            )
        ends = np.add(page.dataoffsets, page.databytecounts)
        if ends.max() > file.filehandle.size:
            raise EOFError("the file ends before its pixels do")
        inverted = page.photometric == tifffile.PHOTOMETRIC.MINISWHITE and page.sampleformat == 1
        plain = inverted or page.photometric in (
            tifffile.PHOTOMETRIC.MINISBLACK,
            tifffile.PHOTOMETRIC.RGB,
        )
        if not plain or (page.bitspersample <= 8 and page.sampleformat == 1):
            return None
        array = page.asarray(squeeze=False, maxworkers=1)[:, 0]  # [planes, H, W, samples]
        array = np.concatenate(list(array), axis=-1)
        if inverted:
            array = 2**page.bitspersample - 1 - array
        return _without_alpha(array), int(page.tags.valueof("Orientation", 1))


def _without_alpha(array: np.ndarray) -> np.ndarray:
    array = np.atleast_3d(array)
    return array[..., :3] if array.shape[2] >= 3 else array[..., 0]
