import re

import highdicom
import numpy as np
import pydicom
import pytest
from matplotlib.path import Path as Polygon

from dfq_mm.data.cases import Case
from dfq_mm.data.checks import check_cases
from dfq_mm.data.discovery.inputs import find_scans
from dfq_mm.data.discovery.matching import match_predictions
from dfq_mm.data.errors import InputError
from dfq_mm.data.labels import FUNDUS, LabelScheme
from dfq_mm.data.layouts import load_cases
from dfq_mm.data.readers.dicom.polygons import fill
from dfq_mm.data.scans import read_annotation, read_mask, read_scan, write_dicom_seg
from dfq_mm.data.storage.files import write_json
from dfq_mm.metrics.scoring import score_folder
from tests.data.annotation_files import AFFINE, item, outlines, save_rtstruct, save_seg, save_slicer
from tests.data.scan_files import (
    dicom_slice,
    noise,
    save_dicom,
    save_picture,
    save_series,
    save_volume,
)

SHAPE = (4, 11, 13)


def box(*slices):
    inside = np.zeros(SHAPE, bool)
    inside[slices] = True
    return inside


LIVER, SPLEEN = box(*np.s_[1:4, 1:7, 2:9]), box(*np.s_[1:3, 8:10, 9:12])
TUMOUR, VESSEL = box(*np.s_[2:3, 3:5, 4:6]), box(*np.s_[2:3, 5:9, 3:4])
TOOLS = ("seg", "rtstruct", "slicer", "organs")


def save_mask(stem, segments, tool):
    if tool == "seg":
        return save_seg(stem.with_suffix(".dcm"), segments)
    if tool == "rtstruct":
        lines = {name: outlines(layer) for name, layer in segments.items()}
        return save_rtstruct(stem.with_suffix(".dcm"), lines)
    if tool == "slicer":
        overlap = sum(layer.astype(int) for layer in segments.values()).max() > 1
        return save_slicer(stem.with_suffix(".seg.nrrd"), segments, layered=overlap)
    for name, layer in segments.items():
        save_volume(stem / f"{name}.nii.gz", layer.astype(np.uint8))
    return stem


def data_set(root, tool, *cases):
    for number, segments in enumerate(cases):
        save_series(root / f"A/images/{number}", noise(SHAPE, seed=number))
        save_mask(root / f"A/masks/{number}", segments, tool)
    return load_cases(root)


def decoded(table, labels):
    return [labels.read(case, read_scan(case.image)) for case in table.cases]


@pytest.fixture(scope="module")
def scan(tmp_path_factory):
    folder = tmp_path_factory.mktemp("series")
    return read_scan(save_series(folder, noise(SHAPE), FrameOfReferenceUID="1.9"))


@pytest.mark.parametrize("tool", TOOLS)
def test_names_are_the_classes_however_each_case_numbers_them(tmp_path, tool):
    cases = (
        {"liver": LIVER, "spleen": SPLEEN},
        {"Spleen": SPLEEN},
        {"spleen": SPLEEN, "Liver": LIVER},
    )
    table = data_set(tmp_path, tool, *cases)
    report = check_cases(table)
    assert (report.errors, len(report.warnings)) == ((), tool == "organs")
    assert report.labels.classes == ("background", "liver", "spleen")
    assert report.sites["A"]["classes"] == {"liver": 2, "spleen": 3}
    both = LIVER + 2 * SPLEEN
    np.testing.assert_array_equal(decoded(table, report.labels), [both, 2 * SPLEEN, both])


@pytest.mark.parametrize("tool", TOOLS)
def test_nested_segments_become_regions(tmp_path, tool):
    table = data_set(tmp_path, tool, {"cyst": TUMOUR, "liver": LIVER})
    labels = check_cases(table).labels
    assert labels.structures == {"liver": (1, 2), "cyst": (2,)}
    np.testing.assert_array_equal(decoded(table, labels), [LIVER + 1 * TUMOUR])
    stored = read_mask(table.cases[0].mask, read_scan(table.cases[0].image))
    np.testing.assert_array_equal(stored, 2 * LIVER - TUMOUR)
    flat = LabelScheme(labels.classes)
    assert "cyst, liver overlap" in check_cases(table, flat).errors[0]


