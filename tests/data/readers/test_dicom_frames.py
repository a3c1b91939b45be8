"""Multi-frame files, films, and pixel sizes that are stated elsewhere than in PixelSpacing."""

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from pydicom import uid

from dfq_mm.data.discovery.inputs import find_scans
from dfq_mm.data.errors import InputError
from dfq_mm.data.scans import read_mask, read_scan, write_mask
from tests.data.annotation_files import item
from tests.data.scan_files import dicom_slice, noise, save_dicom, save_volume

ARRAY = noise((4, 6, 5))
MASK = (ARRAY % 2).astype(np.uint8)
AXIAL = [1, 0, 0, 0, 1, 0]
UNPLACED = dict(ImageOrientationPatient=None, PixelSpacing=None, SliceThickness=None)


def spect(step=-3, orientation=AXIAL, position=(-20, 11, 149), **fields):
    detector = item(ImagePositionPatient=list(position), ImageOrientationPatient=orientation)
    return {
        "SOPClassUID": uid.NuclearMedicineImageStorage,
        "Modality": "NM",
        "ImageType": ["ORIGINAL", "PRIMARY", "RECON TOMO", "EMISSION"],
        "ImageOrientationPatient": None,
        "DetectorInformationSequence": [detector],
        "FrameIncrementPointer": "SliceVector",
        "SliceVector": [1, 2, 3, 4],
        "SpacingBetweenSlices": step,
        **fields,
    }


def per_frame(sequence, keyword, values):
    return [item(**{sequence: [item(**{keyword: value})]}) for value in values]


TOP = dict(ImagePositionPatient=[-20, 11, 149])


@pytest.mark.parametrize(
    ("stored", "fields"),
    [
        (ARRAY[::-1], spect()),
        (ARRAY, spect(3, position=(-20, 11, 140))),
        (ARRAY[::-1, ::-1], spect(3, [1, 0, 0, 0, -1, 0], (-20, 14.75, 149))),
        (ARRAY[[1, 3, 0, 2]], spect(SliceVector=[3, 1, 4, 2])),
        (ARRAY[::-1], dict(TOP, SpacingBetweenSlices=-3)),
        (ARRAY[::-1], dict(TOP, GridFrameOffsetVector=[0, -3, -6, -9])),
        (ARRAY[::-1], dict(TOP, GridFrameOffsetVector=[149, 146, 143, 140])),
        (ARRAY[::-1], dict(TOP, SliceLocationVector=[9, 6, 3, 0])),
    ],
)
def test_frames_are_stacked_as_the_header_says(tmp_path, stored, fields):
    scan = read_scan(save_dicom(tmp_path / "a.dcm", dicom_slice(stored, **fields)))
    np.testing.assert_array_equal(scan.array, ARRAY)
    assert scan.spacing == pytest.approx((3, 0.75, 0.5))
    np.testing.assert_array_equal(read_mask(save_volume(tmp_path / "m.nii", MASK), scan), MASK)
    write_mask(tmp_path / "out.nii", MASK, scan)
    written = sitk.DICOMOrient(sitk.ReadImage(tmp_path / "out.nii"), "LPS")
    np.testing.assert_array_equal(sitk.GetArrayFromImage(written), MASK)
    assert written.GetOrigin() == pytest.approx((-20, 11, 140))


def test_a_mask_from_a_tool_that_missed_the_direction_stays_on_its_frames(tmp_path):
    scan = read_scan(save_dicom(tmp_path / "a.dcm", dicom_slice(ARRAY[::-1], **spect())))
    for origin in ((0, 0, 0), (-20, 11, 149)):
        mask = save_volume(tmp_path / "m.nii", MASK[::-1], origin=origin)
        np.testing.assert_array_equal(read_mask(mask, scan), MASK)


@pytest.mark.parametrize(
    ("fields", "kind"),
    [
        (dict(Modality="US", FrameIncrementPointer="FrameTime", FrameTime=40), "time series"),
        (dict(Modality="OT", FrameTimeVector=[0, 40, 40, 41]), "time series"),
        (dict(TOP, Modality="MR", FrameTime=40, SpacingBetweenSlices=8), "time series"),
        (dict(Modality="XA"), "time series"),
        (spect(SliceVector=[1, 2, 1, 2], TimeSlotVector=[1, 1, 2, 2]), "time series"),
        (spect(None, SliceVector=None, TimeSliceVector=[1, 2, 3, 4]), "time series"),
        (spect(None, SliceVector=None, AngularViewVector=[1, 2, 3, 4]), "separate views"),
        (spect(None, SliceVector=None, DetectorVector=[1, 2, 1, 2]), "separate views"),
        (
            dict(
                TOP,
                SpacingBetweenSlices=8,
                PerFrameFunctionalGroupsSequence=per_frame(
                    "FrameContentSequence", "TemporalPositionIndex", [1, 2, 3, 4]
                ),
            ),
            "time series",
        ),
    ],
)
def test_a_film_in_one_file_is_no_volume(tmp_path, fields, kind):
    with pytest.raises(InputError, match=rf"a\.dcm is .*{kind}, whose 4 frames"):
        read_scan(save_dicom(tmp_path / "a.dcm", dicom_slice(ARRAY, **fields)))


def test_an_untimed_ultrasound_sweep_is_a_volume(tmp_path):
    scan = read_scan(save_dicom(tmp_path / "a.dcm", dicom_slice(ARRAY, Modality="US")))
    np.testing.assert_array_equal(scan.array, ARRAY)


