"""DICOM files and series, through pydicom: pixels here, geometry in ``dicom_series``."""

import warnings
from pathlib import Path

import imagecodecs
import numpy as np
import pydicom
from more_itertools import map_reduce
from pydicom import uid
from pydicom.encaps import generate_frames
from pydicom.pixels import apply_color_lut

from dfq_mm.data.readers.damage import reading
from dfq_mm.data.readers.dicom_series import Frame, arrange, find_frames
from dfq_mm.data.readers.grids import Stored

# pydicom needs a plug-in for these, and lossless JPEG is what many archives send.
_DECODERS = {
    uid.JPEGLossless: "jpeg_decode",
    uid.JPEGLosslessSV1: "jpeg_decode",
    uid.JPEGExtended12Bit: "jpeg_decode",
    uid.JPEGLSLossless: "jpegls_decode",
    uid.JPEGLSNearLossless: "jpegls_decode",
}


def read_dicom(path: Path, *, mask: bool) -> Stored:
    """Read a file's or a folder's slices.

    An image is rescaled, to Hounsfield units for CT. A mask keeps its stored values, since its
    header is usually a copy of the image's.
    """
    with warnings.catch_warnings():
        # Real files break the standard's rules on text fields all the time.
        warnings.simplefilter("ignore")
        frames, grid = arrange(find_frames(path), path)
        slices = {}
        for file, members in map_reduce(frames, lambda frame: frame.file).items():
            with reading(file):
                dataset = pydicom.dcmread(file, force=True)
                pixels = _decode(dataset)
                for frame in members:
                    plane = pixels[frame.index]
                    slices[frame] = plane if mask else _real_values(plane, frame, dataset)
    array = np.stack([slices[frame] for frame in frames])
    return Stored(array, grid, colour=array.ndim == 4)


def _decode(dataset: pydicom.Dataset) -> np.ndarray:
    """The stored values, as ``[frames, rows, columns]`` with any colour last."""
    if "TransferSyntaxUID" not in dataset.file_meta:
        implicit, little = dataset.original_encoding
        explicit = uid.ExplicitVRLittleEndian if little else uid.ExplicitVRBigEndian
        dataset.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian if implicit else explicit
    if not any(key in dataset for key in ("PixelData", "FloatPixelData", "DoubleFloatPixelData")):
        raise EOFError("the file ends before its pixels do")
    count = int(dataset.get("NumberOfFrames") or 1)
    decoder = _DECODERS.get(dataset.file_meta.TransferSyntaxUID)
    if decoder is None:
        pixels = dataset.pixel_array
    else:
        encoded = generate_frames(dataset.PixelData, number_of_frames=count)
        pixels = np.stack([getattr(imagecodecs, decoder)(frame) for frame in encoded])
        if dataset.PixelRepresentation:
            # The codecs know no sign: move the top stored bit to the sign's place and back.
            spare = 8 * pixels.itemsize - dataset.BitsStored
            pixels = (pixels << spare).view(f"i{pixels.itemsize}") >> spare
    colour = (3,) if dataset.get("SamplesPerPixel") == 3 else ()
    return pixels.reshape(count, dataset.Rows, dataset.Columns, *colour)


def _real_values(plane: np.ndarray, frame: Frame, dataset: pydicom.Dataset) -> np.ndarray:
    shown_as = dataset.get("PhotometricInterpretation")
    if shown_as == "PALETTE COLOR":
        return apply_color_lut(plane, dataset)[..., :3]
    if shown_as == "MONOCHROME1":
        # Low values are shown white. Reverse the stored range, so that high is bright everywhere.
        top = -1 if dataset.PixelRepresentation else 2**dataset.BitsStored - 1
        plane = (top - plane.astype(np.int64)).astype(plane.dtype)
    if plane.ndim == 3 or (frame.slope, frame.intercept) == (1, 0):
        return plane
    values = plane * frame.slope + frame.intercept
    whole = plane.dtype.kind != "f" and frame.slope.is_integer() and frame.intercept.is_integer()
    return values.astype(np.int16 if whole and np.abs(values).max() < 2**15 else np.float32)
