import tracemalloc

import numpy as np
import pytest
import torch
from scipy import special
from torch.nn import functional as F

import dfq_mm
from dfq_mm.data.errors import InputError
from dfq_mm.data.labels import LabelScheme
from dfq_mm.data.preprocessing import Preprocessing
from dfq_mm.data.scans import scan_from_array, write_mask
from dfq_mm.engine.run.runner import build_runner
from dfq_mm.inference import models as module
from dfq_mm.inference.masks import MaskRules
from dfq_mm.inference.predictor import Predictor
from dfq_mm.metrics.protocols import get_protocol
from dfq_mm.seg import CaseMetric
from tests.inference.stand_in import Brightness, spot
from tests.runs import tiny_config


def test_the_package_offers_the_predictor():
    assert dfq_mm.Predictor is Predictor
    assert not hasattr(dfq_mm, "Predictors")


@pytest.mark.parametrize(
    ("array", "spacing", "expected"),
    [
        (spot(), None, spot()),
        (np.stack([spot()] * 3, axis=-1), (0.5, 0.5), spot()),
        (np.stack([spot() * 3.5] * 2), (3, 1, 1), np.stack([spot()] * 2)),
    ],
)
def test_an_array_gets_a_mask_and_maps_of_its_own_shape(array, spacing, expected):
    model = Brightness()
    result = Predictor(model)(array, spacing)
    np.testing.assert_array_equal(result.mask, expected > 0)
    assert (result.mask.dtype, result.label, len(model.calls)) == (np.uint8, None, 1)
    np.testing.assert_allclose(result.probabilities[1], special.expit(10.0 * result.mask - 5), 1e-5)


def test_maps_cost_one_more_pass_unless_they_are_asked_for_at_the_start():
    for asked, passes in ((True, 1), (False, 2)):
        model, array = Brightness(), spot()
        result = Predictor(model)(array, probabilities=asked)
        array[:] = 0
        assert result.probabilities is result.probabilities
        np.testing.assert_array_equal(result.probabilities.argmax(0), spot() > 0)
        assert len(model.calls) == passes


def test_a_volume_gets_the_mean_of_its_slices_probabilities():
    model = Brightness("classification", Preprocessing((6, 8)))
    result = Predictor(model)(np.ones((3, 6, 8)) * np.reshape([0, 1, 1], (3, 1, 1)))
    assert (result.mask, result.label) == (None, "bright")
    assert result.probabilities[1] == pytest.approx(special.expit([-5, 5, 5]).mean())


def test_three_spacings_make_a_narrow_array_a_volume():
    assert scan_from_array(np.zeros((5, 6, 3)), (2, 1, 1)).shape == (5, 6, 3)
    assert scan_from_array(np.zeros((5, 6, 3))).shape == (5, 6)


@pytest.mark.parametrize(
    ("array", "spacing", "message"),
    [
        (np.zeros((6, 8, 4)), None, "RGB"),
        (np.zeros((1, 1, 2, 6, 8)), None, "no scan"),
        (np.zeros((0, 8)), None, "no scan"),
        (np.full((6, 8), np.nan), None, "NaN"),
        (spot(), (1, 1, 1), "2 positive numbers"),
        (np.zeros((2, 6, 8)), (1, 0, 1), "3 positive numbers"),
    ],
)
def test_what_is_no_scan_is_refused(array, spacing, message):
    with pytest.raises(InputError, match=message):
        Predictor(Brightness())(array, spacing)


@pytest.mark.parametrize("task", ["segmentation", "classification"])
def test_a_diverged_scan_does_not_shift_those_that_share_its_batch(task):
    class FailsOnTheFirst(Brightness):
        def logits(self, images, *options):
            logits = super().logits(images, *options)
            logits[0] = np.nan
            return logits

    scans = [scan_from_array(array) for array in (np.zeros((3, 6, 8)), spot(5))]
    (_, failure), (_, result) = Predictor(FailsOnTheFirst(task)).each(scans, probabilities=True)
    assert "not finite" in str(failure)
    alone = Predictor(Brightness(task))(spot(5))
    np.testing.assert_allclose(result.probabilities, alone.probabilities, 1e-6)