@pytest.mark.parametrize("tool", TOOLS)
def test_other_overlaps_are_refused_by_name_until_the_labels_settle_them(tmp_path, tool, scan):
    table = data_set(tmp_path, tool, {"liver": LIVER, "spleen": SPLEEN, "vessel": VESSEL})
    assert "liver, vessel overlap" in check_cases(table).errors[0]
    with pytest.raises(InputError, match="liver, vessel overlap"):
        read_mask(table.cases[0].mask, scan)
    settings = dict(classes=["background", "organ", "vein"])
    assert "segments liver, spleen, vessel" in check_cases(table, LabelScheme(**settings)).errors[0]
    labels = LabelScheme(**settings, segments={"liver": "organ", "Vessel": 2, "other": 0})
    assert LabelScheme.from_dict(labels.to_dict()) == labels
    np.testing.assert_array_equal(decoded(table, labels), [np.where(VESSEL, 2, LIVER)])


@pytest.mark.parametrize("tool", TOOLS)
def test_a_case_without_an_organ_of_the_others_is_named(tmp_path, tool):
    table = data_set(tmp_path, tool, *[{"liver": LIVER, "spleen": SPLEEN}] * 3, {"liver": LIVER})
    assert any(re.search("for spleen.* of A/3,", text) for text in check_cases(table).warnings)
    liver = LabelScheme(("background", "liver"), segments={"other": 0})
    assert check_cases(table, liver).warnings == ()


def test_score_names_a_missing_organ_file_until_an_empty_one_stands_for_it(tmp_path):
    table = data_set(tmp_path, "organs", {"liver": LIVER, "spleen": SPLEEN}, {"liver": LIVER})
    predicted = save_volume(tmp_path / "out/1.nii", (LIVER + 2 * SPLEEN).astype(np.uint8))
    options = dict(cases=table.cases[1:], files={table.cases[1]: predicted})
    assert "spleen in the masks of A/1" in "".join(
        score_folder(tmp_path, table, **options).warnings
    )
    save_volume(tmp_path / "A/masks/1/spleen.nii.gz", np.zeros(SHAPE, np.uint8))
    assert score_folder(tmp_path, table, **options).warnings == ()


def test_a_picture_for_each_structure(tmp_path):
    save_picture(tmp_path / "A/images/1.png", noise(SHAPE[1:], np.uint8))
    for name, layer in (("1_disc", LIVER), ("cup_mask", TUMOUR)):
        save_picture(tmp_path / f"A/masks/1/{name}.png", layer[2])
    np.testing.assert_array_equal(decoded(load_cases(tmp_path), FUNDUS), [LIVER[2] + 1 * TUMOUR[2]])


def test_slicers_values_still_serve_and_check_says_when_they_do(tmp_path):
    table = data_set(tmp_path, "slicer", {"Leber": LIVER, "Milz": SPLEEN})
    labels = LabelScheme(("background", "liver", "spleen"))
    np.testing.assert_array_equal(decoded(table, labels), [LIVER + 2 * SPLEEN])
    assert "Leber as liver (A/0), Milz as spleen" in check_cases(table, labels).warnings[0]


def test_a_segment_that_is_read_by_two_numbers_is_refused(tmp_path):
    cases = {"Leber": LIVER, "Milz": SPLEEN}, {"Milz": SPLEEN, "Leber": LIVER}
    labels = LabelScheme(("background", "liver", "spleen"))
    errors = check_cases(data_set(tmp_path, "slicer", *cases), labels).errors
    assert "Leber has different numbers in A/0, A/1" in "".join(errors)


def test_masks_without_names_among_named_ones_are_pointed_out(tmp_path):
    data_set(tmp_path, "slicer", {"liver": LIVER, "spleen": SPLEEN})
    save_volume(tmp_path / "A/images/9.nii", noise(SHAPE, seed=9))
    save_volume(tmp_path / "A/masks/9.nii", LIVER.astype(np.uint8))
    assert "A/9 do not, and are read as 1 liver" in check_cases(load_cases(tmp_path)).warnings[0]


