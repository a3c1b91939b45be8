"""Reading any image or mask into one form, and writing masks back on the image's own grid."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from dfq_mm.data.cases import Case
from dfq_mm.data.errors import InputError
from dfq_mm.data.readers import nifti, pictures
from dfq_mm.data.readers.damage import reading
from dfq_mm.data.readers.grids import Grid, Stored, is_usable
from dfq_mm.data.readers.limits import check_channels, format_size
from dfq_mm.data.readers.resampling import resample
from dfq_mm.data.storage import formats
from dfq_mm.data.storage.files import atomic_path

if TYPE_CHECKING:
    import SimpleITK as sitk


@dataclass(frozen=True, eq=False)
class Scan:
    """An image as networks and scores see it.

    A picture is ``[H, W]`` or RGB ``[H, W, 3]``, upright and at its stored depth. A volume is
    ``[Z, Y, X]``, running towards the head, the back and the patient's left.
    """

    path: Path
    array: np.ndarray
    is_volume: bool
    #: Millimetres along the array's axes; None when the file does not say.
    spacing: tuple[float, ...] | None = None
    #: A volume's own grid.
    grid: Grid | None = None
    #: The EXIF orientation that has been applied to a picture.
    orientation: int = 1
    #: Further channels, such as ADC beside T2, each of ``shape``. ``array`` is then not RGB.
    others: tuple[np.ndarray, ...] = ()

    @property
    def shape(self) -> tuple[int, ...]:
        """The spatial shape, which is that of a mask."""
        return self.array.shape if self.is_volume else self.array.shape[:2]


def read_scan(path: str | Path, channels: Sequence[str | Path] = ()) -> Scan:
    """Read a picture, a volume or a DICOM folder, and the files of its further ``channels``.

    A channel on another grid is resampled on to the first. Raises ``InputError`` if a file is
    missing, damaged or too large, holds NaN or infinity, or does not overlap the first.
    """
    scan = _read_file(Path(path))
    if not channels:
        return scan
    scan = _one_channel(scan)
    check_channels(scan.path, scan.shape, 1 + len(channels))
    others = (_aligned(_one_channel(_read_file(Path(file))), scan) for file in channels)
    return replace(scan, others=tuple(others))


def read_case(case: Case) -> Scan:
    """Read a case's image with all its channels."""
    return read_scan(case.image, case.channels)


def scan_from_array(array: np.ndarray, spacing: Sequence[float] | None = None) -> Scan:
    """A copy of an array that is laid out as ``Scan`` says, with millimetres along its axes.

    The last of three axes is two channels or RGB if it is up to four long, unless ``spacing`` has
    three numbers. The last of four axes is always the channels.
    """
    array, name = np.array(array), Path("the array")
    millimetres = None if spacing is None else tuple(np.ravel(spacing).astype(float).tolist())
    deep = array.ndim == 3 and (array.shape[2] > 4 or len(millimetres or ()) == 3)
    is_volume = deep or array.ndim == 4
    if not array.size or not (is_volume or array.ndim == 2 or array.shape[2:] in ((2,), (3,))):
        raise InputError(
            f"An array of shape {array.shape} is no scan. Give [H, W], RGB [H, W, 3], [Z, Y, X] "
            "or [Z, Y, X, C]."
        )
    axes = 3 if is_volume else 2
    if millimetres is not None and [0 < side < np.inf for side in millimetres] != [True] * axes:
        raise InputError(f"The spacing is {spacing}. Give {axes} positive numbers, one an axis.")
    split = array.ndim == 4 or (not is_volume and array.shape[2:] == (2,))
    if split:
        check_channels(name, array.shape[:-1], array.shape[-1])
    first, *others = (_checked(a, name) for a in (np.moveaxis(array, -1, 0) if split else [array]))
    return Scan(name, first, is_volume, millimetres, others=tuple(others))


def read_mask(path: str | Path, like: Scan) -> np.ndarray:
    """Read a mask's stored values as integers, aligned with ``like.array``.

    Raises ``InputError``, naming both files, if the mask is not on the image's grid.
    """
    path = Path(path)
    with reading(path):
        if formats.is_picture(path) or (path.is_dir() and not formats.is_dicom_folder(path)):
            values = _read_stack(path, like) if like.is_volume else _read_flat(path, like)
        else:
            values = _read_volume_mask(path, like)
        return _whole_numbers(_checked(values, path), path)


