"""NRRD and MetaImage, through SimpleITK."""

import math
import re
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from dfq_mm.data.errors import InputError
from dfq_mm.data.readers.grids import Grid, Stored
from dfq_mm.data.readers.limits import check_channels
from dfq_mm.data.storage.files import atomic_path
from dfq_mm.data.storage.formats import source_files, split_suffix

_CHUNK = 1 << 16


def read_itk(path: Path) -> Stored:
    """Read the voxels. Channels may be the components of a voxel, or a fourth axis."""
    for file in source_files(path):
        if not file.is_file():
            raise InputError(f"{path} keeps its voxels in {file}, which is missing. Copy it too.")
    meta = split_suffix(path)[1] in (".mha", ".mhd")
    reader = sitk.ImageFileReader()
    reader.SetImageIO("MetaImageIO" if meta else "NrrdImageIO")
    with _plain_name(path) as name:
        reader.SetFileName(name)
        try:
            reader.ReadImageInformation()
            size, components = (*reader.GetSize(), 1)[:3], reader.GetNumberOfComponents()
            colour = components in (3, 4) and size[2] == 1
            check_channels(path, size, components * math.prod(reader.GetSize()[3:]))
            if meta:
                _check_packed_voxels(path)
            array = sitk.GetArrayFromImage(reader.Execute())
        except RuntimeError as error:
            # ITK's message starts with its own source files, and ends with the cause.
            raise OSError(str(error).strip().splitlines()[-1].replace(name, path.name)) from error

    rank = reader.GetDimension()
    spatial = min(rank, 3)
    steps = np.reshape(reader.GetDirection(), (rank, rank)) * reader.GetSpacing()
    affine = np.eye(4)
    affine[:spatial, :spatial] = steps[:spatial, :spatial]
    affine[:spatial, 3] = reader.GetOrigin()[:spatial]
    array = np.moveaxis(array.reshape(-1, *size[::-1], components), 0, 3).reshape(*size[::-1], -1)
    array = array[..., 0] if array.shape[3] == 1 else array[..., :3] if colour else array
    return Stored(array, Grid(size, affine, flat=rank == 2), colour)


def as_image(stored: np.ndarray, grid: Grid) -> sitk.Image:
    """A stored array ``[k, j, i]`` as a 3D image with the grid's geometry."""
    stored = stored.astype(np.uint8) if stored.dtype == bool else stored
    image = sitk.GetImageFromArray(np.ascontiguousarray(stored), isVector=False)
    image.SetSpacing(grid.voxel_size.tolist())
    image.SetOrigin(grid.affine[:3, 3].tolist())
    image.SetDirection((grid.affine[:3, :3] / grid.voxel_size).ravel().tolist())
    return image


def write_itk(path: Path, stored: np.ndarray, grid: Grid) -> None:
    """Write atomically; a detached header appears only after its voxels."""
    image = as_image(stored, grid)
    stem, suffix = split_suffix(path)
    with tempfile.TemporaryDirectory() as folder:
        header = Path(folder, f"voxels{suffix}")
        sitk.WriteImage(image[:, :, 0] if grid.flat else image, str(header), useCompression=True)
        for voxels in source_files(header)[1:]:
            name = _detached_stem(stem) + voxels.name.removeprefix("voxels")
            header.write_bytes(header.read_bytes().replace(voxels.name.encode(), name.encode()))
            with atomic_path(path.with_name(name)) as temporary:
                shutil.copyfile(voxels, temporary)
        with atomic_path(path) as temporary:
            shutil.copyfile(header, temporary)


def _detached_stem(stem: str) -> str:
    """A name for the voxels that ITK cannot take for a list of files, or trim."""
    plain = re.sub(r"[^A-Za-z0-9_.-]|^LIST", "_", stem)
    if plain == stem:
        return stem
    return f"{plain}-{zlib.crc32(stem.encode('utf-8', 'surrogateescape')):08x}"


@contextmanager
def _plain_name(path: Path) -> Iterator[str]:
    """ITK takes only UTF-8 names, and MetaIO only lower-case suffixes. Link to any other."""
    suffix = split_suffix(path)[1]
    if path.name.endswith(suffix) and not re.search("[\ud800-\udfff]", str(path)):
        yield str(path)
        return
    with tempfile.TemporaryDirectory() as folder:
        link = Path(folder, f"linked-header{suffix}")
        link.symlink_to(path.absolute())
        for file in source_files(path)[1:]:
            Path(folder, file.name).symlink_to(file.absolute())
        yield str(link)


def _check_packed_voxels(path: Path) -> None:
    """MetaIO (ITK 5.4) returns whatever is in memory when compressed voxels fail to unpack."""
    packed = False
    with path.open("rb") as file:
        for line in file:
            key, _, value = (part.strip().lower() for part in line.partition(b"="))
            packed = packed or (key == b"compresseddata" and value[:1] in (b"t", b"1"))
            if key == b"elementdatafile":
                break
        start = file.tell()
    if not packed:
        return
    for source, offset in [(file, 0) for file in source_files(path)[1:]] or [(path, start)]:
        unpacker = zlib.decompressobj(zlib.MAX_WBITS | 32)  # With a zlib or a gzip header.
        with source.open("rb") as file:
            file.seek(offset)
            while not unpacker.eof and (chunk := file.read(_CHUNK)):
                unpacker.decompress(chunk)
        if not unpacker.eof:
            raise EOFError("its compressed voxels end early")
