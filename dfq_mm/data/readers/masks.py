"""A mask of any format, aligned with its scan."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from dfq_mm.data.errors import InputError
from dfq_mm.data.names import natural_key, printable
from dfq_mm.data.readers import pictures
from dfq_mm.data.readers.damage import reading
from dfq_mm.data.readers.grids import Grid, Stored
from dfq_mm.data.readers.images import Scan, checked, describe, grid_of, pixels, read_volume
from dfq_mm.data.readers.segments import Annotation, Canvas, Segments
from dfq_mm.data.storage import formats

_FILLED_OUT = "cover only part of their image, and were filled out with background"
_JOINED = "are further masks of an image, and were merged with its first"
_NO_NAME = re.compile(r"Segment_[0-9]+")
_NOT_THE_ORGAN = (
    r"(?:^|[-_. ]+)(?:segmentation|seg|masks?|labels?|gt|ground|truth|annotations?)(?=$|[-_. ])"
)


def read_annotation(path: str | Path, like: Scan, further: Sequence[Path] = ()) -> Annotation:
    """Read a mask's values as integers of ``like.shape``, with the names of its segments.

    ``further`` are files that each add a lesion to it.
    """
    mask = _read_file(Path(path), like)
    for file in further:
        mask = _joined(mask, _read_file(file, like), Path(path), file)
    return mask


def _joined(mask: Annotation, addition: Annotation, path: Path, file: Path) -> Annotation:
    drawn, added = mask.values != 0, addition.values != 0
    shared = drawn & added
    # Lesions may touch. What is mostly covered is another rater's, or a part within the whole.
    covered = shared.sum() > min(drawn.sum(), added.sum()) / 2
    clash = (mask.values[shared] != addition.values[shared]).any()
    if covered or clash or mask.segments.names or addition.segments.names:
        raise InputError(
            f"{file} and {path} are masks of one image, and do not hold separate lesions. Merge "
            "them into one label map, or keep only one."
        )
    values = np.where(added, addition.values, mask.values)
    return Annotation(values, notes=(*mask.notes, *addition.notes, (file, _JOINED)))


def _read_file(path: Path, like: Scan) -> Annotation:
    with reading(path):
        if path.is_dir():
            found = _read_folder(path, like)
        elif formats.is_picture(path):
            found = Annotation(
                _read_stack(path, like) if like.is_volume else _read_flat(path, like)
            )
        else:
            found = _read_dicom(path, like) or _read_volume(path, like)
        return replace(found, values=_whole_numbers(checked(found.values, path), path))


def _different_grids(path: Path, described: object, like: Scan) -> InputError:
    remedy = "resample the mask, or copy the image's geometry if only the header is wrong"
    if like.grid and like.grid.tilt:
        remedy = (
            f"note that a gantry tilt of {like.grid.tilt:.1f}° shears the image's grid. Copy its "
            "geometry to a mask that was drawn on its slices, and resample any other"
        )
    return InputError(
        f"The mask {path} ({described}) is not on the grid of its image {like.path} "
        f"({describe(like)}). Check that they belong together; if so, {remedy}."
    )


def _whole_numbers(values: np.ndarray, path: Path, step: float = 0) -> np.ndarray:
    """``step`` is the distance between the values that the file could have stored."""
    if values.dtype.kind != "f":
        return values
    rounded = np.rint(values)
    # Labels that passed through NIfTI's scaling come back as 0.99999, or up to half a step out.
    fractional = np.abs(values - rounded) > max(0.01, 0.501 * step if step < 1 else 0)
    if fractional.any():
        raise InputError(
            f"{path} holds fractions such as {values[fractional][0]:g}, which are not labels. "
            "Threshold it, or resample it with nearest-neighbour interpolation."
        )
    return rounded.astype(np.uint8 if rounded.min() >= 0 and rounded.max() <= 255 else np.int32)


def _read_folder(path: Path, like: Scan) -> Annotation:
    """A folder holds the slices of one mask, or a file for each organ."""
    files = sorted(formats.children(path)[1], key=natural_key)
    slices = formats.slice_files(path)
    used = formats.source_files(path)
    if formats.is_dicom_folder(path):
        return _read_dicom(path, like) or _read_volume(path, like)
    if not used:
        raise InputError(f"{path} holds no masks. Name the folder that has them directly in it.")
    depth = grid_of(like).size[2]
    volumes = [*filter(formats.is_volume_file, files)]
    if volumes and like.is_volume and len(slices) != depth:
        slices, used = [], [file for volume in volumes for file in formats.source_files(volume)]
    numbered = len(slices) == 1 and re.search("[0-9]", slices[0].stem)
    if slices and like.is_volume and (depth > 1 or numbered):
        found = Annotation(_read_stack(path, like))
    else:
        found = _read_organs(path, slices or volumes, like)
    return replace(found, notes=found.notes + formats.passed_over(files, used))


def _organ_names(files: list[Path], case: str) -> list[str]:
    """Without words for a mask, and without the case's name."""
    stems = (printable(formats.split_suffix(file)[0]) for file in files)
    names = [re.sub(_NOT_THE_ORGAN, "", stem, flags=re.I).strip("-_. ") for stem in stems]
    names = [re.sub(rf"^{re.escape(case)}($|[-_. ]+)", "", name, flags=re.I) for name in names]
    bare = [re.sub(rf"[-_. ]+{re.escape(case)}$", "", name, flags=re.I) for name in names]
    # In the case 1, rib_1 beside rib_2 is the first rib, and a lone lesion_1 may be the first.
    ends_all = all(map(str.__ne__, bare, names)) and (len(files) > 1 or len(case) > 2)
    return bare if ends_all else names


