"""A file of any format as a scan, and further channels on its grid."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from dfq_mm.data.errors import InputError
from dfq_mm.data.readers import nifti, pictures
from dfq_mm.data.readers.damage import reading
from dfq_mm.data.readers.grids import Grid, StoredVolume, is_usable
from dfq_mm.data.readers.limits import format_size
from dfq_mm.data.storage import formats

# The share of the smaller field of view that a further channel must have in common with the first.
_LEAST_OVERLAP = 0.1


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
    #: What the user should know of how it was read: each a file, and a remark on it.
    notes: tuple[tuple[Path, str], ...] = ()

    @property
    def shape(self) -> tuple[int, ...]:
        """The spatial shape, which is that of a mask."""
        return self.array.shape if self.is_volume else self.array.shape[:2]


def grid_of(scan: Scan) -> Grid:
    """The file's grid; for a picture, or a volume made in memory, the plainest that fits."""
    if not scan.is_volume:
        return Grid((*scan.shape[::-1], 1), np.eye(4), measured=False)
    return scan.grid or Grid(scan.shape[::-1], np.diag([*(scan.spacing or (1, 1, 1))[::-1], 1.0]))


def describe(scan: Scan) -> str:
    return str(scan.grid or describe_pixels(scan.shape))


def describe_pixels(shape: tuple[int, ...]) -> str:
    return f"{format_size(shape[::-1])} pixels"


def read_file(path: Path) -> Scan:
    with reading(path):
        if formats.is_picture(path):
            array, orientation = pictures.read_picture(path)
            planes = [array] if array.shape[2:] in ((), (3,)) else np.moveaxis(array, -1, 0)
            first, *others = (finite_array(plane, path) for plane in planes)
            return Scan(path, first, False, orientation=orientation, others=(*others,))
        stored = read_volume(path, mask=False)
        array, grid = stored.array, stored.grid
        if stored.colour:
            if len(array) > 1:
                raise InputError(f"{path} is a colour volume. Save one grey channel.")
            spacing = tuple(grid.voxel_size[1::-1].tolist()) if grid.measured else None
            return Scan(path, finite_array(array[0], path), False, spacing, notes=stored.notes)
        channels = np.moveaxis(array, -1, 0) if array.ndim == 4 else [array]
        first, *others = (finite_array(grid.to_canonical(channel), path) for channel in channels)
        return Scan(path, first, True, grid.spacing, grid, others=(*others,), notes=stored.notes)


def read_volume(path: Path, *, mask: bool) -> StoredVolume:
    suffix = formats.split_suffix(path)[1]
    if path.is_dir() or formats.is_dicom_file(path):
        from dfq_mm.data.readers.dicom.pixels import read_dicom

        stored = read_dicom(path, mask=mask)
    elif suffix in (*formats.NIBABEL_SUFFIXES, *formats.VOXEL_SUFFIXES):
        stored = nifti.read_nifti(path, mask=mask)
    elif suffix in formats.ITK_READERS:
        from dfq_mm.data.readers.itk import read_itk

        stored = read_itk(path, mask=mask)
    else:
        known = ", ".join(formats.SCAN_SUFFIXES)
        raise InputError(f"{path} is not in a known format. Use {known} or DICOM.")
    if not is_usable(stored.grid.affine):
        raise InputError(f"{path} has no usable spacing or direction. Repair its header.")
    return stored


def finite_array(array: np.ndarray, path: Path) -> np.ndarray:
    """A contiguous array of finite real numbers."""
    if array.dtype.kind not in "iuf":
        raise InputError(f"{path} holds {array.dtype} values. Save it with real numbers.")
    if array.dtype.kind == "f" and not np.isfinite([array.min(), array.max()]).all():
        raise InputError(
            f"{path} holds {np.count_nonzero(~np.isfinite(array)):,} NaN or infinite values. "
            "Replace them, for example with the background's value."
        )
    return np.ascontiguousarray(array, dtype=array.dtype.newbyteorder("="))


def one_channel(scan: Scan) -> Scan:
    """A file that is one of several channels; grey may have been saved as RGB."""
    colour = scan.array.ndim > len(scan.shape)
    if scan.others or (colour and (scan.array != scan.array[..., :1]).any()):
        raise InputError(
            f"{scan.path} is one channel of a case, but has several of its own. Save each as a "
            "grey file, or all as one 4D volume."
        )
    return replace(scan, array=np.ascontiguousarray(scan.array[..., 0])) if colour else scan


def with_channel(scan: Scan, channel: Scan) -> Scan:
    """``scan`` with one more channel, brought on to its grid."""
    array = channel.array if channel.shape == scan.shape else None
    if channel.grid and scan.grid:
        stored = _resample(channel.grid.to_stored(channel.array), channel.grid, scan.grid)
        array = None if stored is None else np.ascontiguousarray(scan.grid.to_canonical(stored))
    if array is None:
        raise InputError(
            f"The channel {channel.path} ({describe(channel)}) does not overlap {scan.path} "
            f"({describe(scan)}). Check that they belong together; if so, register one to the "
            "other."
        )
    return replace(scan, others=(*scan.others, array), notes=scan.notes + channel.notes)


def _resample(stored: np.ndarray, grid: Grid, onto: Grid) -> np.ndarray | None:
    """``stored`` interpolated linearly at the voxels of ``onto``; None if they barely overlap.

    Where it does not reach, it has its lowest value.
    """
    from scipy.ndimage import affine_transform

    if (adopted := onto.adopt(stored, grid)) is not None:
        return adopted
    if not (grid.measured and onto.measured):
        return stored if grid.size == onto.size else None
    to_source = np.linalg.solve(grid.affine, onto.affine)
    # Each voxel reaches half a step beyond its centre.
    reached = np.ones(stored.T.shape, np.uint8)
    inside = affine_transform(reached, to_source, 0, onto.size, order=0, mode="grid-constant")
    whole = min(inside.size, stored.size / abs(np.linalg.det(to_source)))
    if np.count_nonzero(inside) < _LEAST_OVERLAP * whole:
        return None
    values = affine_transform(stored.T, to_source, 0, onto.size, np.float32, 1, "nearest")
    values[inside == 0] = stored.min()
    return values.T
