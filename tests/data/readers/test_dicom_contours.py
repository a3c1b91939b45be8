"""RT structure sets and SEGs whose planes, outlines or background are not the plainest."""

import warnings

import numpy as np
import pydicom
import pytest
from matplotlib.path import Path as Polygon
from scipy.spatial.transform import Rotation

from dfq_mm.data.errors import InputError
from dfq_mm.data.scans import read_annotation, read_mask, read_scan
from tests.data.annotation_files import AFFINE, item, outlines, save_rtstruct, save_seg
from tests.data.scan_files import noise, save_series

SHAPE = (12, 20, 24)


@pytest.fixture(scope="module")
def scan(tmp_path_factory):
    """Slices 3 mm apart."""
    return read_scan(save_series(tmp_path_factory.mktemp("series"), noise(SHAPE)))


def square(top, bottom, left, right, k=2):
    """The outline of the pixels ``[top:bottom, left:right]``, at the level ``k``."""
    corners = [(left, top), (right, top), (right, bottom), (left, bottom)]
    return np.array([(i - 0.5, j - 0.5, k) for i, j in corners])


def box(top, bottom, left, right, k=2):
    inside = np.zeros(SHAPE, bool)
    inside[k, top:bottom, left:right] = True
    return inside


def edited(path, change):
    dataset = pydicom.dcmread(path)
    for structure in dataset.ROIContourSequence:
        for contour in structure.ContourSequence:
            change(contour)
    dataset.save_as(path)
    return path


OUTER, HOLE, ISLAND, BESIDE = (2, 16, 2, 18), (5, 13, 5, 13), (7, 10, 7, 10), (10, 19, 11, 22)
RING = box(*OUTER) & ~box(*HOLE)
KEYHOLE = np.concatenate([square(*OUTER)[[0, 1, 2, 3, 0]], square(*HOLE)[[0, 3, 2, 1, 0]]])
IN_ONE_PLANE = {
    "twice": ([square(*OUTER)] * 2, box(*OUTER)),
    "twice, backwards and closed": ([square(*OUTER), square(*OUTER)[[2, 1, 0, 3, 2]]], box(*OUTER)),
    "twice, rounded": ([square(*OUTER), square(2.01, 15.99, 2.01, 17.99, 2.003)], box(*OUTER)),
    "twice, shifted": ([square(*OUTER), square(*OUTER) + np.array([0.4, 0, 0])], box(*OUTER)),
    "overlap": ([square(*OUTER), square(*BESIDE)], box(*OUTER) | box(*BESIDE)),
    "hole": ([square(*HOLE), square(*OUTER)], RING),
    "ring twice": ([square(*HOLE), square(*OUTER)] * 2, RING),
    "island": ([square(*ISLAND), square(*OUTER), square(*HOLE)], RING | box(*ISLAND)),
    "keyhole": ([KEYHOLE], RING),
    "keyhole twice, with an island": ([KEYHOLE, KEYHOLE, square(*ISLAND)], RING | box(*ISLAND)),
    "over a hole": ([square(*OUTER), square(*HOLE), square(*BESIDE)], RING | box(*BESIDE)),
    "overlapping holes": (
        [square(*OUTER), square(*HOLE), square(10, 15, 10, 16)],
        RING & ~box(10, 15, 10, 16),
    ),
    "hole in two": (
        [square(*OUTER), square(*BESIDE), square(12, 14, 13, 16)],
        (box(*OUTER) | box(*BESIDE)) & ~box(12, 14, 13, 16),
    ),
    "wall thinner than a pixel": ([square(*OUTER), square(2.4, 15.6, 2.4, 17.6)], RING & False),
}


@pytest.mark.parametrize("name", IN_ONE_PLANE)
def test_contours_of_one_plane(tmp_path, scan, name):
    lines, expected = IN_ONE_PLANE[name]
    mask = read_mask(save_rtstruct(tmp_path / "a.dcm", {"liver": lines}), scan)
    np.testing.assert_array_equal(mask, expected)


def test_contours_that_say_xor_cancel_where_they_overlap(tmp_path, scan):
    path = save_rtstruct(tmp_path / "a.dcm", {"a": [square(*s) for s in (OUTER, HOLE, BESIDE)]})
    edited(path, lambda contour: setattr(contour, "ContourGeometricType", "CLOSEDPLANAR_XOR"))
    np.testing.assert_array_equal(read_mask(path, scan), RING ^ box(*BESIDE))


