import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from medpy.metric import binary
from scipy import ndimage, special

from dfq_mm.data.errors import InputError
from dfq_mm.data.labels import IGNORE
from dfq_mm.metrics import get_protocol
from dfq_mm.metrics.protocols import classes_from_logits, clean_classes, score_structures

STRICT, PAPER = get_protocol("strict"), get_protocol("paper")
EYE, GLAND = {"disc": (1, 2), "cup": (2,)}, {"gland": (1,)}


def eye():
    classes = np.zeros((24, 24), dtype=np.uint8)
    classes[2:18, 2:18] = 1
    classes[7:14, 7:14] = 2
    return classes


def test_thresholds_of_sigmoid_regions():
    logits = special.logit([[0.4, 0.6, 0.8, 0.8], [0.1, 0.1, 0.6, 0.9]])
    assert classes_from_logits(logits, STRICT, regions=True).tolist() == [0, 1, 2, 2]
    assert classes_from_logits(logits, PAPER, regions=True).tolist() == [0, 0, 1, 2]
    assert classes_from_logits(logits, PAPER, regions=False).tolist() == [0, 0, 0, 1]


def test_cleaning_keeps_the_cup_nested_in_the_disc():
    noisy = eye()
    noisy[21, 21], noisy[22, 2] = 1, 2  # strays outside the disc
    noisy[3, 3], noisy[4, 15] = 2, 0  # a stray piece of cup, and a hole, in the rim
    noisy[9, 9], noisy[11, 11] = 0, 1  # holes in the cup
    np.testing.assert_array_equal(clean_classes(noisy, EYE, PAPER), eye())
    np.testing.assert_array_equal(clean_classes(noisy, EYE, STRICT), noisy)


def test_filling_a_ring_spares_the_structure_inside_it():
    np.testing.assert_array_equal(clean_classes(eye(), {"rim": (1,), "cup": (2,)}, PAPER), eye())


def test_holes_in_volumes_are_filled_only_on_request():
    cube = np.pad(np.ones((3, 3, 3), dtype=np.uint8), 1)
    cube[2, 2, 2] = 0
    assert clean_classes(cube, GLAND, PAPER).sum() == 26
    assert clean_classes(cube, GLAND, get_protocol("strict", fill_holes=True)).sum() == 27


def test_paper_protocol_forgives_slices_without_truth_and_drops_the_ends():
    prediction = np.zeros((6, 8, 8), dtype=np.uint8)
    prediction[:, 2:6, 2:6] = 1
    truth = prediction.copy()
    truth[3:] = 0
    assert score_structures(prediction, truth, GLAND, STRICT)["gland"]["dice"] == 2 * 3 / (6 + 3)
    assert score_structures(prediction, truth, GLAND, PAPER)["gland"]["dice"] == 2 * 2 / (2 + 3)


def test_units_and_missed_structures():
    prediction, truth = np.zeros((2, 8, 8), dtype=np.uint8)
    prediction[1, 1], truth[1, 4] = 1, 1
    for protocol, distance, unit in ((STRICT, 1.5, "mm"), (PAPER, 3, "px")):
        scores = score_structures(prediction, truth, GLAND, protocol, (2.0, 0.5))["gland"]
        assert (scores["asd"], protocol.distance_unit((2.0, 0.5))) == (distance, unit)
    assert np.isnan(score_structures(0 * truth, truth, GLAND, STRICT)["gland"]["hd95"])
    assert score_structures(0 * truth, truth, GLAND, PAPER)["gland"]["hd95"] == 100


def test_ignored_pixels_cost_nothing():
    prediction, truth = eye(), eye()
    truth[16:], prediction[16:] = IGNORE, 2
    assert [s["dice"] for s in score_structures(prediction, truth, EYE, STRICT).values()] == [1, 1]


def test_unknown_protocol():
    with pytest.raises(InputError, match="strict, paper"):
        get_protocol("lenient")


def test_a_structure_in_neither_mask_has_no_score_unless_the_protocol_says_so():
    def cup(protocol):
        scores = score_structures(eye().clip(0, 1), eye().clip(0, 1), EYE, protocol)["cup"]
        return [scores[name] for name in ("dice", "asd", "assd", "hd95")]

    assert np.isnan(cup(STRICT) + cup(get_protocol("paper", absent="skip"))).all()
    assert cup(PAPER) == cup(get_protocol(absent="perfect")) == [1, 0, 0, 0]
    with pytest.raises(InputError, match="skip, perfect"):
        get_protocol(absent="zero")


def patchwork(seed, axes):
    """Blobs of five classes, with empty planes between some."""
    rng = np.random.default_rng(seed)
    fields = ndimage.gaussian_filter(rng.normal(size=(6, *[14] * axes)), (0, *[1] * axes))
    classes = fields.argmax(axis=0).astype(np.uint8)
    classes[rng.random(classes.shape) < 0.05] = 0
    classes[rng.integers(14, size=2)] = classes[..., rng.integers(14, size=2)] = 0
    return classes


@given(st.integers(0, 999), st.integers(2, 3))
def test_many_structures_at_once_score_as_medpy_scores_each(seed, axes):
    prediction, truth, spacing = patchwork(seed, axes), patchwork(seed + 1, axes), (2, 0.7, 0.9)
    truth[:2] = IGNORE
    structures = {"all": (1, 2, 3, 4, 5), "some": (2, 4), "one": (3,)}
    scored = score_structures(prediction, truth, structures, STRICT, spacing[:axes])
    for name, members in structures.items():
        masks = np.isin(prediction, members) & (truth != IGNORE), np.isin(truth, members)
        assert scored[name]["dice"] == pytest.approx(binary.dc(*masks))
        if all(map(np.any, masks)):
            for score in ("asd", "assd", "hd95"):
                expected = getattr(binary, score)(*masks, spacing[:axes])
                assert scored[name][score] == pytest.approx(expected, rel=1e-12)


@given(st.integers(0, 999), st.integers(2, 3))
def test_cleaning_many_organs_is_cleaning_each_on_the_whole_grid(seed, axes):
    classes = patchwork(seed, axes)
    expected = classes.copy()
    for organ in range(1, 7):
        parts, _ = ndimage.label(expected == organ, ndimage.generate_binary_structure(axes, 2))
        largest = parts == 1 + np.bincount(parts.ravel(), minlength=2)[1:].argmax()
        expected[(parts > 0) & ~largest] = 0
        expected[ndimage.binary_fill_holes(largest) & (expected == 0)] = organ
    both = get_protocol(largest_component=True, fill_holes=True)
    organs = {str(organ): (organ,) for organ in range(1, 7)}
    np.testing.assert_array_equal(clean_classes(classes, organs, both), expected)
