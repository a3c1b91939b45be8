import os
import re
import shutil

import numpy as np
import pytest

from dfq_mm.data.discovery import listing
from dfq_mm.data.discovery.inputs import find_scans
from dfq_mm.data.errors import InputError
from dfq_mm.data.layouts import load_cases
from tests.data.site_files import picture_sites, save, square, table_of, touch


def pairs(root):
    return {
        str(case): (
            str(case.image.relative_to(root)),
            case.mask and str(case.mask.relative_to(root)),
        )
        for case in load_cases(root).cases
    }


@pytest.mark.parametrize(
    ("case", "image", "mask"),
    [
        ("A/x", "A/images/x.jpg", "A/masks/x.png"),
        ("A/x", "A/Images/x.JPG", "A/Labels/X.PNG"),
        ("A/x", "A/images/x.png", "A/masks/x_mask.png"),
        ("A/x.1", "A/images/x.1.nii.gz", "A/masks/x.1.nrrd"),
        ("Hôpital Est/œil 1", "Hôpital Est/images/œil 1.png", "Hôpital Est/masks/œil 1.png"),
        ("A/é", "A/images/é.png", "A/masks/e\u0301.png"),
        ("HK/Case00", "HK/Case00.nii.gz", "HK/Case00_segmentation.nii.gz"),
        ("BMC/Case00", "BMC/Case00.nii.gz", "BMC/Case00_Segmentation.nii.gz"),
        ("A/07", "A/07/imaging.nii.gz", "A/07/segmentation.nii.gz"),
        ("A/c_3_0000", "A/imagesTr/c_3_0000.nii.gz", "A/labelsTr/c_3.nii.gz"),
        ("A/x", "train/A/images/x.png", "train/A/masks/x.png"),
        ("A/x", "A/images/val/x.png", "A/masks/val/x.png"),
        ("GT/x", "GT/images/x.png", "GT/masks/x.png"),
        ("A/x", "A/img_dir/train/x.jpg", "A/ann_dir/train/x.png"),
        ("A/x", "A/JPEGImages/x.jpg", "A/SegmentationClass/x.png"),
        ("A/x", "A/Training_Input/x.jpg", "A/Training_GroundTruth/x_segmentation.png"),
        ("A/x", "A/raw/x.jpg", "A/masks/x.png"),
        ("A/x", "A/images/x.jpg", "A/lesion masks/x.png"),
        ("A/x", "A/train/x.jpg", "A/train_masks/x_mask.png"),
        ("A/07", "A/07/T2.nii.gz", "A/07/prostate_mask.nii.gz"),
        ("A/07", "A/07/3 t2_tse.nrrd", "A/07/Segmentation-label.nrrd"),
    ],
)
def test_an_image_is_paired_with_its_mask(tmp_path, case, image, mask):
    assert pairs(touch(tmp_path, image, mask)) == {case: (image, mask)}


def test_clutter_is_skipped_in_silence(tmp_path):
    touch(tmp_path, "A/images/x.png", "A/masks/x.png", ".DS_Store", "A/images/._x.png")
    touch(tmp_path, "A/masks/Thumbs.db", "__MACOSX/A/images/y.png", "A/images/notes.txt")
    touch(tmp_path, "A/images/.ipynb_checkpoints/x-checkpoint.png", "A/images/x_pred.png")
    assert list(pairs(tmp_path)) == ["A/x"]
    assert load_cases(tmp_path).notes == ()


def test_fundus_uses_the_crops_and_keeps_same_named_cases_apart(tmp_path):
    for folder in ("train/ROIs", "test/ROIs", "train"):
        touch(tmp_path / "Domain1" / folder, "image/1.png", "mask/1.png")
    table = load_cases(tmp_path)
    assert table.layout == "fundus"
    assert [(case.name, case.split) for case in table.cases] == [
        ("test_1", "test"),
        ("train_1", "train"),
    ]
    assert all(case.mask.parts[-4:-2] == (case.split, "ROIs") for case in table.cases)