def test_slicers_layers_may_outnumber_channels(tmp_path, scan):
    rows = {f"row {y}": box(*np.s_[:, y:, :]) for y in range(11)}
    mask = read_mask(save_slicer(tmp_path / "a.seg.nrrd", rows, layered=True), scan)
    np.testing.assert_array_equal(mask[0, :, 0], range(1, 12))


def test_a_folder_of_organs_beside_the_scan(tmp_path):
    for case in ("s1", "s2"):
        save_volume(tmp_path / f"A/{case}/ct.nii.gz", noise(SHAPE))
        save_mask(
            tmp_path / f"A/{case}/segmentations", {"liver": LIVER, "spleen": SPLEEN}, "organs"
        )
    table = load_cases(tmp_path)
    assert [(str(case), case.mask.name) for case in table.cases] == [
        ("A/s1", "segmentations"),
        ("A/s2", "segmentations"),
    ]
    before = table.fingerprint()
    save_volume(tmp_path / "A/s1/segmentations/liver.nii.gz", (LIVER + 2 * SPLEEN).astype(np.uint8))
    assert table.fingerprint() != before
    assert "liver.nii.gz holds several labels" in check_cases(table).errors[0]


@pytest.mark.parametrize("pattern", ["1_{}.nii", "{}/1.nii"])
def test_scattered_organs_are_named_with_the_remedy(tmp_path, pattern):
    save_volume(tmp_path / "A/images/1.nii", noise(SHAPE))
    for organ in ("liver", "spleen"):
        save_volume(tmp_path / "A/masks" / pattern.format(organ), LIVER.astype(np.uint8))
    with pytest.raises(InputError, match=r"liver.*spleen.*masks/1/, or merge"):
        load_cases(tmp_path)


@pytest.mark.parametrize("place", ["CT/RS.1.dcm", "300-drawn/1-1.dcm", "RS.dcm", "SEG/1.dcm"])
def test_an_annotation_finds_its_series_whatever_it_is_called(tmp_path, place):
    for number in (1, 2):
        patient, series = tmp_path / f"A/p{number}", f"1.2.{number}"
        save_series(patient / "CT", noise(SHAPE, seed=number), SeriesInstanceUID=series)
        save_rtstruct(patient / place, {"liver": outlines(LIVER)}, series=series)
    table = load_cases(tmp_path)
    report = check_cases(table)
    assert report.errors == report.warnings == ()
    np.testing.assert_array_equal(decoded(table, report.labels), [LIVER, LIVER])
    assert [path.name for path, _ in find_scans([tmp_path]).scans] == ["CT", "CT"]


def test_series_in_class_folders_stay_classes_though_they_are_annotated(tmp_path):
    for number, label in enumerate(("benign", "malignant") * 2):
        folder = save_series(tmp_path / f"A/{label}/p{number}", noise(SHAPE, seed=number))
        save_rtstruct(folder / "RS.dcm", {"liver": outlines(LIVER)})
    table = load_cases(tmp_path)
    assert table.task == "classification"
    assert "RS.dcm" in check_cases(table).warnings[0]


def test_a_seg_of_each_kind_and_on_part_of_the_slice(tmp_path, scan):
    segments = {"liver": LIVER, "spleen": SPLEEN}
    shifted = AFFINE @ (np.eye(4) + np.outer((2, 1, 0, 0), (0, 0, 0, 1)))
    fractions = {name: layer * 150 + 20 for name, layer in segments.items()}
    for own, options in (
        (segments, dict(kind="LABELMAP")),
        (fractions, dict(kind="FRACTIONAL", MaximumFractionalValue=200)),
        ({name: layer[:, 1:, 2:] for name, layer in segments.items()}, dict(affine=shifted)),
        (
            {name: layer[:, 1:, 2:-1][:, :, :8] for name, layer in {"liver": LIVER}.items()},
            dict(affine=shifted),
        ),
    ):
        mask = read_mask(save_seg(tmp_path / "a.dcm", own, **options), scan)
        np.testing.assert_array_equal(mask, LIVER + 2 * SPLEEN * ("spleen" in own))