def mask_suffix(like: Scan) -> str:
    """The suffix for an image's mask: its own, but PNG for JPEG and NIfTI for DICOM."""
    suffix = "" if like.path.is_dir() else formats.split_suffix(like.path)[1]
    if like.is_volume:
        return suffix if suffix in formats.VOLUME_SUFFIXES else ".nii.gz"
    return suffix if suffix in (".bmp", ".tif", ".tiff") else ".png"


def write_mask(path: str | Path, stored: np.ndarray, like: Scan) -> None:
    """Write values of shape ``like.shape`` on the image's own grid, in the suffix's format."""
    path = Path(path)
    if stored.shape != like.shape:
        raise ValueError(f"A mask of shape {stored.shape} does not fit a scan of {like.shape}.")
    suffix = formats.split_suffix(path)[1]
    allowed = formats.VOLUME_SUFFIXES if like.is_volume else (".png", ".bmp", ".tif", ".tiff")
    if suffix not in allowed:
        raise InputError(f"{path} cannot hold the mask of {like.path}. Use {', '.join(allowed)}.")
    if like.is_volume:
        fits_a_byte = stored.min() >= 0 and stored.max() <= 255
        write_volume(path, stored.astype(np.uint8 if fits_a_byte else np.int32, copy=False), like)
        return
    with atomic_path(path) as temporary:
        pictures.write_picture(temporary, stored)


def write_volume(path: Path, array: np.ndarray, like: Scan) -> None:
    """Write a canonical array on a volume's own grid. NIfTI also takes ``[K, Z, Y, X]``."""
    grid = _grid_of(like)
    if formats.split_suffix(path)[1] in formats.NIFTI_SUFFIXES:
        with atomic_path(path) as temporary:
            nifti.write_nifti(temporary, grid.to_stored(array), grid)
    else:
        from dfq_mm.data.readers.itk import write_itk

        write_itk(path, grid.to_stored(array), grid)


def to_sitk(array: np.ndarray, like: Scan) -> "sitk.Image":
    """A canonical array as a SimpleITK image on the volume's own grid."""
    from dfq_mm.data.readers.itk import as_image

    grid = _grid_of(like)
    return as_image(grid.to_stored(array), grid)


def _grid_of(scan: Scan) -> Grid:
    """The file's grid; for a volume that was made in memory, the plainest that fits."""
    return scan.grid or Grid(scan.shape[::-1], np.diag([*(scan.spacing or (1, 1, 1))[::-1], 1.0]))


def _read_file(path: Path) -> Scan:
    with reading(path):
        if formats.is_picture(path):
            array, orientation = pictures.read_picture(path)
            return Scan(path, _checked(array, path), False, orientation=orientation)
        stored = _read_volume(path, mask=False)
        array, grid = stored.array, stored.grid
        if stored.colour:
            if len(array) > 1:
                raise InputError(f"{path} is a colour volume or a film. Save one grey channel.")
            spacing = tuple(grid.voxel_size[1::-1].tolist()) if grid.measured else None
            return Scan(path, _checked(array[0], path), False, spacing)
        channels = np.moveaxis(array, -1, 0) if array.ndim == 4 else [array]
        first, *others = (_checked(grid.to_canonical(channel), path) for channel in channels)
        return Scan(path, first, True, grid.spacing, grid, others=tuple(others))


def _one_channel(scan: Scan) -> Scan:
    """A file that is one of several channels; grey may have been saved as RGB."""
    colour = scan.array.ndim > len(scan.shape)
    if scan.others or (colour and (scan.array != scan.array[..., :1]).any()):
        raise InputError(
            f"{scan.path} is one channel of a case, but has several of its own. Save each as a "
            "grey file, or all as one 4D volume."
        )
    return replace(scan, array=np.ascontiguousarray(scan.array[..., 0])) if colour else scan


def _aligned(channel: Scan, first: Scan) -> np.ndarray:
    if channel.grid and first.grid:
        stored = resample(channel.grid.to_stored(channel.array), channel.grid, first.grid)
        if stored is not None:
            return np.ascontiguousarray(first.grid.to_canonical(stored))
    elif channel.shape == first.shape:
        return channel.array
    its, own = (scan.grid or _pixels(scan.shape) for scan in (channel, first))
    raise InputError(
        f"The channel {channel.path} ({its}) does not overlap {first.path} ({own}) as the same "
        "case would. Check that they belong together; if so, register one to the other."
    )


