import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dfq_mm.data.case_facts import facts
from dfq_mm.data.case_facts.label_guess import guess_labels
from dfq_mm.data.errors import InputError
from dfq_mm.data.labels import FUNDUS, IGNORE, LabelScheme
from dfq_mm.data.layouts import load_cases
from dfq_mm.data.readers.mask_values import COLOUR_BASE
from tests.data.site_files import noise, picture_sites, save, square

TWO, THREE = ("background", "organ"), ("background", "organ", "tumour")
RED = COLOUR_BASE + 0xFF0000


def decode(scheme, values, name="mask.png"):
    return scheme.decode(np.array(values), Path(name)).tolist()


@pytest.mark.parametrize("foreground", [1, 255, 65535, RED])
def test_two_classes_need_no_map(foreground):
    assert decode(LabelScheme(TWO), [0, foreground]) == [0, 1]


@pytest.mark.parametrize(
    ("scheme", "values", "named"),
    [
        (LabelScheme(TWO), [0, 1, 255], "255"),
        (LabelScheme(TWO), [0, 2], "2"),
        (LabelScheme(THREE), [0, 255], "255"),
        (LabelScheme(THREE), [-1, 0], "-1"),
        (LabelScheme(THREE), [0, RED], "#ff0000"),
        (LabelScheme(TWO, {6: 1}), [0, 6, 7], "7"),
    ],
)
def test_an_unknown_value_is_named_with_its_file(scheme, values, named):
    with pytest.raises(InputError, match=rf"mask\.png holds the value {named},"):
        decode(scheme, values)


def test_labels_are_kept_merged_or_ignored_as_asked():
    assert decode(LabelScheme(TWO, "binary"), [0, 1, 2, 255]) == [0, 1, 1, 1]
    assert decode(LabelScheme(TWO, {6: "organ", "other": 0}), [0, 1, 6, 13]) == [0, 0, 1, 0]
    assert decode(LabelScheme(TWO, {"#FF0000": 1, 255: "ignore"}), [0, RED, 255]) == [0, 1, IGNORE]


def test_jpeg_ringing_is_not_foreground():
    for label_map in (None, "binary"):
        assert decode(LabelScheme(TWO, label_map), [0, 9, 240, 255], "m.JPG") == [0, 0, 1, 1]


def test_the_fundus_thresholds():
    assert decode(FUNDUS, [255, 201, 200, 128, 51, 50, 0]) == [0, 0, 1, 1, 1, 2, 2]


@pytest.mark.parametrize("mask", [square(1, 2), square(128, 255), square(0)])
def test_the_fundus_rule_refuses_a_black_background(mask):
    with pytest.raises(InputError, match="would read as cup"):
        decode(FUNDUS, mask)


targets = st.sampled_from([0, 1, 2, "ignore"])


@given(st.dictionaries(st.integers(-2, 300) | st.just("other"), targets, min_size=1), st.booleans())
def test_any_map_survives_json_and_inverts(label_map, picture):
    scheme = LabelScheme(THREE, label_map, site_label_maps={"B": label_map})
    assert LabelScheme.from_dict(json.loads(json.dumps(scheme.to_dict()))) == scheme
    reachable = {*label_map.values(), label_map.get(0, 0)} - {"ignore"}
    classes = sorted(reachable)
    assert (
        decode(scheme.for_site("A"), scheme.encode(np.array(classes), picture=picture)) == classes
    )


def test_codes_are_saved_only_where_they_are_given():
    codes = {"organ": {"type": ["10200004", "SCT", "Liver"]}}
    scheme = LabelScheme.from_dict(dict(classes=THREE, codes=codes, site_label_maps={"B": None}))
    assert scheme.for_site("B").codes == codes
    assert json.loads(json.dumps(scheme.to_dict()))["codes"] == codes
    assert LabelScheme.from_dict(scheme.to_dict()) == scheme
    assert "codes" not in LabelScheme(THREE).to_dict()


def test_predictions_are_stored_in_the_data_sets_convention():
    assert FUNDUS.encode(np.arange(3), picture=True).tolist() == [255, 128, 0]
    assert LabelScheme(TWO).encode(np.arange(2), picture=True).tolist() == [0, 255]
    assert LabelScheme(TWO).encode(np.arange(2), picture=False).tolist() == [0, 1]
    assert LabelScheme(TWO, {6: 1, "other": 0}).encode(np.arange(2), picture=False)[1] == 6