def test_a_folder_with_a_seg_for_each_organ(tmp_path, scan):
    save_seg(tmp_path / "a.dcm", {"liver": LIVER})
    save_seg(tmp_path / "b.dcm", {"spleen": SPLEEN})
    mask = read_annotation(tmp_path, scan)
    assert mask.segments.names == {1: ("liver",), 2: ("spleen",)}
    np.testing.assert_array_equal(mask.values, LIVER + 2 * SPLEEN)


def test_an_annotation_of_another_series_is_refused(tmp_path, scan):
    between = AFFINE + np.outer((0, 0, 1.5, 0), (0, 0, 0, 1))
    other = dict(series="1.7", FrameOfReferenceUID="1.8")
    for path, cause in (
        (save_seg(tmp_path / "a.dcm", {"liver": LIVER}, between), "not on the grid"),
        (save_seg(tmp_path / "b.dcm", {"liver": LIVER}, **other), "another series"),
        (save_rtstruct(tmp_path / "c.dcm", {"liver": outlines(LIVER + VESSEL)}, between), "lie on"),
    ):
        with pytest.raises(InputError, match=f"{path.name}.* {cause}"):
            read_mask(path, scan)


@pytest.mark.parametrize("tool", ["seg", "rtstruct"])
@pytest.mark.parametrize("kept", [0.3, 0.6, 0.8, 0.97])
def test_a_truncated_annotation_is_named(tmp_path, scan, tool, kept):
    path = save_mask(tmp_path / "cut", {"liver": LIVER, "spleen": SPLEEN}, tool)
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * kept)])
    with pytest.raises(InputError, match=r"cut\.dcm"):
        read_mask(path, scan)


def test_contours_with_holes_through_centres_and_points(tmp_path, scan):
    square = [(2, 1, 1), (8, 1, 1), (8, 6, 1), (2, 6, 1)]
    structures = {"ring": [*outlines(LIVER & ~TUMOUR)[1:], square], "marker": [[(1, 1, 1)]]}
    mask = read_annotation(save_rtstruct(tmp_path / "a.dcm", structures), scan)
    np.testing.assert_array_equal(mask.values, LIVER & ~TUMOUR)
    assert "points or open lines in marker" in mask.notes[0][1]


def test_filling_agrees_with_matplotlib_away_from_the_line():
    generator = np.random.default_rng(0)
    centres = np.argwhere(np.ones((40, 50)))
    for _ in range(10):
        angles, radii = np.sort(generator.uniform(0, 6.28, 12)), generator.uniform(8, 30, 12)
        corners = 22 + radii[:, None] * np.column_stack([np.sin(angles), np.cos(angles)])
        nudges = [(0, 0), (0.03, 0.03), (-0.03, 0.03), (0.03, -0.03), (-0.03, -0.03)]
        inside = np.array([Polygon(corners).contains_points(centres + own) for own in nudges])
        sure = inside.all(axis=0) == inside.any(axis=0)
        np.testing.assert_array_equal(fill([corners], (40, 50)).ravel()[sure], inside[0][sure])


NAMES = ("background", "liver", "肾", "spleen")
CLASSES = (LIVER + 3 * SPLEEN).astype(np.uint8)


@pytest.mark.parametrize(
    "fields",
    [
        dict(PatientName="Müller^Jo", SpecificCharacterSet="ISO_IR 100", StudyInstanceUID="1.5"),
        dict(SeriesInstanceUID=None, PatientSex="U", step=(0, 0, -3)),
        dict(ImageOrientationPatient=[1, 0, 0, 0, 0.96, 0.28]),
        dict(ImageOrientationPatient=[0, 1, 0, 0, 0, -1], step=(2, 0, 0)),
        dict(ImagePositionPatient=None, ImageOrientationPatient=None, PixelSpacing=None),
    ],
)
def test_a_written_seg_reads_back_and_refers_to_its_slices(tmp_path, fields):
    scan = read_scan(save_series(tmp_path / "ct", CLASSES + np.int16(0), [2, 0, 3, 1], **fields))
    write_dicom_seg(tmp_path / "seg.dcm", scan.array, scan, NAMES)
    np.testing.assert_array_equal(read_mask(tmp_path / "seg.dcm", scan), scan.array)
    case = Case("A", "1", scan.path, tmp_path / "seg.dcm")
    np.testing.assert_array_equal(LabelScheme(NAMES).read(case, scan), scan.array)

    seg = highdicom.seg.segread(tmp_path / "seg.dcm")
    assert [segment.SegmentLabel for segment in seg.SegmentSequence] == [*NAMES[1:]]
    assert seg.PatientName == fields.get("PatientName", "")
    for source in map(pydicom.dcmread, scan.path.iterdir()):
        options = dict(combine_segments=True, assert_missing_frames_are_empty=True)
        plane = seg.get_pixels_by_source_instance([source.SOPInstanceUID], **options)
        np.testing.assert_array_equal(plane[0], source.pixel_array)


