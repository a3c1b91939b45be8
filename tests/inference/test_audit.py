"""Drawing a sample to label, and the audit of a folder of predictions."""

import json
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import dfq_mm
from dfq_mm.cli.main import main
from dfq_mm.data.errors import InputError
from dfq_mm.data.labels import LabelScheme
from dfq_mm.data.storage.tables import read_own_csv, write_csv
from dfq_mm.inference.audit_sample import give_keys
from dfq_mm.inference.ledger import Entry, Ledger
from dfq_mm.inference.predict import predict
from tests.data.scan_files import save_picture
from tests.inference.stand_in import Brightness
from tests.runs import python


@pytest.fixture(autouse=True)
def _inside(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def add_scans(names, folder="site/images"):
    """Noise, with true masks whose threshold differs from case to case."""
    for name in names:
        rng = np.random.default_rng(list(name.encode()))
        picture = rng.integers(0, 256, (6, 8), np.uint8)
        save_picture(Path(folder, f"{name}.png"), picture)
        truth = 255 * (picture > rng.integers(60, 200)).astype(np.uint8)
        save_picture(Path(f"site/masks/{name}.png"), truth)


def names(count, start=0):
    return [f"scan{number:02}" for number in range(start, start + count)]


def marked(column="audit", out="out"):
    rows = [row for row in read_own_csv(Path(out, "review.csv")) if row[column]]
    return [Path(row["input"]).stem for row in sorted(rows, key=lambda row: int(row[column]))]


def pixels(path):
    return np.array(Image.open(path)) > 0


def true_dice(name):
    found, truth = pixels(f"out/{name}.png"), pixels(f"site/masks/{name}.png")
    return 2 * (found & truth).sum() / (found.sum() + truth.sum())


def correct(chosen):
    for name in chosen:
        shutil.copyfile(f"site/masks/{name}.png", f"out/{name}.png")


def decide(verdicts):
    entries = Ledger(Path("out")).entries
    rows = ([entries[name].prediction, verdict] for name, verdict in verdicts.items())
    write_csv(Path("out/decisions.csv"), ["prediction", "decision"], rows)


@pytest.fixture
def drawn():
    add_scans(names(24))
    predictions = predict(Brightness(), "site/images", "out")
    assert [path.stem for path in predictions.audit] == marked()
    return marked()


class Doubtful(Brightness):
    def logits(self, images, batch_size, flips):
        return -0.1 * super().logits(images, batch_size, flips)


def test_the_sample_is_the_same_for_any_model_and_apart_from_the_cases_to_learn_from(drawn):
    assert len(drawn) == 10
    assert len(set(marked("label_first")) - set(drawn)) == 3
    predict(Brightness(), f"site/images/{drawn[3]}.png", "out")
    assert marked() == drawn
    predict(Doubtful(), "site/images", "other")
    assert marked(out="other") == drawn


def test_a_further_batch_joins_the_order_and_takes_no_case_out_of_the_sample(drawn):
    correct(drawn)
    add_scans(names(24, 24), "later")
    predict(Brightness(), "later", "out")
    assert [name for name in marked() if name in drawn] == drawn
    predict(Brightness(), ["site/images", "later"], "at_once")
    assert marked()[:10] == marked(out="at_once")
    with pytest.raises(InputError, match="it has no label"):
        dfq_mm.audit("out")
    correct(marked())
    assert dfq_mm.audit("out").cases == 48


def test_each_case_is_as_likely_to_be_drawn_and_the_sample_spreads_over_patients():
    sizes, rng, times = [8, 8, 4, 4] + [1] * 26, np.random.default_rng(0), Counter()
    for _ in range(400):
        entries = [
            Entry("", "", "", input_digest=rng.bytes(12).hex(), patient=str(patient))
            for patient, size in enumerate(sizes)
            for _ in range(size)
        ]
        give_keys(entries)
        first = sorted(entries, key=lambda entry: entry.audit_key)[:5]
        times.update(sizes[int(entry.patient)] for entry in first)
        times["patients"] += len({entry.patient for entry in first})
    shares = [times[size] / 2000 for size in (8, 4, 1)]
    assert shares == pytest.approx([16 / 50, 8 / 50, 26 / 50], abs=0.03)
    assert times["patients"] > 0.95 * 2000


def test_patients_are_found_by_their_names():
    add_scans([f"patient{p}_slice{s}" for p in range(12) for s in range(3)])
    predict(Brightness(), "site/images", "out")
    assert len({name.partition("_")[0] for name in marked()}) == 10


@pytest.mark.parametrize("again", [False, True])
def test_a_mask_corrected_in_place_is_scored_as_it_was_predicted(drawn, again, capsys):
    expected = list(map(true_dice, drawn))
    correct(drawn)
    if again:
        predict(Brightness(), "site/images", "out")
    shutil.move("out", "moved")
    assert main(["audit", "moved", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert [case["score"] for case in found["sample"]] == pytest.approx(expected)
    assert found["sample_mean"] == pytest.approx(np.mean(expected))
    assert found["interval"][0] < found["mean"] < found["interval"][1] < 1
    assert len(found["label_next"]) == 5


def test_a_lost_original_is_not_taken_for_a_perfect_mask(drawn):
    expected = np.mean(list(map(true_dice, drawn)))
    correct(drawn)
    shutil.rmtree("out/.audit")
    with pytest.raises(InputError, match="Predict into this folder again"):
        dfq_mm.audit("out")
    predict(Brightness(), "site/images", "out")
    assert dfq_mm.audit("out").sample_mean == pytest.approx(expected)


def test_only_whole_rounds_from_the_start_of_the_order_count(drawn):
    correct(set(names(24)) - set(drawn))
    with pytest.raises(InputError, match="first 5 cases"):
        dfq_mm.audit("out")
    correct(drawn[:7])
    found = dfq_mm.audit("out")
    assert [Path(case.input).stem for case in found.sample] == drawn[:5]
    assert "not used" in found.notes[0]
    correct(drawn[8:])
    with pytest.raises(InputError, match=rf"first 10 cases.*\n  - 8\. .*{drawn[7]}.*\nSave"):
        dfq_mm.audit("out")
    correct(drawn)
    assert len(dfq_mm.audit("out").sample) == 24


@pytest.mark.parametrize("how", ["accepted", "saved again"])
def test_an_unchanged_mask_is_no_label(drawn, how):
    correct(drawn[1:])
    if how == "accepted":
        decide({drawn[0]: "accept"})
    else:
        Image.open(path := f"out/{drawn[0]}.png").convert("RGB").save(path)
    with pytest.raises(InputError, match="only accepted, or was saved unchanged"):
        dfq_mm.audit("out")


def test_an_accepted_empty_mask_is_a_label_with_no_dice():
    add_scans(names(4))
    save_picture(
        Path("site/images/healthy.png"), np.pad(np.full((1, 8), 255, np.uint8), ((0, 5), (0, 0)))
    )
    predict(Brightness(), "site/images", "out")
    expected = np.mean(list(map(true_dice, names(4))))
    correct(names(4))
    decide({"healthy": "accept"})
    found = dfq_mm.audit("out")
    assert [case.score for case in found.sample].count(None) == 1
    assert found.mean == pytest.approx(expected)


def test_a_data_set_gives_the_labels_under_any_name_and_needs_no_torch(drawn):
    whole = dfq_mm.audit("out", data_root="site")
    assert whole.mean == pytest.approx(np.mean(list(map(true_dice, names(24)))))
    assert whole.mean == pytest.approx(dfq_mm.score("out", "site").summary["mean"]["dice"])
    for number, name in enumerate(drawn):
        for part in ("images", "masks"):
            save_picture(
                Path(f"few/{part}/{number}.png"), np.array(Image.open(f"site/{part}/{name}.png"))
            )
    found = dfq_mm.audit("out", data_root="few")
    assert [case.score for case in found.sample] == pytest.approx(list(map(true_dice, drawn)))
    assert found.interval[0] < whole.mean < found.interval[1]
    script = "import sys, dfq_mm; dfq_mm.audit('out', data_root='few').show()"
    python("-c", f"{script}; assert 'torch' not in sys.modules")


def test_patients_that_the_model_has_learnt_from_are_left_out(drawn):
    class Tuned(Brightness):
        def seen_cases(self, table):
            return [case for case in table.cases if case.name in drawn[:3]]

    predict(Tuned(), "site/images", "tuned")
    assert marked(out="tuned")[:7] == drawn[3:]
    found = dfq_mm.audit("tuned", data_root="site")
    assert found.cases == 21
    assert "has learnt from" in found.notes[0]


@pytest.mark.parametrize("multi_label", [False, True])
def test_a_classifier_is_audited_by_decisions_or_by_a_table(multi_label):
    add_scans(names(14))
    labels = LabelScheme(("dark", "bright"), multi_label=multi_label)
    done = predict(Brightness("classification", labels=labels), "site/images", "out").done
    verdicts = dict.fromkeys(marked(), "accept") | dict.fromkeys(marked()[:3], "reject")
    decide(verdicts)
    found = dfq_mm.audit("out")
    assert (found.score, found.sample_mean) == ("accuracy", pytest.approx(0.7))

    def label(row):
        wrong = "bright" if row.label == "dark" else "dark"
        return wrong if verdicts.get(row.input.stem) == "reject" else row.label

    rows = (["N", row.input.absolute(), label(row)] for row in done if row.input.stem in verdicts)
    write_csv(Path("labels/cases.csv"), ["site", "image", "label"], rows)
    assert dfq_mm.audit("out", data_root="labels") == found


@pytest.mark.parametrize("multi_label", [False, True])
def test_a_table_may_spell_the_classes_otherwise(multi_label):
    add_scans(names(5))
    labels = LabelScheme(("too dark", "too bright"), multi_label=multi_label)
    done = predict(Brightness("classification", labels=labels), "site/images", "out").done
    rows = (["N", row.input.absolute(), row.label.title().replace(" ", "_")] for row in done)
    write_csv(Path("labels/cases.csv"), ["site", "image", "label"], rows)
    assert dfq_mm.audit("out", data_root="labels").sample_mean == 1


def test_inputs_that_failed_in_any_batch_are_counted_until_they_are_predicted(capsys):
    add_scans(names(6))
    Path("site/images/scan00.png").write_bytes(b"damaged")
    assert len(predict(Brightness(), ["site/images", "mistyped"], "out").failed) == 2
    predict(Brightness(), "site/images/scan01.png", "out")
    correct(names(5, 1))
    assert main(["audit", "out"]) == 0
    shown = " ".join(capsys.readouterr().out.split())
    assert "leaves out 1 of 6 inputs" in shown
    assert f"be {100 * dfq_mm.audit('out').mean * 5 / 6:.1f}" in shown
    add_scans(names(1))
    predict(Brightness(), "site/images/scan00.png", "out")
    correct(names(1))
    assert dfq_mm.audit("out").failed == ()


def test_a_folder_that_cannot_be_audited_says_why():
    add_scans(names(6))
    with pytest.raises(InputError, match=r"has no predictions\.json"):
        dfq_mm.audit("site")
    predict(Brightness(), "site/images", "out", review=False)
    with pytest.raises(InputError, match="predicted again with the review"):
        dfq_mm.audit("out")
    # As earlier versions wrote it for a classifier.
    Path("out/predictions.json").write_text('{"dfq_mm": "0.1.0", "table": "predictions.csv"}')
    with pytest.raises(InputError, match="Predict into it again"):
        dfq_mm.audit("out")


def in_class_folders(folder, renamed=None, inner=""):
    """The scans of a classifier that is always right, sorted by class."""
    add_scans(names(10))
    for path in sorted(Path("site/images").iterdir())[:5]:
        save_picture(path, np.array(Image.open(path)) // 4)
    labels = LabelScheme(("dark", "bright"))
    for row in predict(Brightness("classification", labels=labels), "site/images", "out").done:
        (place := Path(folder, (renamed or {}).get(row.label, row.label), inner)).mkdir(
            parents=True, exist_ok=True
        )
        shutil.copy(row.input, place)


@pytest.mark.parametrize("inner", ["", "slide7"])
def test_one_sites_class_folders_need_no_folder_for_the_site(inner):
    in_class_folders("sorted", {"dark": "Dark"}, inner)
    found = dfq_mm.audit("out", data_root="sorted")
    assert (len(found.sample), found.sample_mean) == (10, 1)


def test_a_class_under_another_name_is_not_counted_as_wrong():
    in_class_folders("sorted/Porto", {"dark": "dim"})
    with pytest.raises(InputError, match=r"the labels dim, .* no case of dark"):
        dfq_mm.audit("out", data_root="sorted")


def test_a_data_set_of_other_scans_is_named_as_the_cause(drawn):
    add_scans(names(2, 50), "other/images")
    for name in names(2, 50):
        save_picture(
            Path(f"other/masks/{name}.png"), 255 * pixels(f"site/masks/{name}.png").astype(np.uint8)
        )
    with pytest.raises(InputError, match=r"No scan in .*other has been predicted"):
        dfq_mm.audit("out", data_root="other")
