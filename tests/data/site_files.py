"""Tiny data sets on disk."""

import hashlib
from pathlib import Path

import numpy as np
from PIL import Image

from dfq_mm.data.cases import Case, CaseTable


def touch(root, *names):
    """Empty files, for layouts, which open none of them."""
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return root


def noise(seed, shape=(16, 16)):
    generator = np.random.default_rng(list(hashlib.sha256(str(seed).encode()).digest()))
    return generator.integers(0, 256, shape, dtype=np.uint8)


def square(outer=1, inner=None, background=0, shift=0):
    """A 16 px mask: an 8 px square, around a 4 px one if ``inner`` is given."""
    mask = np.full((16, 16), background, np.uint8)
    mask[4:12, 4:12] = outer
    if inner is not None:
        mask[6:10, 6:10] = inner
    return np.roll(mask, shift, axis=1)


def save(path, array, spacing=(1.0, 1.0, 1.0), **options):
    """A picture or, for a volume's suffix, an array [z, y, x] with spacing (x, y, z)."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix in (".gz", ".nii", ".nrrd"):
        import SimpleITK as sitk

        image = sitk.GetImageFromArray(array)
        image.SetSpacing(spacing)
        sitk.WriteImage(image, str(path))
    else:
        Image.fromarray(array).save(path, **options)
    return path


def picture_sites(root, mask=None, sites=("A", "B"), names=("1", "2")):
    """SITE/{images,masks}, where every site uses the same names."""
    for site in sites:
        for name in names:
            save(root / site / "images" / f"{name}.png", noise((site, name)))
            save(root / site / "masks" / f"{name}.png", square() if mask is None else mask)
    return root


def table_of(*rows):
    """A table of (site, name, patient, split, label) rows, cut short at will, with no files."""
    cases = []
    for row in rows:
        site, name, patient, split, label = (*row, None, None, None)[:5]
        cases.append(Case(site, name, Path(site, name), None, label, patient or "", split))
    return CaseTable(Path("data"), "csv", tuple(cases))
