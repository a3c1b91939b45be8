"""Which files are images, told from their names wherever possible."""

import re
from pathlib import Path

PICTURE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff")
NIFTI_SUFFIXES = (".nii.gz", ".nii")
ITK_SUFFIXES = (".nrrd", ".nhdr", ".mha", ".mhd")
VOLUME_SUFFIXES = NIFTI_SUFFIXES + ITK_SUFFIXES
DICOM_SUFFIXES = (".dcm", ".dicom", ".ima")

_CLUTTER = {"thumbs.db", "ehthumbs.db", "desktop.ini", "__macosx", "@eadir", "icon\r", "dicomdir"}
_HEADER_BYTES = 1 << 20


def split_suffix(path: str | Path) -> tuple[str, str]:
    """Return the stem and the lower-case suffix, taking ``.nii.gz`` as one suffix."""
    path = Path(path)
    if path.name.lower().endswith(".nii.gz"):
        return path.name[: -len(".nii.gz")], ".nii.gz"
    return path.stem, path.suffix.lower()


def is_clutter(path: str | Path) -> bool:
    """Whether a file or folder is hidden, or was left by a file manager or an archiver."""
    name = Path(path).name.lower()
    return name.startswith((".", "~$")) or name in _CLUTTER


def natural_key(path: Path) -> tuple[list[int | str], str]:
    """A sort key under which ``image_2`` comes before ``image_10``."""
    parts = re.split(r"(\d+)", path.name.lower())
    return [int(part) if odd % 2 else part for odd, part in enumerate(parts)], path.name


def folder_files(folder: Path) -> list[Path]:
    """The files directly in a folder, in natural order and without clutter."""
    files = (path for path in folder.iterdir() if not is_clutter(path) and not path.is_dir())
    return sorted(files, key=natural_key)


def is_dicom_file(path: str | Path) -> bool:
    """Whether a file is DICOM. Scanners often give these no suffix, so it may be opened."""
    suffix = split_suffix(path)[1]
    if suffix in DICOM_SUFFIXES:
        return True
    if suffix in (*PICTURE_SUFFIXES, *VOLUME_SUFFIXES, ".raw", ".zraw"):
        return False
    try:
        with open(path, "rb") as file:
            start = file.read(132)
    except OSError:
        return False
    # Older files have no preamble, and begin with a low-numbered element of group 0008.
    bare = start[:2] == b"\x08\x00" and start[2:4] in (b"\0\0", b"\5\0", b"\x08\0", b"\x16\0")
    return start[128:] == b"DICM" or bare


def is_dicom_folder(path: str | Path) -> bool:
    """Whether ``path`` is a folder with DICOM files directly in it."""
    path = Path(path)
    return path.is_dir() and any(
        not is_clutter(file) and file.is_file() and is_dicom_file(file) for file in path.iterdir()
    )


def slice_files(folder: Path) -> list[Path]:
    """A folder's DICOM files or, when it has none, its pictures; in natural order."""
    files = folder_files(folder)
    return [file for file in files if is_dicom_file(file)] or [
        file for file in files if split_suffix(file)[1] in PICTURE_SUFFIXES
    ]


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
