"""NIfTI, Analyze and MGH, through nibabel.

ITK 5.4 is not used here: it reads a truncated file without complaint, turns NaN into zero, and
refuses the slightly sheared affines that converters write for a tilted gantry.
"""

import math
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import numpy as np
from isal import igzip

from dfq_mm.data.errors import InputError
from dfq_mm.data.readers.grids import Grid, StoredVolume, is_usable
from dfq_mm.data.readers.limits import check_channels
from dfq_mm.data.storage.formats import NIFTI_SUFFIXES, source_files, split_suffix

_RAS_TO_LPS = np.diag([-1.0, -1.0, 1.0, 1.0])
_MILLIMETRES_OF_UNIT = {1: 1000.0, 3: 0.001}
_DEFLATE_MAX_RATIO = 1032
_GEOMETRY_FIELDS = (
    *("qform_code", "quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z"),
    *("sform_code", "srow_x", "srow_y", "srow_z", "pixdim", "xyzt_units"),
)


_SIZES_DIFFER = (
    "have an sform whose voxel size is not that of their qform and pixdim. Like ITK, dfq-mm takes "
    "pixdim. If the sform is the right one, repair the header"
)
_MIRRORED = (
    "have an sform and a qform whose axes point different ways, so the sides are in doubt. "
    "dfq-mm takes the sform. If the qform is the right one, repair the header"
)
_STORED_LABELS = "have the intercept of a CT's header, which was not applied to their labels"


def _load(path: Path, stack: ExitStack) -> tuple[Any, int]:
    """The image, not yet read, and the most bytes that its file of voxels can hold."""
    import nibabel

    files, streams = source_files(path), []
    for name in files[:2]:
        if not name.is_file():
            raise InputError(f"{path} needs {name} beside it, which is missing. Copy it too.")
        file = stack.enter_context(name.open("rb"))
        # By content: browsers unpack downloads without renaming them. Bare voxels are any bytes.
        packed = split_suffix(name)[1] != ".img" and file.peek(2)[:2] == b"\x1f\x8b"
        streams.append(igzip.GzipFile(fileobj=file) if packed else file)
        capacity = name.stat().st_size * (_DEFLATE_MAX_RATIO if packed else 1)
    start = streams[0].read(348)
    streams[0].seek(0)
    parts: dict[str, Any] = {"header": streams[0], "image": streams[-1]}
    kind: Any = nibabel.MGHImage
    if split_suffix(path)[1] in NIFTI_SUFFIXES:
        kind = nibabel.Nifti2Image if start[4:7] == b"n+2" else nibabel.Nifti1Image
    elif len(files) > 1:
        kind = nibabel.Nifti1Pair if start[344:347] == b"ni1" else nibabel.Spm2AnalyzeImage
        kind = nibabel.Nifti2Pair if start[4:7] == b"ni2" else kind
        parts["mat"] = str(files[2] if files[2:] else path.with_suffix(".mat"))
    return kind.from_file_map(kind.make_file_map(parts), mmap=False), capacity


def read_nifti(path: Path, *, mask: bool) -> StoredVolume:
    """Read the voxels, with the header's scaling applied."""
    notes = []
    with ExitStack() as stack:
        image, capacity = _load(path, stack)
        size = tuple(int(length) for length in (*image.shape, 1, 1)[:3])
        channels = math.prod(map(int, image.shape[3:]))
        check_channels(path, size, channels)
        # nibabel fills a buffer of the promised size, maybe gigabytes, before it finds that out.
        if math.prod(size) * channels * image.get_data_dtype().itemsize > capacity:
            raise EOFError("the file ends before its voxels do")
        voxels = image.dataobj
        step = abs(float(voxels.slope)) if image.get_data_dtype().kind in "iu" else 0
        if mask and voxels.inter <= -1000 and step == 1 and voxels.get_unscaled().min() == 0:
            voxels, notes = voxels.get_unscaled(), [_STORED_LABELS]
        array = np.asanyarray(voxels).reshape((*size, channels), order="F")
        # gzip compares its checksum only on reaching the end.
        image.file_map["image"].fileobj.read(1 << 16)

    if colour := bool(array.dtype.names):
        array = np.concatenate([array[name] for name in "RGB"], axis=-1)
    array = array.transpose(2, 1, 0, 3)
    header = image.header if "sform_code" in image.header else None
    affine, *others = (
        _affines(header, size, notes) if header else _analyze_or_mgh_affines(image, path)
    )
    return StoredVolume(
        array if array.shape[3] > 1 else array[..., 0],
        Grid(size, affine, nifti_header=header, other_affines=tuple(others)),
        colour and size[2] == 1,
        tuple((path, note) for note in notes),
        step,
    )


def _default_affine(header: Any) -> np.ndarray:
    """For a file with no orientation we take ITK's, so that nnU-Net and 3D Slicer agree with us."""
    return np.diag([*np.abs((*header.get_zooms(), 1.0, 1.0)[:3]), 1.0])


def _analyze_or_mgh_affines(image: Any, path: Path) -> list[np.ndarray]:
    """MGH has an orientation, and Analyze only what SPM has saved beside it."""
    guessed = _RAS_TO_LPS @ image.affine
    return [_default_affine(image.header), guessed] if len(source_files(path)) == 2 else [guessed]


def _sizes_agree(sform: np.ndarray, pixdim: np.ndarray, size: tuple[int, ...]) -> bool:
    lengths = np.linalg.norm(sform[:3, :3], axis=0)
    # Under a tilted gantry, pixdim may give the distance between the slices' planes.
    heights = 1 / np.linalg.norm(np.linalg.inv(sform[:3, :3]), axis=1)
    close = np.isclose([lengths, heights], pixdim, rtol=0.01).any(axis=0)
    # Ones are what a writer leaves that sets the sform alone.
    return bool((close | (np.array(size) == 1)).all() or (pixdim == 1).all())


def _affines(header: Any, size: tuple[int, ...], notes: list[str]) -> list[np.ndarray]:
    """The header's usable transforms to LPS millimetres, the one to believe first."""
    import nibabel

    stated = [header.get_sform()] if header["sform_code"] else []
    has_sform = any(map(is_usable, stated))
    # nibabel raises for a quaternion that is no rotation, which matters little beside an sform.
    with suppress(ValueError):
        stated += [header.get_qform()] if header["qform_code"] else []
    affines = [_RAS_TO_LPS @ affine for affine in stated if is_usable(affine)]
    pixdim = np.diag(_default_affine(header))[:3]
    if (
        has_sform
        and is_usable(_default_affine(header))
        and not _sizes_agree(affines[0], pixdim, size)
    ):
        rescaled = affines[0] @ np.diag([*pixdim / np.linalg.norm(affines[0][:3, :3], axis=0), 1])
        affines = [*affines[1:], rescaled, affines[0]]
        notes.append(_SIZES_DIFFER)
    elif len({nibabel.aff2axcodes(affine) for affine in affines}) > 1 and 1 not in size:
        notes.append(_MIRRORED)
    affines = affines or [_default_affine(header)]
    unit = _MILLIMETRES_OF_UNIT.get(int(header["xyzt_units"]) % 8, 1.0)
    return [np.diag([unit, unit, unit, 1.0]) @ a for a in affines] + affines * (unit != 1)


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
