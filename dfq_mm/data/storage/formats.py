"""Which files are images, told from their names wherever possible."""

import os
import re
from collections.abc import Collection, Sequence
from pathlib import Path

from dfq_mm.data.names import natural_key

COMMON_PICTURE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff")
PICTURE_SUFFIXES = (
    *COMMON_PICTURE_SUFFIXES,
    *(".gif", ".webp", ".jp2", ".jfif", ".jpe", ".ppm", ".pgm", ".pbm", ".pnm"),
)
NIFTI_SUFFIXES = (".nii.gz", ".nii")
#: The two halves of a NIfTI or Analyze pair.
HEADER_SUFFIXES, VOXEL_SUFFIXES = (".hdr", ".hdr.gz"), (".img", ".img.gz")
NIBABEL_SUFFIXES = (*NIFTI_SUFFIXES, *HEADER_SUFFIXES, ".mgz", ".mgh")
# Not VTK: ITK 5.4's reader resets the process's locale, and with it the default text encoding.
ITK_READERS = {
    **dict.fromkeys((".nrrd", ".nhdr"), "NrrdImageIO"),
    **dict.fromkeys((".mha", ".mhd"), "MetaImageIO"),
    **dict.fromkeys((".gipl", ".gipl.gz"), "GiplImageIO"),
}
#: The volumes that can be written too.
VOLUME_SUFFIXES = (*NIFTI_SUFFIXES, ".nrrd", ".nhdr", ".mha", ".mhd")
DICOM_SUFFIXES = (".dcm", ".dicom", ".ima")
SCAN_SUFFIXES = (*PICTURE_SUFFIXES, *NIBABEL_SUFFIXES, *ITK_READERS)
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
TABLE_SUFFIXES = (".csv", ".tsv", *WORKBOOK_SUFFIXES)

_PACKED = re.compile(r"(.*)(\.(?:nii|hdr|img|gipl)\.gz)", re.IGNORECASE | re.DOTALL)
_PAPERWORK = re.compile(
    r"(readme|licen[cs]e|citation|version)\b.*|(dataset|splits_final|predictions)\.json"
    r"|.*\.(txt|md|rst|pdf|docx?|html?|log|py|sh|ipynb|ya?ml|md5|sha256)",
    re.IGNORECASE,
)
_CLUTTER = re.compile(
    r"(?is)(\.|~\$).*|(eh)?thumbs\.db|desktop\.ini|__macosx|@eadir|icon\r|dicomdir"
)
_HEADER_BYTES = 1 << 20


def split_suffix(path: str | Path) -> tuple[str, str]:
    """Return the stem and the lower-case suffix, taking ``.nii.gz`` as one suffix."""
    # Discovery asks this many times a file, and copying a Path parses it again.
    path = path if isinstance(path, Path) else Path(path)
    if packed := _PACKED.fullmatch(path.name):
        return packed[1], packed[2].lower()
    return path.stem, path.suffix.lower()


def scan_stem(path: Path) -> str:
    """A scan's name without its suffix. A folder or a bare DICOM file keeps its dots."""
    stem, suffix = split_suffix(path)
    if suffix in SCAN_SUFFIXES + DICOM_SUFFIXES and not path.is_dir():
        return stem
    return path.resolve().name if path.name in ("", "..") else path.name


def is_picture(path: Path) -> bool:
    """Whether ``path`` names a picture, and not a volume or a folder."""
    return split_suffix(path)[1] in PICTURE_SUFFIXES and not path.is_dir()


def is_volume_file(path: Path) -> bool:
    """Whether ``path`` has the suffix of a volume other than DICOM."""
    suffix = split_suffix(path)[1]
    return suffix in NIBABEL_SUFFIXES or suffix in ITK_READERS


def is_jpeg(path: Path | None) -> bool:
    """Whether a file, or a folder's slices, were saved as JPEG, which changes a mask's values."""
    files = children(path)[1] if path and os.path.isdir(path) else [path]
    jpegs = [f for f in files if str(f).lower().endswith((".jpg", ".jpeg", ".jfif", ".jpe"))]
    return len(jpegs) > len(files) / 2


