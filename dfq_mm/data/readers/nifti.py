"""NIfTI, through nibabel.

ITK 5.4 is not used here: it reads a truncated file without complaint, turns NaN into zero, and
refuses the slightly sheared affines that converters write for a tilted gantry.
"""

import gzip
import math
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from dfq_mm.data.readers.grids import Grid, Stored, is_usable
from dfq_mm.data.readers.limits import check_channels

_RAS_TO_LPS = np.diag([-1.0, -1.0, 1.0, 1.0])
_MILLIMETRES_OF_UNIT = {1: 1000.0, 3: 0.001}
_DEFLATE_MAX_RATIO = 1032
_GEOMETRY_FIELDS = (
    *("qform_code", "quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z"),
    *("sform_code", "srow_x", "srow_y", "srow_z", "pixdim", "xyzt_units"),
)


def read_nifti(path: Path) -> Stored:
    """Read the voxels, with the header's scaling applied."""
    import nibabel

    with path.open("rb") as file:
        # By content: browsers unpack downloads without renaming them.
        packed = file.peek(2)[:2] == b"\x1f\x8b"
        stream = gzip.GzipFile(fileobj=file) if packed else file
        second_version = stream.read(8)[4:7] == b"n+2"
        stream.seek(0)
        kind = nibabel.Nifti2Image if second_version else nibabel.Nifti1Image
        image = kind.from_file_map(kind.make_file_map({"image": stream}), mmap=False)
        size = (*image.shape, 1, 1)[:3]
        channels = math.prod(image.shape[3:])
        check_channels(path, size, channels)
        # nibabel fills a buffer of the promised size, maybe gigabytes, before it finds that out.
        room = path.stat().st_size * (_DEFLATE_MAX_RATIO if packed else 1)
        if math.prod(image.shape) * image.get_data_dtype().itemsize > room:
            raise EOFError("the file ends before its voxels do")
        array = np.asanyarray(image.dataobj).reshape((*size, channels), order="F")
        # gzip compares its checksum only on reaching the end.
        stream.read(1 << 16)

    if colour := bool(array.dtype.names):
        array = np.concatenate([array[name] for name in "RGB"], axis=-1)
    array = array.transpose(2, 1, 0, 3)
    affine, *others = _affines(image.header)
    second = others[0] if others else None
    grid = Grid(size, affine, nifti_header=image.header, second_affine=second)
    return Stored(array if array.shape[3] > 1 else array[..., 0], grid, colour and size[2] == 1)


def _affines(header: Any) -> list[np.ndarray]:
    """The header's usable transforms to LPS millimetres, the sform first."""
    stated = [header.get_sform()] if header["sform_code"] else []
    # nibabel raises for a quaternion that is no rotation, which matters little beside an sform.
    with suppress(ValueError):
        stated += [header.get_qform()] if header["qform_code"] else []
    affines = [_RAS_TO_LPS @ affine for affine in stated if is_usable(affine)]
    # For a file with no orientation we take ITK's, so that nnU-Net and 3D Slicer agree with us.
    affines = affines or [np.diag([*(*header.get_zooms(), 1.0, 1.0)[:3], 1.0])]
    unit = _MILLIMETRES_OF_UNIT.get(int(header["xyzt_units"]) % 8, 1.0)
    return [np.diag([unit, unit, unit, 1.0]) @ affine for affine in affines]


def write_nifti(path: Path, stored: np.ndarray, grid: Grid) -> None:
    """Write ``[k, j, i]``, or ``[channel, k, j, i]`` as a 4D file."""
    import nibabel

    source = grid.nifti_header
    if source is None:
        affine = _RAS_TO_LPS @ grid.affine
        image = nibabel.Nifti1Image(stored.T, affine, dtype=stored.dtype)
        image.set_qform(affine, "scanner")
        image.set_sform(affine, "scanner")
        image.header.set_xyzt_units("mm")
    else:
        # Only the geometry is copied: scaling and display range would be wrong for a mask, and
        # the free text may name a patient.
        second_version = isinstance(source, nibabel.Nifti2Header)
        kind = nibabel.Nifti2Image if second_version else nibabel.Nifti1Image
        shape = source.get_data_shape()
        shape = shape if math.prod(shape) == stored.size else shape[:3]
        array = stored.T.reshape(shape) if stored.ndim == 3 else stored.T
        image = kind(array, None, dtype=stored.dtype)
        for field in _GEOMETRY_FIELDS:
            image.header[field] = source[field]
        if stored.ndim == 4:
            image.header["pixdim"][4] = 1
    image.to_filename(path)
