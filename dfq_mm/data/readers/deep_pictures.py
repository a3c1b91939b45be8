"""The pictures that Pillow would cut down to 8 bits, strip of channels or fail to open."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from dfq_mm.data.errors import InputError
from dfq_mm.data.readers import limits


@dataclass(frozen=True)
class DeepPicture:
    """``colours`` is ``[H, W]``, RGB ``[H, W, 3]``, or ``[H, W, C]`` for another number."""

    colours: np.ndarray
    alpha: np.ndarray | None
    orientation: int
    #: In a TIFF in which zero is white, the value from which ``colours`` were subtracted.
    white: int | None = None


def read_deep_png(path: Path, orientation: int) -> DeepPicture:
    import imagecodecs

    samples = np.atleast_3d(imagecodecs.png_decode(path.read_bytes()))
    return _split_alpha(samples, samples.shape[2] in (2, 4), orientation)


def read_deep_tiff(path: Path) -> DeepPicture | None:
    """Return the stored pixels; None if the file is one for Pillow."""
    import tifffile

    # OME's description may span other files, each of which is a picture in its own right.
    with tifffile.TiffFile(path, is_ome=False) as file:
        page = file.pages.first
        if page.imagewidth * page.imagelength > limits.MAX_PIXELS:
            raise limits.picture_too_large(path)
        # Further pages of another size are thumbnails or pyramid levels, and can be passed over.
        # ImageJ and others save a large stack with one page, and only describe the rest.
        further = any(other.shape == page.shape for other in file.pages[1:3])
        further = further or page.imagedepth > 1 or file.series[0].size > page.size
        if further or page.samplesperpixel > limits.MAX_CHANNELS:
            raise InputError(
                f"{path} is a stack of pages or channels. Save it as NIfTI or NRRD if it is a "
                "volume, or else as one grey or RGB file a picture."
            )
        ends = np.add(page.dataoffsets, page.databytecounts)
        if ends.max() > file.filehandle.size:
            raise EOFError("the file ends before its pixels do")
        inverted = page.photometric == tifffile.PHOTOMETRIC.MINISWHITE and page.sampleformat == 1
        rgb = page.photometric == tifffile.PHOTOMETRIC.RGB
        plain = inverted or rgb or page.photometric == tifffile.PHOTOMETRIC.MINISBLACK
        has_alpha = bool(page.extrasamples and page.extrasamples[-1])
        extra = page.samplesperpixel - has_alpha > (3 if rgb else 1)
        if not plain or (page.bitspersample <= 8 and page.sampleformat == 1 and not extra):
            return None
        array = page.asarray(squeeze=False, maxworkers=1)[:, 0]  # [planes, H, W, samples]
        array = np.concatenate(list(array), axis=-1)
        white = 2**page.bitspersample - 1
        if inverted:
            array = white - array
        # A last sample that is all white only pads the pixels, as in RGBX.
        has_alpha = has_alpha or (extra and bool((array[..., -1] == white).all()))
        picture = _split_alpha(array, has_alpha, int(page.tags.valueof("Orientation", 1)))
        return replace(picture, white=white) if inverted else picture


def _split_alpha(samples: np.ndarray, has_alpha: bool, orientation: int) -> DeepPicture:
    colours, alpha = (samples[..., :-1], samples[..., -1]) if has_alpha else (samples, None)
    return DeepPicture(colours[..., 0] if colours.shape[2] == 1 else colours, alpha, orientation)
