"""DICOM files and series, through pydicom: pixels here, geometry in ``series``."""

from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
import pydicom
from more_itertools import map_reduce
from pydicom import uid
from pydicom.encaps import generate_frames
from pydicom.pixels import apply_color_lut, apply_modality_lut, convert_color_space

from dfq_mm.data.readers.damage import reading
from dfq_mm.data.readers.dicom.frames import Frame, frame_count, read_dataset, without_warnings
from dfq_mm.data.readers.dicom.series import arrange, find_frames
from dfq_mm.data.readers.grids import StoredVolume

# pydicom needs a plug-in for these, and lossless JPEG is what many archives send.
_THROUGH_IMAGECODECS = (uid.JPEGLossless, uid.JPEGLosslessSV1, uid.JPEGExtended12Bit)


@without_warnings()
def read_dicom(path: Path, *, mask: bool) -> StoredVolume:
    """Read a file's or a folder's slices.

    An image is rescaled, to Hounsfield units for CT. A mask keeps its stored values, since its
    header is usually a copy of the image's.
    """
    frames, notes = find_frames(path, mask=mask)
    frames, grid = arrange(frames, path)
    slices, padding = {}, {}
    for file, members in map_reduce(frames, lambda frame: frame.file).items():
        with reading(file):
            dataset = read_dataset(file)
            pixels = _decode(dataset)
            for frame in members:
                plane = pixels[frame.index]
                slices[frame] = plane if mask else _real_values(plane, frame, dataset)
                if not mask and (padded := _padding(plane, dataset)) is not None:
                    padding[frame] = padded
    array = np.stack([slices[frame] for frame in frames])
    if padding and array.ndim == 3:
        none = np.zeros(array.shape[1:], bool)
        padded = np.stack([padding.get(frame, none) for frame in frames])
        _level_padding(array, padded, is_ct=frames[0].identity["Modality"] == "CT")
    return StoredVolume(array, grid, colour=array.ndim == 4, notes=notes)


def _padding(plane: np.ndarray, dataset: pydicom.Dataset) -> np.ndarray | None:
    """The pixels that the file says are no part of the image."""
    value, limit = dataset.get("PixelPaddingValue"), dataset.get("PixelPaddingRangeLimit")
    if not isinstance(value, int) or plane.dtype.kind == "f":
        return None
    # Writers confuse the signed and the unsigned form of these.
    ends = np.array([value, limit if isinstance(limit, int) else value]).astype(plane.dtype)
    return (plane >= ends.min()) & (plane <= ends.max())


def _level_padding(array: np.ndarray, padded: np.ndarray, *, is_ct: bool) -> None:
    """Give padding that is out of the image's range the image's lowest value.

    A CT's padding below air stays: any window clips it, and converters keep it too.
    """
    if not padded.all():
        real = array[~padded]
        low, high = real.min(), real.max()
        far_below = array < float(low) - 0.05 * (float(high) - float(low))
        array[(array > high) | (far_below & (not is_ct))] = low


def _decode(dataset: pydicom.Dataset) -> np.ndarray:
    """The stored values, as ``[frames, rows, columns]`` with any colour last, in RGB."""
    if not any(key in dataset for key in ("PixelData", "FloatPixelData", "DoubleFloatPixelData")):
        raise EOFError("the file ends before its pixels do")
    count = frame_count(dataset)
    if dataset.file_meta.TransferSyntaxUID not in _THROUGH_IMAGECODECS:
        pixels = dataset.pixel_array
    else:
        encoded = generate_frames(dataset.PixelData, number_of_frames=count)
        # The header says what the three components are, so the codec is to leave them alone.
        spaces: dict[str, Any] = {}
        if dataset.get("SamplesPerPixel") == 3:
            spaces = {"colorspace": "RGB", "outcolorspace": "RGB"}
        pixels = np.stack([imagecodecs.jpeg_decode(frame, **spaces) for frame in encoded])
        if spaces and dataset.PhotometricInterpretation.startswith("YBR"):
            pixels = convert_color_space(pixels, "YBR_FULL", "RGB")
        if dataset.PixelRepresentation:
            # The codecs know no sign: move the top stored bit to the sign's place and back.
            spare = 8 * pixels.itemsize - dataset.BitsStored
            pixels = (pixels << spare).view(f"i{pixels.itemsize}") >> spare
    colour = (3,) if dataset.get("SamplesPerPixel") == 3 else ()
    return pixels.reshape(count, dataset.Rows, dataset.Columns, *colour)


def _real_values(plane: np.ndarray, frame: Frame, dataset: pydicom.Dataset) -> np.ndarray:
    photometric = dataset.get("PhotometricInterpretation")
    if photometric == "PALETTE COLOR":
        return apply_color_lut(plane, dataset)[..., :3]
    if plane.ndim == 2 and dataset.get("ModalityLUTSequence"):
        # pydicom subtracts the table's first value in the pixels' own type, which may overflow.
        values = apply_modality_lut(plane.astype(np.int32), dataset)
        top = 2 ** dataset.ModalityLUTSequence[0].LUTDescriptor[2] - 1
        return top - values if photometric == "MONOCHROME1" else values
    if photometric == "MONOCHROME1":
        # Low values are shown white. Reverse the stored range, so that high is bright everywhere.
        top = -1 if dataset.PixelRepresentation else 2**dataset.BitsStored - 1
        plane = (top - plane.astype(np.int64)).astype(plane.dtype)
    if plane.ndim == 3 or (frame.slope, frame.intercept) == (1, 0):
        return plane
    values = plane * frame.slope + frame.intercept
    whole = plane.dtype.kind != "f" and frame.slope.is_integer() and frame.intercept.is_integer()
    return values.astype(np.int16 if whole and np.abs(values).max() < 2**15 else np.float32)
