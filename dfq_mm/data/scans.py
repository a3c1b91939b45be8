"""Reading any image or mask into one form, and writing masks back on the image's own grid."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from dfq_mm.data.cases import Case
from dfq_mm.data.errors import InputError
from dfq_mm.data.readers import nifti, pictures
from dfq_mm.data.readers.images import Scan as Scan
from dfq_mm.data.readers.images import finite_array, grid_of, one_channel, read_file, with_channel
from dfq_mm.data.readers.limits import check_channels
from dfq_mm.data.readers.masks import read_annotation as read_annotation
from dfq_mm.data.readers.segments import overlap_error
from dfq_mm.data.storage import formats
from dfq_mm.data.storage.files import atomic_path

if TYPE_CHECKING:
    import SimpleITK as sitk


def read_scan(path: str | Path, channels: Sequence[str | Path] = ()) -> Scan:
    """Read a picture, a volume or a DICOM folder, and the files of its further ``channels``.

    A channel on another grid is resampled on to the first. Raises ``InputError`` if a file is
    missing, damaged or too large, holds NaN or infinity, or does not overlap the first.
    """
    scan = read_file(Path(path))
    if channels:
        scan = one_channel(scan)
        check_channels(scan.path, scan.shape, 1 + len(channels))
    for file in channels:
        scan = with_channel(scan, one_channel(read_file(Path(file))))
    return scan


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
    first, *others = (
        finite_array(a, name) for a in (np.moveaxis(array, -1, 0) if split else [array])
    )
    return Scan(name, first, is_volume, millimetres, others=tuple(others))


def read_mask(path: str | Path, like: Scan) -> np.ndarray:
    """Read a mask's stored values as integers, aligned with ``like.array``.

    Named segments give their numbers, the inner one's where they are nested. Raises
    ``InputError`` if the mask is not on the image's grid, or its segments overlap otherwise.
    """
    mask = read_annotation(path, like)
    for value, names in mask.segments.names.items():
        if len(names) > 1 and mask.segments.innermost(value) is None:
            raise overlap_error(Path(path), names)
    return mask.values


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
    grid = grid_of(like)
    if formats.split_suffix(path)[1] in formats.NIFTI_SUFFIXES:
        with atomic_path(path) as temporary:
            nifti.write_nifti(temporary, grid.to_stored(array), grid)
    else:
        from dfq_mm.data.readers.itk import write_itk

        write_itk(path, grid.to_stored(array), grid)


def write_dicom_seg(
    path: str | Path,
    classes: np.ndarray,
    like: Scan,
    names: Sequence[str],
    codes: Mapping[str, Mapping[str, Sequence[str]]] | None = None,
) -> None:
    """Write class indices of shape ``like.shape`` as a DICOM SEG that refers to the scan's series.

    ``names`` are those of all the classes, the background first. Class n becomes segment n.
    ``codes`` are those of ``LabelScheme.codes``. A class without one is coded by its name.
    """
    if classes.shape != like.shape or classes.min() < 0 or classes.max() >= len(names):
        raise ValueError(f"The mask must be {like.shape}, with indices of the classes {names}.")
    if not formats.is_dicom(like.path):
        raise InputError(
            f"{like.path} is not DICOM, and a SEG has to refer to a DICOM series. Give the series "
            "itself, or use the ordinary mask."
        )
    from dfq_mm.data.readers.dicom.writing import write_seg

    stored = grid_of(like).to_stored(classes) if like.is_volume else classes[None]
    with atomic_path(path) as temporary:
        write_seg(temporary, stored, like.path, names[1:], codes or {})


def to_sitk(array: np.ndarray, like: Scan) -> "sitk.Image":
    """A canonical array as a SimpleITK image on the volume's own grid, without any shear."""
    from dfq_mm.data.readers.itk import as_image

    grid = grid_of(like)
    return as_image(grid.to_stored(array), grid.straightened())
