from pathlib import Path

import numpy as np
import pytest
from PIL import ImageColor

from dfq_mm.data.overlays import COLOURS, draw_contours
from dfq_mm.data.scans import Scan

STRUCTURES = {"disc": (1, 2), "cup": (2,)}


def box(picture, colour):
    """Top, bottom, left and right of the pixels of one colour."""
    rows, columns = np.nonzero((np.asarray(picture) == ImageColor.getrgb(colour)).all(axis=-1))
    return rows.min(), rows.max() + 1, columns.min(), columns.max() + 1


def test_contours_lie_on_the_edges_of_their_structures():
    scan = Scan(Path("a"), np.zeros((20, 40, 3), np.uint8), False)
    prediction, truth = np.zeros((2, 20, 40), np.uint8)
    prediction[2:12, 4:20], prediction[5:9, 8:14], truth[10:18, 25:38] = 1, 2, 1
    picture = draw_contours(scan, STRUCTURES, prediction, truth, side=200, legend=False)
    assert picture.size == (200, 100)
    assert box(picture, COLOURS[0]) == (10, 60, 20, 100)
    assert box(picture, COLOURS[1]) == (25, 45, 40, 70)
    assert box(picture, "white") == (50, 90, 125, 190)
    assert picture.getpixel((55, 35)) == (0, 0, 0)


def test_a_volume_shows_its_fullest_slice_in_the_patients_proportions():
    scan = Scan(Path("a"), np.zeros((5, 20, 20), np.int16), True, (3.0, 2.0, 1.0))
    truth = np.zeros(scan.shape, np.uint8)
    truth[0], truth[1, 5:7, 5:7], truth[3, 10:18, 2:10] = 255, 1, 1
    picture = draw_contours(scan, STRUCTURES, truth=truth, side=200, legend=False)
    assert picture.size == (100, 200)
    assert box(picture, COLOURS[0]) == (100, 180, 10, 50)
    assert draw_contours(scan, STRUCTURES, truth, side=200, slices=3).width == 200


def test_a_speck_in_a_large_picture_still_shows():
    scan = Scan(Path("a"), np.zeros((1000, 1000), np.uint16), False)
    prediction = np.zeros(scan.shape, np.uint8)
    prediction[505, 205] = 1
    picture = draw_contours(
        scan, STRUCTURES, prediction, caption="é\n\udce9", side=100, legend=False
    )
    assert box(picture, COLOURS[0]) == (50, 51, 20, 21)


def organ_with_lesions():
    """The organ is fullest on slice 2. Its lesions are on slices 7 and, smaller, 9."""
    truth = np.zeros((12, 40, 40), np.uint8)
    truth[:, 4:30, 4:30], truth[2, 2:38, 2:38] = 1, 1
    truth[7, 10:14, 10:14], truth[9, 20, 21] = 2, 2
    return Scan(Path("a"), np.zeros(truth.shape, np.int16), True), truth


@pytest.mark.parametrize("slices", [1, 3])
def test_a_small_structure_beside_a_large_one_gets_its_slice(slices):
    scan, truth = organ_with_lesions()
    picture = draw_contours(scan, STRUCTURES, truth=truth, side=200, slices=slices, legend=False)
    left = 50 + 200 * (slices // 2)
    assert box(picture, COLOURS[1]) == (50, 70, left, left + 20)


def test_the_focus_shows_a_missed_lesion_however_small_and_else_a_false_one():
    scan, truth = organ_with_lesions()
    prediction = truth.copy()
    prediction[9], prediction[4, 22:28, 6:12] = 1, 2
    cup = {"cup": (2,)}
    picture = draw_contours(scan, cup, prediction, truth, side=200, legend=False, focus="cup")
    assert box(picture.crop((0, 30, 200, 200)), "white") == (70, 75, 105, 110)
    prediction[9] = truth[9]
    picture = draw_contours(scan, cup, prediction, truth, side=200, legend=False, focus="cup")
    assert box(picture, COLOURS[0]) == (110, 140, 30, 60)
