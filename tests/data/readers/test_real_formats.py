"""Files as they are distributed. Anatomy tells whether image and mask are aligned."""

import numpy as np
import pytest
import SimpleITK as sitk

from dfq_mm.data.labels import FUNDUS
from dfq_mm.data.scans import read_mask, read_scan, write_mask
from tests.data.scan_files import assert_same_grid


def test_the_fundus_benchmarks_rgb_masks(real_data):
    images = sorted(real_data.glob("formats/dofe_800/*/test/ROIs/image/*.png"))
    assert len(images) == 3
    for image in images:
        scan, mask = read_scan(image), image.parents[1] / "mask" / image.name
        classes = FUNDUS.decode(read_mask(mask, scan), mask)
        background, rim, cup = (scan.array[classes == index].mean() for index in range(3))
        assert scan.array.shape == (800, 800, 3)
        assert background < rim < cup


def test_a_chaos_series_and_its_png_masks(real_data):
    case = real_data / "formats/chaos_dicom_png/3"
    scan = read_scan(case / "DICOM_anon")
    liver = read_mask(case / "Ground", scan) > 0
    assert scan.spacing == pytest.approx((2.0, 2.90625, 2.90625))
    # Enhanced liver is an even 100 to 200 HU, on the patient's right.
    assert 100 < scan.array[liver].mean() < 200
    assert scan.array[liver].std() < 50 < scan.array[liver[::-1]].std()
    assert np.nonzero(liver)[2].mean() < scan.shape[2] / 2


def test_an_oblique_prostate_volume_goes_back_on_its_grid(real_data, tmp_path):
    case = real_data / "formats/prostatex_nifti_oblique"
    scan = read_scan(case / "image.nii.gz")
    write_mask(tmp_path / "mask.nii.gz", read_mask(case / "label.nii.gz", scan), scan)
    written, label = sitk.ReadImage(tmp_path / "mask.nii.gz"), sitk.ReadImage(case / "label.nii.gz")
    assert_same_grid(written, sitk.ReadImage(case / "image.nii.gz"))
    np.testing.assert_array_equal(sitk.GetArrayFromImage(written), sitk.GetArrayFromImage(label))
