"""Generated multi-site data sets, for the demo and for tests. They show no real anatomy."""

from pathlib import Path

import numpy as np
from PIL import Image

from dfq_mm.data.errors import InputError
from dfq_mm.data.storage.files import atomic_path, write_json
from dfq_mm.data.synthetic import images as synthetic_images

MARKER = ".synthetic.json"
SITES = 4
# Cases a site and pixels a side.
_DEFAULTS = {"fundus": (40, 128), "ct": (6, 64), "histology": (60, 64)}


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
    ``ct`` has SITE/images and SITE/masks, with a liver-like organ in Hounsfield units;
    ``histology`` has SITE/epithelium and SITE/stroma. An earlier synthetic set in ``root`` is
    replaced; a folder that holds anything else is refused.
    """
    if kind not in _DEFAULTS:
        raise InputError(f"There is no synthetic {kind!r}. Choose from {', '.join(_DEFAULTS)}.")
    count = _DEFAULTS[kind][0] if cases_per_site is None else cases_per_site
    size = _DEFAULTS[kind][1] if size is None else size
    if count < 2 or size < 16:
        raise InputError("Synthetic sites need at least 2 cases each, of at least 16 pixels.")
    root = Path(root)
    _clear(root)
    settings = dict(format_version=1, kind=kind, cases_per_site=count, size=size, seed=seed)
    write_json(root / MARKER, settings)
    write_case = {"fundus": _write_fundus, "ct": _write_ct, "histology": _write_histology}[kind]
    for site in range(SITES):
        for index in range(count):
            write_case(root, site, index, count, size, np.random.default_rng([seed, site, index]))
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


def _write_fundus(
    root: Path, site: int, index: int, count: int, size: int, rng: np.random.Generator
) -> None:
    image, classes = synthetic_images.fundus(site, size, rng)
    part = "test" if index >= count - max(1, count // 4) else "train"
    folder = root / f"Domain{site + 1}" / part / "ROIs"
    name = f"synthetic_{site + 1}_{index:03d}.png"
    _save_picture(folder / "image" / name, image)
    _save_picture(folder / "mask" / name, np.array([255, 128, 0], dtype=np.uint8)[classes])


def _write_ct(
    root: Path, site: int, index: int, count: int, size: int, rng: np.random.Generator
) -> None:
    import SimpleITK as sitk

    image, mask, spacing = synthetic_images.ct(site, size, rng)
    for folder, array in (("images", image), ("masks", mask)):
        volume = sitk.GetImageFromArray(array)
        volume.SetSpacing(spacing[::-1])
        path = root / f"Site{site + 1}" / folder / f"synthetic_{site + 1}_{index:03d}.nii.gz"
        with atomic_path(path) as temporary:
            sitk.WriteImage(volume, str(temporary))


def _write_histology(
    root: Path, site: int, index: int, count: int, size: int, rng: np.random.Generator
) -> None:
    label = ("epithelium", "stroma")[index % 2]
    image = synthetic_images.histology(site, size, rng, epithelium=label == "epithelium")
    _save_picture(root / f"Site{site + 1}" / label / f"synthetic_{site + 1}_{index:03d}.png", image)