def test_the_liver_benchmarks_as_they_unzip(tmp_path):
    chaos, ircad, btcv = "CHAOS/Train_Sets", "IRCAD/3Dircadb1/3Dircadb1.2", "BTCV/RawData"
    touch(tmp_path / chaos, "CT/1/DICOM_anon/i0.dcm", "CT/1/Ground/liver_GT_000.png")
    touch(tmp_path / chaos, "MR/1/T2SPIR/DICOM_anon/i0.dcm", "MR/1/T2SPIR/Ground/i0.png")
    touch(tmp_path, "CHAOS/Test_Sets/CT/3/DICOM_anon/i0.dcm")
    touch(tmp_path / ircad, "PATIENT_DICOM/image_0", "MASKS_DICOM/liver/image_0", "liver_02.jpg")
    touch(tmp_path / ircad, "MASKS_DICOM/livertumor/image_0", "LABELLED_DICOM/image_0")
    touch(tmp_path / btcv, "Training/img/img0001.nii.gz", "Training/label/label0001.nii.gz")
    touch(tmp_path / btcv, "Testing/img/img0061.nii.gz")
    touch(tmp_path / "LiTS", "volume_pt1/volume-10.nii", "segmentations/segmentation-10.nii")
    touch(tmp_path / "LiTS", "Batch 2/volume-1.nii", "Batch 2/segmentation-1.nii")
    touch(tmp_path / "LiTS", "test-volume-1.nii")

    assert pairs(tmp_path) == {
        "BTCV/img0001": (
            f"{btcv}/Training/img/img0001.nii.gz",
            f"{btcv}/Training/label/label0001.nii.gz",
        ),
        "CHAOS/1": (f"{chaos}/CT/1/DICOM_anon", f"{chaos}/CT/1/Ground"),
        "IRCAD/3Dircadb1.2": (f"{ircad}/PATIENT_DICOM", f"{ircad}/MASKS_DICOM/liver"),
        "LiTS/volume-1": ("LiTS/Batch 2/volume-1.nii", "LiTS/Batch 2/segmentation-1.nii"),
        "LiTS/volume-10": (
            "LiTS/volume_pt1/volume-10.nii",
            "LiTS/segmentations/segmentation-10.nii",
        ),
    }
    table = load_cases(tmp_path)
    assert table.layout == "liver"
    for left_out in ("img0061", "Test_Sets", "T2SPIR", "test-volume-1"):
        assert left_out in " ".join(table.notes)


def test_a_dicom_folder_pairs_with_a_folder_of_slices(tmp_path):
    touch(tmp_path / "A", "images/p.1/1.dcm", "images/p.1/2.dcm", "masks/p.1/1.png")
    assert pairs(tmp_path) == {"A/p.1": ("A/images/p.1", "A/masks/p.1")}
    assert load_cases(tmp_path).notes == ()


def test_a_folder_inside_images_is_a_patient(tmp_path):
    names = ("p1/a.png", "p1/b.png", "p2/a.png")
    touch(tmp_path, *(f"A/{role}/{name}" for role in ("images", "masks") for name in names))
    cases = load_cases(tmp_path).cases
    assert {case.name: case.patient for case in cases} == {"p1_a": "p1", "b": "p1", "p2_a": "p2"}
    assert all(case.image.parts[-2:] == case.mask.parts[-2:] for case in cases)


def test_other_folders_that_might_be_patients_are_pointed_out(tmp_path):
    for folder in ("p1", "p2"):
        touch(tmp_path / "A" / folder, "a.png", "a_mask.png", "b.png", "b_mask.png")
    assert "A/p1, A/p2 count as patients only if" in load_cases(tmp_path).notes[0]


def test_class_folders(tmp_path):
    touch(tmp_path, "A/tumour/1.png", "A/stroma/1.png", "B/test/stroma/slide7/x_seg.png", "B/a.png")
    table = load_cases(tmp_path)
    assert (table.task, table.class_names) == ("classification", ("stroma", "tumour"))
    assert [(str(c), c.label, c.patient, c.split) for c in table.cases] == [
        ("A/stroma_1", "stroma", "stroma_1", None),
        ("A/tumour_1", "tumour", "tumour_1", None),
        ("B/x_seg", "stroma", "slide7", "test"),
    ]
    assert "B/a.png" in table.notes[0]


def test_nothing_is_dropped_without_a_word(tmp_path):
    touch(tmp_path / "A", "images/1.png", "masks/1.png", "images/2.png", "masks/3.png")
    touch(tmp_path, "Misnamed/images/1.png", "Misnamed/masks/one.png")
    touch(tmp_path, "New/images/1.png", "Zipped/scans.zip")
    table = load_cases(tmp_path)
    assert [str(case) for case in table.cases if not case.mask] == ["A/2", "Misnamed/1"]
    for left_out in ("A/masks/3.png", "New/images/1.png", "Zipped"):
        assert left_out in " ".join(table.notes)


