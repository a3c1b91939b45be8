"""A mask as a DICOM SEG that refers to its series, through highdicom."""

import copy
from collections.abc import Mapping, Sequence
from pathlib import Path

import highdicom
import numpy as np
import pydicom
from pydicom import uid
from pydicom.sr.codedict import codes

from dfq_mm import __version__
from dfq_mm.data.readers.dicom.coding import Coding, coding_of_labels, coding_of_name
from dfq_mm.data.readers.dicom.frames import Frame, group_value, read_header, without_warnings
from dfq_mm.data.readers.dicom.series import arrange, find_frames
from dfq_mm.data.readers.grids import Grid

# A SEG repeats these, and may leave them empty. Anonymisers often remove them.
_REPEATED = (
    *("PatientID", "PatientName", "PatientBirthDate", "PatientSex"),
    *("AccessionNumber", "StudyID", "StudyDate", "StudyTime"),
)
# Each source gets these anew, from the geometry by which the series was read.
_GEOMETRY = (
    *("ImagePositionPatient", "ImageOrientationPatient", "PixelSpacing", "SliceThickness"),
    *("SpacingBetweenSlices", "ImageOrientationSlide", "ImageCenterPointCoordinatesSequence"),
    *("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence", "NumberOfFrames"),
)
_LOSSY_DETAILS = ("LossyImageCompressionRatio", "LossyImageCompressionMethod")
_ALWAYS_LOSSY = (uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit)
_MAYBE_LOSSY = (uid.JPEGLSNearLossless, uid.JPEG2000, uid.JPEG2000MC, uid.HTJ2K)
_LONGEST_LABEL = 64


def _decimals(values: object) -> list[pydicom.valuerep.DSfloat]:
    numbers = np.array(values, float).ravel().tolist()
    return [pydicom.valuerep.DSfloat(number, auto_format=True) for number in numbers]


def _is_lossy(header: pydicom.Dataset) -> bool:
    """Converters often compress a file and leave its flag unset."""
    flag, syntax = header.get("LossyImageCompression"), header.file_meta.get("TransferSyntaxUID")
    return flag == "01" or syntax in _ALWAYS_LOSSY or (syntax in _MAYBE_LOSSY and flag != "00")


def _series_header(frames: list[Frame]) -> pydicom.Dataset:
    """The first slice's header, mended where highdicom would refuse it, and lossy if any is."""
    header = read_header(frames[0].file)
    header.remove_private_tags()
    header.decode()
    header.SpecificCharacterSet = "ISO_IR 192"
    for keyword in ("StudyInstanceUID", "SeriesInstanceUID"):
        setattr(header, keyword, header.get(keyword) or uid.generate_uid())
    for keyword in _REPEATED:
        setattr(header, keyword, header.get(keyword) or "")
    header.Modality = header.get("Modality") or "OT"
    if header.PatientSex not in ("M", "F", "O"):
        header.PatientSex = ""
    for keyword, kind in (("PatientBirthDate", "DA"), ("StudyDate", "DA"), ("StudyTime", "TM")):
        try:
            getattr(pydicom.valuerep, kind)(header.get(keyword))
        except ValueError:
            setattr(header, keyword, "")
    files = dict.fromkeys(frame.file for frame in frames)
    lossy = next(filter(_is_lossy, map(read_header, files)), pydicom.Dataset())
    header.LossyImageCompression = "01" if lossy else "00"
    for keyword in filter(lossy.get, _LOSSY_DETAILS):
        header.add(lossy[keyword])
    return header


def _sources(frames: list[Frame], grid: Grid) -> list[pydicom.Dataset]:
    """The series' header once for each slice, in the grid's order.

    highdicom takes no nuclear medicine or other multi-frame file without functional groups, and
    no stack of slices without positions and a frame of reference. So each frame stands as a
    plain slice, which ``_refer_to_real_files`` and ``_remove_stand_ins`` undo in the result.
    """
    header, stacked = _series_header(frames), len(frames) > 1 or _is_placed(grid)
    thickness = group_value(header, 0, "PixelMeasuresSequence", "SliceThickness")
    for keyword in (*_GEOMETRY, "SOPInstanceUID"):
        header.pop(keyword, None)
    header.SOPClassUID = uid.SecondaryCaptureImageStorage
    if stacked or frames[0].pixel_spacing:
        header.PixelSpacing = _decimals(frames[0].pixel_spacing or (1, 1))
    if stacked:
        header.FrameOfReferenceUID = header.get("FrameOfReferenceUID") or uid.generate_uid()
        header.ImageOrientationPatient = _decimals((grid.affine[:3, :2] / grid.voxel_size[:2]).T)
        step = _decimals(grid.straightened().voxel_size[2])[0]
        known = _is_placed(grid) and (len(frames) > 1 or thickness)
        header.SliceThickness = header.SpacingBetweenSlices = step if known else None
    sources = [pydicom.Dataset(dict(header.items())) for _ in frames]
    for k, (source, frame) in enumerate(zip(sources, frames, strict=True)):
        source.SOPInstanceUID = uid.generate_uid()
        if stacked:
            position = frame.position if _is_placed(grid) else grid.affine[:3] @ (0, 0, k, 1)
            source.ImagePositionPatient = _decimals(position)
    return sources


def _is_placed(grid: Grid) -> bool:
    return grid.measured and grid.frames[0].position is not None


