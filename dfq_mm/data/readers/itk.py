"""NRRD, MetaImage and GIPL, through SimpleITK."""

import gzip
import math
import os
import re
import shutil
import tempfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from dfq_mm.data.errors import InputError
from dfq_mm.data.names import printable
from dfq_mm.data.readers.grids import Grid, StoredVolume
from dfq_mm.data.readers.limits import check_channels, check_volume_size
from dfq_mm.data.storage.files import atomic_path
from dfq_mm.data.storage.formats import ITK_READERS, source_files, split_suffix

_CHUNK = 1 << 16
_HEADER_BYTES = 1 << 20
_GIPL_HEADER = 256
_MILLIMETRES = {
    **dict.fromkeys(("mm", "millimeter", "millimetre"), 1.0),
    **dict.fromkeys(("um", "μm", "micron", "micrometer", "micrometre"), 1e-3),
    **dict.fromkeys(("nm", "nanometer", "nanometre"), 1e-6),
    **dict.fromkeys(("cm", "centimeter", "centimetre"), 10.0),
    **dict.fromkeys(("m", "meter", "metre"), 1000.0),
    **dict.fromkeys(("in", "inch", "inche"), 25.4),
}
_NO_LENGTH = ("pixel", "px", "voxel")


def read_itk(path: Path, *, mask: bool) -> StoredVolume:
    """Read the voxels. Channels may be the components of a voxel, or a fourth axis."""
    for file in source_files(path):
        if not file.is_file():
            raise InputError(f"{path} keeps its voxels in {file}, which is missing. Copy it too.")
    kind = ITK_READERS[split_suffix(path)[1]]
    reader = sitk.ImageFileReader()
    reader.SetImageIO(kind)
    with _plain_name(path) as name:
        reader.SetFileName(name)
        try:
            reader.ReadImageInformation()
            size, components = (*reader.GetSize(), 1)[:3], reader.GetNumberOfComponents()
            segments = _segments(reader) if mask else ()
            colour = components in (3, 4) and size[2] == 1 and not segments
            channels = components * math.prod(reader.GetSize()[3:])
            if segments:
                check_volume_size(path, (*size, channels))
            else:
                check_channels(path, size, channels)
            _refuse_time_series(reader, path)
            if kind == "MetaImageIO":
                _check_packed_voxels(path)
            array = sitk.GetArrayFromImage(reader.Execute())
        except RuntimeError as error:
            if "domain axes" in str(error):
                raise InputError(
                    f"{path} has a fourth axis that is not marked as channels. Give that axis the "
                    "kind list in the header's kinds, or save each channel as a file."
                ) from error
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
    grid = Grid(size, affine, flat=rank == 2)
    if kind in ("NrrdImageIO", "MetaImageIO"):
        grid = _in_millimetres(grid, path)
    else:
        _check_gipl_length(path, array)
    return StoredVolume(array, grid, colour, segments=segments)


def _refuse_time_series(reader: sitk.ImageFileReader, path: Path) -> None:
    """ITK takes a NRRD's axis of time for one of space."""
    for axis, length in enumerate(reader.GetSize()[:3]):
        key = f"NRRD_kinds[{axis}]"
        if length > 1 and reader.HasMetaDataKey(key) and reader.GetMetaData(key) == "time":
            raise InputError(
                f"{path} is a time series, whose {length} frames are not the slices of a volume. "
                "Save each frame to use as a picture of its own."
            )


def _segments(reader: sitk.ImageFileReader) -> tuple[tuple[str, int, int], ...]:
    """Before version 4.11, 3D Slicer gave each segment a layer of its own, and the value 1."""
    fields = {key: reader.GetMetaData(key) for key in reader.GetMetaDataKeys()}
    matches = (re.fullmatch(r"Segment([0-9]+)_Name", key) for key in fields)
    return tuple(
        (
            printable(fields[f"Segment{n}_Name"]).strip() or f"Segment_{n + 1}",
            int(fields.get(f"Segment{n}_Layer", n)),
            int(fields.get(f"Segment{n}_LabelValue", 1)),
        )
        for n in sorted(int(match[1]) for match in matches if match)
    )


