"""Which DICOM files make a volume, in what order, and on what grid.

Order and slice distance come from the slices' positions. File names and instance numbers often
run the other way, and ``SliceThickness`` is not the distance when slices overlap or leave gaps.
"""

from collections import Counter
from pathlib import Path

import numpy as np
import pydicom

from dfq_mm.data.errors import InputError
from dfq_mm.data.readers.damage import reading
from dfq_mm.data.readers.dicom.frames import (
    IDENTITY,
    Frame,
    frame_count,
    frames_of,
    plane_affine,
    read_header,
    without_warnings,
)
from dfq_mm.data.readers.dicom.non_volumes import VIEWS, non_volume_kind
from dfq_mm.data.readers.grids import Grid
from dfq_mm.data.readers.limits import check_volume_size
from dfq_mm.data.storage.formats import children, is_dicom_file, passed_over, slice_files

# Objects that are exported beside a series, and are not slices of it.
_COMPANIONS = {"SR", "PR", "KO", "REG", "DOC", "SEG", "RTSTRUCT", "RTPLAN", "RTDOSE", "RTRECORD"}
_FEW_ACQUISITIONS = 3
_JOINED = "join several acquisitions into one volume. If they are separate scans, part them"
_SAME_POSITION_MM = 1e-3
# Positions written with one decimal put 0.625 mm slices 0.6 or 0.7 mm apart.
_GAP_TOLERANCE = 0.3


def find_frames(
    path: Path, *, mask: bool = False
) -> tuple[list[Frame], tuple[tuple[Path, str], ...]]:
    """The slices of a file, or of the one series in a folder, in name order; and notes."""
    frames, headers = [], {}
    for file in filter(is_dicom_file, slice_files(path)) if path.is_dir() else [path]:
        with reading(file):
            headers[file] = read_header(file)
            frames += _image_frames(headers[file], file)
    if not frames:
        raise InputError(
            f"{path} holds no DICOM image. Name the folder that has the slices directly in it. "
            "A DICOM SEG or an RT structure set is a mask, and needs its series as the image."
        )
    frames = [frame for frame in frames if not frame.localizer] or frames
    _check_one_scan(frames, path)
    files = dict.fromkeys(frame.file for frame in frames)
    # A mask's header is a copy of its image's, often with the positions taken out.
    if not mask and (kind := non_volume_kind([headers[file] for file in files])):
        raise InputError(
            f"{path} is {kind}, whose {len(frames)} frames are not the slices of a volume. Save "
            "each frame to use as a picture or a volume of its own, and name its patient in a "
            "cases.csv."
        )
    notes = passed_over(children(path)[1], files) if path.is_dir() else ()
    acquisitions = Counter(frame.acquisition for frame in frames)
    # A CT that steps from slab to slab numbers many acquisitions, and is one scan.
    if 1 < len(acquisitions) <= _FEW_ACQUISITIONS and min(acquisitions.values()) > 1:
        notes += ((path, _JOINED),)
    return frames, notes


def _check_one_scan(frames: list[Frame], path: Path) -> None:
    series = Counter((frame.series, frame.description) for frame in frames)
    groupings = [("series", [(name or key, count) for (key, name), count in series.items()])]
    for keyword, kind in IDENTITY.items():
        values = Counter(frame.identity[keyword] for frame in frames if frame.identity[keyword])
        groupings.append((kind, [(f"{keyword} {value}", count) for value, count in values.items()]))
    # Several studies are the first thing to say, since each has its own series.
    for kind, groups in sorted(groupings, key=lambda entry: entry[0] != "studies"):
        # Some anonymisers give every slice an identifier of its own.
        two_lone_slices = len(frames) == len(groups) == 2 and kind in ("studies", "patients")
        if 1 < len(groups) < len(frames) or two_lone_slices:
            listed = ", ".join(f"{name} ({count})" for name, count in groups)
            count = "two" if kind == "studies" and len(groups) == 2 else len(groups)
            raise InputError(
                f"{path} holds {count} {'DICOM ' * (kind == 'series')}{kind}: {listed[:300]}. "
                "Give each a folder of its own."
            )


