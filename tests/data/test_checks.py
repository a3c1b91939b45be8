import shutil
import tracemalloc

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

from dfq_mm.data.case_facts import facts
from dfq_mm.data.checks import check_cases
from dfq_mm.data.errors import InputError
from dfq_mm.data.labels import FUNDUS, LabelScheme
from dfq_mm.data.layouts import load_cases
from dfq_mm.data.splits import split_cases
from dfq_mm.data.synthetic import make_sites
from tests.data.scan_files import dicom_slice, save_dicom, save_series
from tests.data.site_files import noise, picture_sites, save, square

TWO = LabelScheme(("background", "organ"))


def check(root, labels=TWO, target=None):
    table = load_cases(root)
    return check_cases(table, labels, target and split_cases(table, target))


def test_the_description_of_a_site(tmp_path):
    for name, depth, zone in (("Case00", 2, 1), ("Case01", 3, 2)):
        image = noise(name, (depth, 16, 16)).astype(np.int16).clip(10, 200) - 100
        save(tmp_path / f"BMC/{name}.nii.gz", image, (0.5, 0.5, depth))
        mask = np.stack([square(1, zone)] * depth)
        save(tmp_path / f"BMC/{name}_segmentation.nii.gz", mask, (0.5, 0.5, depth))
    report = check(tmp_path, None)
    assert report.errors == report.warnings == ()
    assert report.sites["BMC"] == {
        "cases": 2,
        "patients": 2,
        "splits": {},
        "shape": {"min": [2, 16, 16], "max": [3, 16, 16]},
        "spacing": {"min": [2, 0.5, 0.5], "max": [3, 0.5, 0.5]},
        "channels": [1],
        "pixel_types": ["int16"],
        "intensity": [-90, 100],
        "label_values": [0, 1, 2],
        "classes": {"class_1": 2, "class_2": 1},
    }


def test_every_problem_is_in_one_message(tmp_path):
    names = ("cut", "flat", "nan", "odd", "small", "bare", "good")
    site = picture_sites(tmp_path, sites="A", names=names) / "A"
    (site / "images/cut.png").write_bytes((site / "images/cut.png").read_bytes()[:90])
    save(site / "images/flat.png", np.full((16, 16, 3), (9, 8, 7), np.uint8))
    (site / "images/nan.png").unlink()
    save(site / "images/nan.tif", np.where(square(), np.nan, 1).astype(np.float32))
    save(site / "masks/odd.png", square(7))
    save(site / "masks/small.png", square()[:12])
    (site / "masks/bare.png").unlink()
    for _ in ("read", "remembered"):
        with pytest.raises(InputError, match="6 problems") as raised:
            check(tmp_path).raise_errors()
        for cause in (
            r"cut\.png.*truncated",
            r"flat\.png is constant",
            r"nan\.tif.*NaN",
            r"odd\.png holds the value 7",
            r"masks/small\.png.*images/small\.png",
            r"bare\.png has no mask",
        ):
            raised.match(cause)


def test_missing_files_of_a_table_are_all_named(tmp_path):
    (tmp_path / "cases.csv").write_text("site,image,mask\nA,1.png,2.png\nA,3.png,4.png\n")
    errors = check(tmp_path, None).errors
    assert [f"{i}.png does not exist" in error for i, error in enumerate(errors, 1)] == [True] * 4


def test_index_masks_are_refused_under_the_fundus_rule(tmp_path):
    assert "would read as cup" in check(picture_sites(tmp_path, square(1, 2)), FUNDUS).errors[0]
    assert not check(picture_sites(tmp_path, square(128, 0, 255)), FUNDUS).errors


def test_one_image_at_two_sites_stops_the_runs_that_it_would_flatter(tmp_path):
    picture_sites(tmp_path, sites="ABC")
    (tmp_path / "B/images/2.png").unlink()
    Image.open(tmp_path / "A/images/1.png").convert("RGB").save(tmp_path / "B/images/2.bmp")
    for target in (None, "A", "B"):
        (error,) = check(tmp_path, target=target).errors
        assert all(word in error for word in ("Leak", "A/1", "B/2"))
    between_sources = check(tmp_path, target="C")
    assert not between_sources.errors
    assert "A/1" in between_sources.warnings[0]


