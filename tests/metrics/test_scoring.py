import json

import numpy as np
import pytest
import tifffile

from dfq_mm.data.discovery.inputs import find_scans
from dfq_mm.data.discovery.matching import match_predictions
from dfq_mm.data.errors import InputError
from dfq_mm.data.labels import LabelScheme
from dfq_mm.data.layouts import load_cases
from dfq_mm.metrics.scoring import score_folder
from tests.data.site_files import noise, picture_sites, save, square, touch

TWO = ("background", "organ")


@pytest.fixture
def data(tmp_path):
    return picture_sites(tmp_path / "data")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def dice(scored):
    return {(row.site, row.case, row.structure): row.scores["dice"] for row in scored.rows}


@pytest.mark.parametrize(
    "pattern",
    [
        "B/{}.png",
        "b/images/{}.PNG",
        "B_{}.png",
        "B-{}.bmp",
        "B/{}_pred.png",
        "B/{}_predicted_mask.png",
        "B/{}_segmentation.png",
        "B/{}/prediction.png",
        "B/{}.png.png",
    ],
)
def test_each_prediction_meets_its_own_case(data, out, pattern):
    # Moving an 8 px square by 2 px leaves 6 of its 8 columns in place.
    save(out / pattern.format(1), square(255))
    save(out / pattern.format(2), square(1, shift=2))
    scored = score_folder(out, data)
    assert dice(scored) == {("B", "1", "foreground"): 1, ("B", "2", "foreground"): 0.75}
    assert scored.warnings == ("Sites with no predictions are not scored: A.",)


def test_a_name_that_two_sites_use_needs_the_site(data, out):
    for name in "12":
        save(out / f"{name}.png", square())
    with pytest.raises(InputError, match=r"1\.png could be A/1, B/1"):
        score_folder(out, data)
    assert {row.site for row in score_folder(out, data, sites=["b"]).rows} == {"B"}
    assert {row.site for row in score_folder(out.rename(out.with_name("A")), data).rows} == {"A"}


def test_another_sites_folder_is_never_borrowed(data, out):
    save(out / "A/1.png", square())
    with pytest.raises(InputError, match="no prediction for the cases"):
        score_folder(out, data, sites=["B"])


def test_two_files_for_one_case_are_refused(data, out):
    touch(out, "A/1.png", "A_1.png")
    with pytest.raises(InputError, match="A/1 has"):
        score_folder(out, data)


def test_similar_names_are_kept_apart(tmp_path, out):
    names = ("1", "01", "11", "a_1", "a-1", "1_mask_2")
    table = load_cases(picture_sites(tmp_path / "data", sites="A", names=names))
    touch(out, *(f"{name}.png" for name in (*names, "111")))
    matches = match_predictions(out, table)
    assert {case.name: path.stem for case, path in matches.files.items()} == {n: n for n in names}
    assert matches.strays == [out / "111.png"]


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("{site}/{key}/ROIs/image/1.png", "{site}/{key}/ROIs/mask/1.png"),
        ("{site}/images/p{key}/t2.nii.gz", "{site}/masks/p{key}/t2.nii.gz"),
        ("{site}/p{key}/image.nii.gz", "{site}/p{key}/label.nii.gz"),
        ("{site}/p{key}/DICOM_anon/0.dcm", "{site}/p{key}/Ground/0.png"),
    ],
)
def test_the_names_that_predict_gives_are_matched(tmp_path, out, image, mask):
    keys = [dict(site=site, key=key) for site in "AB" for key in ("train", "test")]
    data = touch(tmp_path / "data", *(p.format(**key) for key in keys for p in (image, mask)))
    written = {path: out / f"{stem}.nii.gz" for path, stem in find_scans([data]).scans}
    touch(out, *written.values())
    matches = match_predictions(out, load_cases(data))
    assert {case.image: path for case, path in matches.files.items()} == written
    assert len(written) == 4


def test_nnunets_own_list_settles_the_pairing(data, out):
    save(out / "A_1.png", square(shift=2))
    listed = {"sites": {"A_1": "B"}, "case_names": {"A_1": "2"}}
    (out / "dataset.json").write_text(json.dumps({"dfq_mm": listed}))
    assert dice(score_folder(out, data, missing="skip")) == {("B", "2", "foreground"): 0.75}


def test_predicts_own_list_settles_the_pairing(data, out):
    for name in ("1.png", "overlays/1.png", "B/2.png"):
        save(out / name, square(shift=2))
    record = {
        "format_version": 1,
        "dfq_mm": "0",
        "outputs": [{"input": str(data / "B/images/1.png"), "mask": "1.png"}],
        "failed": [{"input": str(data / "B/images/2.png")}],
    }
    (out / "predictions.json").write_text(json.dumps(record))
    scored = score_folder(out, data, missing="skip")
    assert dice(scored) == {("B", "1", "foreground"): 0.75}
    assert [str(case) for case in scored.missing] == ["B/2"]


def test_a_missing_prediction_is_never_a_silent_gap(data, out):
    save(out / "A/1.png", square())
    with pytest.raises(InputError, match="1 of 2 cases have no prediction: A/2"):
        score_folder(out, data)
    for missing, expected in (("empty", [1, 0]), ("skip", [1])):
        scored = score_folder(out, data, missing=missing)
        assert list(dice(scored).values()) == expected
        assert "A/2" in scored.warnings[-1]


@pytest.mark.parametrize(("rim", "cup", "background"), [(1, 2, 0), (128, 0, 255)])
def test_fundus_predictions_as_indices_or_greys(tmp_path, out, rim, cup, background):
    data = picture_sites(tmp_path / "data", square(128, 0, 255), sites="A")
    save(out / "1.png", square(rim, cup, background, shift=2))
    save(out / "2.png", square(background, background=background))
    assert list(dice(score_folder(out, data)).values()) == [0.75, 0.5, 0, 0]


