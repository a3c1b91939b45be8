"""Which DICOM files make a volume, in what order, and on what grid.

Order and slice distance come from the slices' positions. File names and instance numbers often
run the other way, and ``SliceThickness`` is not the distance when slices overlap or leave gaps.
"""

import warnings
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pydicom

from dfq_mm.data.errors import InputError
from dfq_mm.data.readers.damage import reading
from dfq_mm.data.readers.grids import Grid
from dfq_mm.data.readers.limits import check_volume_size
from dfq_mm.data.storage.formats import is_dicom_file, slice_files

# Objects that are exported beside a series, and are not slices of it.
_COMPANIONS = {"SR", "PR", "KO", "REG", "DOC", "SEG", "RTSTRUCT", "RTPLAN", "RTDOSE", "RTRECORD"}
_SAME_POSITION_MM = 1e-3
# Positions written with one decimal put 0.625 mm slices 0.6 or 0.7 mm apart.
_GAP_TOLERANCE = 0.3


@dataclass(frozen=True)
class Frame:
    """One slice: a file, or one frame of a multi-frame file."""

    file: Path
    index: int
    series: str
    description: str
    localizer: bool
    instance: int
    shape: tuple[int, int]
    position: tuple[float, ...] | None
    orientation: tuple[float, ...] | None
    pixel_spacing: tuple[float, ...] | None
    thickness: float
    slope: float
    intercept: float


def find_frames(path: Path) -> list[Frame]:
    """The slices of a file, or of the one series in a folder, in name order."""
    frames = []
    for file in filter(is_dicom_file, slice_files(path)) if path.is_dir() else [path]:
        with reading(file):
            frames += _read_frames(file)
    if not frames:
        raise InputError(
            f"{path} holds no DICOM image. Name the folder that has the slices directly in it. "
            "Convert a DICOM SEG or RT structure set to a NIfTI or NRRD label map first."
        )
    frames = [frame for frame in frames if not frame.localizer] or frames
    series = Counter((frame.series, frame.description) for frame in frames)
    # Some anonymisers give every slice a series of its own.
    if 1 < len(series) < len(frames):
        listed = ", ".join(f"{name or key} ({count})" for (key, name), count in series.items())
        raise InputError(
            f"{path} holds {len(series)} DICOM series: {listed[:300]}. "
            "Give each series a folder of its own."
        )
    return frames


def are_separate_images(files: list[Path]) -> bool:
    """Whether the files are images in their own right, such as radiographs, and not slices.

    Only the first two are looked at. Reading reports whatever is wrong with them.
    """
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            first, second = (_read_frames(file) for file in files[:2])
    except Exception:
        return False
    if not (first and second) or first[0].localizer or second[0].localizer:
        return False
    no_slice = len(first) > 1 or first[0].position is None
    return no_slice and first[0].series != second[0].series


def arrange(frames: list[Frame], path: Path) -> tuple[list[Frame], Grid]:
    """Sort slices along their normal, and return them with their grid."""
    first = frames[0]
    for frame in frames:
        if not _same_plane(frame, first):
            raise InputError(
                f"{frame.file} differs from {first.file.name} in size, pixel spacing or "
                "orientation, so they are not slices of one volume. Move one of them out."
            )
    size = (first.shape[1], first.shape[0], len(frames))
    check_volume_size(path, size)

    along_row, along_column = np.reshape(first.orientation or (1.0, 0, 0, 0, 1, 0), (2, 3))
    normal = np.cross(along_row, along_column)
    positions = np.array([frame.position or (0.0, 0.0, 0.0) for frame in frames])
    heights = positions @ normal
    placed = all(frame.position for frame in frames) and np.ptp(heights) > _SAME_POSITION_MM
    order = np.argsort(heights if placed else [frame.instance for frame in frames], kind="stable")
    frames = [frames[index] for index in order]
    if placed:
        _check_gaps(heights[order], frames, path)
        # Under a tilted gantry this step is not along the normal, and the affine keeps the shear.
        step = (positions[order[-1]] - positions[order[0]]) / (len(frames) - 1)
    else:
        step = normal * first.thickness

    between_rows, between_columns = first.pixel_spacing or (1.0, 1.0)
    affine = np.eye(4)
    affine[:3] = np.column_stack(
        [along_row * between_columns, along_column * between_rows, step, positions[order[0]]]
    )
    measured = first.pixel_spacing is not None and bool(placed or len(frames) == 1)
    return frames, Grid(size, affine, measured, name_order=tuple(np.argsort(order).tolist()))


