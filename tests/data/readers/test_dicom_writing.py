"""What a written SEG says of its sources and its segments."""

import highdicom
import imagecodecs
import numpy as np
import pydicom
import pytest
from pydicom import uid
from pydicom.encaps import encapsulate

from dfq_mm.data.labels import LabelScheme
from dfq_mm.data.scans import read_mask, read_scan, write_dicom_seg
from tests.data.annotation_files import item
from tests.data.readers.test_dicom_frames import UNPLACED, spect
from tests.data.scan_files import dicom_slice, noise, save_dicom, save_series

ARRAY = noise((4, 6, 8), np.uint8, 256)
PLACE = ("PlanePositionSequence", "PlaneOrientationSequence", "FrameOfReferenceUID")


def written(tmp_path, source, names=("liver",), **options):
    scan = read_scan(source)
    classes = (scan.array > 100).astype(np.uint8)
    write_dicom_seg(tmp_path / "seg.dcm", classes, scan, ["background", *names], **options)
    np.testing.assert_array_equal(read_mask(tmp_path / "seg.dcm", scan), classes)
    return highdicom.seg.segread(tmp_path / "seg.dcm")


def values(seg, keyword):
    return [element.value for element in seg.iterall() if element.keyword == keyword]


def test_the_patient_and_the_study_are_those_of_the_source(tmp_path):
    identity = dict(
        PatientID="7",
        IssuerOfPatientID="Hôpital Nord",
        PatientIdentityRemoved="YES",
        PatientAge="061Y",
        StudyDescription="Abdomen",
        ReferringPhysicianName="Müller^Jo",
        ClinicalTrialSubjectID="S-12",
        FrameOfReferenceUID="1.9",
        StudyInstanceUID="1.5",
    )
    others = [item(PatientID="8", IssuerOfPatientID="Zürich")]
    fields = dict(identity, SpecificCharacterSet="ISO_IR 100", OtherPatientIDsSequence=others)
    seg = written(tmp_path, save_series(tmp_path / "ct", ARRAY, **fields))
    assert {keyword: seg.get(keyword) for keyword in identity} == identity
    assert seg.OtherPatientIDsSequence[0].IssuerOfPatientID == "Zürich"
    assert seg.LossyImageCompression == "00"
    assert sorted(position[2] for position in values(seg, "ImagePositionPatient")) == [
        *range(140, 150, 3)
    ]


def test_one_lossy_slice_makes_the_seg_lossy(tmp_path):
    folder = save_series(tmp_path / "ct", ARRAY, LossyImageCompression="00")
    lossy = pydicom.dcmread(folder / "i2.dcm")
    lossy.LossyImageCompression, lossy.LossyImageCompressionRatio = "01", 12
    lossy.LossyImageCompressionMethod = "ISO_10918_1"
    lossy.save_as(folder / "i2.dcm")
    seg = written(tmp_path, folder)
    assert (seg.LossyImageCompression, seg.get("LossyImageCompressionRatio")) == ("01", 12)
    assert seg.LossyImageCompressionMethod == "ISO_10918_1"


def test_a_jpeg_is_lossy_though_it_does_not_say_so(tmp_path):
    dataset = dicom_slice(ARRAY[0], **UNPLACED)
    dataset.PixelData = encapsulate([imagecodecs.jpeg_encode(ARRAY[0])])
    dataset["PixelData"].VR = "OB"
    dataset.file_meta.TransferSyntaxUID = uid.JPEGBaseline8Bit
    assert written(tmp_path, save_dicom(tmp_path / "a.dcm", dataset)).LossyImageCompression == "01"


@pytest.mark.parametrize("spacing", [None, [0.2, 0.1]])
@pytest.mark.parametrize("slices", [1, 4])
def test_no_geometry_is_made_up(tmp_path, spacing, slices):
    fields = dict(UNPLACED, ImagePositionPatient=None, ImagerPixelSpacing=spacing)
    if slices == 1:
        fields |= dict(Modality="DX", SOPClassUID=uid.DigitalXRayImageStorageForPresentation)
    seg = written(tmp_path, save_series(tmp_path / "images", ARRAY[:slices], **fields))
    assert not [keyword for keyword in PLACE if values(seg, keyword)]
    assert values(seg, "PixelSpacing") == ([spacing] if spacing else [])
    assert not any(values(seg, "SliceThickness") + values(seg, "SpacingBetweenSlices"))
    for source in map(pydicom.dcmread, (tmp_path / "images").iterdir()):
        plane = seg.get_pixels_by_source_instance([source.SOPInstanceUID], combine_segments=True)
        np.testing.assert_array_equal(plane[0], source.pixel_array > 100)


def test_a_seg_of_nuclear_medicine_lies_on_its_frames(tmp_path):
    source = dicom_slice(ARRAY, **spect(FrameOfReferenceUID="1.9"))
    seg = written(tmp_path, save_dicom(tmp_path / "a.dcm", source))
    heights = [position[2] for position in values(seg, "ImagePositionPatient")]
    placed = dict(zip(values(seg, "ReferencedFrameNumber"), heights, strict=True))
    assert placed == {1: 149, 2: 146, 3: 143, 4: 140}
    assert set(values(seg, "ReferencedSOPClassUID")) == {uid.NuclearMedicineImageStorage}


ANATOMY, ABNORMAL, TISSUE, LEFT, RIGHT = "91723000", "49755003", "85756007", "7771000", "24028007"
LIVER, KIDNEY, NEOPLASM = "10200004", "64033007", "108369006"


def code_values(segment):
    """The category, the type with any side, and any organ with its side."""
    keywords = ("SegmentedPropertyCategoryCode", "SegmentedPropertyTypeCode", "AnatomicRegion")
    items = [entry for keyword in keywords for entry in segment.get(f"{keyword}Sequence", ())]
    return [value for entry in items for value in values(entry, "CodeValue")]


def test_segments_are_coded_by_their_names(tmp_path):
    expected = {
        "Liver": [ANATOMY, LIVER],
        "kidneys": [ANATOMY, KIDNEY],
        "Kidney_L": [ANATOMY, KIDNEY, LEFT],
        "right kidney": [ANATOMY, KIDNEY, RIGHT],
        "left_atrium": [ANATOMY, "82471001"],
        "gall bladder": [ANATOMY, "28231008"],
        "tumour": [ABNORMAL, NEOPLASM],
        "liver_tumor": [ABNORMAL, NEOPLASM, LIVER],
        "left kidney tumour": [ABNORMAL, NEOPLASM, KIDNEY, LEFT],
    }
    for name in ("ventricle", "head", "wall", "not liver", "liver 2", "class_1", "肾", "left", "+"):
        expected[name] = [TISSUE, TISSUE]
    seg = written(tmp_path, save_series(tmp_path / "ct", ARRAY), expected)
    assert {one.SegmentLabel: code_values(one) for one in seg.SegmentSequence} == expected


def test_the_labels_codes_come_first(tmp_path):
    codes = {
        "liver": {"type": ["L1", "99SITE", "Graft"], "category": ["C1", "99SITE", "Transplant"]},
        "Niere": {"type": [KIDNEY, "SCT", "Kidney"]},
    }
    labels = LabelScheme(("background", "liver", "Niere", "cyst"), codes=codes)
    series = save_series(tmp_path / "ct", ARRAY)
    seg = written(tmp_path, series, labels.classes[1:], codes=labels.codes)
    expected = [["C1", "L1"], [ANATOMY, KIDNEY], [ABNORMAL, "367643001"]]
    assert [*map(code_values, seg.SegmentSequence)] == expected