def test_a_seg_for_an_empty_mask_a_photograph_and_a_multi_frame_file(tmp_path, scan):
    frames = dicom_slice(noise(SHAPE))
    frames.PerFrameFunctionalGroupsSequence = [
        item(PlanePositionSequence=[item(ImagePositionPatient=[0, 0, -2 * z])]) for z in range(4)
    ]
    photograph = dicom_slice(noise((*SHAPE[1:], 3), np.uint8), PhotometricInterpretation="RGB")
    for like, classes in (
        (scan, 0 * CLASSES),
        (read_scan(save_dicom(tmp_path / "photograph.dcm", photograph)), CLASSES[2]),
        (read_scan(save_dicom(tmp_path / "frames.dcm", frames)), CLASSES),
    ):
        write_dicom_seg(tmp_path / "seg.dcm", classes, like, NAMES)
        np.testing.assert_array_equal(read_mask(tmp_path / "seg.dcm", like), classes)
    seg = highdicom.seg.segread(tmp_path / "seg.dcm")
    by_frame = seg.get_pixels_by_source_frame(
        frames.SOPInstanceUID, [1, 2, 3], combine_segments=True
    )
    np.testing.assert_array_equal(by_frame, CLASSES[:0:-1])


def test_a_seg_beside_a_listed_prediction_is_no_second_one(tmp_path):
    table = data_set(tmp_path / "data", "seg", {"liver": LIVER})
    listed = save_volume(tmp_path / "out/0.nii.gz", CLASSES)
    save_seg(tmp_path / "out/0.dcm", {"liver": LIVER})
    outputs = [{"input": str(table.cases[0].image), "mask": listed.name}]
    write_json(tmp_path / "out/predictions.json", {"dfq_mm": "", "outputs": outputs, "failed": []})
    assert match_predictions(tmp_path / "out", table).files == {table.cases[0]: listed}


def test_only_dicom_takes_a_seg(tmp_path):
    scan = read_scan(save_volume(tmp_path / "a.nii", noise(SHAPE)))
    with pytest.raises(InputError, match=r"a\.nii is not DICOM"):
        write_dicom_seg(tmp_path / "seg.dcm", CLASSES, scan, NAMES)


def test_binary_labels_do_not_merge_a_target_into_the_body(tmp_path):
    table = data_set(tmp_path, "organs", {"BODY": box(), "CTV": TUMOUR})
    (error,) = check_cases(table, LabelScheme(("background", "prostate"), "binary")).errors
    assert "BODY, CTV" in error


def test_numbered_organs_keep_their_numbers_and_a_preview_is_passed_over(tmp_path):
    table = data_set(tmp_path, "organs", *[{"rib_1": LIVER, "rib_2": SPLEEN}] * 3)
    save_picture(tmp_path / "A/masks/1/preview.png", noise((5, 5)).astype(np.uint8))
    report = check_cases(table)
    assert (report.errors, report.labels.classes) == ((), ("background", "rib_1", "rib_2"))
    assert any("preview.png" in warning for warning in report.warnings)


def test_a_prediction_is_scored_by_its_segments_names(tmp_path):
    table = data_set(tmp_path / "data", "slicer", {"liver": LIVER, "spleen": SPLEEN})
    other = save_mask(tmp_path / "other", {"spleen": SPLEEN, "liver": LIVER}, "slicer")
    rows = score_folder(tmp_path, table, files={table.cases[0]: other}).rows
    assert [row.scores["dice"] for row in rows] == [1, 1]
