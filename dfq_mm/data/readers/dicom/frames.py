"""What a DICOM header says of each of its frames: its place, its pixel size and its identity."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pydicom
from pydicom import uid

#: The attributes that all slices of a volume share, each with its plural for error messages.
IDENTITY = {
    "PatientID": "patients",
    "StudyInstanceUID": "studies",
    "StudyDate": "studies",
    "FrameOfReferenceUID": "frames of reference",
    "Modality": "modalities",
    "SeriesNumber": "series",
    "EchoNumbers": "echoes",
    "TemporalPositionIdentifier": "time points",
}
_MEASURES = "PixelMeasuresSequence"
# An ultrasound region's codes for a plane of tissue or flow, and for centimetres.
_PLANE_REGION, _CENTIMETRES = 1, 3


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
    uid: str
    sop_class: str
    acquisition: tuple[str, str]
    identity: Mapping[str, str] = field(compare=False)
    #: Whether the place or the pixel size comes from attributes that many tools pass over.
    derived: bool = False


@contextmanager
def without_warnings() -> Iterator[None]:
    """pydicom and highdicom remark on each breach of the standard, and real files have many."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def read_header(file: Path, *keywords: str) -> pydicom.Dataset:
    """All but the pixels; or, which is quicker, only the attributes named."""
    return pydicom.dcmread(file, stop_before_pixels=True, force=True, specific_tags=[*keywords])


def read_dataset(file: Path) -> pydicom.Dataset:
    """A whole file, also one so old that it does not name its encoding."""
    dataset = pydicom.dcmread(file, force=True)
    if "TransferSyntaxUID" not in dataset.file_meta:
        implicit, little = dataset.original_encoding
        explicit = uid.ExplicitVRLittleEndian if little else uid.ExplicitVRBigEndian
        dataset.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian if implicit else explicit
    return dataset


def frame_count(header: pydicom.Dataset) -> int:
    return int(header.get("NumberOfFrames") or 1)


def frames_of_reference(annotation: pydicom.Dataset) -> set[str]:
    """The UIDs of the coordinate systems in which a SEG or a structure set gives its positions."""
    holders = (annotation, *annotation.get("ReferencedFrameOfReferenceSequence", ()))
    return {holder.get("FrameOfReferenceUID") for holder in holders} - {None, ""}


def group_value(
    header: pydicom.Dataset, index: int, sequence: str, keyword: str, default: Any = None
) -> Any:
    """An enhanced file keeps in its functional groups what a plain one has at the top.

    Nuclear medicine has its ``sequence`` at the top, outside any group.
    """
    groups = [
        *header.get("PerFrameFunctionalGroupsSequence", [])[index : index + 1],
        *header.get("SharedFunctionalGroupsSequence", [])[:1],
        header,
    ]
    places = [group[sequence][0] for group in groups if group.get(sequence)]
    values = (place.get(keyword) for place in (*places, header))
    return next((value for value in values if value not in (None, "")), default)


def _numbers(
    header: pydicom.Dataset, index: int, sequence: str, keyword: str, count: int
) -> tuple[float, ...] | None:
    values = np.ravel(group_value(header, index, sequence, keyword, ())).astype(float)
    return tuple(values.tolist()) if len(values) == count else None


def _ultrasound_spacing(header: pydicom.Dataset) -> tuple[float, ...] | None:
    """The one scale of the regions that show a plane. Traces and spectra have other units."""
    scales = []
    for region in header.get("SequenceOfUltrasoundRegions") or ():
        units = {region.get("PhysicalUnitsXDirection"), region.get("PhysicalUnitsYDirection")}
        steps = [abs(region.get(f"PhysicalDelta{axis}") or 0) * 10 for axis in "YX"]
        is_plane = region.get("RegionSpatialFormat") in (_PLANE_REGION, None)
        if is_plane and units == {_CENTIMETRES} and min(steps) > 0:
            right, bottom = (region.get(f"RegionLocationMax{end}") or 0 for end in ("X1", "Y1"))
            if right > header.Columns and bottom > header.Rows:
                return None  # The picture was shrunk after it was calibrated.
            scales.append(steps)
    return tuple(scales[0]) if scales and np.allclose(scales, scales[0], rtol=0.01) else None