def test_a_film_that_was_converted_to_nrrd_is_no_volume(tmp_path):
    header = b"NRRD0004\ntype: short\ndimension: 3\nsizes: 5 6 4\nendian: little\nencoding: raw\n"
    (tmp_path / "a.nrrd").write_bytes(header + b"kinds: space space time\n\n" + ARRAY.tobytes())
    with pytest.raises(InputError, match="time series, whose 4 frames"):
        read_scan(tmp_path / "a.nrrd")


def save_files(folder, common, **varying):
    for z, plane in enumerate(ARRAY):
        fields = {**common, **{keyword: values[z] for keyword, values in varying.items()}}
        save_dicom(folder / f"{z}.dcm", dicom_slice(plane, InstanceNumber=z, **fields))
    return folder


TRIGGERS, CLOCK = [0, 40, 80, 120], ["101500", "101501", "101502", "101503"]


@pytest.mark.parametrize(
    "varying",
    [
        dict(TriggerTime=TRIGGERS),
        dict(TemporalPositionIdentifier=[1, 2, 3, 4]),
        dict(AcquisitionTime=CLOCK),
    ],
)
def test_a_film_of_one_slice_is_no_volume(tmp_path, varying):
    with pytest.raises(InputError, match="is a time series"):
        read_scan(save_files(tmp_path, dict(TOP, Modality="MR"), **varying))


@pytest.mark.parametrize(
    ("common", "varying"),
    [
        ({}, dict(TriggerTime=TRIGGERS, ImagePositionPatient=[[0, 0, z] for z in range(4)])),
        (dict(Modality="US"), dict(ImagePositionPatient=[[0, 0, z] for z in range(4)])),
        (dict(ImagePositionPatient=[0, 0, 0]), dict(AcquisitionTime=CLOCK)),
        (TOP, dict(AcquisitionTime=CLOCK, SliceLocation=[0, 3, 6, 9])),
        (TOP, {}),
        (dict(Modality="MG", ImageType=["DERIVED", "PRIMARY", "TOMOSYNTHESIS"]), {}),
    ],
)
def test_slices_that_resemble_a_film_are_a_volume(tmp_path, common, varying):
    np.testing.assert_array_equal(read_scan(save_files(tmp_path, common, **varying)).array, ARRAY)
    assert len(find_scans([tmp_path]).scans) == 1


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_a_volume_that_itk_saved_in_one_file_is_no_film(tmp_path, dtype):
    scan = read_scan(save_volume(tmp_path / "a.dcm", ARRAY.astype(dtype)))
    np.testing.assert_array_equal(scan.array, ARRAY.astype(dtype))


@pytest.mark.parametrize("modality", ["US", "DX", "XA"])
def test_the_stills_of_one_series_are_separate_scans(tmp_path, modality):
    save_files(tmp_path, dict(UNPLACED, Modality=modality))
    assert [path.name for path, _ in find_scans([tmp_path]).scans] == [f"{z}.dcm" for z in range(4)]
    with pytest.raises(InputError, match="separate views"):
        read_scan(tmp_path)


def region(x=0.02, y=0.03, layout=1, units=(3, 3), corner=(4, 5)):
    return item(
        RegionSpatialFormat=layout,
        PhysicalUnitsXDirection=units[0],
        PhysicalUnitsYDirection=units[1],
        PhysicalDeltaX=x,
        PhysicalDeltaY=y,
        RegionLocationMaxX1=corner[0],
        RegionLocationMaxY1=corner[1],
    )


def regions(*items, **fields):
    return dict(Modality="US", SequenceOfUltrasoundRegions=list(items), **fields)


SPECTRUM, M_MODE = region(0.004, -1.5, 3, (4, 7)), region(0.004, 0.05, 2, (4, 3))


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        (regions(region()), (0.3, 0.2)),
        (regions(SPECTRUM, region(), region()), (0.3, 0.2)),
        (regions(region(y=-0.03), M_MODE, PixelSpacing=[1, 1]), (0.3, 0.2)),
        (regions(region(), PixelSpacing=[0.6, 0.4]), (0.6, 0.4)),
        (regions(M_MODE), None),
        (regions(region(units=(0, 0))), None),
        (regions(region(), region(0.04, 0.06)), None),
        (regions(region(corner=(9, 11))), None),
        (dict(ImagerPixelSpacing=[0.3, 0.2]), (0.3, 0.2)),
        (dict(ImagerPixelSpacing=[0.3, 0.2], PixelSpacing=[0, 0]), (0.3, 0.2)),
        (dict(NominalScannedPixelSpacing=[0.3, 0.2]), (0.3, 0.2)),
        (dict(ImagePlanePixelSpacing=[0.3, 0.2]), (0.3, 0.2)),
    ],
)
def test_the_pixel_size_of_a_picture(tmp_path, fields, expected):
    grey = dicom_slice(ARRAY[0], **UNPLACED | fields)
    rgb = noise((6, 5, 3), np.uint8, 256)
    colour = dicom_slice(rgb, PhotometricInterpretation="RGB", **UNPLACED | fields)
    for dataset in (grey, colour):
        spacing = read_scan(save_dicom(tmp_path / "a.dcm", dataset)).spacing
        assert (spacing and spacing[-2:]) == (expected and pytest.approx(expected))


def test_an_ultrasound_mask_that_was_saved_in_pixels_still_fits(tmp_path):
    dataset = dicom_slice(ARRAY[0], **UNPLACED | regions(region()))
    scan = read_scan(save_dicom(tmp_path / "a.dcm", dataset))
    nibabel.save(nibabel.Nifti1Image(MASK[:1].T, np.diag([-1, -1, 1, 1])), tmp_path / "m.nii")
    np.testing.assert_array_equal(read_mask(tmp_path / "m.nii", scan), MASK[:1])