def test_a_site_can_have_its_own_map_and_cannot_be_forgotten():
    scheme = LabelScheme(TWO, "binary", site_label_maps={"BTCV": {6: 1, "other": 0}})
    assert decode(scheme.for_site("btcv"), [1, 6]) == [0, 1]
    assert decode(scheme.for_site("LiTS"), [1, 2]) == [1, 1]
    with pytest.raises(TypeError, match="for_site"):
        decode(scheme, [0])


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (dict(classes="organ"), "at least two"),
        (dict(classes=["a", "a"]), "different names"),
        (dict(classes=TWO, labelmap=None), "no setting 'labelmap'"),
        (dict(classes=TWO, label_map="fundus"), "gives 3 classes"),
        (dict(classes=TWO, label_map=[0, 1]), "a dict"),
        (dict(classes=TWO, label_map={6: 2}), "sends 6 to 2"),
        (dict(classes=TWO, label_map={"organ": 6}), "sends organ to 6"),
        (dict(classes=TWO, label_map={"organ": 1}), "the key 'organ'"),
        (dict(classes=TWO, structures=dict(whole=[1, 2])), "structure 'whole'"),
        (dict(classes=TWO, codes=dict(liver={})), "codes names 'liver'"),
        (dict(classes=TWO, codes=dict(organ=["1", "SCT", "Liver"])), "Give a type"),
        (dict(classes=TWO, codes=dict(organ=dict(type=["1", "SCT"]))), "Give a value, a coding"),
    ],
)
def test_a_wrong_setting_is_named(settings, cause):
    with pytest.raises(InputError, match=cause):
        LabelScheme.from_dict(settings)


@pytest.mark.parametrize(
    ("mask", "expected"),
    [
        (square(255), square(1)),
        (square(1, 2), square(1, 2)),
        (square(2, 4), square(1, 2)),
        (square(1, 255), square(1, 2)),
        (square(128, 0, 255), square(1, 2)),
    ],
)
def test_default_labels_follow_the_masks(tmp_path, mask, expected):
    labels = guess_labels(load_cases(picture_sites(tmp_path, mask)))
    assert decode(labels, mask) == expected.tolist()
    assert len(labels.classes) == expected.max() + 1


def test_greys_are_not_taken_for_classes(tmp_path):
    with pytest.raises(InputError, match="too many to take for classes"):
        guess_labels(load_cases(picture_sites(tmp_path, noise(0))))


@pytest.mark.parametrize(
    ("image", "mask", "values"),
    [
        ("A/Case00.nii.gz", "A/Case00_segmentation.nii.gz", (1, 2)),
        ("A/volume-0.nii", "A/segmentation-0.nii", (1, 2)),
        ("A/img/img0001.nii.gz", "A/label/label0001.nii.gz", (1, 6)),
        ("A/train/ROIs/image/1.png", "A/train/ROIs/mask/1.png", (100, 160, 255)),
    ],
)
def test_a_benchmarks_file_names_merge_no_classes(tmp_path, image, mask, values):
    depth = np.s_[:] if image.endswith(".png") else None
    save(tmp_path / image, noise(1)[depth])
    save(tmp_path / mask, square(*values)[depth])
    if "label0001" in mask:
        save(tmp_path / "B/volume-0.nii", noise(2)[None])
        save(tmp_path / "B/segmentation-0.nii", square()[None])
    classes = decode(guess_labels(load_cases(tmp_path)).for_site("A"), square(*values))
    assert sorted(np.unique(classes, return_counts=True)[1]) == [16, 48, 192]


def test_labels_that_are_guessed_from_the_sources_do_not_swallow_the_targets_tumour(tmp_path):
    save(tmp_path / "A/volume-0.nii", noise(1)[None])
    save(tmp_path / "A/segmentation-0.nii", square()[None])
    labels = guess_labels(load_cases(tmp_path))
    assert decode(labels, square()) == square().tolist()
    with pytest.raises(InputError, match="holds the value 2"):
        decode(labels, square(1, 2))


@pytest.mark.parametrize(
    ("suffix", "usual", "rare"),
    [
        (".png", square(1), square(1, 4)),
        (".png", square(128, None, 255), square(128, 0, 255)),
        (".png", square(0, None, 255), square(0, None, 255)),
        (".nii.gz", np.stack([square(2)] * 3), np.stack([square(2, 1)] * 3)),
    ],
)
def test_labels_are_guessed_from_the_masks_alone(suffix, usual, rare, tmp_path, monkeypatch):
    for name, mask in {"A/{}/1": usual, "A/{}/2": usual, "B/{}/1": rare}.items():
        save(tmp_path / f"{name.format('images')}{suffix}", noise(name, mask.shape))
        save(tmp_path / f"{name.format('masks')}{suffix}", mask)
    table = load_cases(tmp_path)
    with monkeypatch.context() as patch:
        patch.delattr(facts, "read_case")
        guessed = guess_labels(table)
    assert guessed == guess_labels(table, facts.read_facts(table.root, table.cases))
    # Once the cases have been read, nothing is read again.
    monkeypatch.delattr(facts, "read_case")
    monkeypatch.setattr(facts, "_facts_of_mask", None)
    assert guess_labels(table) == guessed
