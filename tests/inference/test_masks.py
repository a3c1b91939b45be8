"""Stray pieces and slicing planes, with a stand-in whose probabilities follow the image."""

from dataclasses import replace

import numpy as np
import pytest

from dfq_mm.data.labels import LabelScheme
from dfq_mm.data.preprocessing import Preprocessing
from dfq_mm.data.scans import scan_from_array
from dfq_mm.inference.predictor import Predictor
from dfq_mm.metrics.results import CaseScore
from dfq_mm.metrics.strays import clear_gains, without_strays
from tests.inference.stand_in import Brightness

SURE, DOUBTFUL = 255, 135


def cleaning_model(**settings):
    model = Brightness(preprocessing=Preprocessing(40, channels=1, zoom=1, **settings))
    model.cleaned = ("bright",)
    return model


def two_pieces(side, value, first=SURE):
    picture = np.zeros((40, 40), np.uint8)
    picture[2:18, 2:18], picture[22 : 22 + side, 22 : 22 + side] = first, value
    return picture


@pytest.mark.parametrize(
    ("side", "value", "first", "spacing", "kept"),
    [
        (16, SURE, SURE, None, True),
        (4, SURE, SURE, None, True),
        (3, SURE, SURE, None, False),
        (3, SURE, SURE, (3, 3), True),
        (10, DOUBTFUL, SURE, None, False),
        (10, DOUBTFUL, DOUBTFUL, None, True),
        (17, DOUBTFUL, SURE, None, True),
    ],
)
def test_only_small_or_doubtful_pieces_are_removed_and_flagged(side, value, first, spacing, kept):
    picture, model = two_pieces(side, value, first), cleaning_model()
    result = Predictor(model)(picture, spacing)
    assert result.mask.sum() == 256 + kept * side**2
    share = f"{side**2 / (256 + side**2):.0%}"
    flag = f"cleaning removed separate pieces of bright, {share} of what the network found"
    assert result.flags == (() if kept else (flag,))
    whole = Predictor(model, largest_component=False)(picture, spacing)
    np.testing.assert_array_equal(whole.mask, picture > 0)


def test_flags_and_confidence_see_a_lesion_that_the_user_asked_to_remove():
    model, picture = Brightness(preprocessing=Preprocessing(40, channels=1)), two_pieces(15, SURE)
    whole, cut = (Predictor(model, largest_component=on)(picture) for on in (False, True))
    assert cut.mask.sum() == 256
    assert [" 47% " in flag for flag in cut.flags] == [True]
    assert cut.confidence < 0.7 < 0.95 < whole.confidence


def test_cleaning_an_organ_spares_its_tumour_and_its_neighbour():
    structures = {"organ": [1, 2], "tumour": [2], "other": [3]}
    classes = np.zeros((30, 30), np.uint8)
    classes[:20, :20], classes[22, 22], classes[28, 28] = 1, 1, 3
    classes[25:27, :4], classes[25, 1], classes[:20, 24:] = 1, 2, 3
    expected = classes.copy()
    expected[22, 22] = 0
    sure = {"organ": np.ones(np.isin(classes, [1, 2]).sum())}
    np.testing.assert_array_equal(without_strays(classes, structures, sure), expected)


def test_a_structure_is_cleaned_only_on_a_clear_gain():
    changes = {
        "tie": [0, 0, 0],
        "slight": [0.001] * 3,
        "one case": [0.3, 0, 0],
        "mixed": [0.2, 0.2, -0.1],
        "clear": [0.02, 0.03, np.nan],
    }

    def rows(times):
        return [
            CaseScore("A", str(case), name, {"dice": 0.6 + times * change})
            for name, by_case in changes.items()
            for case, change in enumerate(by_case)
        ]

    assert clear_gains(rows(0), rows(1)) == ["clear"]


def cut_in(*planes, **settings):
    return Brightness(
        preprocessing=Preprocessing(16, channels=1, zoom=1, slice_planes=planes), **settings
    )


def sagittal_scan():
    volume = np.random.default_rng(0).integers(2, size=(16, 16, 5)).astype(np.float32)
    return scan_from_array(volume, (1, 1, 4))


def test_masks_and_maps_of_sagittal_slices_return_to_the_scans_axes():
    scan, model = sagittal_scan(), cut_in("axial", "sagittal")
    result = Predictor(model)(scan, probabilities=True)
    expected = scan.array.copy()
    expected[-1] = 0  # The stand-in leaves out the top row, which is nearest the head.
    np.testing.assert_array_equal(result.mask, expected)
    np.testing.assert_array_equal(result.probabilities.argmax(axis=0), expected)
    assert (model.calls, result.flags) == ([(5, None)], ())
    assert result.confidence > 0.98


def test_a_scan_in_another_plane_is_flagged():
    (flag,) = Predictor(cut_in("coronal"))(sagittal_scan()).flags
    assert (
        flag == "its slices are sagittal, so the model has to cut across them to get coronal ones"
    )


@pytest.mark.parametrize("task", ["segmentation", "classification"])
def test_models_of_different_planes_are_averaged(task):
    members, scan = [cut_in(plane, task=task) for plane in ("sagittal", "axial")], sagittal_scan()
    each = [Predictor(model)(scan).probabilities for model in members]
    for _, result in Predictor(*members, batch_size=64).each([scan, scan], probabilities=True):
        np.testing.assert_allclose(result.probabilities, np.mean(each, axis=0), atol=1e-5)


@pytest.mark.parametrize(
    ("tissues", "window", "flagged"),
    [
        ((-1000, -80, 150), (-44, 164), False),
        ((24, 944, 1174), (-44, 164), False),
        ((24, 944, 1174), (980, 1188), False),
        ((31768, 32688, 32918), (-44, 164), False),
        ((-2024, -1104, -874), (-44, 164), False),
        ((0, 2000, 7000), (-44, 164), True),
        ((0, 0.1, 1), (-44, 164), True),
    ],
)
def test_a_ct_window_blanks_no_scan_in_other_units(tissues, window, flagged):
    parts = np.zeros((6, 20, 24), int)
    parts[:, 2:18, 2:22], parts[:, 6:14, 6:18] = 1, 2
    model = Brightness(labels=LabelScheme(("rest", "organ")))
    model.preprocessing = replace(model.preprocessing, size=(20, 24), window=window)
    result = Predictor(model)(np.take(tissues, parts), (3, 1.5, 1.5))
    np.testing.assert_array_equal(result.mask, parts == 2)
    assert any("not in Hounsfield units" in flag for flag in result.flags) == flagged


def test_a_lesion_beside_a_far_larger_one_stays():
    classes = np.zeros((100, 100), np.uint8)
    classes[:80, :80], classes[90:98, 90:98], classes[90:97, :7] = 1, 1, 1
    cleaned = without_strays(classes, {"lesion": [1]}, {"lesion": np.ones(classes.sum())})
    assert cleaned.sum() == 80**2 + 8**2
