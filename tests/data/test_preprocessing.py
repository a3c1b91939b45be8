import json
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import interpolate

from dfq_mm.data.errors import InputError
from dfq_mm.data.preprocessing import Preprocessing, resize_plane
from dfq_mm.data.scans import Scan
from tests.data.scan_files import noise

SIZES = st.tuples(st.integers(2, 40), st.integers(2, 40))
STEP = 1 / 65535


def picture(array):
    return Scan(Path("picture"), array, False)


def volume(array):
    return Scan(Path("volume"), array, True)


def test_8_bit_pictures_are_divided_by_255_and_stay_rgb():
    rgb = noise((4, 6, 3), np.uint8, 100)
    images = Preprocessing((4, 6)).images(picture(rgb))
    assert images.dtype == np.float32
    np.testing.assert_allclose(images[0], rgb.transpose(2, 0, 1) / 255, atol=1e-7)
    grey = Preprocessing((4, 6), channels=1).images(picture(rgb))
    np.testing.assert_allclose(grey[0, 0], rgb @ [0.299, 0.587, 0.114] / 255, atol=0.6 / 255)


def test_a_picture_saved_again_at_16_bits_is_the_same_input():
    rgb = noise((4, 6, 3), np.uint8, 100)
    images = [Preprocessing((4, 6)).images(picture(a)) for a in (rgb, rgb.astype(np.uint16) * 257)]
    np.testing.assert_allclose(*images, atol=STEP)


def test_a_16_bit_picture_keeps_every_level():
    ramp = np.arange(30000, 34096, dtype=np.uint16).reshape(64, 64)
    images = Preprocessing(64).images(picture(ramp))
    assert len(np.unique(images)) == ramp.size
    np.testing.assert_allclose(images[0], [(ramp - 30000) / 4095] * 3, atol=STEP)


@pytest.mark.parametrize(
    ("settings", "limits"),
    [
        ({}, lambda a: (a.min(), a.max())),
        (
            dict(normalization="percentile", percentiles=(5, 90)),
            lambda a: np.percentile(a, (5, 90)),
        ),
        (dict(normalization="window", window=(-200, 250)), lambda a: (-200, 250)),
        (dict(window=(-200, 250)), lambda a: (-200, 250)),
    ],
)
def test_a_volume_is_normalised_as_a_whole(settings, limits):
    array = noise((3, 5, 5), high=600) + np.array([-32768, -300, 32000], np.int16)[:, None, None]
    low, high = limits(array.astype(float))
    images = Preprocessing(5, channels=1, **settings).images(volume(array))
    expected = np.clip((array.astype(float) - low) / (high - low), 0, 1)
    np.testing.assert_allclose(images[:, 0], expected, atol=STEP)


def test_constant_and_nearly_empty_scans_stay_finite_and_visible():
    array = np.zeros((2, 40, 40), np.float32)
    preprocessing = Preprocessing(40, normalization="percentile")
    assert not preprocessing.images(volume(array + 7)).any()
    array[0, 0, 0] = 5
    assert preprocessing.images(volume(array))[0, 1, 0, 0] == 1


def test_neighbouring_slices_are_the_channels():
    array = np.arange(5.0)[:, None, None] * np.ones((5, 2, 2))
    images = Preprocessing(2, slices=3).images(volume(array))
    expected = [[0, 0, 1], [0, 1, 2], [1, 2, 3], [2, 3, 4], [3, 4, 4]]
    np.testing.assert_allclose(images[:, :, 0, 0] * 4, expected, atol=1e-3)


@given(old=SIZES, new=SIZES)
def test_images_and_masks_are_resized_about_the_same_pixel_centres(old, new):
    array = noise((2, *old), np.uint8, 256)
    preprocessing = Preprocessing(new, channels=1, window=(0, 255))
    tensor = torch.from_numpy(array[:, None]).double()
    smooth = interpolate(tensor / 255, new, mode="bilinear", antialias=True)
    np.testing.assert_allclose(preprocessing.images(volume(array)), smooth, atol=2 * STEP)

    rows, columns = np.indices(old)
    for axis, ramp in enumerate((rows, columns)):
        taken = preprocessing.masks(ramp, picture(ramp))[0]
        centres = (np.indices(new)[axis] + 0.5) * old[axis] / new[axis] - 0.5
        assert np.abs(taken - centres).max() <= 0.5 + 1e-9


@given(small=SIZES, extra=SIZES)
def test_resizing_is_torchs_bilinear_enlargement(small, extra):
    full = (small[0] + extra[0], small[1] + extra[1])
    scores = np.random.default_rng(0).normal(size=(3, 2, *small)).astype(np.float32)
    expected = interpolate(torch.from_numpy(scores), full, mode="bilinear").numpy()
    resized = [[resize_plane(plane, full) for plane in item] for item in scores]
    np.testing.assert_allclose(resized, expected, atol=1e-4)


def test_settings_survive_json():
    settings = Preprocessing(96, slices=3, normalization="window", window=(-200, 250))
    assert Preprocessing.from_dict(json.loads(json.dumps(settings.to_dict()))) == settings


def test_stored_settings_come_back_as_they_were_written():
    stored = (
        '{"size": [48, 64], "channels": 3, "slices": 1, "normalization": "auto", "percentiles": '
        '[0.5, 99.5], "window": null, "spacing": [1.5, 1.5], "long_side": 96, "zoom": 0.5}'
    )
    assert json.dumps(Preprocessing.from_dict(json.loads(stored)).to_dict()) == stored


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        (dict(size=64, normalisation="minmax"), "normalisation"),
        (dict(channels=3), "size"),
        (dict(size="64"), "size"),
        (dict(size=(64, 0)), "size"),
        (dict(size=64, slices=2), "slices"),
        (dict(size=64, slices=3, channels=1), "channels"),
        (dict(size=64, normalization="zscore"), "normalization"),
        (dict(size=64, normalization="window"), "window"),
        (dict(size=64, window=(400, 40)), "window"),
        (dict(size=64, percentiles=(1, 101)), "percentiles"),
        (dict(size=64, spacing=float("nan")), "spacing is nan.*finite"),
        (dict(size=64, zoom=-1), "zoom is -1.*greater than 0"),
        (dict(size=64, channels=2, others=[{"size": 8}]), "others"),
        (dict(size=64, channels=2, others=[{"window": (9, 1)}]), "window.*lower number first"),
    ],
)
def test_a_wrong_setting_is_named(settings, named):
    with pytest.raises(InputError, match=named):
        Preprocessing.from_dict(settings)