def _same_plane(frame: Frame, other: Frame) -> bool:
    return (
        frame.shape == other.shape
        and np.allclose(frame.orientation or 0, other.orientation or 0, atol=5e-3)
        and np.allclose(frame.pixel_spacing or 0, other.pixel_spacing or 0, rtol=5e-3)
    )


def _check_gaps(heights: np.ndarray, frames: list[Frame], path: Path) -> None:
    gaps = np.diff(heights)

    def pair(index: np.intp) -> str:
        return f"{frames[index].file.name} and {frames[index + 1].file.name}"

    if gaps.min() < _SAME_POSITION_MM:
        raise InputError(
            f"{path} has two slices at one position, in {pair(gaps.argmin())}. Remove copies, and "
            "give each echo, phase or time point a folder of its own."
        )
    usual = np.median(gaps)
    worst = np.abs(gaps - usual).argmax()
    drift = np.abs(heights - np.linspace(heights[0], heights[-1], len(heights))).max()
    if abs(gaps[worst] - usual) > _GAP_TOLERANCE * usual or drift > usual / 2:
        raise InputError(
            f"{path} has slices {usual:.3g} mm apart, but {gaps[worst]:.3g} mm between "
            f"{pair(worst)}. Add the missing slices, or resample the series to an even spacing "
            "(dcm2niix does)."
        )


def _read_frames(file: Path) -> list[Frame]:
    header = pydicom.dcmread(file, stop_before_pixels=True, force=True)
    if header.get("Modality") in _COMPANIONS:
        return []
    if not (header.get("Rows") and header.get("Columns")):
        kind = header.get("SOPClassUID")
        # Raw-data and private objects have no pixels. An image that has none was cut short.
        if kind and "Modality" in header and "Image Storage" not in kind.name:
            return []
        raise EOFError("it has no image size")
    count = int(header.get("NumberOfFrames") or 1)
    check_volume_size(file, (header.Columns, header.Rows, count))
    return [_frame(header, file, index) for index in range(count)]


def _frame(header: pydicom.Dataset, file: Path, index: int) -> Frame:
    groups = [
        *header.get("PerFrameFunctionalGroupsSequence", [])[index : index + 1],
        *header.get("SharedFunctionalGroupsSequence", [])[:1],
    ]

    def find(sequence: str, keyword: str, default: Any = None) -> Any:
        """An enhanced file keeps in its functional groups what a plain one has at the top."""
        places = [group[sequence][0] for group in groups if group.get(sequence)]
        values = (place.get(keyword) for place in (*places, header))
        return next((value for value in values if value not in (None, "")), default)

    def numbers(sequence: str, keyword: str, count: int) -> tuple[float, ...] | None:
        values = np.ravel(find(sequence, keyword, ())).astype(float)
        return tuple(values.tolist()) if len(values) == count else None

    measures, rescaling = "PixelMeasuresSequence", "PixelValueTransformationSequence"
    spacing = numbers(measures, "PixelSpacing", 2) or numbers(measures, "ImagerPixelSpacing", 2)
    orientation = numbers("PlaneOrientationSequence", "ImageOrientationPatient", 6)
    distance = find(measures, "SpacingBetweenSlices") or find(measures, "SliceThickness") or 1
    return Frame(
        file=file,
        index=index,
        series=str(header.get("SeriesInstanceUID", "")),
        description=str(header.get("SeriesDescription", "")),
        localizer="LOCALIZER" in (header.get("ImageType") or ()),
        instance=int(header.get("InstanceNumber") or 0),
        shape=(header.Rows, header.Columns),
        position=numbers("PlanePositionSequence", "ImagePositionPatient", 3),
        orientation=orientation if orientation and any(orientation) else None,
        pixel_spacing=spacing if spacing and min(spacing) > 0 else None,
        thickness=abs(float(distance)),
        slope=float(find(rescaling, "RescaleSlope") or 1),
        intercept=float(find(rescaling, "RescaleIntercept", 0)),
    )