def test_two_masks_for_one_image_are_refused(tmp_path):
    touch(tmp_path, "A/images/1.png", "A/masks/1.png", "A/masks/1.bmp")
    with pytest.raises(InputError, match=r"1\.bmp, .*1\.png"):
        load_cases(tmp_path)


@pytest.mark.parametrize("files", [(), ("a.png",), ("A/images/1.png", "A/drawn/1.png")])
def test_an_unknown_folder_is_shown_the_layouts(tmp_path, files):
    for path in (touch(tmp_path, *files), tmp_path / "absent"):
        with pytest.raises(InputError, match=r"(?s)cases\.csv.*SITE/images.*SITE/CLASS"):
            load_cases(path)


def test_linked_sites_are_followed_and_loops_end(tmp_path):
    touch(tmp_path / "store", "images/1.png", "masks/1.png")
    (tmp_path / "data").mkdir()
    (tmp_path / "data/A").symlink_to(tmp_path / "store")
    (tmp_path / "store/again").symlink_to(tmp_path / "data")
    assert list(pairs(tmp_path / "data")) == ["A/1"]


def test_too_many_files_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(listing, "MAX_SCANS", 2)
    with pytest.raises(InputError, match="the limit"):
        load_cases(touch(tmp_path, "A/a/1.png", "A/a/2.png", "A/b/1.png"))


@pytest.mark.parametrize("first", [("ISBI", "ISBI_1.5"), ("RUNMC", "BMC")])
def test_prostate_sites_are_in_the_papers_order_under_any_of_their_names(first):
    order = (*first, "I2CVB", "UCL", "BIDMC", "HK")
    table = table_of(*((site, "1") for site in sorted(order)))
    assert table.sites == order
    assert tuple(table.find_site(f"Domain{number}") for number in range(1, 7)) == order
    assert [table.find_site(name) for name in ("runmc", "ISBI_1.5", "hk")] == [*first, "HK"]


def test_an_unknown_site_lists_the_sites():
    with pytest.raises(InputError, match="Site2, Site10"):
        table_of(("Site10", "1"), ("Site2", "1")).find_site("Domain1")


def test_the_fingerprint_follows_the_contents_alone(tmp_path):
    before = load_cases(picture_sites(tmp_path / "here")).fingerprint()
    moved = shutil.move(tmp_path / "here", tmp_path / "there")
    os.utime(moved / "A/masks/1.png", (0, 0))
    assert load_cases(moved).fingerprint() == before
    save(moved / "A/masks/1.png", square(shift=1))
    assert load_cases(moved).fingerprint() != before


def test_each_kind_of_file_that_is_passed_over_is_named(tmp_path):
    touch(tmp_path / "A", "images/1.mhd", "masks/1.nii", "masks/1.vtk", "images/1.json")
    (tmp_path / "A/images/1.mhd").write_text("ElementDataFile = 1.raw\n")
    others = ["images/2.svs", "images/3.img", "images/preview.gif", "ages.xlsx"]
    touch(tmp_path / "A", "images/1.raw", *others, *(f"images/{n}.npy" for n in range(30)))
    assert pairs(tmp_path) == {"A/1": ("A/images/1.mhd", "A/masks/1.nii")}
    notes = " ".join(load_cases(tmp_path).notes)
    assert all(name in notes for name in (*others, "0.npy", "1.vtk"))
    assert not any(name in notes for name in ("1.raw", "1.json"))


def test_drives_vessels_are_its_masks_and_not_its_fields_of_view(tmp_path):
    image, mask = (
        "DRIVE/training/images/21_training.tif",
        "DRIVE/training/1st_manual/21_manual1.gif",
    )
    touch(tmp_path, image, mask, "DRIVE/training/mask/21_training_mask.gif")
    assert pairs(tmp_path) == {"DRIVE/21_training": (image, mask)}
    assert "training/mask" in load_cases(tmp_path).notes[0]


def test_case_folders_that_pass_for_classes_are_pointed_out(tmp_path):
    touch(tmp_path, *(f"A/{case}/{name}.nii" for case in "12" for name in ("t2", "liver")))
    assert "folders are cases" in load_cases(tmp_path).notes[0]


def test_loosely_named_folders_keep_their_splits_and_patients(tmp_path):
    folders = ("train_images", "train_masks", "val_images", "val_masks", "test_images")
    touch(tmp_path, *(f"A/{folder}/{folder[:2]}7/1.png" for folder in folders))
    table = load_cases(tmp_path)
    assert [(c.split, c.patient, c.mask.parts[-3]) for c in table.cases] == [
        ("train", "tr7", "train_masks"),
        ("val", "va7", "val_masks"),
    ]
    assert "test_images" in table.notes[0]


