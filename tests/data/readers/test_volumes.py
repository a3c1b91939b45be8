import gzip
import os
import sys

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given
from hypothesis import strategies as st

from dfq_mm.data.errors import InputError
from dfq_mm.data.scans import read_mask, read_scan, to_sitk, write_mask
from dfq_mm.data.storage.formats import VOLUME_SUFFIXES, source_files
from tests.data.scan_files import ORIENTATIONS, assert_same_grid, noise, save_picture, save_volume

ARRAY = noise((4, 6, 5))
MASK = (ARRAY % 3).astype(np.uint8)
TILTS = st.tuples(*[st.integers(-20, 20)] * 3)


@pytest.mark.parametrize("orientation", ORIENTATIONS)
def test_every_way_of_storing_a_volume_gives_one_array_and_a_way_back(tmp_path, orientation):
    path = save_volume(tmp_path / "a.nii", ARRAY, orientation, degrees=(12, -7, 20))
    scan = read_scan(path)
    np.testing.assert_array_equal(scan.array, ARRAY)
    assert scan.spacing == pytest.approx((3.0, 0.75, 0.5))
    original, back = sitk.ReadImage(path), to_sitk(scan.array, scan)
    assert_same_grid(back, original)
    np.testing.assert_array_equal(sitk.GetArrayFromImage(back), sitk.GetArrayFromImage(original))


@pytest.mark.parametrize("suffix", VOLUME_SUFFIXES)
@given(orientation=st.sampled_from(ORIENTATIONS), degrees=TILTS)
def test_a_mask_is_written_on_the_inputs_own_grid(tmp_path_factory, suffix, orientation, degrees):
    folder = tmp_path_factory.mktemp("volumes")
    path = save_volume(folder / f"a{suffix}", ARRAY, orientation, degrees=degrees)
    write_mask(folder / "out" / f"a{suffix}", MASK, read_scan(path))
    original, written = sitk.ReadImage(path), sitk.ReadImage(folder / "out" / f"a{suffix}")
    assert_same_grid(written, original)
    assert written.GetPixelID() == sitk.sitkUInt8
    expected = sitk.GetArrayFromImage(original) % 3
    np.testing.assert_array_equal(sitk.GetArrayFromImage(written), expected)
    assert sorted((folder / "out").iterdir()) == sorted(source_files(folder / "out" / f"a{suffix}"))


@given(
    orientations=st.tuples(*[st.sampled_from(ORIENTATIONS)] * 2),
    suffixes=st.tuples(*[st.sampled_from(VOLUME_SUFFIXES)] * 2),
    degrees=TILTS,
)
def test_a_mask_may_be_stored_unlike_its_image(tmp_path_factory, orientations, suffixes, degrees):
    folder = tmp_path_factory.mktemp("volumes")
    image = save_volume(folder / f"a{suffixes[0]}", ARRAY, orientations[0], degrees=degrees)
    mask = save_volume(folder / f"b{suffixes[1]}", MASK, orientations[1], degrees=degrees)
    np.testing.assert_array_equal(read_mask(mask, read_scan(image)), MASK)


def test_rounding_noise_in_a_header_is_tolerated_even_at_45_degrees(tmp_path):
    array = noise((3, 256, 256), np.uint8, 3)
    image = save_volume(tmp_path / "a.nii", array, spacing=(0.78125,) * 3, degrees=(0, 0, 44.99))
    rounded = dict(spacing=(0.781,) * 3, origin=(-20.01, 11.01, 140), degrees=(0, 0, 45.01))
    mask = save_volume(tmp_path / "b.nrrd", array, **rounded)
    scan = read_scan(image)
    np.testing.assert_array_equal(read_mask(mask, scan), scan.array)


@pytest.mark.parametrize(
    "change",
    [
        dict(origin=(-19.5, 11, 140)),
        dict(spacing=(0.5, 0.75, 4)),
        dict(degrees=(0, 0, 15)),
        dict(degrees=(0, 0, 180)),
        dict(array=MASK[:3]),
    ],
)
def test_a_mask_on_another_grid_is_refused_naming_both(tmp_path, change):
    scan = read_scan(save_volume(tmp_path / "image.nii.gz", ARRAY))
    mask = save_volume(tmp_path / "mask.nii.gz", **{"array": MASK, **change})
    with pytest.raises(InputError, match=r"mask\.nii\.gz .* not on the grid .*image\.nii\.gz"):
        read_mask(mask, scan)


@pytest.mark.parametrize("suffix", VOLUME_SUFFIXES)
@pytest.mark.parametrize("stem", ["é 病院 1", "50% LIST", "LIST", os.fsdecode(b"caf\xe9")])
def test_any_file_name_can_be_read_and_written(tmp_path, suffix, stem):
    if not stem.isprintable() and sys.platform != "linux":
        pytest.skip("only Linux has file names that are not Unicode")
    save_volume(tmp_path / "plain" / f"a{suffix}", ARRAY)
    folder = (tmp_path / "plain").rename(tmp_path / stem)
    scan = read_scan((folder / f"a{suffix}").rename(folder / f"{stem}{suffix.upper()}"))
    np.testing.assert_array_equal(scan.array, ARRAY)
    write_mask(folder / "out" / f"{stem}{suffix}", MASK, scan)
    np.testing.assert_array_equal(read_mask(folder / "out" / f"{stem}{suffix}", scan), MASK)