def test_a_slices_classes_are_the_arg_max_of_its_resized_logits():
    logits = torch.randn(1, 7, 5, 6, generator=torch.Generator().manual_seed(0))
    best = F.interpolate(logits, (15, 13), mode="bilinear")[0].topk(2, dim=0)
    clear = best.values[0] - best.values[1] > 1e-4
    found = MaskRules(get_protocol(), {}).slice(logits[0].numpy(), (15, 13), regions=False).classes
    np.testing.assert_array_equal(found[clear], best.indices[0][clear])


CLASSES, SLICES, SIDE = 50, 60, 48
LABELS = LabelScheme(tuple(f"class {number}" for number in range(CLASSES)))
SLICE_BYTES = 4 * CLASSES * SIDE * SIDE
# Each slice is of one class.
VOLUME = np.broadcast_to(np.arange(SLICES, dtype=np.uint8)[:, None, None] % 3, (SLICES, SIDE, SIDE))


class ManyClasses(Brightness):
    def logits(self, images, *_):
        return -abs(2 * images[:, :1] - np.arange(CLASSES, dtype=np.float32)[:, None, None])


def with_peak(function, *arguments):
    """The function's result, and the most memory that it took, in slices of logits."""
    tracemalloc.start()
    try:
        return function(*arguments), tracemalloc.get_traced_memory()[1] / SLICE_BYTES
    finally:
        tracemalloc.stop()


def test_prediction_holds_a_slab_and_not_the_volume(monkeypatch):
    monkeypatch.setattr(module, "SLAB_BYTES", 2 * SLICE_BYTES)
    predictor = Predictor(ManyClasses(preprocessing=Preprocessing(SIDE), labels=LABELS))
    result, peak = with_peak(predictor, VOLUME)
    assert peak < SLICES / 5
    np.testing.assert_array_equal(result.mask, VOLUME)


def test_scoring_holds_a_slab_and_not_the_volume(tmp_path):
    path = tmp_path / "case.nii"
    write_mask(path, VOLUME, scan_from_array(VOLUME))
    metric = CaseMetric(structures={"first": [1], "last": [CLASSES - 1]})
    block = {"labels": LABELS.to_dict(), "preprocessing": Preprocessing(SIDE).to_dict()}
    metric.dataset_meta = {"classes": LABELS.classes, "dfq_mm": block}
    case = dict(site="A", case="a", patient="a", img_path=path, mask_path=path, num_slices=SLICES)
    case |= dict(plane_shape=(SIDE, SIDE), tile_origin=(0, 0))

    def process(places):
        for place in places:
            logits = 1 + ManyClasses().logits(VOLUME[None, [place]] / np.float32(2))[0]
            # A tensor on NumPy's memory, which tracemalloc sees.
            scores = {"data": torch.from_numpy(logits)}
            metric.process({}, [{**case, "slice_index": place, "seg_logits": scores}])

    # The first and the last slice also read files.
    first, *others, last = np.random.default_rng(0).permutation(SLICES)
    process([first])
    assert with_peak(process, others)[1] < SLICES / 5
    process([last])
    assert metric.evaluate(SLICES)["case/dice"] == 1


def test_the_hosts_loops_get_batches_of_a_slab(monkeypatch, tiny_sites, tmp_path):
    monkeypatch.setattr(module, "SLAB_BYTES", 5 * 4 * 3 * 48 * 48)
    runner = build_runner(tiny_config(tiny_sites("fundus"), tmp_path))
    assert (runner.val_dataloader.batch_size, runner.test_dataloader.batch_size) == (5, 5)
    assert runner.cfg.train_dataloader.batch_size == 6
