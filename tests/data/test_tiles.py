"""Tiles, and the preprocessing that keeps spacing and aspect ratio."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dfq_mm.data.cases import Case
from dfq_mm.data.errors import InputError
from dfq_mm.data.labels import IGNORE, LabelScheme
from dfq_mm.data.prepared import prepare_cases
from dfq_mm.data.preprocessing import Preprocessing
from dfq_mm.data.scans import scan_from_array, write_mask
from dfq_mm.data.tiles import blend, cut, origins

SIDES = st.tuples(st.integers(1, 40), st.integers(1, 40))


@given(SIDES, SIDES)
def test_blending_the_tiles_of_a_plane_gives_it_back(shape, size):
    plane = np.random.default_rng(0).normal(size=(2, *shape)).astype(np.float32)
    tiles = [cut(plane, origin, size) for origin in origins(shape, size)]
    assert {tile.shape for tile in tiles} == {(2, *size)}
    np.testing.assert_allclose(blend(tiles, shape, size), plane, atol=1e-5)


def test_a_tiles_middle_outweighs_its_neighbours_edges():
    places = origins((16, 32), (16, 16))
    assert places == [(0, 0), (0, 8), (0, 16)]
    tiles = [np.full((1, 16, 16), origin == (0, 8), np.float32) for origin in places]
    row = blend(tiles, (16, 32), (16, 16))[0, 8]
    assert row[15:17].min() > 0.99
    assert row[:9].max() < 0.01


def test_scans_of_any_spacing_show_a_structure_at_one_size():
    preprocessing = Preprocessing(32, spacing=2)
    for step in ((0.5, 0.5), (1.0, 2.0), (4.0, 1.0)):
        rows, columns = np.indices(np.divide((80, 120), step).astype(int)) + 0.5
        box = (abs(rows * step[0] - 40) < 8) & (abs(columns * step[1] - 60) < 20)
        scan = scan_from_array(box.astype(np.float32), step)
        assert preprocessing.planes(scan).shape == (1, 1, 40, 60)
        assert preprocessing.masks(box, scan).sum() == 8 * 20


def test_without_a_spacing_the_aspect_ratio_stays():
    scan = scan_from_array(np.zeros((30, 120)))
    assert Preprocessing(16, spacing=1, long_side=40).grid(scan) == (10, 40)
    assert Preprocessing(16, zoom=0.5).grid(scan) == (15, 60)


def test_a_spacing_that_would_fill_the_memory_is_refused():
    with pytest.raises(InputError, match="Check the spacing"):
        Preprocessing(16, spacing=0.5).planes(scan_from_array(np.zeros((30, 30)), (1000, 1000)))


@pytest.mark.parametrize(("apart", "near"), [(1, [4, 10, 16]), (3, [8, 10, 12]), (20, [9, 10, 11])])
def test_neighbouring_slices_are_a_distance_apart(apart, near):
    scan = scan_from_array(np.arange(21.0)[:, None, None] * np.ones((8, 8)), (apart, 1, 1))
    images = Preprocessing(8, slices=3, slice_distance=6).images(scan)
    np.testing.assert_allclose(images[10, :, 0, 0] * 20, near, atol=1e-3)


def test_each_channel_has_its_own_scaling_and_its_own_neighbours():
    ramp = np.arange(5.0)[:, None, None] * np.ones((6, 6))
    scan = scan_from_array(np.stack([ramp, 100 * ramp], -1))
    preprocessing = Preprocessing(6, 6, 3, others=[dict(window=(0, 1000))])
    expected = [0.25, 0.5, 0.75, 0.1, 0.2, 0.3]
    np.testing.assert_allclose(preprocessing.images(scan)[2, :, 0, 0], expected, atol=1e-4)
    assert Preprocessing.from_dict(preprocessing.to_dict()).to_dict() == preprocessing.to_dict()
    with pytest.raises(InputError, match="takes 2 images a case"):
        preprocessing.images(replace(scan, others=()))


def test_patches_find_a_tiny_class_and_ignore_what_lies_beyond_the_scan(tmp_path):
    mask = np.zeros((20, 12, 200), np.uint8)
    mask[2:8, :, :60], mask[15, 5, 150] = 1, 2
    write_mask(tmp_path / "a.nii", mask, scan_from_array(mask))
    case = Case("A", "a", tmp_path / "a.nii", tmp_path / "a.nii")
    prepared = prepare_cases([case], Preprocessing(16, 1, zoom=1), LabelScheme(("b", "x", "y")))
    random = np.random.RandomState(0)
    places = [prepared.patch(0, 0.5, random) for _ in range(200)]
    masks = np.array([prepared.mask(*place) for place in places])
    for kind in (1, 2):
        assert 0.15 < (masks == kind).any(axis=(1, 2)).mean() < 0.35
    assert (masks[:, [0, 1, 14, 15]] == IGNORE).all()
    images = np.array([prepared.image(*place)[0] for place in places])
    np.testing.assert_allclose(2 * images[:, 2:14], masks[:, 2:14], atol=1e-3)