@pytest.mark.parametrize("seed", range(3))
def test_a_random_mask_stored_twice_reads_back(tmp_path, scan, seed):
    mask = np.zeros(SHAPE, bool)
    mask[3:5] = np.random.default_rng(seed).random((2, *SHAPE[1:])) < 0.5 + 0.15 * seed
    path = save_rtstruct(tmp_path / "a.dcm", {"liver": outlines(mask) * 2})
    np.testing.assert_array_equal(read_mask(path, scan), mask)


def test_random_overlapping_polygons_agree_with_matplotlib(tmp_path, scan):
    generator, lines, expected = np.random.default_rng(0), [], np.zeros(SHAPE, bool)
    centres = np.argwhere(np.ones(SHAPE[1:]))[:, ::-1]
    angles = np.linspace(0, 2 * np.pi, 9)[:-1]
    for k in range(4):
        for middle in ((8, 8), (15, 9), (11, 14)):
            rays = generator.uniform(4, 7, (8, 1)) * np.c_[np.cos(angles), np.sin(angles)]
            # Corners at these quarters keep the lines off the pixels' centres.
            corners = np.rint(middle + rays) + np.array([0.25, 0.5])
            lines.append(np.c_[corners, np.full(8, k)])
            expected[k] |= Polygon(corners).contains_points(centres, radius=1e-6).reshape(20, 24)
    mask = read_mask(save_rtstruct(tmp_path / "a.dcm", {"liver": lines}), scan)
    assert (mask >= expected).all()
    assert mask.sum() <= expected.sum() + 4


@pytest.mark.parametrize(
    ("levels", "slices"),
    [
        (np.arange(1.75, 5.3, 0.5), [2, 3, 4, 5]),
        (np.arange(2, 5.1, 0.5), [2, 3, 4, 5]),
        (np.arange(1.6, 5.5, 0.2), [2, 3, 4, 5]),
        (np.arange(2, 5.1, 0.6), [2, 3, 4, 5]),
        ([1.75, 2.25, 5.75, 6.25], [2, 6]),
        ([2.35, 2.55], [2]),
        ([2.5, 4.5, 6.5], [2, 3, 4, 5, 6, 7]),
        ([2, 5, 8], range(1, 10)),
        ([2, 3.5, 5, 6.5], [2, 3, 4, 5, 6, 7]),
        ([0.5, 2, 3.5, 6.5, 9.5], range(11)),
        ([2.2, 3.2, 4.2], [2, 3, 4]),
        ([1, 2, 3, 5, 7], [1, 2, 3, 5, 7]),
        ([2, 4], [2, 4]),
        ([1, 6, 11], [1, 6, 11]),
    ],
)
def test_planes_finer_or_coarser_than_the_slices(tmp_path, scan, levels, slices):
    lines = [square(*sides, k) for k in levels for sides in (OUTER, HOLE)]
    mask = read_mask(save_rtstruct(tmp_path / "a.dcm", {"liver": lines}), scan)
    np.testing.assert_array_equal(mask, box(*OUTER, list(slices)) & ~box(*HOLE, list(slices)))


def test_a_narrowing_structure_has_no_hole_and_takes_the_nearest_plane(tmp_path, scan):
    lines = [square(n, 20 - n, n, 24 - n, 1 + n / 3) for n in range(8)]
    mask = read_mask(save_rtstruct(tmp_path / "a.dcm", {"liver": lines}), scan)
    expected = box(0, 20, 0, 24, 1) | box(3, 17, 3, 21, 2) | box(6, 14, 6, 18, 3)
    np.testing.assert_array_equal(mask, expected)


def test_a_slight_tilt_keeps_a_hole_off_the_centre(tmp_path, scan):
    lines = [square(*sides, k) for k in (2, 3) for sides in (OUTER, (5, 9, 3, 6))]
    tilted = [line + np.outer(line[:, 0] - 10, (0, 0, 0.02)) for line in lines]
    mask = read_mask(save_rtstruct(tmp_path / "a.dcm", {"liver": tilted}), scan)
    np.testing.assert_array_equal(mask, box(*OUTER, [2, 3]) & ~box(5, 9, 3, 6, [2, 3]))