@pytest.mark.parametrize("suffix", VOLUME_SUFFIXES)
@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("kept", [0, 0.02, 0.5, 0.99])
def test_a_truncated_volume_is_named(tmp_path, suffix, compress, kept):
    path = save_volume(tmp_path / f"cut{suffix}", noise((8, 20, 20)), compress=compress)
    voxels = source_files(path)[-1]
    content = voxels.read_bytes()
    voxels.write_bytes(content[: int(len(content) * kept)])
    with pytest.raises(InputError, match=f"cut{suffix} cannot be read"):
        read_scan(path)


@pytest.mark.parametrize("suffix", [".nii.gz", ".mha", ".nrrd"])
def test_a_flipped_bit_in_compressed_voxels_is_noticed(tmp_path, suffix):
    array = noise((8, 20, 20), np.uint8, 256)
    path = save_volume(tmp_path / f"a{suffix}", array, compress=True)
    content = bytearray(path.read_bytes())
    content[-1000] ^= 1
    path.write_bytes(content)
    with pytest.raises(InputError, match="cannot be read"):
        read_scan(path)


def test_missing_voxels_are_named(tmp_path):
    path = save_volume(tmp_path / "a.mhd", ARRAY)
    (tmp_path / "a.raw").unlink()
    with pytest.raises(InputError, match=r"a\.raw, which is missing"):
        read_scan(path)


@pytest.mark.parametrize("suffix", [".nii", ".nii.gz", ".nrrd", ".mha"])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_nan_voxels_are_counted_and_not_zeroed(tmp_path, suffix, value):
    array = ARRAY.astype(np.float32)
    array[1, 2, :2] = value
    with pytest.raises(InputError, match="holds 2 NaN or infinite"):
        read_scan(save_volume(tmp_path / f"a{suffix}", array))


def test_a_huge_volume_is_refused_from_its_header(tmp_path):
    header = nibabel.Nifti1Header()
    header.set_data_shape((2000, 2000, 2000))
    (tmp_path / "a.nii.gz").write_bytes(gzip.compress(header.binaryblock + bytes(4)))
    (tmp_path / "a.nrrd").write_text(
        "NRRD0004\ntype: short\ndimension: 3\nsizes: 2000 2000 2000\nendian: little\n"
        "encoding: raw\n\n"
    )
    (tmp_path / "a.mha").write_text(
        "NDims = 3\nDimSize = 2000 2000 2000\nElementType = MET_SHORT\nElementDataFile = LOCAL\n"
    )
    for name in ("a.nii.gz", "a.nrrd", "a.mha"):
        with pytest.raises(InputError, match="too large: it is 2000 × 2000 × 2000"):
            read_scan(tmp_path / name)


def test_a_header_that_promises_gigabytes_takes_no_memory_but_an_empty_mask_is_read(tmp_path):
    header = nibabel.Nifti1Header()
    header.set_data_shape((800, 800, 800))
    (tmp_path / "a.nii.gz").write_bytes(gzip.compress(header.binaryblock + bytes(1000)))
    with pytest.raises(InputError, match="ends before its voxels do"):
        read_scan(tmp_path / "a.nii.gz")
    empty = nibabel.Nifti1Image(np.zeros((256, 256, 256), np.uint8), np.eye(4))
    (tmp_path / "b.nii.gz").write_bytes(gzip.compress(empty.to_bytes(), 9))
    assert read_scan(tmp_path / "b.nii.gz").shape == (256, 256, 256)


def test_nifti_scaling_applies_to_the_image_and_is_not_passed_to_the_mask(tmp_path):
    image = nibabel.Nifti1Image(ARRAY.T, np.diag([-1, -1, 1, 1]))
    image.header.set_slope_inter(2, -1024)
    image.header["descrip"] = b"a name"
    image.to_filename(tmp_path / "a.nii")
    scan = read_scan(tmp_path / "a.nii")
    np.testing.assert_array_equal(scan.array, ARRAY * 2 - 1024)
    write_mask(tmp_path / "b.nii", MASK, scan)
    written = nibabel.load(tmp_path / "b.nii")
    np.testing.assert_array_equal(written.get_fdata(), MASK.T)
    assert written.header["descrip"] == b""


