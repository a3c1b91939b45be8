"""One case, written in every format by other software, gives the same voxels, spacing and score."""

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given, settings
from hypothesis import strategies as st

from dfq_mm.data.errors import InputError
from dfq_mm.data.labels import LabelScheme
from dfq_mm.data.layouts import load_cases
from dfq_mm.data.scans import read_case, read_scan
from dfq_mm.data.storage.formats import VOLUME_SUFFIXES, source_files
from dfq_mm.metrics.scoring import score_folder
from tests.data.annotation_files import outlines, save_rtstruct, save_seg, save_slicer
from tests.data.scan_files import (
    ORIENTATIONS,
    dicom_slice,
    itk_volume,
    noise,
    save_dicom,
    save_picture,
    save_volume,
)

IMAGE = noise((5, 8, 9))
TRUTH = np.zeros(IMAGE.shape, np.uint8)
TRUTH[1:4, 1:4, 2:7], TRUTH[2:4, 5:7, 1:4], TRUTH[1, 1, 2] = 1, 2, 0
PREDICTION = np.roll(TRUTH, 1, axis=2)
LABELS = LabelScheme(("background", "liver", "spleen"))
VOLUMES = (*VOLUME_SUFFIXES, ".hdr", ".hdr.gz", ".mgz", ".mgh", "dicom")
MASKS = (*VOLUMES, "seg", "rtstruct", "slicer", "layers", "organs")


def save(stem, array, kind, orientation="LPS", degrees=(0, 0, 0)):
    stem.parent.mkdir(parents=True, exist_ok=True)
    image = sitk.DICOMOrient(itk_volume(array, degrees), orientation)
    stored, affine = sitk.GetArrayFromImage(image), np.eye(4)
    directions = np.reshape(image.GetDirection(), (3, 3))
    affine[:3] = np.column_stack([directions * image.GetSpacing(), image.GetOrigin()])
    organs = {"spleen": 2, "liver": 1}
    if kind in VOLUME_SUFFIXES:
        save_volume(stem.with_suffix(kind), array, orientation, degrees=degrees)
    elif kind.startswith("."):
        writer = nibabel.Nifti1Pair if "hdr" in kind else nibabel.MGHImage
        writer(stored.T, np.diag([-1, -1, 1, 1]) @ affine).to_filename(stem.with_suffix(kind))
    elif kind == "dicom":
        for k, plane in enumerate(stored):
            fields = dict(
                ImagePositionPatient=np.round(affine[:3] @ (0, 0, k, 1), 5).tolist(),
                ImageOrientationPatient=np.round(directions[:, :2].T, 7).ravel().tolist(),
                PixelSpacing=[*image.GetSpacing()[1::-1]],
            )
            save_dicom(stem / f"{k}.dcm", dicom_slice(plane, **fields))
    elif kind == "seg":
        save_seg(stem.with_suffix(".dcm"), {n: stored == v for n, v in organs.items()}, affine)
    elif kind == "rtstruct":
        lines = {name: outlines(stored == value) for name, value in organs.items()}
        save_rtstruct(stem.with_suffix(".dcm"), lines, affine)
    elif kind == "organs":
        for name, value in organs.items():
            save(stem / name, (array == value).astype(np.uint8), ".nii.gz", orientation, degrees)
    else:
        segments = {name: array == value for name, value in organs.items()}
        path = stem.with_suffix(".seg.nrrd")
        save_slicer(path, segments, kind == "layers", orientation, degrees=degrees)


def scores(root, image, mask, orientations=("LPS",) * 3, degrees=(0, 0, 0)):
    save(root / "data/A/images/1", IMAGE, image, orientations[0], degrees)
    save(root / "data/A/masks/1", TRUTH, mask, orientations[1], degrees)
    save(root / "out/1", PREDICTION, ".nii", orientations[2], degrees)
    table = load_cases(root / "data")
    scan = read_case(table.cases[0])
    assert table.notes == scan.notes == ()
    np.testing.assert_array_equal(scan.array, IMAGE)
    np.testing.assert_array_equal(LABELS.read(table.cases[0], scan), TRUTH)
    assert scan.spacing == pytest.approx((3, 0.75, 0.5), rel=1e-4)
    return [row.scores for row in score_folder(root / "out", table, labels=LABELS).rows]


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    rows = scores(tmp_path_factory.mktemp("plain"), ".nii", ".nii")
    assert [row["dice"] for row in rows] == pytest.approx([35 / 44, 2 / 3])
    return [pytest.approx(row, rel=1e-4) for row in rows]


@pytest.mark.parametrize("index", range(len(MASKS)), ids=MASKS)
@settings(max_examples=6)
@given(
    other=st.sampled_from(VOLUMES),
    orientations=st.tuples(*[st.sampled_from(ORIENTATIONS)] * 3),
    degrees=st.tuples(*[st.integers(-20, 20)] * 3),
)
def test_volumes(tmp_path_factory, expected, index, other, orientations, degrees):
    # Each format is the image, and the mask of the format before it.
    image = VOLUMES[(index + 1) % len(VOLUMES)] if index < len(VOLUMES) else other
    root = tmp_path_factory.mktemp("case")
    assert scores(root, image, MASKS[index], orientations, degrees) == expected


@pytest.mark.parametrize("suffix", [".hdr", ".gipl", ".gipl.gz"])
def test_volumes_with_no_orientation_and_their_truncation(tmp_path, suffix):
    path = tmp_path / f"a{suffix}"
    array = noise((6, 20, 24))
    if suffix == ".hdr":
        nibabel.AnalyzeImage(array.T, np.diag([0.5, 0.75, 3, 1])).to_filename(path)
    else:
        save_volume(path, array)
    voxels = source_files(path)[-1]
    for scan in map(read_scan, (path, voxels)):
        np.testing.assert_array_equal(scan.array, array)
        assert scan.spacing == pytest.approx((3, 0.75, 0.5))
    voxels.write_bytes(voxels.read_bytes()[:-500])
    with pytest.raises(InputError, match=f"a{suffix} cannot be read"):
        read_scan(path)


@pytest.mark.parametrize("suffix", [".png", ".bmp", ".tif", ".gif", ".webp", ".jp2", ".pgm"])
def test_pictures(tmp_path, suffix):
    grey = IMAGE[0].astype(np.uint8)
    save_picture(tmp_path / f"data/A/images/1{suffix}", grey, lossless=True)
    save_picture(tmp_path / f"data/A/masks/1{suffix}", TRUTH[2], lossless=True)
    save_picture(tmp_path / "out/1.png", PREDICTION[2])
    table = load_cases(tmp_path / "data")
    assert (np.atleast_3d(read_case(table.cases[0]).array) == grey[..., None]).all()
    rows = score_folder(tmp_path / "out", table, labels=LABELS).rows
    assert [row.scores["dice"] for row in rows] == pytest.approx([4 / 5, 2 / 3])
