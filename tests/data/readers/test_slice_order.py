"""Masks with no positions, beside DICOM files with names of every kind."""

import numpy as np
import pytest

from dfq_mm.data.errors import InputError
from dfq_mm.data.scans import read_mask, read_scan
from tests.data.scan_files import dicom_slice, noise, save_dicom, save_picture

MASK = noise((6, 5, 7), np.uint8, 2)
UIDS = [f"1.2.826.0.1.3680043.{number}" for number in (907, 12, 5531, 488, 70, 3)]
HASHES = [f"{hash(number**9 * 7919):016x}"[::-1] for number in (4, 9, 2, 7, 3, 8)]


def series(folder, names, instances=range(1, 7), **fields):
    for z, (name, instance) in enumerate(zip(names, instances, strict=True)):
        place = dict(ImagePositionPatient=[0, 0, 2 * z], InstanceNumber=instance)
        save_dicom(folder / name, dicom_slice(MASK[z], **place | fields, SOPInstanceUID=UIDS[z]))
    return folder


def masks(folder, stems):
    for plane, stem in zip(MASK, stems, strict=True):
        save_picture(folder / f"{stem}.png", plane)
    return folder


@pytest.mark.parametrize("names", [UIDS, HASHES, ["IM4", "IM1", "IM6", "IM2", "IM3", "IM5"]])
def test_numbered_masks_are_refused_beside_names_in_no_order(tmp_path, names):
    scan = read_scan(series(tmp_path / "ct", [f"{name}.dcm" for name in names]))
    stripped = series(tmp_path / "dicom", map(str, range(6)), ImagePositionPatient=None)
    for mask in (masks(tmp_path / "png", range(6)), stripped):
        with pytest.raises(InputError, match="do not give the slices' order"):
            read_mask(mask, scan)


@pytest.mark.parametrize("pattern", ["{}", "{}_mask", "liver-{}.dcm"])
@pytest.mark.parametrize("names", [UIDS, [f"{uid}.dcm" for uid in UIDS], [*"123456"]])
def test_masks_pair_by_their_slices_name_or_uid(tmp_path, pattern, names):
    scan = read_scan(series(tmp_path / "ct", names))
    np.testing.assert_array_equal(read_mask(masks(tmp_path, map(pattern.format, UIDS)), scan), MASK)


@pytest.mark.parametrize(
    ("name", "instances"), [("IM{}", range(1, 7)), ("1.2.840.113619.2.{}", range(6, 0, -1))]
)
def test_names_that_count_the_slices_pair_in_order(tmp_path, name, instances):
    numbers = range(13, 7, -1)
    scan = read_scan(series(tmp_path / "ct", map(name.format, numbers), instances))
    np.testing.assert_array_equal(read_mask(masks(tmp_path, range(5, -1, -1)), scan), MASK)


def test_masks_that_are_named_after_other_files_are_refused(tmp_path):
    scan = read_scan(series(tmp_path / "ct", [*"123456"]))
    with pytest.raises(InputError, match="do not give the slices' order"):
        read_mask(masks(tmp_path, HASHES), scan)
