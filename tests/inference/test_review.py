"""Confidence, flags, the review's files, ensembles, and folders that hold earlier predictions."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pydicom
import pytest
from PIL import Image
from scipy import special

from dfq_mm.data.errors import InputError
from dfq_mm.data.labels import FUNDUS, LabelScheme
from dfq_mm.data.scans import read_mask, read_scan, scan_from_array
from dfq_mm.data.storage.tables import read_own_csv
from dfq_mm.inference.calibration import WHOLE_CASE
from dfq_mm.inference.confidence import ExpectedDice, sampled_probabilities
from dfq_mm.inference.flags import flags, unchecked
from dfq_mm.inference.predict import predict
from dfq_mm.inference.predictor import Predictor
from dfq_mm.inference.reference import Reference, feature_summary, structure_measures
from dfq_mm.inference.review import worth_labelling
from tests.data.scan_files import save_picture, save_series
from tests.inference.page_contents import listed_on
from tests.inference.stand_in import Brightness, spot


@pytest.fixture(autouse=True)
def _inside(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("regions", [False, True])
def test_confidence_is_the_mean_dice_against_truths_drawn_from_the_probabilities(regions):
    rng = np.random.default_rng(0)
    disc = rng.uniform(size=(100, 100))
    cup = disc * rng.uniform(size=disc.shape)
    logits = special.logit([disc, cup]) if regions else np.log([1 - disc, disc - cup, cup])
    mask = (disc > 0.5).astype(np.uint8) + (cup > 0.5)
    expected = ExpectedDice(FUNDUS.structures, Reference())
    expected.add(sampled_probabilities(logits, regions), mask)
    draws = rng.uniform(size=(20, 100, 100))
    dice = [
        2 * (found & truth).sum() / (found.sum() + truth.sum())
        for found, chance in ((mask > 0, disc), (mask > 1, cup))
        for truth in draws < chance
    ]
    found = [expected.of(mask)[name] for name in ("disc", "cup")]
    assert found == pytest.approx(np.reshape(dice, (2, -1)).mean(axis=1), abs=0.005)
    assert expected.of(0 * mask) == {WHOLE_CASE: 0}


@pytest.mark.parametrize(
    ("pieces", "found", "expected"),
    [([1, 1], 1, 0.5), ([0, 1], 1, 1), ([0, 1], 0, 1), ([1, 1], 0, 0)],
)
def test_missing_a_structure_lowers_confidence_if_every_case_has_it(pieces, found, expected):
    reference = Reference(ranges={"pieces:lesion": pieces, "pieces:other": pieces})
    mask = np.zeros((512, 512), np.uint8)
    mask[301:303, 7:9] = found
    confidence = ExpectedDice({"lesion": [1], "other": [2]}, reference)
    confidence.add(1.0 * (mask == np.arange(3)[:, None, None]), mask)
    assert np.mean([*confidence.of(mask).values()]) == pytest.approx(expected, abs=1e-3)


REFERENCE = Reference(
    ["a CT volume"],
    {"pixel spacing": [0.6, 0.8], "volume:liver": [900, 2000], "pieces:liver": [1, 1]}
    | {"pieces:spleen": [1, 1], "pieces:tumour": [0, 4], "field of view": [300, 400]},
)
USUAL = {"pixel spacing": 0.9, "volume:liver": 800, "pieces:liver": 1, "pieces:spleen": 1}


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"pieces:tumour": 0}, []),
        ({"pixel spacing": 3}, ["the pixel spacing is 3 mm, and training saw 0.6 to 0.8 mm"]),
        ({"volume:liver": 90}, ["the volume of liver is 90 ml, and training saw 900 to 2,000 ml"]),
        ({"pieces:liver": 2}, ["the number of pieces of liver is 2, and training saw 1"]),
        ({"pieces:spleen": 0}, ["there is no spleen, which every training case had"]),
        ({"pieces:spleen": 0, "pieces:liver": 0, "volume:liver": 0}, ["the mask is empty"]),
        ({"longer side": 512}, ["it states no spacing, and the training cases did"]),
    ],
)
def test_flags_say_what_is_unusual(changes, expected):
    assert flags(REFERENCE, "a CT volume", USUAL | changes, None) == expected


def test_another_kind_of_scan_or_far_features_are_flagged_and_usual_ones_are_not():
    assert "it is a colour picture" in flags(REFERENCE, "a colour picture", USUAL, None)[0]
    rng = np.random.default_rng(0)
    reference = Reference(**feature_summary(rng.normal(size=(30, 64))))
    assert not any(flags(reference, "", {}, own) for own in rng.normal(size=(50, 64)))
    assert "features" in flags(reference, "", {}, rng.normal(2, size=64))[0]
    assert unchecked(reference, "classification") == [
        "spacing",
        "size and field of view",
        "intensities",
    ]


def test_volumes_are_in_millilitres_and_specks_are_no_pieces():
    mask = np.zeros((10, 40, 40), np.uint8)
    mask[:, :10, :10], mask[:5, 20:30, :10], mask[0, 39, 39] = 1, 2, 1
    measures = structure_measures(mask, {"both": (1, 2), "absent": (3,)}, (4, 0.5, 0.5))
    assert measures == pytest.approx(
        {"volume:both": 1.501, "pieces:both": 2, "volume:absent": 0, "pieces:absent": 0}
    )


def test_the_cases_to_label_are_unsure_and_unlike_each_other():
    features = np.array([[0.0], [0.1], [5], [-4], [100], [0], [0], [0]])
    assert worth_labelling(np.arange(8) / 8, features) == [0, 2, 3]


def test_the_review_lists_the_least_confident_first_and_names_stay_text():
    odd = "<b>=1&"
    for name, array in (("clear", spot()), (odd, spot() // 255 * 140), ("dark", 0 * spot())):
        save_picture(Path(f"in/{name}.png"), array)
    result = predict(Brightness(), "in", "out")
    rows = read_own_csv("out/review.csv")
    assert [Path(row["input"]).stem for row in rows] == ["dark", odd, "clear"]
    assert [row["flags"] for row in rows] == ["the mask is empty", "", ""]
    assert 0 == float(rows[0]["confidence"]) < float(rows[1]["confidence"]) < 0.8
    assert [case["name"] for case in listed_on(result.review)] == ["dark", odd, "clear"]
    assert odd not in result.review.read_text("utf-8")
    assert "intensities" in result.unchecked


def test_a_scan_that_can_have_no_dicom_seg_is_still_predicted_and_reviewed():
    save_series(Path("in/series"), np.stack([spot()] * 3).astype(np.int16), [2, 0, 1])
    save_picture(Path("in/photo.png"), spot())
    result = predict(Brightness(), "in", "out", dicom_seg=True)
    assert {row.input.name: bool(row.dicom_seg) for row in result.done} == {
        "photo.png": False,
        "series": True,
    }
    assert len(read_own_csv("out/review.csv")) == 2
    assert any("no SEG" in note and "photo.png" in note for note in result.notes)


def test_a_dicom_seg_reads_back_as_the_mask_and_its_volume_is_listed():
    save_series(Path("in/series"), np.stack([spot()] * 3).astype(np.int16), [2, 0, 1])
    codes = {"bright": {"type": ["B1", "99SITE", "Bright spot"]}}
    model = Brightness(labels=replace(Brightness().labels, codes=codes))
    (row,) = predict(model, "in/series", "out", dicom_seg=True).done
    (segment,) = pydicom.dcmread(row.dicom_seg).SegmentSequence
    assert segment.SegmentedPropertyTypeCodeSequence[0].CodeValue == "B1"
    scan = read_scan("in/series")
    mask = read_mask(row.mask, scan)
    np.testing.assert_array_equal(read_mask(row.dicom_seg, scan), mask)
    ml = float(read_own_csv("out/review.csv")[0]["bright_ml"])
    assert ml == pytest.approx(18 * np.prod(scan.spacing) / 1000, abs=1e-3)


@dataclass
class Darkness(Brightness):
    identity: str = "another"

    def logits(self, images, *options):
        return -0.2 * super().logits(images, *options)


def test_an_ensemble_averages_probabilities_across_input_sizes():
    finer = Darkness(preprocessing=replace(Brightness().preprocessing, size=(18, 24)))
    scan = scan_from_array(np.kron(spot(), np.ones((3, 3), np.uint8)))
    first, second = (Predictor(model)(scan) for model in (Brightness(), finer))
    both = Predictor(Brightness(), finer)(scan)
    mean = (first.probabilities + second.probabilities) / 2
    np.testing.assert_allclose(both.probabilities, mean, atol=1e-5)
    assert both.confidence < first.confidence
    with pytest.raises(InputError, match="labels differ"):
        Predictor(Brightness(), Brightness(labels=LabelScheme(("dark", "light"))))


def test_two_models_masks_never_share_a_folder():
    def interrupt(done, total):
        if done == 1:
            raise KeyboardInterrupt

    for name in "abc":
        save_picture(Path(f"in/{name}.png"), spot())
    predict(Brightness(), "in", "out", probabilities=True)
    with pytest.raises(KeyboardInterrupt):
        predict(Darkness(), "in", "out", batch_size=1, progress=interrupt)
    assert [path.name for path in Path("out").glob("*.png")] == ["a.png"]
    assert not list(Path("out/probabilities").iterdir())
    (shelf,) = Path("out/previous").iterdir()
    np.testing.assert_array_equal(Image.open(shelf / "c.png"), spot())


def test_predicting_again_keeps_a_corrected_mask():
    path = save_picture(Path("in/a.png"), spot())
    assert predict(Brightness(), path, "out").shelf is None
    save_picture(Path("out/a.png"), spot(5))
    shelf = predict(Brightness(), path, "out").shelf
    np.testing.assert_array_equal(Image.open(shelf / "a.png"), spot(5))
    assert predict(Brightness(), path, "out").shelf is None