def _pixel_spacing(header: pydicom.Dataset, index: int) -> tuple[tuple[float, ...] | None, bool]:
    """Millimetres between rows and between columns, and whether they are ``Frame.derived``."""

    def first(sequence: str, *keywords: str) -> tuple[float, ...] | None:
        spacings = (_numbers(header, index, sequence, keyword, 2) for keyword in keywords)
        return next((spacing for spacing in spacings if spacing and min(spacing) > 0), None)

    stated = first(_MEASURES, "PixelSpacing", "ImagerPixelSpacing")
    # Converters write ones into an ultrasound picture, whose scale is in its regions.
    derived = _ultrasound_spacing(header) if stated in (None, (1, 1)) else None
    if not (stated or derived):
        rarer = ("ImagerPixelSpacing", "ImagePlanePixelSpacing", "NominalScannedPixelSpacing")
        derived = first("FramePixelDataPropertiesSequence", *rarer)
    return derived or stated, derived is not None


def frame_of(header: pydicom.Dataset, file: Path, index: int) -> Frame:
    find, numbers = partial(group_value, header, index), partial(_numbers, header, index)

    def text(keyword: str) -> str:
        return "" if header.get(keyword) is None else str(header.get(keyword))

    rescaling = "PixelValueTransformationSequence"
    spacing, derived = _pixel_spacing(header, index)
    orientation = numbers("PlaneOrientationSequence", "ImageOrientationPatient", 6)
    distance = find(_MEASURES, "SpacingBetweenSlices") or find(_MEASURES, "SliceThickness") or 1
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
        pixel_spacing=spacing,
        thickness=abs(float(distance)),
        slope=float(find(rescaling, "RescaleSlope") or 1),
        intercept=float(find(rescaling, "RescaleIntercept", 0)),
        uid=text("SOPInstanceUID"),
        sop_class=text("SOPClassUID"),
        acquisition=(text("AcquisitionDate"), text("AcquisitionNumber")),
        identity={keyword: text(keyword) for keyword in IDENTITY},
        derived=derived,
    )


def frames_of(header: pydicom.Dataset, file: Path) -> list[Frame]:
    """A file's frames. Where only the first has a position, the rest are stacked on it."""
    frames = [frame_of(header, file, index) for index in range(frame_count(header))]
    first = frames[0]
    if len(frames) == 1 or any(frame.position != first.position for frame in frames):
        return frames
    detector = partial(_numbers, header, 0, "DetectorInformationSequence")
    origin = first.position or detector("ImagePositionPatient", 3)
    cosines = first.orientation or detector("ImageOrientationPatient", 6)
    orientation = cosines if cosines and any(cosines) else None
    offsets = _offsets(header, placed=origin is not None)
    if offsets is None:
        return frames
    normal = np.cross(*np.reshape(orientation or (1.0, 0, 0, 0, 1, 0), (2, 3)))
    positions = np.add(origin or 0, np.outer(offsets, normal)).tolist()
    return [
        replace(frame, position=tuple(position), orientation=orientation, derived=True)
        for frame, position in zip(frames, positions, strict=True)
    ]


def _offsets(header: pydicom.Dataset, *, placed: bool) -> np.ndarray | None:
    """Each frame's distance from the first slice along the normal, if the header gives it."""
    count = frame_count(header)
    for keyword in ("GridFrameOffsetVector", "SliceLocationVector"):
        if (offsets := _numbers(header, 0, _MEASURES, keyword, count)) and np.ptp(offsets):
            return np.subtract(offsets, offsets[0])
    # The sign says on which side of the first slice the others lie (PS3.3, C.8.4.15).
    step = float(group_value(header, 0, _MEASURES, "SpacingBetweenSlices", 0))
    numbers = _numbers(header, 0, _MEASURES, "SliceVector", count)
    if not step or not (placed or numbers or step < 0):
        return None
    return step * (np.subtract(numbers, 1) if numbers else np.arange(count))


def plane_affine(frame: Frame) -> np.ndarray:
    """The affine of one slice, with a step of its thickness along its normal."""
    along_row, along_column = np.reshape(frame.orientation or (1.0, 0, 0, 0, 1, 0), (2, 3))
    between_rows, between_columns = frame.pixel_spacing or (1.0, 1.0)
    normal = np.cross(along_row, along_column)
    steps = [along_row * between_columns, along_column * between_rows, normal * frame.thickness]
    affine = np.eye(4)
    affine[:3] = np.column_stack([*steps, frame.position or (0.0, 0.0, 0.0)])
    return affine
