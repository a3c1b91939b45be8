import imagecodecs
import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given
from hypothesis import strategies as st
from pydicom import Dataset, uid
from pydicom.encaps import encapsulate

from dfq_mm.data.errors import InputError
from dfq_mm.data.scans import mask_suffix, read_mask, read_scan, write_mask
from tests.data.scan_files import (
    assert_same_grid,
    dicom_slice,
    noise,
    save_dicom,
    save_picture,
    save_series,
    save_volume,
)

ARRAY = noise((12, 6, 5))
MASK = (ARRAY % 2).astype(np.uint8)


def itk_series(folder):
    return sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(folder)))


@given(numbers=st.permutations(range(12)), name=st.sampled_from(["i{}.dcm", "image_{}", "1.2.{}"]))
def test_order_and_spacing_come_from_positions(tmp_path_factory, numbers, name):
    folder = save_series(tmp_path_factory.mktemp("série"), ARRAY, numbers, name=name)
    scan = read_scan(folder)
    np.testing.assert_array_equal(scan.array, ARRAY)
    assert scan.spacing == pytest.approx((3, 0.75, 0.5))  # SliceThickness says 5.

    # As CHAOS publishes them: 1-bit pictures that pair with the DICOM files in name order.
    for plane, number in zip(MASK, numbers, strict=True):
        save_picture(folder / "Ground" / f"liver_GT_{number:03}.png", plane.astype(bool))
    np.testing.assert_array_equal(read_mask(folder / "Ground", scan), MASK * 255)


@pytest.mark.parametrize(
    ("orientation", "step"),
    [
        ([1, 0, 0, 0, 1, 0], (0, 0, -2)),
        ([0, 1, 0, 0, 0, -1], (2, 0, 0)),
        ([1, 0, 0, 0, 0, -1], (0, 2, 0)),
        ([1, 0, 0, 0, 0.96, 0.28], (0, -0.56, 1.92)),
    ],
)
def test_a_series_and_its_nifti_mask_lie_where_itk_puts_them(tmp_path, orientation, step):
    fields = dict(ImageOrientationPatient=orientation, RescaleSlope=2, RescaleIntercept=-1024)
    folder = save_series(tmp_path / "series", ARRAY, step=step, **fields)
    scan, expected = read_scan(folder), itk_series(folder)
    upright = sitk.GetArrayFromImage(sitk.DICOMOrient(expected, "LPS"))
    np.testing.assert_array_equal(scan.array, upright)

    assert mask_suffix(scan) == ".nii.gz"
    write_mask(tmp_path / "mask.nii.gz", scan.array > 0, scan)
    written = sitk.ReadImage(tmp_path / "mask.nii.gz")
    assert_same_grid(written, expected)
    np.testing.assert_array_equal(*map(sitk.GetArrayFromImage, (written, expected > 0)))


def test_a_tilted_gantry_keeps_each_slices_position(tmp_path):
    tilted = dict(ImageOrientationPatient=[1, 0, 0, 0, 0.96, 0.28])
    scan = read_scan(save_series(tmp_path / "series", ARRAY, **tilted))
    np.testing.assert_allclose(scan.grid.affine @ (0, 0, 11, 1), (-20, 11, 173, 1))
    write_mask(tmp_path / "mask.nii.gz", MASK, scan)
    np.testing.assert_array_equal(read_mask(tmp_path / "mask.nii.gz", scan), MASK)


@pytest.mark.parametrize("placed", [True, False])
def test_a_dicom_mask_keeps_its_stored_values(tmp_path, placed):
    """As 3D-IRCADb publishes them: no suffix, and the image's header."""
    common = dict(numbers=range(11, -1, -1), name="image_{}", RescaleIntercept=-1024)
    scan = read_scan(save_series(tmp_path / "PATIENT_DICOM", ARRAY, **common))
    stripped = {} if placed else {"ImagePositionPatient": None}
    mask = save_series(tmp_path / "liver", MASK * 255, **common, **stripped)
    np.testing.assert_array_equal(scan.array, ARRAY - 1024)
    np.testing.assert_array_equal(read_mask(mask, scan), MASK * 255)