def _refer_to_real_files(seg: pydicom.Dataset, frames: dict[str, Frame]) -> None:
    """Point the references to stand-in slices at the real files, and at frames within them."""
    files = {frame.file: frame.uid or key for key, frame in frames.items()}
    multiple = {frame.file for frame in frames.values() if frame.index}

    def real(items: Sequence[pydicom.Dataset], *, to_frames: bool) -> list[pydicom.Dataset]:
        by_file = {}
        for item in map(copy.deepcopy, items):  # highdicom shares them between its lists.
            frame = frames[item.ReferencedSOPInstanceUID]
            item.ReferencedSOPInstanceUID = files[frame.file]
            item.ReferencedSOPClassUID = frame.sop_class or uid.SecondaryCaptureImageStorage
            if to_frames and frame.file in multiple:
                item.ReferencedFrameNumber = frame.index + 1
            by_file[frame.file] = item
        return list(by_file.values())

    seg.SourceImageSequence = real(seg.SourceImageSequence, to_frames=False)
    for series in seg.ReferencedSeriesSequence:
        series.ReferencedInstanceSequence = real(series.ReferencedInstanceSequence, to_frames=False)
    groups = seg.PerFrameFunctionalGroupsSequence
    derivations = {id(d): d for group in groups for d in group.get("DerivationImageSequence", ())}
    for derivation in derivations.values():
        derivation.SourceImageSequence = real(derivation.SourceImageSequence, to_frames=True)


def _remove_stand_ins(seg: pydicom.Dataset, grid: Grid) -> None:
    """Take out the geometry that the series does not state. Its references place such a SEG."""
    first, shared = grid.frames[0], seg.SharedFunctionalGroupsSequence[0]
    if not first.identity["FrameOfReferenceUID"]:
        seg.pop("FrameOfReferenceUID", None)
        seg.pop("PositionReferenceIndicator", None)
    if first.pixel_spacing is None:
        shared.pop("PixelMeasuresSequence", None)
    for measures in shared.get("PixelMeasuresSequence", ()):
        # highdicom cannot read its own file without a thickness, though it may be empty.
        measures.SliceThickness = measures.get("SliceThickness")
        if not (_is_placed(grid) and measures.SliceThickness):
            measures.pop("SpacingBetweenSlices", None)
    if _is_placed(grid) or len(grid.frames) == 1:
        return
    del shared.PlaneOrientationSequence
    seg.pop("DimensionOrganizationType", None)
    slices = seg.DimensionIndexSequence[-1]
    slices.DimensionIndexPointer = "InStackPositionNumber"
    slices.FunctionalGroupPointer = "FrameContentSequence"
    slices.DimensionDescriptionLabel = "In-Stack Position Number"
    for group in seg.PerFrameFunctionalGroupsSequence:
        del group.PlanePositionSequence
        content = group.FrameContentSequence[0]
        content.StackID, content.InStackPositionNumber = "1", content.DimensionIndexValues[-1]


def _describe(number: int, name: str, coding: Coding) -> highdicom.seg.SegmentDescription:
    segment = highdicom.seg.SegmentDescription(
        number,
        name.replace("\\", "/")[:_LONGEST_LABEL],
        coding.category,
        coding.type,
        highdicom.seg.SegmentAlgorithmTypeValues.AUTOMATIC,
        highdicom.AlgorithmIdentificationSequence(
            "dfq-mm", codes.DCM.ArtificialIntelligence, __version__
        ),
        anatomic_regions=[coding.organ] if coding.organ else None,
    )
    if coding.side:
        side = [highdicom.sr.CodedConcept.from_code(coding.side)]
        if coding.organ:
            segment.AnatomicRegionSequence[0].AnatomicRegionModifierSequence = side
        else:
            type_item = segment.SegmentedPropertyTypeCodeSequence[0]
            type_item.SegmentedPropertyTypeModifierCodeSequence = side
    return segment


@without_warnings()
def write_seg(
    path: Path,
    stored: np.ndarray,
    series: Path,
    names: Sequence[str],
    stated_codes: Mapping[str, Mapping[str, Sequence[str]]],
) -> None:
    """Write ``[k, j, i]`` on the grid of ``series``. The value n is called ``names[n - 1]``."""
    frames, grid = arrange(find_frames(series)[0], series)
    sources = _sources(frames, grid)
    codings = {name: coding_of_labels(stated) for name, stated in stated_codes.items()}
    # A SEG needs a frame, and highdicom would give an empty mask every slice of every segment.
    written = slice(None) if stored.any() else slice(1)
    seg = highdicom.seg.Segmentation(
        sources[written],
        np.ascontiguousarray(stored[written], np.uint8),
        highdicom.seg.SegmentationTypeValues.BINARY,
        [
            _describe(n, name, codings.get(name) or coding_of_name(name))
            for n, name in enumerate(names, 1)
        ],
        series_instance_uid=uid.generate_uid(),
        series_number=1000,
        sop_instance_uid=uid.generate_uid(),
        instance_number=1,
        manufacturer="dfq-mm",
        manufacturer_model_name="dfq-mm",
        software_versions=__version__,
        device_serial_number="1",
        series_description="dfq-mm segmentation",
        omit_empty_frames=bool(stored.any()),
    )
    _refer_to_real_files(
        seg, {s.SOPInstanceUID: frame for s, frame in zip(sources, frames, strict=True)}
    )
    _remove_stand_ins(seg, grid)
    seg.save_as(path)
