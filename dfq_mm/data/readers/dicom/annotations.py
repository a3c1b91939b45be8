"""Reading DICOM SEG and RT structure sets on to the grid of their image."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pydicom
from pydicom.pixels import iter_pixels

from dfq_mm.data.errors import InputError
from dfq_mm.data.names import spelling, squeeze
from dfq_mm.data.readers.damage import reading
from dfq_mm.data.readers.dicom.contours import paint_structures
from dfq_mm.data.readers.dicom.frames import (
    frame_count,
    frame_of,
    frames_of_reference,
    group_value,
    plane_affine,
    read_dataset,
    read_header,
    without_warnings,
)
from dfq_mm.data.readers.grids import Grid
from dfq_mm.data.readers.limits import check_volume_size
from dfq_mm.data.readers.segments import Annotation, Canvas
from dfq_mm.data.storage.formats import children, passed_over, source_files

_EXPORT_AGAIN = (
    "Pair it with the series that it was drawn on, or export it again at that series' resolution."
)
_SAME_NAME = "have several segments of one name, which were merged"
_BACKGROUND_CODE = ("125040", "DCM")
_BACKGROUND_NAMES = ("", "background", "bg", "clearlabel", "none", "unlabeled", "unlabelled")
_HALVED = "hold fractions, and were cut at one half"
_TOUCHING = 0.25  # the most that two separate lesions overlap, as a share of the smaller
_COPY = 0.9  # the least that two copies overlap, as a share of their union


@without_warnings()
def modality_and_series(file: Path) -> tuple[str | None, str | None]:
    """Read quickly, and as None from a damaged file, which is reported when it is read in full."""
    try:
        header = read_header(file, "Modality", "SeriesInstanceUID")
        return header.get("Modality"), header.get("SeriesInstanceUID")
    except Exception:
        return None, None


def is_annotation(file: Path) -> bool:
    return modality_and_series(file)[0] in ("SEG", "RTSTRUCT")


def referenced_series(file: Path) -> set[str]:
    """The series that a SEG or a structure set says that it was drawn on."""
    keywords = ("ReferencedSeriesSequence", "ReferencedFrameOfReferenceSequence")
    with reading(file), without_warnings():
        return _series_of(read_header(file, *keywords))


def _series_of(dataset: pydicom.Dataset) -> set[str]:
    items = [*dataset.get("ReferencedSeriesSequence", ())]
    for space in dataset.get("ReferencedFrameOfReferenceSequence", ()):
        for study in space.get("RTReferencedStudySequence", ()):
            items += study.get("RTReferencedSeriesSequence", ())
    return {str(item.SeriesInstanceUID) for item in items if item.get("SeriesInstanceUID")}


def read_annotations(path: Path, grid: Grid, image: Path) -> Annotation | None:
    """The segments of a file, or of a folder's files, as stored on ``grid``; None if none are."""
    files = [*filter(is_annotation, source_files(path))]
    if not files:
        return None
    canvas = Canvas(grid.size[::-1], path)
    notes = [*passed_over(children(path)[1], files)] if path.is_dir() else []
    for file in files:
        before = canvas.painted - canvas.repainted, canvas.repainted.copy()
        with reading(file), without_warnings():
            dataset = read_dataset(file)
            _check_frame_of_reference(dataset, file, grid, image)
            paint = _paint_frames if dataset.Modality == "SEG" else paint_structures
            notes += [(file, note) for note in paint(canvas, dataset, file, grid, image)]
        _check_one_annotator(canvas, *before, file)
    return Annotation(*canvas.finish(), tuple(notes))


def _check_one_annotator(
    canvas: Canvas, sizes: Counter[str], repainted: Counter[str], file: Path
) -> None:
    """Files may hold separate lesions of one name, or copies, but not two opinions of one lesion.

    ``sizes`` and ``repainted`` are those of the canvas before ``file`` was painted.
    """
    for name, earlier in sizes.items():
        shared = canvas.repainted[name] - repainted[name]
        union = canvas.painted[name] - canvas.repainted[name]
        latest = union - earlier + shared
        if _TOUCHING * min(earlier, latest) < shared < _COPY * union:
            raise InputError(
                f"{file} and another file in its folder both outline {name} in one place, and "
                "differently. Keep the one reader's or version's file that is to be the truth."
            )


def _check_frame_of_reference(
    dataset: pydicom.Dataset, file: Path, grid: Grid, image: Path
) -> None:
    """Positions mean something only within one frame of reference."""
    spaces = frames_of_reference(dataset)
    image_spaces = {frame.identity["FrameOfReferenceUID"] for frame in grid.frames} - {""}
    same_series = _series_of(dataset) & {frame.series for frame in grid.frames}
    if spaces and image_spaces and not spaces & image_spaces and not same_series:
        raise InputError(
            f"{file} was drawn on another series than {image}, in another frame of reference. "
            "Pair it with its own series. If anonymising broke the link, convert it to a label map."
        )


def _planes(dataset: pydicom.Dataset, file: Path) -> Iterator[np.ndarray]:
    if "PixelData" not in dataset:
        raise EOFError("the file ends before its pixels do")
    size = (dataset.Columns, dataset.Rows, frame_count(dataset))
    check_volume_size(file, size[:2])
    if dataset.BitsAllocated == 1 and size[0] * size[1] % 8:
        # pydicom 3.0 misplaces a single frame that starts within a byte.
        check_volume_size(file, size)
        return iter(dataset.pixel_array.reshape(size[::-1]))
    return iter_pixels(dataset, raw=True)


