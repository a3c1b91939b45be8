"""Which files are images, told from their names wherever possible."""

import os
import re
from pathlib import Path

from dfq_mm.data.names import natural_key

PICTURE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff")
NIFTI_SUFFIXES = (".nii.gz", ".nii")
ITK_SUFFIXES = (".nrrd", ".nhdr", ".mha", ".mhd")
VOLUME_SUFFIXES = NIFTI_SUFFIXES + ITK_SUFFIXES
DICOM_SUFFIXES = (".dcm", ".dicom", ".ima")
SCAN_SUFFIXES = PICTURE_SUFFIXES + VOLUME_SUFFIXES

_CLUTTER = {"thumbs.db", "ehthumbs.db", "desktop.ini", "__macosx", "@eadir", "icon\r", "dicomdir"}
_HEADER_BYTES = 1 << 20


def split_suffix(path: str | Path) -> tuple[str, str]:
    """Return the stem and the lower-case suffix, taking ``.nii.gz`` as one suffix."""
    path = Path(path)
    if path.name.lower().endswith(".nii.gz"):
        return path.name[: -len(".nii.gz")], ".nii.gz"
    return path.stem, path.suffix.lower()


def is_picture(path: Path) -> bool:
    """Whether ``path`` names a picture, and not a volume or a folder."""
    return split_suffix(path)[1] in PICTURE_SUFFIXES and not path.is_dir()


def is_clutter(name: str) -> bool:
    """Whether a file or folder is hidden, or was left by a file manager or an archiver."""
    return name.startswith((".", "~$")) or name.lower() in _CLUTTER


def children(folder: Path) -> tuple[list[Path], list[Path]]:
    """The folders and the files directly in a folder, in name order and without clutter."""
    with os.scandir(folder) as found:
        kept = sorted((child.name, child.is_dir()) for child in found if not is_clutter(child.name))
    folders = [folder / name for name, is_dir in kept if is_dir]
    return folders, [folder / name for name, is_dir in kept if not is_dir]


def is_dicom_file(path: str | Path) -> bool:
    """Whether a file is DICOM. Scanners often give these no suffix, so it may be opened."""
    suffix = split_suffix(path)[1]
    if suffix in DICOM_SUFFIXES:
        return True
    if suffix in (*SCAN_SUFFIXES, ".raw", ".zraw"):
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


def slice_files(folder: Path) -> list[Path]:
    """A folder's DICOM files or, when it has none, its pictures; in natural order."""
    files = sorted(children(folder)[1], key=natural_key)
    return [*filter(is_dicom_file, files)] or [*filter(is_picture, files)]


def source_files(path: str | Path) -> list[Path]:
    """Every file behind an image or a mask: a folder's slices, or a header and its voxels."""
    path = Path(path)
    if path.is_dir():
        return slice_files(path)
    if split_suffix(path)[1] not in (".mhd", ".nhdr") or not path.is_file():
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
