"""Headers that are sheared, at odds with themselves, in other units, or cover part of a scan."""

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk

from dfq_mm.data.discovery.inputs import find_scans
from dfq_mm.data.errors import InputError
from dfq_mm.data.scans import read_annotation, read_mask, read_scan, to_sitk, write_mask
from tests.data.scan_files import (
    assert_same_grid,
    dicom_slice,
    itk_volume,
    noise,
    save_dicom,
    save_series,
    save_volume,
)

ARRAY = noise((6, 20, 24))
MASK = (ARRAY % 3).astype(np.uint8)


def test_a_mask_that_lost_the_gantry_tilt_pairs_voxel_for_voxel(tmp_path):
    tilted = dict(ImageOrientationPatient=[1, 0, 0, 0, 0.96, -0.28], step=(0, 0, 5))
    scan = read_scan(save_series(tmp_path / "ct", ARRAY, **tilted))
    write_mask(tmp_path / "sheared.nii", MASK, scan)
    drawn, square = sitk.GetImageFromArray(MASK), to_sitk(MASK, scan)
    drawn.CopyInformation(sitk.ReadImage([tmp_path / f"ct/i{z}.dcm" for z in range(6)]))
    assert square.GetSpacing() == pytest.approx((0.5, 0.75, 4.8))
    for image in (drawn, square, sitk.ReadImage(tmp_path / "sheared.nii")):
        sitk.WriteImage(sitk.DICOMOrient(image, "RAI"), tmp_path / "mask.nii")
        np.testing.assert_array_equal(read_mask(tmp_path / "mask.nii", scan), MASK)
    with pytest.raises(InputError, match=r"gantry tilt of 16\.3°"):
        read_mask(save_volume(tmp_path / "upright.nii", MASK), scan)


@pytest.mark.parametrize(
    ("sform", "pixdim", "qform_code", "spacing", "said"),
    [
        ((1, 1, 1), (1.5, 1.5, 10), 1, (10, 1.5, 1.5), "voxel size"),
        ((1, 1, 1), (1.5, 1.5, 10), 0, (10, 1.5, 1.5), "voxel size"),
        ((1.7, 1.7, 11), (1.5, 1.5, 10), 1, (10, 1.5, 1.5), "voxel size"),
        ((1.5, 1.5, 10), (1, 1, 1), 0, (10, 1.5, 1.5), ""),
        ((-2, 2, 3), (2, 2, 3), 1, (3, 2, 2), "different ways"),
    ],
)
def test_a_nifti_header_at_odds_with_itself(tmp_path, sform, pixdim, qform_code, spacing, said):
    image = nibabel.Nifti1Image(ARRAY.T, None)
    image.header.set_qform(np.diag([*pixdim, 1]), code=qform_code)
    image.header.set_sform(np.diag([*sform, 1]), code=2)
    image.to_filename(tmp_path / "a.nii")
    scan = read_scan(tmp_path / "a.nii")
    assert scan.spacing == pytest.approx(spacing)
    assert [said in note for _, note in scan.notes] == [True] * bool(said)
    nibabel.Nifti1Image(MASK.T, np.diag([*sform, 1])).to_filename(tmp_path / "b.nii")
    np.testing.assert_array_equal(read_mask(tmp_path / "b.nii", scan), scan.array % 3)


def with_line(path, line):
    before = b"\nkinds:" if path.suffix == ".nrrd" else b"\nDimSize"
    path.write_bytes(path.read_bytes().replace(before, f"\n{line}".encode() + before, 1))
    return path


@pytest.mark.parametrize(
    ("suffix", "line", "factor"),
    [
        (".nrrd", 'space units: "microns" "microns" "microns"', 1e-3),
        (".nrrd", 'space units: "µm" "µm" "µm"', 1e-3),
        (".nrrd", 'space units: "cm" "cm" "cm"', 10),
        (".nrrd", 'space units: "mm" "mm" "mm"', 1),
        (".nrrd", 'space units: "" "" ""', 1),
        (".mha", "DistanceUnits = um", 1e-3),
    ],
)
def test_units_become_millimetres(tmp_path, suffix, line, factor):
    scan = read_scan(with_line(save_volume(tmp_path / f"a{suffix}", ARRAY), line))
    assert scan.spacing == pytest.approx(np.multiply((3, 0.75, 0.5), factor))
    without_units = save_volume(tmp_path / "b.nrrd", MASK)
    np.testing.assert_array_equal(read_mask(without_units, scan), MASK)
    write_mask(tmp_path / f"c{suffix}", MASK, scan)
    assert read_scan(tmp_path / f"c{suffix}").spacing == pytest.approx(scan.spacing)
    assert_same_grid(sitk.ReadImage(tmp_path / f"c{suffix}"), sitk.ReadImage(scan.path))