def _label_map_numbers(dataset: pydicom.Dataset) -> dict[int, int]:
    """The number of each value's segment: 0 for the background, and a spare one for segment 0.

    The standard marks the background as the padding value, and tools also by its code or name.
    """
    numbers = {0: 0}
    for item in dataset.SegmentSequence:
        value, label = int(item.SegmentNumber), squeeze(item.get("SegmentLabel") or "")
        types = item.get("SegmentedPropertyTypeCodeSequence") or ()
        coded = [(code.get("CodeValue"), code.get("CodingSchemeDesignator")) for code in types]
        named = label == "background" or (value == 0 and label in _BACKGROUND_NAMES)
        if named or _BACKGROUND_CODE in coded:
            numbers[value] = 0
        else:
            numbers[value] = value or -1
    if isinstance(padding := dataset.get("PixelPaddingValue"), int):
        numbers[padding] = 0
    if numbers[0]:
        numbers[0] = max(0, *numbers.values()) + 1
    return numbers


def _paint_frames(
    canvas: Canvas, dataset: pydicom.Dataset, file: Path, grid: Grid, image: Path
) -> list[str]:
    names = {
        int(item.SegmentNumber): str(item.get("SegmentLabel") or f"Segment_{item.SegmentNumber}")
        for item in dataset.SegmentSequence
    }
    kind, top = dataset.get("SegmentationType"), 1
    if kind == "LABELMAP":
        numbers = _label_map_numbers(dataset)
        names = {numbers[value]: name for value, name in names.items() if numbers[value]}
        renumbered = np.arange(2**16)
        renumbered[[*numbers]] = [*numbers.values()]
    # Some tools store a binary mask as fractions, and leave its ones unscaled.
    elif kind == "FRACTIONAL" and any(plane.max() > 1 for plane in _planes(dataset, file)):
        top = int(dataset.get("MaximumFractionalValue") or 255)
    notes = {_SAME_NAME} if len({*map(spelling, names.values())}) < len(names) else set()
    corners = []
    for index, stored in enumerate(_planes(dataset, file)):
        plane = renumbered[stored] if kind == "LABELMAP" else stored
        if not plane.any():
            continue
        piece, region = _locate(plane[None], dataset, index, file, grid, image)
        corners.append([*(part.start for part in region), 0, 0][:3])
        if kind == "LABELMAP":
            for number in np.unique(piece[piece != 0]).tolist():
                canvas.paint(names[number], number, piece == number, region)
            continue
        sequence = "SegmentIdentificationSequence"
        number = int(group_value(dataset, index, sequence, "ReferencedSegmentNumber", 1))
        canvas.paint(names[number], number, piece > top / 2, region)
        if ((piece > 0) & (piece < top)).any():
            notes.add(_HALVED)
    _check_slice_distance(np.array(corners), dataset, file, grid, image)
    return [*notes]


def _check_slice_distance(
    corners: np.ndarray, dataset: pydicom.Dataset, file: Path, grid: Grid, image: Path
) -> None:
    """A SEG of a thicker series can fall on every other slice, and would be read as stripes."""
    steps = np.abs(np.diff(np.unique(corners, axis=0), axis=0)) if len(corners) else corners
    if not steps.size or steps.sum(axis=1).min() < 2:
        return
    apart = np.linalg.norm(steps * grid.voxel_size[::-1], axis=1).min()
    # A SEG of a few chosen slices has their distance, but not that thickness.
    thickness = float(group_value(dataset, 0, "PixelMeasuresSequence", "SliceThickness", 0))
    if np.allclose([thickness, frame_of(dataset, file, 0).thickness], apart, rtol=0.05):
        raise InputError(
            f"{file} has slices of {apart:.3g} mm, so it is not on the grid of its image {image} "
            f"({grid}). {_EXPORT_AGAIN}"
        )


def _locate(
    plane: np.ndarray, dataset: pydicom.Dataset, index: int, file: Path, grid: Grid, image: Path
) -> tuple[np.ndarray, tuple[slice, ...]]:
    """A frame as the image stores it, and where: by position, else by the slice that it names."""
    frame = frame_of(dataset, file, index)
    image_is_placed = grid.measured and all(candidate.position for candidate in grid.frames[:1])
    if not (frame.position and image_is_placed) and plane.shape[1:] == grid.size[1::-1]:
        sources = group_value(dataset, index, "DerivationImageSequence", "SourceImageSequence", ())
        named = {
            (source.get("ReferencedSOPInstanceUID"), source.get("ReferencedFrameNumber") or 1)
            for source in sources
        }
        slices = [
            k
            for k, candidate in enumerate(grid.frames)
            if (candidate.uid, candidate.index + 1) in named
        ]
        if len(slices) == 1 or grid.size[2] == 1:
            k = slices[0] if slices else 0
            return plane, (slice(k, k + 1),)
    if frame.position:
        for place in grid.locate(Grid(plane.shape[::-1], plane_affine(frame))):
            if (piece := place.cut(plane)) is not None:
                return piece, place.region
    raise InputError(
        f"Frame {index + 1} of {file} (at {frame.position}, pixels of {frame.pixel_spacing} mm) is "
        f"not on the grid of its image {image} ({grid}). {_EXPORT_AGAIN}"
    )