def unused_files(files: Sequence[Path], used: Collection[Path]) -> list[Path]:
    """The ``files`` that are not used, nor hold a used file's voxels, nor are mere paperwork."""
    needed = set(used)
    spare = [f for f in files if f not in needed and not _PAPERWORK.fullmatch(f.name)]
    if spare:
        detached = (f for f in used if split_suffix(f)[1] in (".mhd", ".nhdr", *HEADER_SUFFIXES))
        needed.update(part for header in detached for part in source_files(header))
        # Converters leave a scan's details in a JSON file of the same name.
        needed.update(
            file.with_name(f"{split_suffix(file)[0]}.json") for file in used if is_volume_file(file)
        )
    return [file for file in spare if file not in needed]


def passed_over(files: Sequence[Path], used: Collection[Path]) -> tuple[tuple[Path, str], ...]:
    """A reader's note for each of the unused ``files``."""
    return tuple((file, "were passed over") for file in unused_files(files, used))


def children(folder: Path) -> tuple[list[Path], list[Path]]:
    """A folder's folders and files in name order, without hidden ones and file managers' own."""
    with os.scandir(folder) as entries:
        listed = sorted((e.name, e.is_dir()) for e in entries if not _CLUTTER.fullmatch(e.name))
    folders = [folder / name for name, is_dir in listed if is_dir]
    return folders, [folder / name for name, is_dir in listed if not is_dir]


def is_dicom_file(path: str | Path) -> bool:
    """Whether a file is DICOM. Scanners often give these no suffix, so it may be opened."""
    suffix = split_suffix(path)[1]
    if suffix in DICOM_SUFFIXES:
        return True
    if suffix in (*SCAN_SUFFIXES, ".img.gz", ".raw", ".zraw"):
        return False
    try:
        with open(path, "rb") as file:
            start = file.read(132)
    except OSError:
        return False
    # Older files have no preamble, and begin with a low-numbered element of group 0008.
    bare = start[:2] == b"\x08\x00" and start[2:4] in (b"\0\0", b"\5\0", b"\x08\0", b"\x16\0")
    return start[128:] == b"DICM" or bare


def is_dicom_folder(path: Path) -> bool:
    """Whether ``path`` is a folder with DICOM files directly in it."""
    return path.is_dir() and any(is_dicom_file(f) for f in children(path)[1] if f.is_file())


def is_dicom(path: Path) -> bool:
    return is_dicom_folder(path) or is_dicom_file(path)


def slice_files(folder: Path) -> list[Path]:
    """A folder's DICOM files or, when it has none, its pictures; in natural order."""
    files = sorted(children(folder)[1], key=natural_key)
    return [*filter(is_dicom_file, files)] or [*filter(is_picture, files)]


def _beside(path: Path, suffixes: Sequence[str]) -> Path | None:
    stem = split_suffix(path)[0]
    names = (stem + ending for suffix in suffixes for ending in (suffix, suffix.upper()))
    return next(filter(Path.is_file, map(path.with_name, names)), None)


def source_files(path: str | Path) -> list[Path]:
    """Every file behind an image or a mask: a folder's files, or a header and its voxels."""
    path = path if isinstance(path, Path) else Path(path)
    if path.is_dir():
        volumes = sorted(filter(is_volume_file, children(path)[1]), key=natural_key)
        return slice_files(path) or [part for file in volumes for part in source_files(file)]
    stem, suffix = split_suffix(path)
    if suffix in HEADER_SUFFIXES + VOXEL_SUFFIXES and not is_dicom_file(path):
        pair = [
            path if suffix in half else _beside(path, half) or path.with_name(stem + half[0])
            for half in (HEADER_SUFFIXES, VOXEL_SUFFIXES)
        ]
        # SPM keeps an Analyze file's orientation in a third file.
        return [*pair, *filter(None, [_beside(path, [".mat"])])]
    if suffix not in (".mhd", ".nhdr") or not path.is_file():
        return [path]
    with path.open("rb") as file:
        header = file.read(_HEADER_BYTES).decode("utf-8", "surrogateescape")
    named = re.search(r"^\s*(?:ElementDataFile\s*=|data ?file:)[ \t]*(.+)", header, re.M | re.I)
    if named is None or named[1].strip().upper() == "LOCAL":
        return [path]
    name = named[1].strip()
    if re.fullmatch(r"LIST(\s+\dD?)?", name):
        names = [line.strip() for line in header[named.end() :].splitlines() if line.strip()]
        return [path, *(path.parent / line for line in names)]
    if numbered := re.fullmatch(r"(.*)%\d*d(\S*)(?:\s+-?\d+)+", name):
        return [path, *sorted(path.parent.glob(f"{numbered[1]}[0-9]*{numbered[2]}"))]
    return [path, path.parent / name]
