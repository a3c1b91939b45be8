"""A mask of any format, aligned with its scan."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from dfq_mm.data.errors import InputError
from dfq_mm.data.names import natural_key, printable
from dfq_mm.data.readers.damage import reading
from dfq_mm.data.readers.grids import Grid, StoredVolume
from dfq_mm.data.readers.images import (
    Scan,
    describe,
    describe_pixels,
    finite_array,
    grid_of,
    read_volume,
)
from dfq_mm.data.readers.picture_masks import read_picture_mask
from dfq_mm.data.readers.segments import Annotation, Canvas, Segments
from dfq_mm.data.readers.slice_order import in_name_order, slices_of
from dfq_mm.data.readers.soft_edges import with_hard_edges
from dfq_mm.data.readers.turned_masks import on_upright_picture
from dfq_mm.data.storage import formats

_FILLED_OUT = "cover only part of their image, and were filled out with background"
_JOINED = "are further masks of an image, and were merged with its first"
_SMOOTHED = "have smoothed edges, which are cut halfway unless label_map lists each of their values"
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
        mask = _with_lesion(mask, _read_file(file, like), Path(path), file)
    return mask


def read_without_image(path: Path) -> Annotation | None:
    """A picture's or a NIfTI file's labels, on the file's own grid. None for any other mask."""
    with reading(path):
        if formats.is_picture(path):
            picture = read_picture_mask(path)
            return _as_labels(picture.mask, path, lossy=picture.lossy)
        if formats.split_suffix(path)[1] in formats.NIFTI_SUFFIXES and path.is_file():
            return _volume_labels(read_volume(path, mask=True), path)
    return None


def _with_lesion(mask: Annotation, addition: Annotation, path: Path, file: Path) -> Annotation:
    drawn, added = mask.values != 0, addition.values != 0
    shared = drawn & added
    # Lesions may touch. One that is mostly covered is a second rater's, or part of the other.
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
            mask = _read_folder(path, like)
        elif formats.is_picture(path):
            mask = _read_stack(path, like) if like.is_volume else _read_picture(path, like)
        else:
            mask = _read_dicom(path, like) or _read_volume(path, like)
        return replace(mask, values=finite_array(mask.values, path))