def test_a_repeat_within_a_site_is_reported_and_does_not_stop_training(tmp_path):
    picture_sites(tmp_path)
    shutil.copy(tmp_path / "A/images/1.png", tmp_path / "A/images/2.png")
    report = check(tmp_path, target="B")
    assert not report.errors
    assert "Duplicate images: A/1 (train), A/2 (train)." in report.warnings[0]


def test_a_patient_in_training_and_validation_is_a_leak(tmp_path):
    picture_sites(tmp_path)
    rows = [("A", 1, "p", "train"), ("A", 2, "p", "val"), ("B", 1, "p", "")]
    (tmp_path / "cases.csv").write_text(
        "site,image,mask,patient,split\n"
        + "".join(f"{s},{s}/images/{n}.png,{s}/masks/{n}.png,{p},{x}\n" for s, n, p, x in rows)
    )
    for target in (None, "B"):
        report = check(tmp_path, target=target)
        assert "patient p of A is in train and val" in report.errors[0]
        assert "p (A, B)" in report.warnings[0]


def test_a_resized_recompressed_copy_is_found_among_many(tmp_path):
    def texture(seed):
        smooth = ndimage.gaussian_filter(noise(seed, (64, 64)).astype(float), 2)
        return np.clip((smooth - 128) * 4 + 128, 0, 255).astype(np.uint8)

    for index in range(100):
        save(tmp_path / "AB"[index % 2] / "xy"[index // 50] / f"{index}.png", texture(index))
    assert check(tmp_path, None).warnings == ()
    copy = np.asarray(Image.fromarray(texture(10)).resize((100, 100))) // 2
    save(tmp_path / "B/x/copy.jpg", copy, quality=60)
    (warning,) = check(tmp_path, None).warnings
    assert "A/10, B/copy." in warning


def test_shared_anatomy_is_no_leak(tmp_path):
    report = check(make_sites("ct", tmp_path / "ct", cases_per_site=3), None)
    assert report.errors == report.warnings == ()


@pytest.mark.parametrize(
    ("mask", "labels", "doubt"),
    [
        (square(0), TWO, "organ is absent from B"),
        (square(0, background=255), TWO, "foreground in every corner"),
        (noise(0) % 5 * square(), LabelScheme(TWO.classes, "binary"), "merges several labels"),
        (square(), LabelScheme(TWO.classes, site_label_maps={"Typo": "binary"}), "names Typo"),
    ],
)
def test_doubtful_masks_get_a_warning(tmp_path, mask, labels, doubt):
    picture_sites(picture_sites(tmp_path, sites="A"), mask, sites="B")
    report = check(tmp_path, labels)
    assert not report.errors
    assert doubt in " ".join(report.warnings)


def test_a_map_that_erases_every_mask_stops_training(tmp_path):
    labels = LabelScheme(TWO.classes, {6: 1, "other": 0})
    assert "No training mask" in check(picture_sites(tmp_path), labels, "B").errors[0]


def test_class_names_are_checked(tmp_path):
    for name in ("A/stroma/1.png", "A/tumour/1.png", "B/Stroma/1.png"):
        save(tmp_path / name, noise(name))
    assert "spelt 'stroma' and 'Stroma'" in check(tmp_path, None).errors[0]
    assert "'Stroma' of B/1" in check(tmp_path, LabelScheme(("stroma", "tumour"))).errors[0]
    assert "no masks" in check_cases(load_cases(tmp_path), TWO, task="segmentation").errors[0]


def test_only_changed_files_are_read_again(tmp_path, monkeypatch):
    first = check(picture_sites(tmp_path))
    opened, read_case = [], facts.read_case
    monkeypatch.setattr(
        facts, "read_case", lambda case: opened.append(case.image) or read_case(case)
    )
    assert check(tmp_path) == first
    assert opened == []
    save(tmp_path / "B/masks/1.png", square(3))
    assert "the value 3" in check(tmp_path).errors[0]
    assert opened == [tmp_path / "B/images/1.png"]


def test_a_damaged_or_unwritable_cache_changes_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("DFQ_MM_CACHE", str(tmp_path / "cache"))
    first = check(picture_sites(tmp_path / "data"))
    (memo,) = (tmp_path / "cache").rglob("*.json")
    memo.write_text("{")
    assert check(tmp_path / "data") == first
    monkeypatch.setenv("DFQ_MM_CACHE", str(memo))
    assert check(tmp_path / "data") == first


def test_memory_does_not_grow_with_the_pixels(tmp_path):
    peaks = []
    for count in (2, 2, 20):
        root = tmp_path / str(len(peaks))
        for index in range(count):
            save(root / "A" / "xy"[index % 2] / f"{index}.bmp", noise(index, (512, 512)))
        tracemalloc.start()
        check(root, None)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < 2 * 512 * 512


@pytest.mark.parametrize("name", ["fundus", "prostate", "histology"])
def test_real_sets_can_be_trained_with_any_target(real_data, name):
    table = load_cases(real_data / name)
    report = check_cases(table)
    assert (len(report.sites), report.errors) == (4, ())
    for site in table.sites:
        split = split_cases(table, site)
        assert len(split.source_sites) == 3
        assert not check_cases(table, report.labels, split).errors


@pytest.mark.parametrize(
    ("name", "classes"), [("dofe_800", {"rim", "cup"}), ("chaos_dicom_png", {"liver"})]
)
def test_published_files_pass(real_data, name, classes):
    report = check_cases(load_cases(real_data / "formats" / name))
    assert report.errors == report.warnings == ()
    assert all(set(site["classes"]) == classes for site in report.sites.values())


def test_padding_and_metal_in_ct_are_named(tmp_path):
    for name, extreme in (("A/1", 0), ("A/2", 1400), ("A/3", 3071), ("B/4", -3024), ("B/5", -2048)):
        image = np.stack([np.where(square(), noise(name), np.int16(-1024))] * 2)
        image[0, 0, :2] = extreme, 1000
        save(tmp_path / f"{name}.nii", image)
        save(tmp_path / f"{name}_seg.nii", np.stack([square()] * 2))
    padding, metal = check(tmp_path).warnings
    assert "down to -3024 in site B (B/4, B/5)." in padding
    assert "up to 3071 in A/3." in metal
    assert check_cases(load_cases(tmp_path), min_max=False).warnings == ()


def test_whole_fundus_photographs_are_told_from_crops(tmp_path):
    for site, margin in (("Crop", 2), ("Whole", 20)):
        mask = np.pad(square(128, 0, 255), margin, constant_values=255)
        save(tmp_path / site / "images/1.png", noise(site, mask.shape))
        save(tmp_path / site / "masks/1.png", mask)
    (warning,) = check(tmp_path, None).warnings
    assert "pictures at Whole (2.0%): these look like whole fundus photographs" in warning


def test_sites_and_patients_that_differ_only_in_spelling(tmp_path):
    picture_sites(tmp_path, sites=("Leeds", "leeds_"), names=("p00a/1", "P-00A/2", "7/3", "007/4"))
    warnings = " ".join(check(tmp_path).warnings)
    for pair in ("'Leeds' and 'leeds_'", "'p00a' and 'P-00A' at Leeds", "'7' and '007' at Leeds"):
        assert pair in warnings


def test_what_lies_among_a_series_slices_is_named(tmp_path):
    folder = save_series(tmp_path / "A/images/1", noise(0, (2, 16, 16)))
    save_dicom(folder / "dose.dcm", dicom_slice(noise(1), Modality="RTDOSE"))
    for z in range(2):
        save(tmp_path / f"A/masks/1/{z}.png", square())
    assert check(tmp_path).warnings == (f"These were passed over: {folder / 'dose.dcm'}.",)