def test_units_of_axes_unknown_units_and_no_spacing(tmp_path):
    def read(lines):
        header = f"NRRD0004\ntype: uchar\ndimension: 3\nsizes: 24 20 6\nencoding: raw\n{lines}\n"
        (tmp_path / "a.nrrd").write_bytes(header.encode() + MASK.tobytes())
        return read_scan(tmp_path / "a.nrrd").spacing

    assert read('spacings: 2 2 5\nunits: "um" "um" "mm"\n') == pytest.approx((5, 0.002, 0.002))
    assert read('spacings: 2 2 5\nunits: "pixel" "pixel" "pixel"\n') is read("") is None
    with pytest.raises(InputError, match=r"a\.nrrd gives its spacing in 'ell'"):
        read('spacings: 2 2 5\nunits: "ell" "ell" "ell"\n')


@pytest.mark.parametrize("orientation", ["LPS", "ASR"])
def test_a_mask_on_part_of_the_lattice_is_filled_out_with_a_note(tmp_path, orientation):
    scan = read_scan(save_volume(tmp_path / "a.nii", ARRAY, "RAI", degrees=(5, 10, 0)))
    part = itk_volume(MASK, degrees=(5, 10, 0))[5:13, 4:10, 1:4]
    expected = np.zeros_like(MASK)
    expected[1:4, 4:10, 5:13] = MASK[1:4, 4:10, 5:13]
    sitk.WriteImage(sitk.DICOMOrient(part, orientation), tmp_path / "b.nii")
    mask = read_annotation(tmp_path / "b.nii", scan)
    np.testing.assert_array_equal(mask.values, expected)
    assert "filled out" in mask.notes[0][1]

    sitk.WriteImage(sitk.ConstantPad(part, (9,) * 3, (20,) * 3), tmp_path / "wider.nii")
    np.testing.assert_array_equal(read_mask(tmp_path / "wider.nii", scan), expected)
    sitk.WriteImage(sitk.ConstantPad(part, (9,) * 3, (20,) * 3, 1), tmp_path / "beyond.nii")
    with pytest.raises(InputError, match="not on the grid"):
        read_mask(tmp_path / "beyond.nii", scan)


def save_halves(folder, first, second, **common):
    for z, plane in enumerate(ARRAY):
        fields = {"ImagePositionPatient": [0, 0, 3 * z], **common, **(first if z < 3 else second)}
        save_dicom(folder / f"{z}.dcm", dicom_slice(plane, **fields))
    return folder


@pytest.mark.parametrize("series", ["1.2.3", None])
@pytest.mark.parametrize(
    ("keyword", "values", "kind"),
    [
        ("StudyInstanceUID", ("1.1", "1.2"), "two studies"),
        ("StudyDate", ("20200101", "20210101"), "two studies"),
        ("FrameOfReferenceUID", ("1.1", "1.2"), "2 frames of reference"),
        ("PatientID", ("a", "b"), "2 patients"),
        ("SeriesNumber", (2, 3), "2 DICOM series"),
        ("EchoNumbers", (1, 2), "2 echoes"),
    ],
)
def test_two_scans_whose_positions_run_on_are_refused(tmp_path, series, keyword, values, kind):
    save_halves(tmp_path, *({keyword: value} for value in values), SeriesInstanceUID=series)
    with pytest.raises(InputError, match=f"{tmp_path.name} holds {kind}"):
        read_scan(tmp_path)


@pytest.mark.parametrize("placed", [True, False])
def test_a_slice_of_each_of_two_studies_is_no_volume(tmp_path, placed):
    for z in (0, 1):
        position = [0, 0, z] if placed else None
        fields = dict(StudyInstanceUID=f"1.{z}", ImagePositionPatient=position)
        save_dicom(tmp_path / f"{z}.dcm", dicom_slice(ARRAY[z], **fields))
    with pytest.raises(InputError, match="two studies"):
        read_scan(tmp_path)
    assert len(find_scans([tmp_path]).scans) == (1 if placed else 2)


def test_joined_acquisitions_are_noted_and_a_shifted_slice_is_refused(tmp_path):
    scan = read_scan(save_halves(tmp_path, {"AcquisitionNumber": 1}, {"AcquisitionNumber": 2}))
    assert "several acquisitions" in scan.notes[0][1]
    save_dicom(tmp_path / "2.dcm", dicom_slice(ARRAY[2], ImagePositionPatient=[4, 0, 6]))
    with pytest.raises(InputError, match=r"shifted sideways, 2\.dcm by 4 mm"):
        read_scan(tmp_path)
