import numpy as np
import pytest
from scipy import ndimage, special

from dfq_mm.data.preprocessing import resize_plane
from dfq_mm.inference import resizing
from dfq_mm.inference.logits import class_probabilities
from dfq_mm.inference.resizing import Resizing
from dfq_mm.metrics.protocols import get_protocol


def random_slice(seed):
    """Rounded, as in bf16, so that many logits are equal."""
    rng = np.random.default_rng(seed)
    old = rng.integers(1, 20, 2)
    new = np.maximum(old * rng.choice([0.6, 1, 1.3, 2, 3, 4.7], 2), 1).astype(int)
    noise = rng.normal(0, 3, (rng.choice([1, 2, 3, 30]), *old))
    logits = ndimage.gaussian_filter(noise, (0, *[rng.choice([0, 1, 3])] * 2))
    return (np.round(logits * 8) / 8).astype(np.float32), tuple(new)


@pytest.mark.parametrize("cost", [0, resizing._COST_OF_A_RIVAL])
@pytest.mark.parametrize("protocol", ["strict", "paper"])
def test_classes_and_values_are_those_of_resizing_every_plane(cost, protocol, monkeypatch):
    monkeypatch.setattr(resizing, "_COST_OF_A_RIVAL", cost)
    rules = get_protocol(protocol)
    for seed in range(100):
        logits, shape = random_slice(seed)
        whole = np.stack([resize_plane(plane, shape) for plane in logits])
        ours = Resizing(logits.shape[1:], shape)
        np.testing.assert_array_equal(ours.classes(logits, rules, regions=False), whole.argmax(0))
        painted = np.zeros(shape, np.uint8)
        for number, plane in enumerate(whole, start=1):
            painted[plane > special.logit(rules.threshold)] = number
        np.testing.assert_array_equal(ours.classes(logits, rules, regions=True), painted)
        pixels = np.flatnonzero(whole[0] > 0)
        np.testing.assert_allclose(ours.values(logits[0], pixels), whole[0].flat[pixels], atol=1e-6)


def test_no_whole_plane_is_resized_for_a_slice_of_many_clear_structures(monkeypatch):
    monkeypatch.delattr(resizing, "resize_plane")
    truth = np.arange(100).reshape(10, 10)
    squared = (np.arange(40) - np.arange(1.5, 40, 4)[:, None]) ** 2
    logits = -(squared[:, None, :, None] + squared[None, :, None, :]).reshape(100, 40, 40)
    classes = Resizing((40, 40), (120, 120)).classes(logits, get_protocol(), regions=False)
    np.testing.assert_array_equal(classes[6::12, 6::12], truth)


def test_a_class_of_regions_is_its_region_without_the_later_ones():
    logits = special.logit(np.float32([[0.9, 0.2, 0], [0.6, 0.7, 1]])).clip(-200, 200)
    expected = [[0.1, 0.3, 0], [0.3, 0, 0], [0.6, 0.7, 1]]
    np.testing.assert_allclose(class_probabilities(logits, True), expected, atol=1e-6)