def test_separate_lesions_on_evenly_spaced_slices_stay_separate(tmp_path, scan):
    lesions = [(1, 4, 1, 4, 2), (8, 11, 8, 11, 4), (15, 18, 15, 18, 6)]
    path = save_rtstruct(tmp_path / "a.dcm", {"lesion": [square(*one) for one in lesions]})
    np.testing.assert_array_equal(read_mask(path, scan), sum(box(*one) for one in lesions))


def test_slices_skipped_by_hand_are_filled_between_the_outlined_ones(tmp_path, scan):
    path = save_rtstruct(tmp_path / "a.dcm", {"liver": [square(*OUTER, k) for k in (2, 5, 8)]})
    source = [item(ReferencedSOPInstanceUID=scan.grid.frames[2].uid)]
    edited(path, lambda contour: setattr(contour, "ContourImageSequence", source))
    np.testing.assert_array_equal(read_mask(path, scan), box(*OUTER, slice(2, 9)))


def test_a_small_structure_has_the_slice_distance_of_the_others(tmp_path, scan):
    structures = {
        "liver": [square(*HOLE, k) for k in (2.5, 4.5, 6.5)],
        "node": [square(15, 18, 15, 18, 4.5)],
    }
    mask = read_mask(save_rtstruct(tmp_path / "a.dcm", structures), scan)
    np.testing.assert_array_equal(mask, box(*HOLE, slice(2, 8)) + 2 * box(15, 18, 15, 18, [4, 5]))


def test_sagittal_contours_on_axial_slices(tmp_path, scan):
    lines = [square(1, 5, 3, 9, i)[:, [2, 0, 1]] for i in (5.5, 7.5, 9.5)]
    mask = read_mask(save_rtstruct(tmp_path / "a.dcm", {"liver": lines}), scan)
    np.testing.assert_array_equal(mask, box(3, 9, 5, 11, slice(1, 5)))


def test_oblique_contours_are_refused(tmp_path, scan):
    line = square(*OUTER) + np.outer(square(*OUTER)[:, 0], (0, 0, 0.2))
    with pytest.raises(InputError, match="do not lie on the slices"):
        read_mask(save_rtstruct(tmp_path / "a.dcm", {"liver": [line]}), scan)


LIVER, SPLEEN = box(*HOLE, [2, 3]), box(15, 18, 15, 18, [3, 4])
BACKGROUND_CODE = [item(CodeValue="125040", CodingSchemeDesignator="DCM")]


@pytest.mark.parametrize(
    ("values", "described", "padding"),
    [
        ((255, 0, 1), None, 255),
        ((2, 0, 1), dict(SegmentLabel="rest"), 2),
        (
            (7, 0, 3),
            dict(SegmentLabel="x", SegmentedPropertyTypeCodeSequence=BACKGROUND_CODE),
            None,
        ),
        ((1, 2, 0), dict(SegmentLabel="Background"), None),
        ((0, 1, 2), dict(SegmentLabel="Unlabelled"), None),
        ((0, 4, 2), None, None),
    ],
)
def test_a_label_map_has_the_background_that_it_names(tmp_path, scan, values, described, padding):
    path = save_seg(tmp_path / "a.dcm", {"liver": LIVER, "spleen": SPLEEN}, kind="LABELMAP")
    seg = pydicom.dcmread(path)
    seg.PixelData = np.array(values, np.uint8)[seg.pixel_array].tobytes()
    for segment, value in zip(seg.SegmentSequence, values[1:], strict=True):
        segment.SegmentNumber = value
    if described:
        seg.SegmentSequence.append(item(SegmentNumber=values[0], **described))
    if padding:
        seg.add_new("PixelPaddingValue", "US", padding)
    seg.save_as(path)
    mask = read_annotation(path, scan)
    found = {name: mask.values == value for value, (name,) in mask.segments.names.items()}
    np.testing.assert_equal(found, {"liver": LIVER, "spleen": SPLEEN})


def test_fractions_that_are_only_ones_are_a_binary_mask(tmp_path, scan):
    path = save_seg(tmp_path / "a.dcm", {"liver": LIVER}, kind="FRACTIONAL")
    np.testing.assert_array_equal(read_mask(path, scan), LIVER)


