"""Calibrating confidence, and the verdict on a site."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from scipy import special
from sklearn.linear_model import LogisticRegression

from dfq_mm.data.errors import InputError
from dfq_mm.data.labels import FUNDUS, IGNORE
from dfq_mm.data.scans import scan_from_array
from dfq_mm.data.storage.tables import read_own_csv
from dfq_mm.inference.calibration import WHOLE_CASE, Calibration, Trial, fitted_calibration
from dfq_mm.inference.flags import flags
from dfq_mm.inference.predict import predict
from dfq_mm.inference.predictor import Predictor
from dfq_mm.inference.reference import Reference, feature_summary, ranges_of, site_ranges_of
from dfq_mm.inference.shifts import SHIFTS
from dfq_mm.inference.site_verdict import Assessed, site_verdict
from dfq_mm.metrics.surface import dice_of_groups, score_case
from tests.data.scan_files import save_picture
from tests.inference.stand_in import Brightness, spot

CALIBRATION = Calibration({"bright": (-1.5, 1.0)}, {"bright": 0.5}, 20, 0.15, 0.06, 0.8, 0.1)


def with_reference(model=None, **known):
    (model := model or Brightness()).reference = Reference(**known)
    return model


def assessed(confidences, measures=(), features=None, flags=()):
    confidence = np.mean([*confidences.values()] or 0.99)
    return Assessed(confidence, confidences, flags, {}, dict(measures), features)


def test_a_classifiers_curve_is_a_logistic_regression():
    rng = np.random.default_rng(0)
    raw = rng.uniform(0.5, 0.98, 500)
    right = rng.random(500) < special.expit(0.7 * special.logit(raw) - 0.5)
    trials = [
        Trial(n, n >= 250, {WHOLE_CASE: raw[n]}, {WHOLE_CASE: right[n]}) for n in range(len(raw))
    ]
    calibration, logits = fitted_calibration(trials, []), special.logit(raw)[:, None]
    expected = LogisticRegression(C=1e6).fit(logits, right).predict_proba(logits)[:, 1]
    found = [calibration({WHOLE_CASE: value})[WHOLE_CASE] for value in raw]
    np.testing.assert_allclose(found, expected, atol=0.002)
    assert calibration.usual == pytest.approx(expected[:250].mean(), abs=0.002)
    # Those of independent draws of right and wrong.
    assert calibration.dispersion == pytest.approx(1, abs=0.05)
    assert calibration.error == pytest.approx(np.sum(expected * (1 - expected)) ** -0.5, rel=0.05)


def test_a_few_unshifted_cases_weigh_as_much_as_all_their_shifts():
    trials = [Trial(n % 4, n > 3, {"a": 0.9}, {"a": 0.6 if n > 3 else 0.8}) for n in range(40)]
    assert fitted_calibration(trials, ["a"])({"a": 0.9})["a"] == pytest.approx(0.7, abs=0.002)


def test_each_structure_has_its_own_curve_and_one_never_found_takes_the_others():
    raws = np.linspace(0.8, 0.98, 30)
    trials = [
        Trial(n, n > 9, {"disc": raw, "cup": raw}, {"disc": raw, "cup": raw - 0.2, "rare": 0})
        for n, raw in enumerate(raws)
    ]
    calibration = fitted_calibration(trials, ["disc", "cup", "rare", "absent"])
    found = calibration(dict.fromkeys(["disc", "cup", "rare"], 0.9))
    assert found == pytest.approx({"disc": 0.9, "cup": 0.7, "rare": 0.8}, abs=0.03)
    assert calibration.missed["rare"] > 0.95 > 0.05 > calibration.missed["absent"]
    assert calibration({"cup": 0.0}) == {"cup": 0}


def test_calibration_keeps_the_order_of_cases_and_needs_two_of_them():
    trials = [Trial(n % 2, n > 1, {"a": 0.8 + n / 100}, {"a": 0.9 - n / 50}) for n in range(16)]
    calibration = fitted_calibration(trials, ["a"])
    assert np.all(np.diff([calibration({"a": raw})["a"] for raw in np.linspace(0, 1, 50)]) > 0)
    assert fitted_calibration(trials[::2], ["a"]) is None
    assert fitted_calibration([t._replace(raw={"a": 0.0}) for t in trials], ["a"]) is None


def test_a_model_that_only_became_surer_gains_no_confidence():
    before = [{"bright": raw} for raw in (0.7, 0.8, 0.9)]
    after = [{"bright": special.expit(special.logit(old["bright"]) + 1)} for old in before]
    moved = CALIBRATION.after_sharpening([*before, {}], [*after, {"bright": 0.1}])
    for old, new in zip(before, after, strict=True):
        assert moved(new) == pytest.approx(CALIBRATION(old), abs=0.002)


def test_sharpening_that_spreads_the_confidences_keeps_their_mean():
    before = [{"bright": raw} for raw in (0.55, 0.7, 0.9, 0.99)]
    after = [{"bright": special.expit(3 * special.logit(old["bright"]))} for old in before]
    moved = CALIBRATION.after_sharpening(before, after)
    assert sum(moved(new)["bright"] for new in after) == pytest.approx(
        sum(CALIBRATION(old)["bright"] for old in before)
    )


def test_the_quick_dice_is_the_scored_one():
    prediction, truth = np.random.default_rng(0).choice(np.uint8([0, 1, 2, IGNORE]), (2, 4, 9, 9))
    prediction[prediction == IGNORE] = 0
    known, groups = truth != IGNORE, [*FUNDUS.structures.values(), (7,)]
    expected = [
        score_case(np.isin(prediction, group) & known, np.isin(truth, group))["dice"]
        for group in groups[:2]
    ]
    np.testing.assert_allclose(dice_of_groups(prediction, truth, groups), [*expected, np.nan])


@pytest.mark.parametrize("shift", SHIFTS)
def test_a_shift_grows_with_its_strength_and_leaves_the_structure_in_place(shift):
    picture = np.kron(spot(), np.ones((8, 8), np.uint8)) // 2 + 60
    model = Brightness(preprocessing=replace(Brightness().preprocessing, size=(48, 64), zoom=1))
    prepared, predictor = model.prepare(scan_from_array(picture)), Predictor(model)
    views = [
        prepared.altered(lambda planes, s=strength: shift(planes, s, np.random.default_rng(0)))
        for strength in (0, 0.1, 1)
    ]
    none, weak, strong = (
        np.abs(v.patch((0, 0, 0)) - prepared.patch((0, 0, 0))).mean() for v in views
    )
    assert 0 == none < weak < strong
    (result,) = predictor.of_prepared([[views[1]]])
    assert score_case(result.mask, picture > 128)["dice"] > 0.9


def test_the_range_holds_the_mean_of_simulated_sites_nine_times_in_ten():
    rng, held = np.random.default_rng(0), []
    predictor = Predictor(with_reference(calibration=CALIBRATION))
    for count in rng.integers(2, 60, 600):
        confidences = rng.uniform(0.7, 0.9, count)
        true = special.expit(special.logit(confidences) + rng.normal(0, [0.15, 0.15]).sum())
        true += rng.normal(0, 0.1, count)
        low, high = site_verdict(predictor, [assessed({"bright": c}) for c in confidences]).range
        held.append(low < true.mean() < high)
    assert 0.86 < np.mean(held) < 0.94


def test_the_expected_dice_counts_missed_structures_and_not_healthy_scans():
    model = with_reference(calibration=replace(CALIBRATION, missed={"b": 0.25, "absent": 0.5}))
    # Ten empty masks, each of which is right 99 times in 100.
    lesions = [assessed({"a": 0.8})] * 4 + [assessed({})] * 10
    assert site_verdict(Predictor(model), lesions).expected == pytest.approx(3.2 / 4.1)
    organs = [assessed({"a": 0.8})] * 4 + [assessed({"a": 0.8, "b": 0.6})]
    assert site_verdict(Predictor(model), organs).structures == pytest.approx({"a": 0.8, "b": 0.3})
    assert "empty" in site_verdict(Predictor(model), lesions[4:]).why_none
    flag = flags(Reference(["a CT volume"]), "a grey picture", {}, None)
    photographs = site_verdict(Predictor(model), [assessed({"bright": 0.9}, flags=flag)] * 6)
    assert (photographs.expected, photographs.differences) == (
        None,
        ("6 of its 6 scans are flagged",),
    )


@pytest.mark.parametrize(
    ("shifts", "said"),
    [
        ((0, 0, 0), None),
        ((0.06, 0, 0), "brightness"),
        ((0, 1, 0), "features"),
        ((0, 0, -0.1), "confid"),
    ],
)
def test_a_site_differs_though_its_single_scans_pass(shifts, said):
    rng = np.random.default_rng(0)

    def site(brighter=0.0, further=0.0, surer=0.0):
        return [
            assessed(
                {"bright": rng.normal(0.8 + surer, 0.05)},
                {"brightness": rng.normal(0.5 + brighter, 0.04)},
                rng.normal(further, 1, 32) * rng.uniform(0.5, 1.5),
            )
            for _ in range(40)
        ]

    sources = [[scan.measures for scan in site()] for _ in range(2)]
    model = with_reference(
        ranges=ranges_of(sources[0] + sources[1]),
        site_ranges=site_ranges_of(sources),
        calibration=CALIBRATION,
        **feature_summary(np.array([scan.features for scan in site() + site()])),
    )
    for scans in (site(*shifts) for _ in range(10)):
        assert sum(bool(flags(model.reference, "", s.measures, s.features)) for s in scans) < 10
        differences = site_verdict(Predictor(model), scans).differences
        assert [said in text for text in differences] == [True] * bool(said)
    assert site_verdict(Predictor(model), scans[:4]).differences is None


def test_predict_ends_with_the_verdict_and_gives_no_number_without_a_calibration(tmp_path):
    for name, array in (("clear", spot()), ("faint", spot() // 255 * 140)):
        save_picture(tmp_path / f"in/{name}.png", array)
    raw, calibrated = (
        predict(model, tmp_path / "in", tmp_path / "out")
        for model in (Brightness(), with_reference(calibration=CALIBRATION))
    )
    expected = special.expit(special.logit([row.confidence for row in raw.done]) - 1.5)
    assert [row.confidence for row in calibrated.done] == pytest.approx(expected, abs=0.02)
    assert calibrated.site.expected == pytest.approx(expected.mean(), abs=0.02)
    assert f"Dice: {100 * calibrated.site.expected:.0f} (90% range" in " ".join(calibrated.blocks())
    record = json.loads((tmp_path / "out/predictions.json").read_text())
    assert record["site"]["range"] == list(calibrated.site.range)

    assert raw.site.expected is None
    assert any("confidence only ranks" in line for line in raw.blocks())
    # The two kinds of confidence never share a table.
    assert [row["rank"] for row in read_own_csv(Path(calibrated.shelf, "review.csv"))] == ["1", "2"]
    assert Predictor(with_reference(calibration=CALIBRATION), Brightness()).calibration is None


def test_a_reference_keeps_its_calibration_and_a_damaged_one_is_named():
    reference = Reference(calibration=CALIBRATION, site_ranges={"contrast": (0.1, 0.2, 0.05)})
    record = json.loads(json.dumps(reference.to_dict()))
    found = Reference.from_dict(record, "best.pth")
    assert (found.calibration, found.site_ranges) == (CALIBRATION, reference.site_ranges)
    record["calibration"]["curves"]["bright"][1] = -1
    with pytest.raises(InputError, match=r"best.pth has a damaged .* calibration.curves.bright"):
        Reference.from_dict(record, "best.pth")