@pytest.mark.parametrize("prediction", [square(0, 1), square(0, 255), square(3, 6)])
def test_one_organ_of_many(tmp_path, out, prediction):
    data = picture_sites(tmp_path / "data", square(1, 6), sites="A", names="1")
    labels = LabelScheme(TWO, "binary", site_label_maps={"A": {6: 1, "other": 0}})
    save(out / "1.png", prediction)
    assert dice(score_folder(out, data, labels=labels)) == {("A", "1", "organ"): 1}


def test_values_that_can_be_read_two_ways_are_not_guessed(tmp_path, out):
    data = picture_sites(tmp_path / "data", square(1, 2), sites="A", names="1")
    labels = LabelScheme((*TWO, "tumour"), {1: 2, 2: 1})
    save(out / "1.png", square(1, 2))
    with pytest.raises(InputError, match="--values"):
        score_folder(out, data, labels=labels)
    for values, expected in (("stored", {1}), ("indices", {0})):
        assert {*dice(score_folder(out, data, labels=labels, values=values)).values()} == expected
    record = {"format_version": 1, "dfq_mm": "0", "outputs": [], "failed": []}
    (out / "predictions.json").write_text(json.dumps(record))
    assert {*dice(score_folder(out, data, labels=labels)).values()} == {1}


def test_all_bad_predictions_are_named(data, out):
    save(out / "A/1.png", noise(0))
    save(out / "A/2.png", square()[:8])
    with pytest.raises(InputError, match=r"(?s)A/1\.png holds .*A/2\.png .*not on the grid"):
        score_folder(out, data, labels=LabelScheme(TWO, "binary"))


def test_the_truth_is_not_scored_against_itself(data):
    with pytest.raises(InputError, match="own mask"):
        score_folder(data / "A/masks", data, sites=["A"])


def test_only_test_cases_are_scored_unless_asked(tmp_path, out):
    for split, name in (("train", "1"), ("test", "2")):
        picture_sites(tmp_path / "data/A", sites=[split], names=name)
        save(out / f"{name}.png", square())
    scored = score_folder(out, tmp_path / "data")
    assert [row.case for row in scored.rows] == ["2"]
    assert "A/1" in scored.warnings[0]
    assert len(score_folder(out, tmp_path / "data", split="all").rows) == 2


def test_volumes_in_millimetres_with_zones_merged(tmp_path, out):
    spacing, blank = (0.5, 0.5, 3.0), square(0)
    save(tmp_path / "data/BMC/Case00.nii.gz", noise(0, (4, 16, 16)), spacing)
    truth = np.stack([blank, square(1, 2), blank, blank])
    save(tmp_path / "data/BMC/Case00_segmentation.nii.gz", truth, spacing)
    save(out / "same/Case00.nrrd", truth.clip(0, 1), spacing)
    merged = dict(data=tmp_path / "data", labels=LabelScheme(("background", "prostate"), "binary"))
    assert dice(score_folder(out / "same", **merged)) == {("BMC", "Case00", "prostate"): 1}
    assert "No prediction holds class_2" in score_folder(out / "same", merged["data"]).warnings[0]

    for index, plane in enumerate(np.roll(truth, 1, axis=0)):
        save(out / f"moved/Case00/{index:03}.png", plane)
    strict = score_folder(out / "moved", **merged)
    paper = score_folder(out / "moved", **merged, protocol="paper")
    assert (strict.rows[0].scores["assd"], strict.distance_unit) == (3, "mm")
    assert (paper.rows[0].scores["assd"], paper.distance_unit) == (100, "px")


def test_a_boolean_tiff_is_scored_as_the_array_that_was_saved(data, out):
    (out / "A").mkdir(parents=True)
    tifffile.imwrite(out / "A/1.tif", square() > 0)
    tifffile.imwrite(out / "A/2.tif", square(shift=2) > 0)
    scored = score_folder(out, data, sites=["A"])
    assert ([*dice(scored).values()], scored.warnings) == ([1, 0.75], ())


@pytest.mark.parametrize(("name", "ink"), [("1.png", 255), ("1.bmp", 1), ("1.jpg", 255)])
def test_an_inverted_prediction_is_named_and_a_merely_bad_one_is_not(data, out, name, ink):
    save(out / "A" / name, square(0, background=ink))
    save(out / "A/2.png", square(1, background=1))
    scored = score_folder(out, data, sites=["A"])
    assert [*dice(scored).values()] == [0, 0.4]
    (warning,) = scored.warnings
    assert "look inverted" in warning
    assert warning.endswith(f": {out / 'A' / name}.")


def test_pixels_are_not_averaged_with_millimetres(tmp_path, out):
    data = picture_sites(tmp_path / "data", sites="A", names="1")
    save(data / "B/images/1.nii", noise(0)[None], (0.5, 0.5, 1))
    save(data / "B/masks/1.nii", square()[None], (0.5, 0.5, 1))
    save(out / "A/1.png", square(shift=2))
    save(out / "B/1.nii", square(shift=2)[None], (0.5, 0.5, 1))
    scored = score_folder(out, data)
    assert (scored.distance_unit, [*dice(scored).values()]) == ("mm", [0.75, 0.75])
    np.testing.assert_array_equal([row.scores["hd95"] for row in scored.rows], [np.nan, 1])


def test_a_split_that_no_case_has_is_named_as_the_cause(data, out):
    out.mkdir()
    with pytest.raises(InputError, match="No case of B is marked val"):
        score_folder(out, data, sites=["B"], split="val")