@without_warnings()
def are_separate_images(files: list[Path]) -> bool:
    """Whether the files are images in their own right, such as radiographs, and not slices.

    Only the first two are looked at. Reading reports whatever is wrong with them.
    """
    try:
        headers = {file: read_header(file) for file in files[:2]}
        first, second = (_image_frames(header, file) for file, header in headers.items())
        kind = non_volume_kind([*headers.values()])
    except Exception:
        return False
    if not (first and second) or first[0].localizer or second[0].localizer:
        return False
    no_slice = len(first) > 1 or first[0].position is None
    owners = {
        (frame.series, frame.identity["StudyInstanceUID"], frame.identity["PatientID"])
        for frame in (first[0], second[0])
    }
    return kind == VIEWS or (no_slice and len(owners) > 1)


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

    affine = plane_affine(first)
    normal = affine[:3, 2] / first.thickness
    positions = np.array([frame.position or (0.0, 0.0, 0.0) for frame in frames])
    heights = positions @ normal
    placed = all(frame.position for frame in frames) and np.ptp(heights) > _SAME_POSITION_MM
    order = np.argsort(heights if placed else [frame.instance for frame in frames], kind="stable")
    if placed:
        _check_gaps(heights[order], [frames[index] for index in order], path)
    if first.derived and first.file == frames[-1].file and order[0] > order[-1]:
        order = order[::-1]  # The file's own order, in which other tools save its masks.
    frames = [frames[index] for index in order]
    if placed:
        # Under a tilted gantry this step is not along the normal, and the affine keeps the shear.
        affine[:3, 2] = (positions[order[-1]] - positions[order[0]]) / (len(frames) - 1)
        _check_line(positions[order], heights[order], frames, path)
    affine[:3, 3] = positions[order[0]]
    measured = first.pixel_spacing is not None and bool(placed or len(frames) == 1)
    others = _plainer_affines(frames[0]) if first.derived else ()
    return frames, Grid(size, affine, measured, other_affines=others, frames=tuple(frames))


def _plainer_affines(first: Frame) -> tuple[np.ndarray, ...]:
    """What tools make of a file if they miss its direction, its position or its pixel size."""
    sizes = ((first.pixel_spacing or (1.0, 1.0))[::-1], (1.0, 1.0))
    return plane_affine(first), *(np.diag([*size, first.thickness, 1.0]) for size in sizes)


def _check_line(
    positions: np.ndarray, heights: np.ndarray, frames: list[Frame], path: Path
) -> None:
    shares = (heights - heights[0]) / (heights[-1] - heights[0])
    line = positions[0] + np.outer(shares, positions[-1] - positions[0])
    aside = np.linalg.norm(positions - line, axis=1)
    if aside.max() > 0.1 + min(frames[0].pixel_spacing or (1.0,)):
        raise InputError(
            f"{path} has slices that are shifted sideways, {frames[aside.argmax()].file.name} by "
            f"{aside.max():.3g} mm. Give each acquisition a folder of its own, or resample them "
            "on to one grid."
        )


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


def _image_frames(header: pydicom.Dataset, file: Path) -> list[Frame]:
    if header.get("Modality") in _COMPANIONS:
        return []
    if not (header.get("Rows") and header.get("Columns")):
        kind = header.get("SOPClassUID")
        # Raw-data and private objects have no pixels. An image that has none was cut short.
        if kind and "Modality" in header and "Image Storage" not in kind.name:
            return []
        raise EOFError("it has no image size")
    if "MOSAIC" in (header.get("ImageType") or ()):
        raise InputError(f"{file} is a mosaic of slices. Convert it to NIfTI (dcm2niix does).")
    check_volume_size(file, (header.Columns, header.Rows, frame_count(header)))
    return frames_of(header, file)