def _read_organs(folder: Path, files: list[Path], like: Scan) -> Annotation:
    canvas = Canvas(like.shape, folder)
    notes: list[tuple[Path, str]] = []
    names = _organ_names(files, folder.name)
    for number, (file, name) in enumerate(zip(files, names, strict=True), 1):
        organ = read_annotation(file, like)
        values, stem = organ.values, printable(formats.split_suffix(file)[0])
        notes += organ.notes
        inside = values > 127 if formats.is_jpeg(file) else values != 0
        several = not formats.is_jpeg(file) and inside.any() and np.ptp(values[inside]) > 0
        if len(files) == 1 and (several or not name):
            return organ
        if several:
            raise InputError(
                f"{file} holds several labels, so {folder} is not one file an organ. Merge its "
                "files into one label map, or keep only the one that is the mask."
            )
        canvas.paint(name or stem, number, inside)
    return Annotation(*canvas.finish(), tuple(notes))


def _read_flat(path: Path, like: Scan) -> np.ndarray:
    values, orientation = pictures.read_picture_mask(path)
    if values.shape == like.shape:
        return values
    # The mask was drawn in a tool that ignores EXIF, so it lies as the image's pixels are stored.
    turned = pictures.turn_upright(values, like.orientation)
    if orientation == 1 and turned.shape == like.shape:
        return turned
    raise _different_grids(path, pixels(values.shape), like)


def _read_stack(path: Path, like: Scan) -> np.ndarray:
    """Pictures in name order pair with DICOM files in name order, or with the stored slices."""
    grid = grid_of(like)
    files = formats.source_files(path)
    if len(files) != grid.size[2]:
        raise _different_grids(path, f"{len(files)} slices", like)
    slices = {}
    for index, file in zip(grid.name_order or range(len(files)), files, strict=True):
        with reading(file):
            slices[index] = pictures.read_picture_mask(file)[0]
        if slices[index].shape != grid.size[1::-1]:
            raise _different_grids(file, pixels(slices[index].shape), like)
    return grid.to_canonical(np.stack([slices[index] for index in range(len(files))]))


def _canonical(stored: np.ndarray, like: Scan) -> np.ndarray:
    return grid_of(like).to_canonical(stored) if like.is_volume else stored[0]


def _read_dicom(path: Path, like: Scan) -> Annotation | None:
    """A SEG or a structure set, or a folder of them; None for anything else."""
    if not (path.is_dir() or formats.is_dicom_file(path)):
        return None
    from dfq_mm.data.readers.dicom.annotations import read_annotations

    found = read_annotations(path, grid_of(like), like.path)
    return found and replace(found, values=_canonical(found.values, like))


def _read_volume(path: Path, like: Scan) -> Annotation:
    volume = read_volume(path, mask=True)
    array = _whole_numbers(checked(volume.array, path), path, volume.step)
    if volume.segments:
        array, segments = _slicer_segments(array, volume, path)
    elif array.ndim == 4:
        raise InputError(f"{path} has several values a voxel. Save it as one label map.")
    else:
        segments = Segments()
    values = _placed(array, volume.grid, like, cropped=bool(volume.segments))
    if values is None:
        raise _different_grids(path, volume.grid, like)
    filled = ((path, _FILLED_OUT),) if array.size < values.size and not volume.segments else ()
    return Annotation(_canonical(values, like), segments, volume.notes + filled)


def _slicer_segments(array: np.ndarray, volume: Stored, path: Path) -> tuple[np.ndarray, Segments]:
    """3D Slicer puts segments that overlap in further layers."""
    if array.ndim == 4:
        canvas = Canvas(array.shape[:3], path)
        for number, (name, layer, value) in enumerate(volume.segments, 1):
            canvas.paint(name, number, array[..., layer] == value)
        return canvas.finish()
    name_of = {value: name for name, _, value in volume.segments}
    names = {value: (name_of.get(value, ""),) for value in np.unique(array[array != 0]).tolist()}
    unnamed = ("",) in names.values() or all(map(_NO_NAME.fullmatch, name_of.values()))
    return array, Segments() if unnamed else Segments(names, stored=True)


def _placed(array: np.ndarray, grid: Grid, like: Scan, *, cropped: bool) -> np.ndarray | None:
    """``array`` as stored on the image's grid. ``cropped`` says that its format always crops."""
    own = grid_of(like)
    if cropped and not array.any():
        return np.zeros(own.size[::-1], np.uint8)
    if not like.is_volume and not cropped:
        return array if grid.size == own.size else None
    if grid.name_order and not grid.measured and grid.size == own.size:
        # DICOM masks that were stripped of their positions pair by name, as pictures do.
        by_name = array[list(grid.name_order)]
        return by_name[np.argsort(own.name_order or range(len(array)))]
    if (adopted := own.adopt(array, grid)) is not None:
        return adopted
    if not like.is_volume:
        # 3D Slicer gives a picture one unit a pixel, unless it was told otherwise.
        if grid.size == own.size:
            return array
    elif not cropped and np.allclose(grid.affine[:3, 3], own.affine[:3, 3], atol=1e-3):
        return None  # Two unrelated files that were saved with no geometry look just like this.
    for place in own.locate(grid):
        if (cropped or place.nested) and (piece := place.cut(array)) is not None:
            whole = np.zeros(own.size[::-1], array.dtype)
            whole[place.region] = piece
            return whole
    return None
