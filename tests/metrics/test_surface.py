"""Run this file as a script for the timing in docs/scoring.md."""

import time

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from medpy.metric import binary
from scipy import ndimage

from dfq_mm.data.errors import InputError
from dfq_mm.metrics import score_case


def medpy_scores(prediction, truth, spacing=None):
    distances = {n: getattr(binary, n)(prediction, truth, spacing) for n in ("asd", "assd", "hd95")}
    return {"dice": binary.dc(prediction, truth), **distances}


def large_discs():
    y, x = np.mgrid[:800, :800]
    return np.hypot(y - 400, x - 390) < 260, np.hypot((y - 410) / 1.05, x - 400) < 250


def cpu_seconds(function, repeats):
    times = []
    for _ in range(repeats):
        start = time.process_time()
        function()
        times.append(time.process_time() - start)
    return np.median(times)


@given(st.lists(st.integers(1, 24), min_size=2, max_size=3), st.integers(0, 999), st.booleans())
def test_equals_medpy_on_ragged_masks_that_touch_the_edge(shape, seed, spaced):
    rng = np.random.default_rng(seed)
    fields = [ndimage.gaussian_filter(rng.normal(size=shape), rng.uniform(0, 3)) for _ in range(2)]
    prediction, truth = (field >= np.quantile(field, rng.random()) for field in fields)
    spacing = rng.uniform(0.3, 4, len(shape)) if spaced else None
    expected = medpy_scores(prediction, truth, spacing)
    assert score_case(prediction, truth, spacing) == pytest.approx(expected, rel=1e-12, abs=1e-12)


def test_equals_medpy_in_a_quarter_of_its_processor_time():
    masks = large_discs()
    assert score_case(*masks) == pytest.approx(medpy_scores(*masks), rel=1e-12)
    ours = cpu_seconds(lambda: score_case(*masks), 3)
    assert 4 * ours < cpu_seconds(lambda: medpy_scores(*masks), 1)


def test_spacing_is_in_array_order():
    prediction, truth = np.zeros((2, 5, 5, 5), dtype=bool)
    prediction[0, 2, 2] = truth[3, 2, 2] = True
    assert score_case(prediction, truth, (4.0, 1.0, 0.5)) == dict(dice=0, asd=12, assd=12, hd95=12)


def test_empty_masks():
    empty, full = np.zeros((4, 4)), np.full((4, 4), 255)
    assert score_case(empty, empty) == dict(dice=1, asd=0, assd=0, hd95=0)
    for scores in (score_case(empty, full), score_case(full, empty)):
        assert scores.pop("dice") == 0
        assert np.isnan(list(scores.values())).all()


@pytest.mark.parametrize("spacing", [(1, 1, 1), (1, 0), (1, np.nan), (1,)])
def test_refuses_a_spacing_that_does_not_fit(spacing):
    with pytest.raises(InputError, match="spacing"):
        score_case(np.ones((4, 4)), np.ones((4, 4)), spacing)


def test_refuses_shapes_that_would_broadcast():
    with pytest.raises(InputError, match=r"\(1, 4\)"):
        score_case(np.ones((1, 4)), np.ones((4, 4)))


if __name__ == "__main__":
    discs = large_discs()
    for scorer in (score_case, medpy_scores, binary.hd95):
        print(scorer.__name__, f"{1000 * cpu_seconds(lambda f=scorer: f(*discs), 15):.1f} ms")
