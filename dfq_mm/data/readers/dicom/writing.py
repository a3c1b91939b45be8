"""A mask as a DICOM SEG that refers to its series, through highdicom."""

import copy
import warnings
from collections.abc import Sequence
from pathlib import Path

import highdicom
import numpy as np
import pydicom
from pydicom import uid
from pydicom.sr.codedict import codes

from dfq_mm import __version__
from dfq_mm.data.readers.dicom.series import Frame, arrange, find_frames
from dfq_mm.data.readers.grids import Grid

# A SEG repeats these, and may leave them empty. Anonymisers often remove them.
_REPEATED = (
    *("PatientID", "PatientName", "PatientBirthDate", "PatientSex"),
    *("AccessionNumber", "StudyID", "StudyDate", "StudyTime"),
)
_SHARED = ("StudyInstanceUID", "SeriesInstanceUID", "FrameOfReferenceUID")
_LONGEST_LABEL = 64


def _decimals(values: np.ndarray) -> list[pydicom.valuerep.DSfloat]:
    return [
        pydicom.valuerep.DSfloat(value, auto_format=True) for value in np.ravel(values).tolist()
    ]


def _sources(frames: list[Frame], grid: Grid) -> list[pydicom.Dataset]:
    """A header for each slice, with all that highdicom needs of one, in the grid's order."""
    first = pydicom.dcmread(frames[0].file, stop_before_pixels=True, force=True)
    first.decode()
    shared = {key: first.get(key) or uid.generate_uid() for key in _SHARED}
    shared |= {key: first.get(key) or "" for key in _REPEATED}
    shared |= {"Rows": first.Rows, "Columns": first.Columns, "SpecificCharacterSet": "ISO_IR 192"}
    shared |= {"Modality": first.get("Modality") or "OT", "SOPClassUID": uid.CTImageStorage}
    if shared["PatientSex"] not in ("M", "F", "O"):
        shared["PatientSex"] = ""
    for key, kind in (("PatientBirthDate", "DA"), ("StudyDate", "DA"), ("StudyTime", "TM")):
        try:
            getattr(pydicom.valuerep, kind)(shared[key])
        except ValueError:
            shared[key] = ""
    steps = grid.affine[:3, :3] / grid.voxel_size
    shared["ImageOrientationPatient"] = _decimals(steps[:, :2].T)
    shared["PixelSpacing"] = _decimals(grid.voxel_size[1::-1])
    shared["SliceThickness"] = _decimals(grid.straightened().voxel_size[2:])[0]
    sources = []
    for k, frame in enumerate(frames):
        source = pydicom.Dataset()
        for keyword, value in shared.items():
            setattr(source, keyword, value)
        source.SOPInstanceUID = uid.generate_uid()
        position = (
            frame.position if frame.position and grid.measured else grid.affine[:3] @ (0, 0, k, 1)
        )
        source.ImagePositionPatient = _decimals(np.array(position))
        sources.append(source)
    return sources


def _refer(seg: pydicom.Dataset, frames: dict[str, Frame]) -> None:
    """Point the references to stand-in slices at the real files, and at frames within them."""
    files = {frame.file: frame.uid or key for key, frame in frames.items()}
    multiple = {frame.file for frame in frames.values() if frame.index}

    def real(items: Sequence[pydicom.Dataset], *, to_frames: bool) -> list[pydicom.Dataset]:
        kept = {}
        for item in map(copy.deepcopy, items):  # highdicom shares them between its lists.
            frame = frames[item.ReferencedSOPInstanceUID]
            item.ReferencedSOPInstanceUID = files[frame.file]
            item.ReferencedSOPClassUID = frame.sop_class or uid.SecondaryCaptureImageStorage
            if to_frames and frame.file in multiple:
                item.ReferencedFrameNumber = frame.index + 1
            kept[frame.file] = item
        return list(kept.values())

    seg.SourceImageSequence = real(seg.SourceImageSequence, to_frames=False)
    for series in seg.ReferencedSeriesSequence:
        series.ReferencedInstanceSequence = real(series.ReferencedInstanceSequence, to_frames=False)
    groups = seg.PerFrameFunctionalGroupsSequence
    derivations = {id(d): d for group in groups for d in group.get("DerivationImageSequence", ())}
    for derivation in derivations.values():
        derivation.SourceImageSequence = real(derivation.SourceImageSequence, to_frames=True)


def _describe(number: int, name: str) -> highdicom.seg.SegmentDescription:
    return highdicom.seg.SegmentDescription(
        number,
        name.replace("\\", "/")[:_LONGEST_LABEL],
        codes.SCT.Tissue,
        codes.SCT.Tissue,
        highdicom.seg.SegmentAlgorithmTypeValues.AUTOMATIC,
        highdicom.AlgorithmIdentificationSequence(
            "dfq-mm", codes.DCM.ArtificialIntelligence, __version__
        ),
    )


def write_seg(path: Path, stored: np.ndarray, series: Path, names: Sequence[str]) -> None:
    """Write ``[k, j, i]`` on the grid of ``series``. The value n is called ``names[n - 1]``."""
    with warnings.catch_warnings():
        # Both libraries remark on other people's headers, and highdicom on an empty mask.
        warnings.simplefilter("ignore")
        frames, grid = arrange(find_frames(series)[0], series)
        sources = _sources(frames, grid)
        # A SEG needs a frame, and highdicom would give an empty mask every slice of every segment.
        kept = slice(None) if stored.any() else slice(1)
        seg = highdicom.seg.Segmentation(
            sources[kept],
            np.ascontiguousarray(stored[kept], np.uint8),
            highdicom.seg.SegmentationTypeValues.BINARY,
            [_describe(number, name) for number, name in enumerate(names, 1)],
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
        _refer(seg, {s.SOPInstanceUID: frame for s, frame in zip(sources, frames, strict=True)})
        seg.save_as(path)