def test_a_seg_of_thicker_slices_is_not_read_as_stripes(tmp_path, scan):
    path = save_seg(tmp_path / "a.dcm", {"liver": LIVER}, AFFINE @ np.diag([1, 1, 2, 1]))
    seg = pydicom.dcmread(path)
    measures = seg.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence[0]
    measures.SliceThickness, measures.SpacingBetweenSlices = 3, 6
    seg.save_as(path)
    np.testing.assert_array_equal(read_mask(path, scan), box(*HOLE, [4, 6]))
    measures.SliceThickness = 6
    seg.save_as(path)
    with pytest.raises(InputError, match="slices of 6 mm"):
        read_mask(path, scan)


def test_two_planes_of_a_thicker_series_are_joined(tmp_path, scan):
    def name_another_slice(contour):
        contour.ContourImageSequence = [item(ReferencedSOPInstanceUID="1.7.7")]

    path = save_rtstruct(tmp_path / "a.dcm", {"node": [square(*HOLE, k) for k in (3, 6)]})
    assert "no two neighbouring slices" in read_annotation(path, scan).notes[0][1]
    mask = read_mask(edited(path, name_another_slice), scan)
    np.testing.assert_array_equal(mask, box(*HOLE, slice(2, 8)))


def test_a_folder_may_hold_two_lesions_or_copies_but_not_two_readers(tmp_path, scan):
    touching = (12, 18, 5, 13)
    save_seg(tmp_path / "a.dcm", {"tumour": box(*HOLE)})
    save_seg(tmp_path / "b.dcm", {"tumour": box(*touching)})
    save_rtstruct(tmp_path / "c.dcm", {"tumour": [square(*HOLE), square(*touching)]})
    np.testing.assert_array_equal(read_mask(tmp_path, scan), box(*HOLE) | box(*touching))
    save_seg(tmp_path / "d.dcm", {"Tumour": box(*OUTER)})
    with pytest.raises(InputError, match=r"d\.dcm and another file .* both outline tumour"):
        read_mask(tmp_path, scan)


@pytest.mark.parametrize("degrees", [(20, 0, 0), (-35, 25, 10)])
def test_oblique_contours_in_the_same_frame_of_reference_are_resampled(tmp_path, degrees):
    scan = read_scan(save_series(tmp_path / "mr", noise((12, 40, 48)), FrameOfReferenceUID="1.5"))
    drawn_on = np.eye(4)
    drawn_on[:3, :3] = Rotation.from_euler("xyz", degrees, degrees=True).as_matrix() * (1, 1, 2)
    drawn_on[:, 3] = AFFINE @ (24.3, 20, 5.3, 1)
    ring = [
        square(-side, side, -side, side, k) + np.array([0.5, 0.5, 0])
        for side in (8, 3)
        for k in range(-3, 4)
    ]
    seen = pydicom.dcmread(path := save_rtstruct(tmp_path / "a.dcm", {"wall": ring}, drawn_on))
    seen.ReferencedFrameOfReferenceSequence[0].FrameOfReferenceUID = "1.5"
    seen.save_as(path)
    voxels = np.vstack([np.indices(scan.shape)[::-1].reshape(3, -1), np.ones(scan.array.size)])
    i, j, k, _ = np.abs(np.linalg.solve(drawn_on, AFFINE @ voxels)).reshape(4, *scan.shape)
    expected = (k < 3.5) & (np.maximum(i, j) < 8) & (np.maximum(i, j) > 3)
    assert np.count_nonzero(read_mask(path, scan) != expected) < 0.03 * expected.sum()


def test_a_contour_too_long_for_explicit_vr_and_an_empty_one(tmp_path, scan):
    corners = square(*OUTER)
    line = np.concatenate([np.linspace(corners[n - 1], corners[n], 3001) for n in range(4)])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        dataset = pydicom.dcmread(save_rtstruct(tmp_path / "a.dcm", {"body": [line, corners]}))
        long, empty = dataset.ROIContourSequence[0].ContourSequence
        empty.ContourData = None
        dataset.save_as(tmp_path / "a.dcm")
    assert isinstance(long.ContourData, bytes)
    np.testing.assert_array_equal(read_mask(tmp_path / "a.dcm", scan), box(*OUTER))