@pytest.mark.parametrize("kind", [nibabel.Nifti1Image, nibabel.Nifti2Image])
@pytest.mark.parametrize("shape", [(5, 6), (5, 6, 4), (5, 6, 4, 1)])
def test_a_sheared_nifti_keeps_its_shape_and_both_its_transforms(tmp_path, kind, shape):
    sheared = np.array([[-0.5, 0, 0, 9], [0, -0.7, 0.8, 3], [0, 0, 3, -40], [0, 0, 0, 1]])
    image = kind(noise(shape), sheared)
    image.set_qform(np.diag([0.5, 0.7, 3, 1]), code=1)
    image.set_sform(sheared, code=4)
    image.to_filename(tmp_path / "a.nii.gz")
    scan = read_scan(tmp_path / "a.nii.gz")
    write_mask(tmp_path / "b.nii.gz", scan.array % 3, scan)
    original, written = nibabel.load(tmp_path / "a.nii.gz"), nibabel.load(tmp_path / "b.nii.gz")
    np.testing.assert_array_equal(written.get_fdata(), noise(shape) % 3)
    for transform in ("get_sform", "get_qform"):
        np.testing.assert_equal(*(getattr(x, transform)(coded=True) for x in (written, original)))


@pytest.mark.parametrize("sform", [np.diag([2, 3, 4, 1]) + np.eye(4, k=3) * 50, np.zeros((4, 4))])
def test_a_mask_fits_whichever_of_a_niftis_transforms_its_tool_took(tmp_path, sform):
    qform = np.diag([2, 3, 4, 1])
    image = nibabel.Nifti1Image(ARRAY.T, None)
    image.header.set_qform(qform, code=1)
    image.header.set_sform(sform, code=2)
    image.to_filename(tmp_path / "a.nii")
    nibabel.Nifti1Image(MASK.T, qform).to_filename(tmp_path / "b.nii")
    scan = read_scan(tmp_path / "a.nii")
    np.testing.assert_array_equal(read_mask(tmp_path / "b.nii", scan), scan.array % 3)


@pytest.mark.parametrize("variant", ["no orientation", "microns", "unpacked", "big-endian"])
def test_odd_niftis_read_as_itk_reads_them(tmp_path, variant):
    header = nibabel.Nifti1Header(endianness=">" if variant == "big-endian" else "<")
    affine = None if variant == "no orientation" else np.diag([2, 3, 4, 1])
    image = nibabel.Nifti1Image(ARRAY.T, affine, header, dtype=np.int16)
    image.header.set_zooms((2, 3, 4))
    image.header.set_xyzt_units("micron" if variant == "microns" else "mm")
    image.to_filename(path := tmp_path / "a.nii")
    expected = sitk.DICOMOrient(sitk.ReadImage(path), "LPS")
    scan = read_scan(path.rename(tmp_path / "a.nii.gz") if variant == "unpacked" else path)
    np.testing.assert_array_equal(scan.array, sitk.GetArrayFromImage(expected))
    assert scan.spacing == pytest.approx(expected.GetSpacing()[::-1])


def test_a_lone_sagittal_slice_stays_one_slice(tmp_path):
    scan = read_scan(save_volume(tmp_path / "a.mha", noise((6, 5, 1)), "PIL"))
    assert scan.shape[0] == 1


def test_a_2d_file_gets_a_2d_mask(tmp_path):
    sitk.WriteImage(sitk.GetImageFromArray(ARRAY[0]), tmp_path / "a.mha")
    scan = read_scan(tmp_path / "a.mha")
    write_mask(tmp_path / "b.mha", MASK[:1], scan)
    np.testing.assert_array_equal(
        sitk.GetArrayFromImage(sitk.ReadImage(tmp_path / "b.mha")), MASK[0]
    )
    assert sitk.ReadImage(tmp_path / "b.mha").GetDimension() == 2


def test_labels_saved_as_floats_are_read_but_fractions_are_refused(tmp_path):
    scan = read_scan(save_volume(tmp_path / "a.nii", ARRAY))
    values = read_mask(save_volume(tmp_path / "b.nii", MASK * np.float32(0.99999)), scan)
    assert values.dtype == np.uint8
    np.testing.assert_array_equal(values, MASK)
    with pytest.raises(InputError, match=r"c\.nii holds fractions such as 0\.5"):
        read_mask(save_volume(tmp_path / "c.nii", MASK / 2), scan)


def test_pictures_as_a_mask_follow_the_volumes_stored_slices(tmp_path):
    path = save_volume(tmp_path / "a.nii", noise((12, 6, 5)), "RPI")
    for number, plane in enumerate(sitk.GetArrayFromImage(sitk.ReadImage(path))):
        save_picture(tmp_path / "mask" / f"{number}.png", (plane % 3).astype(np.uint8))
    scan = read_scan(path)
    np.testing.assert_array_equal(read_mask(tmp_path / "mask", scan), scan.array % 3)


def test_a_missing_or_unknown_file_is_named(tmp_path):
    with pytest.raises(InputError, match=r"a\.nii does not exist"):
        read_scan(tmp_path / "a.nii")
    (tmp_path / "a.svs").write_text("text")
    with pytest.raises(InputError, match=r"a\.svs is not in a known format"):
        read_scan(tmp_path / "a.svs")
