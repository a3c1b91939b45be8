from pathlib import Path

import numpy as np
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