@pytest.mark.parametrize(
    "files",
    [
        ("B/images/1.png", "B/predicted_masks/1.png"),
        ("B/images/1.png", "B/new_masks/1.png", "B/new_masks/predictions.json"),
        ("B/images/1.png", "B/fov_masks/1.png"),
        ("B/overlays/1.png", "B/lesion_masks/1.png"),
        ("B/1/t2.nii", "B/1/auto_seg.nii"),
    ],
)
def test_what_a_model_or_a_viewer_wrote_is_not_paired(tmp_path, files):
    table = load_cases(touch(tmp_path, "A/images/1.png", "A/masks/1.png", *files))
    assert [str(case) for case in table.cases if case.mask] == ["A/1"]


def test_masks_that_fit_two_folders_are_refused(tmp_path):
    with pytest.raises(InputError, match="those of ADC, T2"):
        load_cases(touch(tmp_path, "A/T2/1.nii", "A/ADC/1.nii", "A/masks/1.nii"))


def test_classes_with_like_names_stay_classes(tmp_path):
    for number, names in enumerate((("band", "seg_x"), ("label_0", "label_1"), ("sub1", "sub2"))):
        root = touch(tmp_path / str(number), *(f"A/{name}/1.png" for name in names))
        assert (load_cases(root).class_names, load_cases(root).notes) == (names, ())


@pytest.mark.parametrize(
    "folders",
    [
        ("GT/benign", "GT/malignant", "KCH/benign", "KCH/malignant"),
        ("A/blurred", "A/clean", "A/with_annotations"),
        ("A/hyper_segmentation", "A/normal"),
    ],
)
def test_a_site_or_a_class_with_a_name_like_masks_keeps_its_images(tmp_path, folders):
    noise = np.random.default_rng(0).integers(0, 256, (16, 16), np.uint8)
    files = [save(tmp_path / folder / "1.png", noise) for folder in folders]
    assert [case.image for case in load_cases(tmp_path).cases] == files
    assert [path for path, _ in find_scans([tmp_path]).scans] == files


def test_loosely_named_masks_may_be_jpegs(tmp_path):
    rows, columns = np.indices((64, 64))
    mask = np.uint8(255) * (np.hypot(rows - 30, columns - 33) < 21)
    image = save(tmp_path / "A/photos/1.jpg", np.uint8(rows + 2 * columns))
    mask = save(tmp_path / "A/lesion_masks/1.jpg", mask, quality=60)
    assert [(case.image, case.mask) for case in load_cases(tmp_path).cases] == [(image, mask)]
    assert find_scans([tmp_path]).masks == [mask.parent]


def test_masks_that_pair_with_nothing_are_named_as_the_cause(tmp_path):
    table = load_cases(touch(tmp_path / "a", "A/my_images/a.png", "A/my_masks/b.png"))
    assert "my_masks is taken as a class" in table.notes[0]
    with pytest.raises(InputError, match=r"b\.png, pair with no image"):
        load_cases(touch(tmp_path / "b", "A/images/a.png", "A/masks/b.png"))


def test_class_folders_directly_under_train_are_one_site(tmp_path):
    table = load_cases(touch(tmp_path / "Leeds", "train/x/1.png", "train/y/2.png", "test/x/3.png"))
    assert [(c.site, c.label, c.split) for c in table.cases] == [
        ("Leeds", "x", "train"),
        ("Leeds", "y", "train"),
        ("Leeds", "x", "test"),
    ]


@pytest.mark.parametrize("site", ["", "Leeds"])
def test_sites_or_classes_inside_the_images_folder_are_pointed_out(tmp_path, site):
    files = (f"{role}/{s}/{n}.png" for role in ("images", "masks") for s in "AB" for n in "123")
    touch(tmp_path / site, *files)
    assert "A, B counts as one patient" in load_cases(tmp_path).notes[0]


@pytest.mark.parametrize(
    ("header", "row", "note"),
    [
        ("mask,label", "m.png,benign", "its labels are not used"),
        ("mask,lesion_id", "m.png,0412", "If lesion_id says whose case it is"),
        ("Diagnosis,image_id", "benign,7", r"not used: image_id\.$"),
    ],
)
def test_a_table_says_what_it_leaves_unused(tmp_path, header, row, note):
    (tmp_path / "cases.csv").write_text(f"site,image,{header}\nA,1.png,{row}")
    assert re.search(note, load_cases(tmp_path).notes[0])