def _in_millimetres(grid: Grid, path: Path) -> Grid:
    """ITK passes over a header's units, and takes a missing spacing for 1."""
    with path.open("rb") as file:
        header = re.split(rb"\n\r?\n|\nElementDataFile", file.read(_HEADER_BYTES))[0]
    text = header.decode("utf-8", "replace")
    if not re.search(
        r"^\s*(space ?directions|spacings|Element(Spacing|Size))\b", text, re.M | re.I
    ):
        return replace(grid, measured=False)
    line = re.search(r"^(?:space ?units:(?!=)|DistanceUnits\s*=)(.*)", text, re.M | re.I)
    line = line or re.search(r"^units:(?!=)(.*)", text, re.M)
    units = re.findall(r'"([^"]*)"', line[1]) or line[1].split() if line else []
    singular = {unit: re.sub("(?<=..)s$", "", unit.casefold().strip()) for unit in units}
    if {*singular.values()} & {*_NO_LENGTH}:
        return replace(grid, measured=False)
    # An axis of channels or time has no length.
    lengths = [unit for unit in units if singular[unit] in _MILLIMETRES]
    unknown = [unit for unit in units if unit not in lengths and singular[unit].strip("?")]
    if unknown and len(lengths) < 3 - grid.flat:
        raise InputError(
            f"{path} gives its spacing in {unknown[0]!r}, which is not a known unit. Save it in "
            "mm, cm, m, um or nm."
        )
    axis_units = tuple(lengths * 3)[:3]
    factors = [_MILLIMETRES[singular[unit]] for unit in axis_units]
    if all(factor == 1 for factor in factors):
        return grid
    affine = np.diag([*factors, 1.0]) @ grid.affine
    return replace(grid, affine=affine, other_affines=(grid.affine,), units=axis_units)


def as_image(stored: np.ndarray, grid: Grid) -> sitk.Image:
    """A stored array ``[k, j, i]`` or ``[k, j, i, layers]`` as a 3D image on the grid."""
    stored = stored.astype(np.uint8) if stored.dtype == bool else stored
    image = sitk.GetImageFromArray(np.ascontiguousarray(stored), isVector=stored.ndim == 4)
    image.SetSpacing(grid.voxel_size.tolist())
    image.SetOrigin(grid.affine[:3, 3].tolist())
    image.SetDirection((grid.affine[:3, :3] / grid.voxel_size).ravel().tolist())
    return image


def write_itk(
    path: Path, stored: np.ndarray, grid: Grid, fields: Mapping[str, str] | None = None
) -> None:
    """Write atomically, with further header ``fields``. A detached header follows its voxels."""
    stem, suffix = split_suffix(path)
    # Viewers pass over the units too, so a mask lies on its image only if it has the same ones.
    is_nrrd = ITK_READERS[suffix] == "NrrdImageIO"
    units = grid.units if is_nrrd or {*grid.units} in ({"um"}, {"cm"}) else ()
    image = as_image(stored, replace(grid, affine=grid.other_affines[0]) if units else grid)
    for key, text in (fields or {}).items():
        image.SetMetaData(key, text)
    with tempfile.TemporaryDirectory() as folder:
        header = Path(folder, f"voxels{suffix}")
        sitk.WriteImage(image[:, :, 0] if grid.flat else image, str(header), useCompression=True)
        if stored.ndim == 4:  # ITK calls the layers a vector, and 3D Slicer's tools want a list.
            header.write_bytes(header.read_bytes().replace(b"kinds: vector", b"kinds: list", 1))
        if units:
            quoted = " ".join(f'"{unit}"' for unit in units[: 3 - grid.flat])
            line = f"space units: {quoted}" if is_nrrd else f"DistanceUnits = {units[0]}"
            before = b"\nspace origin:" if is_nrrd else b"\nDimSize"
            header.write_bytes(
                header.read_bytes().replace(before, f"\n{line}".encode() + before, 1)
            )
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


def _link_or_copy(file: Path, link: Path) -> None:
    try:
        link.symlink_to(file.absolute())
    except OSError:  # Windows keeps links from ordinary users.
        shutil.copyfile(file, link)


@contextmanager
def _plain_name(path: Path) -> Iterator[str]:
    """ITK takes only UTF-8 names, and MetaIO only lower-case suffixes. Link to any other."""
    suffix = split_suffix(path)[1]
    if path.name.endswith(suffix) and not re.search("[\ud800-\udfff]", str(path)):
        yield str(path)
        return
    with tempfile.TemporaryDirectory() as folder:
        link = Path(folder, f"linked-header{suffix}")
        _link_or_copy(path, link)
        for file in source_files(path)[1:]:
            _link_or_copy(file, Path(folder, file.name))
        yield str(link)


def _check_gipl_length(path: Path, array: np.ndarray) -> None:
    """ITK 5.4 reads a truncated GIPL file without complaint."""
    with (gzip.open if split_suffix(path)[1] == ".gipl.gz" else open)(path, "rb") as file:
        if file.seek(0, os.SEEK_END) < _GIPL_HEADER + array.nbytes:
            raise EOFError("the file ends before its voxels do")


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
