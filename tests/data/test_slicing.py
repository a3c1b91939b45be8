"""Volumes are cut in the plane that they were acquired in."""

import nibabel
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from dfq_mm.data.case_facts.planes import source_planes
from dfq_mm.data.errors import InputError
from dfq_mm.data.layouts import load_cases
from dfq_mm.data.overlays import draw_contours
from dfq_mm.data.preprocessing import Preprocessing
from dfq_mm.data.scans import read_scan, scan_from_array
from dfq_mm.data.slicing import PLANES, slicing_of

# In LPS, where a scanner's columns, rows and slices run.
SCANNER = {
    "axial": np.eye(3),
    "coronal": np.array([[1, 0, 0], [0, 0, -1], [0, 1, 0]]).T,
    "sagittal": np.array([[0, 1, 0], [0, 0, -1], [1, 0, 0]]).T,
}


def acquired(path, plane, shape=(5, 8, 10), thickness=4.0, turn=(0, 0, 0)):
    """Write ``[slices, rows, columns]`` as a scanner would. Returns them, and the scan."""
    slices = np.random.default_rng(0).permutation(np.prod(shape)).reshape(shape).astype(np.int16)
    affine = np.eye(4)
    steps = Rotation.from_rotvec(turn, degrees=True).as_matrix() @ SCANNER[plane]
    affine[:3, :3] = np.diag([-1, -1, 1]) @ steps * [1, 1, thickness]
    path.parent.mkdir(parents=True, exist_ok=True)
    nibabel.save(nibabel.Nifti1Image(slices.T, affine), path)
    return slices, read_scan(path)


@pytest.mark.parametrize("plane", PLANES)
@pytest.mark.parametrize("seed", range(8))
def test_oblique_slices_reach_the_network_as_the_scanner_stored_them(tmp_path, plane, seed):
    turn = np.random.default_rng(seed).normal(size=3)
    turn *= 7 * seed / np.linalg.norm(turn) * (0.8 if seed < 7 else 0)
    slices, scan = acquired(tmp_path / "a.nii", plane, turn=turn)
    settings = Preprocessing((8, 10), slices=3, spacing=1, slice_distance=8, slice_planes=[plane])
    np.testing.assert_allclose(settings.planes(scan)[:, 0] / 65535 * 399, slices, atol=0.01)
    np.testing.assert_array_equal(settings.masks(scan.array % 7, scan), slices % 7)
    assert settings.stride(scan) == pytest.approx(2)
    slicing = settings.slicing(scan)
    np.testing.assert_array_equal(slicing.undo(slices), scan.array)


def test_a_short_axis_stack_keeps_its_slices_though_it_is_nearer_another_plane(tmp_path):
    slices, scan = acquired(tmp_path / "a.nii", "sagittal", turn=(0, 0, 50))
    assert slicing_of(scan).plane == "coronal"
    np.testing.assert_array_equal(slicing_of(scan, ["sagittal"]).apply(scan.array), slices)


def test_a_lone_slice_is_turned_upright_and_never_cut(tmp_path):
    slices, scan = acquired(tmp_path / "a.nii", "sagittal", (1, 8, 10))
    np.testing.assert_array_equal(slicing_of(scan, ["sagittal"]).apply(scan.array), slices)
    assert not slicing_of(scan, ["coronal"]).turns


@pytest.mark.parametrize(
    ("shape", "spacing", "plane"),
    [
        ((8, 8, 8), (1, 1, 1.2), "coronal"),
        ((8, 8, 8), (0.5, 1, 1), "coronal"),
        ((8, 8, 8), (0.8, 0.8, np.float32(1.2)), "sagittal"),
        ((30, 30, 6), (1, 1, 1.2), "sagittal"),
        ((30, 30, 6), None, "sagittal"),
        ((30, 30, 6), (3, 1, 1), "coronal"),
    ],
)
def test_other_volumes_are_cut_in_the_first_plane(shape, spacing, plane):
    scan = scan_from_array(np.zeros(shape), spacing)
    assert slicing_of(scan, ["coronal", "sagittal"]).plane == plane
    assert not slicing_of(scan, []).turns


@pytest.mark.parametrize(
    ("counts", "planes"),
    [
        (dict(sagittal=2), ("sagittal",)),
        (dict(axial=10, sagittal=2), ("axial",)),
        (dict(axial=3, coronal=6), ("coronal", "axial")),
        (dict(isotropic=10, sagittal=2), ("axial",)),
        (dict(isotropic=5, sagittal=4), ("axial", "sagittal")),
        (dict(isotropic=4, sagittal=5), ("sagittal",)),
        (dict(lone=3), ()),
    ],
)
def test_the_sources_planes_do_not_hinge_on_two_cases(tmp_path, counts, planes):
    odd = {"isotropic": ("coronal", (8, 8, 8), 1.1), "lone": ("coronal", (1, 8, 8))}
    for kind, count in counts.items():
        for number in range(count):
            acquired(tmp_path / f"A/{kind}/{number}.nii", *odd.get(kind, [kind]))
    rows = [f"A,{p.parent.name}{p.stem},{p},x" for p in tmp_path.glob("A/*/*")]
    (tmp_path / "cases.csv").write_text("\n".join(["site,case,image,label", *rows]))
    assert source_planes(tmp_path, load_cases(tmp_path).cases, masks=False) == planes


def test_an_unknown_plane_is_refused():
    with pytest.raises(InputError, match=r"slice_planes.*axial', 'coronal' or 'sagittal"):
        Preprocessing(8, slice_planes="saggital")


@pytest.mark.parametrize("plane", ["coronal", "sagittal"])
def test_a_picture_shows_the_acquired_slice(tmp_path, plane):
    def drawn(plane):
        _, scan = acquired(tmp_path / f"{plane}.nii", plane)
        picture = draw_contours(scan, {"a": [1]}, (scan.array < 9) * 1, side=100, legend=False)
        return np.asarray(picture)[24:]

    np.testing.assert_array_equal(drawn(plane), drawn("axial"))


@pytest.mark.parametrize("seed", range(5))
def test_a_shrunk_mask_keeps_each_tiny_lesion_and_nothing_else_changes(seed):
    classes = np.zeros((256, 256), np.uint8)
    classes[40:200, 40:200] = 1
    places = np.random.default_rng(seed).integers(30, size=(3, 2)) + np.c_[50:200:50]
    for row, column in places:
        classes[row : row + 2, column : column + 2] = 2
    scan = scan_from_array(classes)
    kept, plain = (
        Preprocessing(48, long_side=40, keep_small_pieces=on).masks(classes, scan)[0]
        for on in (True, False)
    )
    np.testing.assert_allclose(np.argwhere(kept == 2) + 0.5, (places + 1) * 40 / 256, atol=0.6)
    np.testing.assert_array_equal(kept[kept != 2], plain[kept != 2])
