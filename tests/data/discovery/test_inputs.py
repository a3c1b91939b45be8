from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dfq_mm.data.discovery.inputs import find_scans
from tests.data.scan_files import dicom_slice, noise, save_dicom, save_series


@pytest.fixture(autouse=True)
def _inside(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def touch(*names):
    for path in map(Path, names):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    return names


def stems(*inputs, **options):
    return {path.as_posix(): stem for path, stem in find_scans(inputs, **options).scans}


def test_a_folder_is_mirrored_without_its_clutter():
    touch("in/a.v2.JPG", "in/é b/c.nii.gz", "in/d.mhd", "in/d.raw", "in/notes.txt", "in/._a.JPG")
    touch("in/.DS_Store", "in/Thumbs.db", "in/__MACOSX/a.png", "in/out/a.png")
    save_series(Path("in/7/1.2.840"), noise((2, 4, 4)))
    Path("in/loop").symlink_to(".")
    assert stems("in", skip=[Path("in/out")]) == {
        "in/a.v2.JPG": "a.v2",
        "in/d.mhd": "d",
        "in/7/1.2.840": "7/1.2.840",
        "in/é b/c.nii.gz": "é b/c",
    }


def test_names_that_would_clash_gain_parents_or_suffixes():
    files = touch("x/t2/a.nii", "y/t2/a.nii", "x/b.png", "x/b.jpg", "x/c.png")
    assert list(stems(*files, "x/../x/c.png").values()) == [
        "x/t2/a",
        "y/t2/a",
        "b_png",
        "b_jpg",
        "c",
    ]
    assert list(stems("x/t2", "y/t2").values()) == ["x/t2/a", "y/t2/a"]


@given(
    st.lists(
        st.tuples(
            st.sampled_from(["", "a/", "b/", "a/a/", "b/a/"]),
            st.sampled_from(["a", "A", "a_png", "a-2"]),
            st.sampled_from([".png", ".jpg", ".nii.gz"]),
        ),
        min_size=1,
        unique_by=lambda parts: "".join(parts).lower(),
    ),
    st.booleans(),
)
def test_every_scan_gets_a_stem_of_its_own_inside_the_output(tmp_path_factory, names, with_folder):
    root = tmp_path_factory.mktemp("inputs")
    files = touch(*(root / "".join(parts) for parts in names))
    found = stems(*files[::2], *([root] if with_folder else files))
    assert len({stem.lower() for stem in found.values()}) == len(files)
    assert not any(stem.startswith("/") or ".." in stem for stem in found.values())


def test_masks_beside_their_images_are_passed_over_unless_named():
    masks = touch("in/Case00_Segmentation.nii.gz", "in/Case00_pred.nii.gz", "in/s/masks/a.png")
    images = touch("in/Case00.nii.gz", "in/lone_mask.png", "in/s/images/a.png", "in/seg/a.png")
    assert set(stems("in")) == set(images)
    assert len(find_scans(["in"]).masks) == len(masks)
    assert set(stems(*masks)) == set(masks)


def test_unrelated_radiographs_in_one_folder_are_not_a_volume():
    for number in (1, 2):
        fields = dict(Modality="DX", SeriesInstanceUID=f"1.2.{number}")
        save_dicom(Path(f"in/{number}.dcm"), dicom_slice(noise((4, 4)), **fields))
    assert stems("in") == {"in/1.dcm": "1", "in/2.dcm": "2"}


def test_missing_and_empty_inputs_are_reported():
    touch("a.png", "empty/notes.txt")
    found = find_scans(["a.png", "b.png", "empty"])
    assert found.scans == [(Path("a.png"), "a")]
    assert "does not exist" in found.problems[Path("b.png")]
    assert "holds no scans" in found.problems[Path("empty")]


def test_a_loosely_named_folder_of_masks_is_no_input_beside_its_images(tmp_path):
    touch("img_dir/val/1.jpg", "ann_dir/val/1.png", "for_segmentation/2.jpg")
    assert sorted(path.name for path, _ in find_scans([tmp_path]).scans) == ["1.jpg", "2.jpg"]