def test_a_nifti_mask_fits_a_series(tmp_path):
    scan = read_scan(save_series(tmp_path / "series", ARRAY))
    mask = save_volume(tmp_path / "mask.nii.gz", MASK, "LAS")
    np.testing.assert_array_equal(read_mask(mask, scan), MASK)


def test_a_stack_with_a_slice_too_few_is_refused_naming_both(tmp_path):
    scan = read_scan(save_series(tmp_path / "series", ARRAY))
    for number, plane in enumerate(MASK[1:]):
        save_picture(tmp_path / "Ground" / f"{number}.png", plane)
    with pytest.raises(InputError, match=r"Ground \(11 slices\).*series \(5 × 6 × 12"):
        read_mask(tmp_path / "Ground", scan)


def test_what_is_exported_beside_a_series_is_passed_over(tmp_path):
    folder = save_series(tmp_path, ARRAY)
    scout = dict(SeriesInstanceUID="1.2.4", ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"])
    save_dicom(folder / "scout.dcm", dicom_slice(noise((9, 9)), **scout))
    save_dicom(folder / "dose.dcm", dicom_slice(noise((9, 9)), Modality="RTDOSE"))
    for name in ("._i0.dcm", "DICOMDIR", "Thumbs.db", "README"):
        (folder / name).write_text("not a slice")
    np.testing.assert_array_equal(read_scan(folder).array, ARRAY)


def test_two_series_in_one_folder_are_refused(tmp_path):
    save_series(tmp_path, ARRAY, SeriesDescription="T2")
    save_series(tmp_path, ARRAY[:4], name="b{}", SeriesInstanceUID="1.2.4", SeriesDescription="ADC")
    with pytest.raises(InputError, match=r"2 DICOM series: ADC \(4\), T2 \(12\)"):
        read_scan(tmp_path)


def test_a_missing_or_doubled_slice_is_refused(tmp_path):
    save_series(tmp_path, ARRAY)
    (tmp_path / "copy.dcm").write_bytes((tmp_path / "i5.dcm").read_bytes())
    with pytest.raises(InputError, match=r"two slices at one position, in copy\.dcm and i5\.dcm"):
        read_scan(tmp_path)
    (tmp_path / "copy.dcm").unlink()
    (tmp_path / "i5.dcm").unlink()
    with pytest.raises(InputError, match=r"3 mm apart, but 6 mm between i4\.dcm and i6\.dcm"):
        read_scan(tmp_path)


def test_rounded_positions_and_a_series_number_for_each_slice_are_tolerated(tmp_path):
    for z, plane in enumerate(ARRAY):
        own = dict(ImagePositionPatient=[0, 0, round(z * 0.625, 1)], SeriesInstanceUID=f"1.2.{z}")
        save_dicom(tmp_path / f"{z}.dcm", dicom_slice(plane, **own))
    assert read_scan(tmp_path).spacing[0] == pytest.approx(0.625, abs=0.005)


def test_slices_without_positions_follow_their_numbers_and_claim_no_spacing(tmp_path):
    for z, plane in enumerate(ARRAY):
        save_dicom(tmp_path / f"{99 - z}.dcm", dicom_slice(plane, InstanceNumber=z))
    scan = read_scan(tmp_path)
    np.testing.assert_array_equal(scan.array, ARRAY)
    assert scan.spacing is None


@given(kept=st.floats(0, 0.99))
def test_a_truncated_end_slice_is_named_and_not_dropped(tmp_path_factory, kept):
    folder = save_series(tmp_path_factory.mktemp("series"), ARRAY[:3])
    content = (folder / "i2.dcm").read_bytes()
    (folder / "i2.dcm").write_bytes(content[: int(len(content) * kept)])
    with pytest.raises(InputError, match=r"i2\.dcm"):
        read_scan(folder)


@pytest.mark.parametrize("syntax", ["JPEGLosslessSV1", "JPEGLSLossless", "JPEG2000Lossless", "RLE"])
@pytest.mark.parametrize("signed", [False, True])
def test_compressed_pixels(tmp_path, syntax, signed):
    plane = (noise((40, 40), high=4000) - 2000 * signed).astype(np.int16 if signed else np.uint16)
    dataset = dicom_slice(plane)
    if syntax == "RLE":
        dataset.compress(uid.RLELossless)
    else:
        bits = plane.view(np.uint16)
        encoded = {
            "JPEGLosslessSV1": lambda: imagecodecs.ljpeg_encode(bits),
            "JPEGLSLossless": lambda: imagecodecs.jpegls_encode(bits),
            "JPEG2000Lossless": lambda: imagecodecs.jpeg2k_encode(plane, 0, codecformat="j2k"),
        }[syntax]()
        dataset.PixelData = encapsulate([encoded])
        dataset["PixelData"].VR = "OB"
        dataset.file_meta.TransferSyntaxUID = getattr(uid, syntax)
    path = save_dicom(tmp_path / "a.dcm", dataset)
    np.testing.assert_array_equal(read_scan(path).array, plane[None])
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(InputError, match=r"a\.dcm cannot be read"):
        read_scan(path)


def test_a_file_without_a_preamble(tmp_path):
    dataset = dicom_slice(ARRAY[0])
    del dataset.file_meta
    dataset.save_as(tmp_path / "IM1", implicit_vr=True, little_endian=True)
    np.testing.assert_array_equal(read_scan(tmp_path).array, ARRAY[:1])


def test_an_enhanced_multi_frame_file(tmp_path):
    def group(**sequences):
        outer = Dataset()
        for keyword, fields in sequences.items():
            inner = Dataset()
            inner.update(fields)
            setattr(outer, keyword, [inner])
        return outer

    dataset = dicom_slice(ARRAY[::-1], PixelSpacing=None, ImageOrientationPatient=None)
    dataset.SharedFunctionalGroupsSequence = [
        group(
            PixelMeasuresSequence={"PixelSpacing": [0.75, 0.5]},
            PlaneOrientationSequence={"ImageOrientationPatient": [1, 0, 0, 0, 1, 0]},
            PixelValueTransformationSequence={"RescaleSlope": 0.5, "RescaleIntercept": -10},
        )
    ]
    dataset.PerFrameFunctionalGroupsSequence = [
        group(PlanePositionSequence={"ImagePositionPatient": [0, 0, -2 * z]}) for z in range(12)
    ]
    scan = read_scan(save_dicom(tmp_path / "a.dcm", dataset))
    np.testing.assert_array_equal(scan.array, ARRAY * 0.5 - 10)
    assert scan.spacing == pytest.approx((2, 0.75, 0.5))


def test_a_radiograph_is_bright_where_it_is_shown_bright_and_takes_a_png_mask(tmp_path):
    plane = ARRAY[0].astype(np.uint16)
    dataset = dicom_slice(plane, PhotometricInterpretation="MONOCHROME1")
    scan = read_scan(save_dicom(tmp_path / "a.dcm", dataset))
    np.testing.assert_array_equal(scan.array[0], 65535 - plane)
    mask = save_picture(tmp_path / "a.png", MASK[0])
    np.testing.assert_array_equal(read_mask(mask, scan), MASK[:1])


def test_a_colour_photograph_is_a_picture(tmp_path):
    rgb = noise((6, 4, 3), np.uint8, 256)
    path = save_dicom(tmp_path / "a.dcm", dicom_slice(rgb, PhotometricInterpretation="RGB"))
    scan = read_scan(path)
    np.testing.assert_array_equal(scan.array, rgb)
    assert (scan.is_volume, scan.spacing, mask_suffix(scan)) == (False, (0.75, 0.5), ".png")


def test_a_huge_file_is_refused_from_its_header(tmp_path):
    dataset = dicom_slice(ARRAY[0], Rows=2000, Columns=2000, NumberOfFrames=2000)
    with pytest.raises(InputError, match="too large"):
        read_scan(save_dicom(tmp_path / "a.dcm", dataset))
