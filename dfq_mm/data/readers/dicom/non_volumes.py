"""Telling the slices of a volume from the frames of a cine loop, and from separate views."""

from collections.abc import Sequence

import numpy as np
import pydicom

from dfq_mm.data.readers.dicom.frames import frame_count, group_value

TIME_SERIES, VIEWS = "a time series", "a set of separate views"
_CINE_MODALITIES = ("US", "IVUS", "XA", "RF", "ES")
_STILL_MODALITIES = ("CR", "DX", "MG", "IO", "PX", "XC", "OP")
# Vectors with a number for each frame, as nuclear medicine has.
_TIME_VECTORS = ("TimeSlotVector", "TimeSliceVector", "PhaseVector", "RRIntervalVector")
_VIEW_VECTORS = ("DetectorVector", "AngularViewVector", "RotationVector", "EnergyWindowVector")
_SLICE_VECTORS = ("SliceVector", "GridFrameOffsetVector", "SliceLocationVector")
_CINE_TIMING = ("FrameTime", "FrameTimeVector", "CineRate")
_CONTENT = "FrameContentSequence"
# Each with the functional group in which an enhanced file keeps it.
_TIME_POINTS = (
    (_CONTENT, "TemporalPositionIndex"),
    (_CONTENT, "TemporalPositionIdentifier"),
    (_CONTENT, "TriggerTime"),
    ("CardiacSynchronizationSequence", "NominalCardiacTriggerDelayTime"),
    ("TemporalPositionSequence", "TemporalPositionTimeOffset"),
)
# These differ between slices too, so they count only among frames at one real position.
_REPEATS = (
    (_CONTENT, "AcquisitionTime"),
    (_CONTENT, "AcquisitionNumber"),
    (_CONTENT, "FrameAcquisitionDateTime"),
    (_CONTENT, "FrameReferenceTime"),
    (_CONTENT, "EchoTime"),
    (_CONTENT, "InversionTime"),
    ("MREchoSequence", "EffectiveEchoTime"),
    ("MRDiffusionSequence", "DiffusionBValue"),
)


def non_volume_kind(headers: Sequence[pydicom.Dataset]) -> str | None:
    """``TIME_SERIES`` or ``VIEWS`` if that is what these files' frames are; None for slices.

    Frames that state different positions are slices, whatever else their headers say.
    """
    frames = [(header, index) for header in headers for index in range(frame_count(header))]
    first = headers[0]

    def varies(sequence: str, keyword: str) -> bool:
        return len({str(group_value(*frame, sequence, keyword)) for frame in frames}) > 1

    def has_varying(vectors: Sequence[str]) -> bool:
        return any(len(np.unique(first.get(vector) or 0)) > 1 for vector in vectors)

    position = ("PlanePositionSequence", "ImagePositionPatient")
    if len(frames) == 1 or varies(*position) or varies(_CONTENT, "SliceLocation"):
        return None
    if has_varying(_TIME_VECTORS):
        return TIME_SERIES
    if has_varying(_VIEW_VECTORS):
        return VIEWS
    if has_varying(_SLICE_VECTORS):
        return None
    # Converters give every slice the position (0, 0, 0) when they know none.
    at_one_place = np.any(group_value(first, 0, *position, 0))
    timed = frame_count(first) > 1 and any(map(first.get, _CINE_TIMING))
    if timed or any(varies(*key) for key in _TIME_POINTS + _REPEATS * bool(at_one_place)):
        return TIME_SERIES
    spaced = group_value(first, 0, "PixelMeasuresSequence", "SpacingBetweenSlices")
    if spaced or any(word in str(first.get("ImageType")) for word in ("VOLUME", "TOMO")):
        return None
    if first.get("Modality") in _CINE_MODALITIES and frame_count(first) > 1:
        # An untimed sweep of a probe states how thick its slices are.
        thick = group_value(first, 0, "PixelMeasuresSequence", "SliceThickness")
        return None if thick and first.Modality == "US" else TIME_SERIES
    return VIEWS if first.get("Modality") in _CINE_MODALITIES + _STILL_MODALITIES else None
