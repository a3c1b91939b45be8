"""From what a file stores to what it means: colour spaces, tables, scaling and padding."""

import imagecodecs
import nibabel
import numpy as np
import pytest
import tifffile
from PIL import Image
from pydicom import uid
from pydicom.encaps import encapsulate

from dfq_mm.data.errors import InputError
from dfq_mm.data.scans import read_mask, read_scan
from tests.data.annotation_files import item
from tests.data.scan_files import dicom_slice, noise, save_dicom

GREY = noise((20, 24), np.uint8, 256)


@pytest.mark.parametrize("syntax", ["ExplicitVRLittleEndian", "JPEGLSLossless", "JPEGLosslessSV1"])
@pytest.mark.parametrize("space", ["YBR_FULL", "RGB"])
def test_colour_comes_as_rgb(tmp_path, syntax, space):
    stored, rgb = np.empty((2, 20, 24, 3), np.uint8)
    rgb[:], rgb[4:10] = (199, 60, 19), (240, 219, 100)
    stored[:], stored[4:10] = (97, 84, 201), (212, 65, 148)
    stored = rgb if space == "RGB" else stored
    dataset = dicom_slice(stored, PhotometricInterpretation=space)
    if syntax.startswith("JPEG"):
        options = dict(lossless=True, colorspace="RGB", outcolorspace="RGB")
        is_ls = syntax == "JPEGLSLossless"
        frame = (
            imagecodecs.jpegls_encode(stored)
            if is_ls
            else imagecodecs.jpeg8_encode(stored, **options)
        )
        dataset.PixelData = encapsulate([frame])
        dataset["PixelData"].VR = "OB"
        dataset.file_meta.TransferSyntaxUID = getattr(uid, syntax)
    scan = read_scan(save_dicom(tmp_path / "a.dcm", dataset))
    np.testing.assert_allclose(scan.array.astype(int), rgb, atol=1)


@pytest.mark.parametrize("shown_as", ["MONOCHROME2", "MONOCHROME1"])
@pytest.mark.parametrize("first", [0, 40, -100])
@pytest.mark.parametrize("form", ["US", "OW"])
def test_a_modality_table_is_applied(tmp_path, shown_as, first, form):
    table = (100 + np.arange(200) ** 2 // 16).astype("<u2")
    stored = GREY.astype(np.int16) - 128 if first < 0 else GREY
    entry = item()
    entry.add_new("LUTDescriptor", "SS" if first < 0 else "US", [200, first, 16])
    entry.add_new("LUTData", form, table.tobytes() if form == "OW" else table.tolist())
    dataset = dicom_slice(stored, PhotometricInterpretation=shown_as, ModalityLUTSequence=[entry])
    expected = table[np.clip(stored.astype(int) - first, 0, 199)]
    expected = 65535 - expected if shown_as == "MONOCHROME1" else expected
    np.testing.assert_array_equal(
        read_scan(save_dicom(tmp_path / "a.dcm", dataset)).array[0], expected
    )


@pytest.mark.parametrize(
    ("modality", "padding", "read_as"), [("CT", 30000, 0), ("MR", -32768, 0), ("CT", -2000, -2000)]
)
def test_declared_padding_is_not_taken_for_tissue(tmp_path, modality, padding, read_as):
    stored = GREY.astype(np.int16)
    stored[0], stored[1, 0] = padding, 0
    dataset = dicom_slice(stored, Modality=modality)
    dataset.add_new("PixelPaddingValue", "SS", padding)
    array = read_scan(save_dicom(tmp_path / "a.dcm", dataset)).array[0]
    np.testing.assert_array_equal(array, np.where(stored == padding, read_as, stored))


def test_a_mosaic_is_refused(tmp_path):
    dataset = dicom_slice(GREY, ImageType=["ORIGINAL", "PRIMARY", "M", "MOSAIC"])
    with pytest.raises(InputError, match="mosaic"):
        read_scan(save_dicom(tmp_path / "a.dcm", dataset))


def save_nifti(path, array, dtype=None, scaling=None):
    image = nibabel.Nifti1Image(array.T, np.diag([-1, -1, 1, 1]), dtype=dtype or array.dtype)
    if scaling:
        image.header.set_slope_inter(*scaling)
    image.to_filename(path)
    return path


@pytest.mark.parametrize("top", [13, 117, 200])
def test_labels_that_were_scaled_into_a_byte(tmp_path, top):
    labels = np.array([0, 1, 2, 6, top], np.uint8)[noise((6, 20, 24), high=5)]
    scan = read_scan(save_nifti(tmp_path / "a.nii", labels))
    path = save_nifti(tmp_path / "b.nii", labels.astype(float), np.uint8)
    assert nibabel.load(path).dataobj.slope == pytest.approx(top / 255)
    np.testing.assert_array_equal(read_mask(path, scan), labels)
    with_cts_header = save_nifti(tmp_path / "c.nii", labels, scaling=(1, -1024))
    np.testing.assert_array_equal(read_mask(with_cts_header, scan), labels)
    with pytest.raises(InputError, match="fractions"):
        read_mask(save_nifti(tmp_path / "d.nii", labels / top, np.uint8), scan)


def test_a_deep_tiff_in_which_zero_is_white(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", GREY * np.uint16(16), photometric="miniswhite")
    np.testing.assert_array_equal(read_scan(tmp_path / "a.tif").array, 65535 - GREY * np.uint16(16))


def test_an_animation_is_refused(tmp_path):
    Image.fromarray(GREY).save(
        tmp_path / "a.gif", append_images=[Image.fromarray(GREY // 2)], save_all=True
    )
    with pytest.raises(InputError, match=r"a\.gif is an animation"):
        read_scan(tmp_path / "a.gif")