def _as_labels(mask: Annotation, path: Path, *, lossy: bool = False, step: float = 0) -> Annotation:
    """``mask`` in whole numbers, without smoothing or JPEG's noise."""
    values = finite_array(mask.values, path)
    try:
        values = _whole_numbers(values, path, step)
    except InputError:
        # A mask of 0 and 1, or of 0 and 255, gains fractions when it is resampled linearly.
        white = 1 if values.max() < 1.25 else 255
        hard = with_hard_edges(np.rint(values * (255 / white)).astype(np.int32), path)
        if hard is None or not np.isin(hard, (0, 255)).all():
            raise
        return Annotation(hard // (255 // white), notes=(*mask.notes, (path, _SMOOTHED)))
    hard = None if mask.palette else with_hard_edges(values, path, lossy=lossy)
    if hard is None:
        return replace(mask, values=values)
    literal = values if mask.literal is None else mask.literal
    notes = mask.notes if lossy else (*mask.notes, (path, _SMOOTHED))
    return replace(mask, values=hard, notes=notes, literal=literal)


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
    """Floating-point labels as integers. ``step`` is the file's quantisation, if it has one."""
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
        mask = _read_stack(path, like)
    else:
        mask = _read_organs(path, slices or volumes, like)
    return replace(mask, notes=mask.notes + formats.passed_over(files, used))


def _organ_names(files: list[Path], case: str) -> list[str]:
    """The files' stems, without words such as "mask" and without the case's name."""
    stems = (printable(formats.split_suffix(file)[0]) for file in files)
    names = [re.sub(_NOT_THE_ORGAN, "", stem, flags=re.I).strip("-_. ") for stem in stems]
    names = [re.sub(rf"^{re.escape(case)}($|[-_. ]+)", "", name, flags=re.I) for name in names]
    bare = [re.sub(rf"[-_. ]+{re.escape(case)}$", "", name, flags=re.I) for name in names]
    # For a case called 1, the 1 of rib_1 beside rib_2, or of a lone lesion_1, is not its name.
    ends_all = all(map(str.__ne__, bare, names)) and (len(files) > 1 or len(case) > 2)
    return bare if ends_all else names


def organ_names(folder: Path, image: Path) -> list[str]:
    """The organs that have a file in a mask's folder, drawn or empty; none if it holds slices."""
    is_organ = formats.is_picture if formats.is_picture(image) else formats.is_volume_file
    files = sorted(filter(is_organ, formats.children(folder)[1]), key=natural_key)
    return [*filter(None, _organ_names(files, folder.name))]


def _read_organs(folder: Path, files: list[Path], like: Scan) -> Annotation:
    canvas = Canvas(like.shape, folder)
    notes: list[tuple[Path, str]] = []
    names = _organ_names(files, folder.name)
    for number, (file, name) in enumerate(zip(files, names, strict=True), 1):
        organ = read_annotation(file, like)
        values, stem = organ.values, printable(formats.split_suffix(file)[0])
        notes += organ.notes
        inside = values != 0
        several = inside.any() and np.ptp(values[inside]) > 0
        if len(files) == 1 and (several or not name):
            return organ
        if several:
            raise InputError(
                f"{file} holds several labels, so {folder} is not one file an organ. Merge its "
                "files into one label map, or keep only the one that is the mask."
            )
        canvas.paint(name or stem, number, inside)
    return Annotation(*canvas.finish(), tuple(notes))


def _read_picture(path: Path, like: Scan) -> Annotation:
    picture = read_picture_mask(path)
    mask = _as_labels(picture.mask, path, lossy=picture.lossy)
    mask = on_upright_picture(mask, path, like) if picture.orientation == 1 else mask
    if mask.values.shape != like.shape:
        raise _different_grids(path, describe_pixels(mask.values.shape), like)
    return mask


def _read_stack(path: Path, like: Scan) -> Annotation:
    """A picture for each slice."""
    grid = grid_of(like)
    files = formats.source_files(path)
    if len(files) != grid.size[2]:
        raise _different_grids(path, f"{len(files)} slices", like)
    slices, lossy = [], False
    for index in np.argsort(slices_of(files, like)):
        with reading(files[index]):
            picture = read_picture_mask(files[index])
        if picture.mask.values.shape != grid.size[1::-1]:
            raise _different_grids(files[index], describe_pixels(picture.mask.values.shape), like)
        slices.append(picture.mask)
        lossy |= picture.lossy
    literal = [mask.values if mask.literal is None else mask.literal for mask in slices]
    stack = Annotation(
        np.stack([mask.values for mask in slices]),
        notes=tuple(note for mask in slices for note in mask.notes),
        palette={index: colour for mask in slices for index, colour in mask.palette.items()},
        literal=np.stack(literal) if any(mask.literal is not None for mask in slices) else None,
    )
    return _as_labels(stack, path, lossy=lossy).moved(grid.to_canonical)


def _canonical(stored: np.ndarray, like: Scan) -> np.ndarray:
    return grid_of(like).to_canonical(stored) if like.is_volume else stored[0]


def _read_dicom(path: Path, like: Scan) -> Annotation | None:
    """A SEG or a structure set, or a folder of them; None for anything else."""
    if not (path.is_dir() or formats.is_dicom_file(path)):
        return None
    from dfq_mm.data.readers.dicom.annotations import read_annotations

    mask = read_annotations(path, grid_of(like), like.path)
    return mask and replace(mask, values=_canonical(mask.values, like))


def _volume_labels(volume: StoredVolume, path: Path) -> Annotation:
    if volume.segments:
        array = _whole_numbers(finite_array(volume.array, path), path, volume.step)
        return Annotation(*_slicer_segments(array, volume, path))
    if volume.array.ndim == 4:
        raise InputError(f"{path} has several values a voxel. Save it as one label map.")
    return _as_labels(Annotation(volume.array), path, step=volume.step)


def _read_volume(path: Path, like: Scan) -> Annotation:
    volume = read_volume(path, mask=True)
    mask = _volume_labels(volume, path)

    def on_image(array: np.ndarray) -> np.ndarray:
        values = _on_image_grid(array, volume.grid, like, cropped=bool(volume.segments))
        if values is None:
            raise _different_grids(path, volume.grid, like)
        return _canonical(values, like)

    cropped = mask.values.size < math.prod(like.shape) and not volume.segments
    filled = ((path, _FILLED_OUT),) if cropped else ()
    return replace(mask.moved(on_image), notes=volume.notes + mask.notes + filled)


def _slicer_segments(
    array: np.ndarray, volume: StoredVolume, path: Path
) -> tuple[np.ndarray, Segments]:
    """3D Slicer puts segments that overlap in further layers."""
    if not array.any():
        return np.zeros(array.shape[:3], np.uint8), Segments(stored=True)
    if array.ndim == 4:
        canvas = Canvas(array.shape[:3], path)
        for number, (name, layer, value) in enumerate(volume.segments, 1):
            canvas.paint(name, number, array[..., layer] == value)
        return canvas.finish()
    name_of = {value: name for name, _, value in volume.segments}
    names = {value: (name_of.get(value, ""),) for value in np.unique(array[array != 0]).tolist()}
    unnamed = ("",) in names.values() or all(map(_NO_NAME.fullmatch, name_of.values()))
    return array, Segments() if unnamed else Segments(names, stored=True)


def _on_image_grid(
    array: np.ndarray, grid: Grid, like: Scan, *, cropped: bool
) -> np.ndarray | None:
    """``array`` as stored on the image's grid. ``cropped`` says that its format always crops."""
    image = grid_of(like)
    if cropped and not array.any():
        return np.zeros(image.size[::-1], np.uint8)
    if not like.is_volume and not cropped:
        return array if grid.size == image.size else None
    if grid.frames and not grid.measured and grid.size == image.size:
        # DICOM masks that were stripped of their positions pair by name, as pictures do.
        order = in_name_order(grid.frames)
        return array[order][np.argsort(slices_of([grid.frames[i].file for i in order], like))]
    if (adopted := image.adopt(array, grid)) is not None:
        return adopted
    if not like.is_volume:
        # 3D Slicer gives a picture one unit a pixel, unless it was told otherwise.
        if grid.size == image.size:
            return array
    elif not cropped and np.allclose(grid.affine[:3, 3], image.affine[:3, 3], atol=1e-3):
        return None  # Two unrelated files that were saved with no geometry look just like this.
    for place in image.locate(grid):
        if (cropped or place.nested) and (piece := place.cut(array)) is not None:
            whole = np.zeros(image.size[::-1], array.dtype)
            whole[place.region] = piece
            return whole
    return None
