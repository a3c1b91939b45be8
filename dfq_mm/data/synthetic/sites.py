"""Writing synthetic cases as a data set in one of the known layouts."""

import itertools
from pathlib import Path

import numpy as np
from PIL import Image

from dfq_mm.data.errors import InputError, check_choice
from dfq_mm.data.labels import FUNDUS
from dfq_mm.data.storage.files import atomic_path
from dfq_mm.data.storage.records import write_record
from dfq_mm.data.synthetic import images

MARKER = ".synthetic.json"
SITES = 4
# Cases a site and pixels a side.
_DEFAULTS = {
    "fundus": (40, 128),
    "shifted-fundus": (120, 128),
    "ct": (6, 64),
    "histology": (60, 64),
}


def make_sites(
    kind: str,
    root: str | Path,
    *,
    cases_per_site: int | None = None,
    size: int | None = None,
    seed: int = 0,
) -> Path:
    """Write four sites that differ in how they image the same kind of thing, and return ``root``.

    ``fundus`` has the benchmark's layout (Domain1 to Domain4, a quarter of each for testing);
    ``shifted-fundus`` is the same from cameras that also differ in pixel spacing and field of view,
    of which Domain4's is least like the others;
    ``ct`` has SITE/images and SITE/masks, with a liver-like organ in Hounsfield units;
    ``histology`` has SITE/epithelium and SITE/stroma. An earlier synthetic set in ``root`` is
    replaced; a folder that holds anything else is refused.
    """
    check_choice("The synthetic kind", kind, _DEFAULTS)
    count = _DEFAULTS[kind][0] if cases_per_site is None else cases_per_site
    size = _DEFAULTS[kind][1] if size is None else size
    if count < 2 or size < 16:
        raise InputError("Synthetic sites need at least 2 cases each, of at least 16 pixels.")
    root = Path(root)
    _clear(root)
    write_record(root / MARKER, dict(kind=kind, cases_per_site=count, size=size, seed=seed))
    for site, index in itertools.product(range(SITES), range(count)):
        rng = np.random.default_rng([seed, site, index])
        folder, name = root / f"Site{site + 1}", f"synthetic_{site + 1}_{index:03d}"
        if kind.endswith("fundus"):
            image, classes = images.fundus(site, size, rng, shifted=kind != "fundus")
            part = "test" if index >= count - max(1, count // 4) else "train"
            folder = root / f"Domain{site + 1}" / part / "ROIs"
            _save_picture(folder / "image" / f"{name}.png", image)
            _save_picture(folder / "mask" / f"{name}.png", FUNDUS.encode(classes, picture=True))
        elif kind == "ct":
            image, mask, spacing = images.ct(site, size, rng)
            save_volume(folder / "images" / f"{name}.nii.gz", image, spacing)
            save_volume(folder / "masks" / f"{name}.nii.gz", mask, spacing)
        else:
            image = images.histology(site, size, rng, epithelium=index % 2 == 0)
            _save_picture(folder / ("epithelium", "stroma")[index % 2] / f"{name}.png", image)
    return root


def is_synthetic(root: str | Path) -> bool:
    """Whether ``make_sites`` wrote this folder, or the folder that holds this case table."""
    root = Path(root)
    return ((root.parent if root.is_file() else root) / MARKER).is_file()


def _clear(root: Path) -> None:
    if not root.exists() or not any(root.iterdir()):
        return
    if not is_synthetic(root):
        raise InputError(f"{root} already holds other files. Choose an empty or new folder.")
    for prefix in ("Domain", "Site"):
        for path in root.glob(f"{prefix}[1-{SITES}]/**/synthetic_*"):
            path.unlink()
        for folder in sorted(root.glob(f"{prefix}[1-{SITES}]/**/"), reverse=True):
            if not any(folder.iterdir()):
                folder.rmdir()


def _save_picture(path: Path, pixels: np.ndarray) -> None:
    with atomic_path(path) as temporary:
        Image.fromarray(pixels).save(temporary, compress_level=1)


def save_volume(path: Path, array: np.ndarray, spacing: tuple[float, ...]) -> None:
    import SimpleITK as sitk

    volume = sitk.GetImageFromArray(array)
    volume.SetSpacing(spacing[::-1])
    with atomic_path(path) as temporary:
        sitk.WriteImage(volume, str(temporary))