def _read_volume(path: Path, *, mask: bool) -> Stored:
    suffix = formats.split_suffix(path)[1]
    if path.is_dir() or formats.is_dicom_file(path):
        from dfq_mm.data.readers.dicom import read_dicom

        stored = read_dicom(path, mask=mask)
    elif suffix in formats.NIFTI_SUFFIXES:
        stored = nifti.read_nifti(path)
    elif suffix in formats.ITK_SUFFIXES:
        from dfq_mm.data.readers.itk import read_itk

        stored = read_itk(path)
    else:
        known = ", ".join(formats.SCAN_SUFFIXES)
        raise InputError(f"{path} is not in a known format. Use {known} or DICOM.")
    if not is_usable(stored.grid.affine):
        raise InputError(f"{path} has no usable spacing or direction. Repair its header.")
    return stored


def _checked(array: np.ndarray, path: Path) -> np.ndarray:
    if array.dtype.kind not in "iuf":
        raise InputError(f"{path} holds {array.dtype} values. Save it with real numbers.")
    if array.dtype.kind == "f" and not np.isfinite([array.min(), array.max()]).all():
        raise InputError(
            f"{path} holds {np.count_nonzero(~np.isfinite(array)):,} NaN or infinite values. "
            "Replace them, for example with the background's value."
        )
    return np.ascontiguousarray(array, dtype=array.dtype.newbyteorder("="))


def _whole_numbers(values: np.ndarray, path: Path) -> np.ndarray:
    if values.dtype.kind != "f":
        return values
    rounded = np.rint(values)
    # Labels that passed through NIfTI's scaling come back as 0.99999.
    fractional = np.abs(values - rounded) > 0.01
    if fractional.any():
        raise InputError(
            f"{path} holds fractions such as {values[fractional][0]:g}, which are not labels. "
            "Threshold it, or resample it with nearest-neighbour interpolation."
        )
    return rounded.astype(np.uint8 if rounded.min() >= 0 and rounded.max() <= 255 else np.int32)


def _different_grids(path: Path, described: object, like: Scan) -> InputError:
    return InputError(
        f"The mask {path} ({described}) is not on the grid of its image {like.path} "
        f"({like.grid or _pixels(like.shape)}). Check that they belong together; if so, resample "
        "the mask on to the image, or copy the image's geometry if only the header is wrong."
    )


def _pixels(shape: tuple[int, ...]) -> str:
    return f"{format_size(shape[::-1])} pixels"


def _read_flat(path: Path, like: Scan) -> np.ndarray:
    if path.is_dir():
        raise _different_grids(path, "a folder of slices", like)
    values, orientation = pictures.read_picture_mask(path)
    if values.shape == like.shape:
        return values
    # The mask was drawn in a tool that ignores EXIF, so it lies as the image's pixels are stored.
    turned = pictures.turn_upright(values, like.orientation)
    if orientation == 1 and turned.shape == like.shape:
        return turned
    raise _different_grids(path, _pixels(values.shape), like)


def _read_stack(path: Path, like: Scan) -> np.ndarray:
    """Pictures in name order pair with DICOM files in name order, or with the stored slices."""
    grid = _grid_of(like)
    files = formats.source_files(path)
    if len(files) != grid.size[2]:
        raise _different_grids(path, f"{len(files)} slices", like)
    slices = {}
    for index, file in zip(grid.name_order or range(len(files)), files, strict=True):
        with reading(file):
            slices[index] = pictures.read_picture_mask(file)[0]
        if slices[index].shape != grid.size[1::-1]:
            raise _different_grids(file, _pixels(slices[index].shape), like)
    return grid.to_canonical(np.stack([slices[index] for index in range(len(files))]))


def _read_volume_mask(path: Path, like: Scan) -> np.ndarray:
    volume = _read_volume(path, mask=True)
    stored, grid = volume.array, volume.grid
    if stored.ndim == 4:
        raise InputError(f"{path} has several values a voxel. Save it as one label map.")
    if not like.is_volume:
        if stored.shape != (1, *like.shape):
            raise _different_grids(path, grid, like)
        return stored[0]
    own = _grid_of(like)
    if grid.name_order and not grid.measured and grid.size == own.size:
        # DICOM masks that were stripped of their positions pair by name, as pictures do.
        by_name = stored[list(grid.name_order)]
        return own.to_canonical(by_name[np.argsort(own.name_order or range(len(stored)))])
    adopted = own.adopt(stored, grid)
    if adopted is None:
        raise _different_grids(path, grid, like)
    return own.to_canonical(adopted)
