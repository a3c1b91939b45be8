"""What a reviewer accepted is a label, and nothing else that was predicted ever is."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import openpyxl
import pytest

from dfq_mm.data.errors import InputError
from dfq_mm.data.labels import FUNDUS, LabelScheme
from dfq_mm.data.scans import read_scan
from dfq_mm.data.slicer import write_seg_nrrd
from dfq_mm.data.storage.tables import write_csv
from dfq_mm.inference.decisions import Decision, read_decisions
from dfq_mm.inference.ledger import Ledger
from dfq_mm.inference.predict import predict
from dfq_mm.inference.tuning.corrections import cases_to_score, new_cases
from tests.data.scan_files import save_picture
from tests.inference.stand_in import Brightness, spot
from tests.inference.test_used_folder import CORRECTED, corrections, put, put_beside

HEADER = ["input", "decision", "label", "note", "prediction"]


@pytest.fixture(autouse=True)
def _three_scans(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for column, name in enumerate("abc", start=1):
        put(f"in/{name}.png", column)


@dataclass
class Shifted(Brightness):
    """Its masks lie a column further right. Under the same identity, as on another device."""

    def logits(self, images, *options):
        return np.roll(super().logits(images, *options), 1, axis=-1)


def rows(**cells):
    entries = Ledger(Path("out")).entries
    filled = {name: [*cell.split(":"), "", ""][:3] for name, cell in cells.items()}
    return [[name, *cell, entries[name].prediction] for name, cell in filled.items()]


def decide(table="decisions.csv", **cells):
    """Each of ``cells`` is ``decision:label:note``."""
    write_csv(Path("out", table), HEADER, rows(**cells))


def test_accepted_and_corrected_masks_are_labels_and_rejected_ones_are_not():
    predict(Brightness(), "in", "out")
    decide(a="accept", b="reject", c="")
    assert corrections() == [(1, 1)]
    put("out/a.png", 5), put("out/b.png", CORRECTED)
    assert corrections() == [(1, 5), (2, CORRECTED)]


@pytest.mark.parametrize("predicts_again", [False, True])
def test_a_rejected_mask_that_was_only_saved_again_is_no_label(predicts_again):
    predict(Brightness(), "in", "out")
    decide(a="accept", b="reject", c="reject")
    save_picture(Path("out/b.png"), spot(2), compress_level=0)
    put_beside("out/c.seg.nrrd", 3)
    if predicts_again:
        predict(Brightness(), "in", "out")
    assert corrections() == [(1, 1)]


def scored(log=print):
    table = new_cases(Path("out"))
    return [case.name for case in cases_to_score(table, table.cases, log)]


@pytest.mark.parametrize("predicts_again", [False, True])
def test_a_mask_that_was_only_saved_again_is_trained_on_but_not_scored(predicts_again):
    predict(model := Brightness(), "in", "out", seg_nrrd=True)
    save_picture(Path("out/a.png"), spot(1), compress_level=0)
    # 3D Slicer saves a header of its own.
    saved = Path("out/slicer/b.seg.nrrd")
    saved.write_bytes(saved.read_bytes().replace(b"inprogress", b"completed"))
    scan, edited = read_scan("in/c.png"), Path("out/slicer/c.seg.nrrd")
    write_seg_nrrd(edited, spot(CORRECTED) // 255, scan, model.labels)
    if predicts_again:
        predict(model, "in", "out", seg_nrrd=True)
    assert len(new_cases(Path("out")).cases) == 3
    assert scored() == ["c"]


def test_a_rejected_segmentation_in_layers_that_was_only_saved_again_is_no_label():
    class AllCup(Brightness):
        def logits(self, images, *options):
            dark, bright = super().logits(images, *options).swapaxes(0, 1)
            return np.stack([dark, dark - 1, bright], axis=1)

    predict(AllCup(labels=FUNDUS), "in", "out", seg_nrrd=True)
    decide(a="accept", b="reject")
    saved = Path("out/slicer/b.seg.nrrd")
    assert b"kinds: list" in saved.read_bytes()
    saved.write_bytes(saved.read_bytes().replace(b"inprogress", b"completed"))
    assert [case.name for case in new_cases(Path("out")).cases] == ["a"]


def test_a_classifier_is_not_scored_without_the_cases_that_it_got_wrong():
    predict(Brightness("classification"), "in", "out")
    decide(a="accept", b="accept", c="reject")
    assert scored((said := []).append) == []
    assert "c were rejected with no correct class" in said[0]
    decide(a="accept", b="accept", c="reject:bright")
    assert scored() == ["a", "b", "c"]


@pytest.mark.parametrize("review", [True, False])
@pytest.mark.parametrize("options", [{}, {"fill_holes": True}])
def test_a_decision_never_applies_to_a_new_mask(options, review):
    predict(Brightness(), "in", "out")
    decide(a="accept", b="accept")
    predict(Shifted(), "in/a.png", "out", review=review, **options)
    said = []
    if options:
        with pytest.raises(InputError, match="No usable mask"):
            new_cases(Path("out"), said.append)
    else:
        assert [case.name for case in new_cases(Path("out"), said.append).cases] == ["b"]
    assert "the decisions on a" in said[0]


def test_an_accepted_mask_is_not_paired_with_a_scan_that_replaced_its_own():
    predict(Brightness(), "in", "out")
    decide(a="accept")
    put("in/a.png", 4)
    with pytest.raises(InputError, match="another scan"):
        corrections()


def test_several_tables_are_joined_unless_they_disagree():
    predict(Brightness(), "in", "out")
    decide(a="Accepted::=good", b="")
    book = openpyxl.Workbook()
    for row in (["Read by AB"], HEADER, *rows(a="", b="YES")):
        book.active.append(row)
    book.save("out/Decisions AB.xlsx")
    read = {entry.name: said for entry, said in read_decisions(Ledger(Path("out"))).items()}
    assert read == {"a": Decision("accept", note="=good"), "b": Decision("accept")}
    decide("decisions (1).csv", a="undecided")
    with pytest.raises(InputError, match=r"\(1\).csv, line 2 and decisions.csv, line 2 disagree"):
        corrections()
    assert predict(Brightness(), "in", "out").done


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (["a", "maybe", "", "", "p" + "0" * 16], "line 2: the decision is 'maybe'"),
        (["a", "accept", "", "", ""], "line 2: its cell under prediction"),
    ],
)
def test_a_row_that_cannot_be_understood_is_named(row, message):
    predict(Brightness(), "in", "out")
    write_csv("out/decisions.csv", HEADER, [row])
    with pytest.raises(InputError, match=message):
        corrections()


def test_a_classifiers_labels_are_the_accepted_and_the_replaced():
    predict(Brightness("classification"), "in", "out")
    with pytest.raises(InputError, match="No prediction in out is accepted"):
        new_cases(Path("out"))
    decide(a="accept", b="reject:Bright", c="reject")
    labels = {case.name: case.label for case in new_cases(Path("out")).cases}
    assert labels == {"a": "dark", "b": "bright"}
    for cell, message in (("accept:bright", "accepts dark"), ("reject:grey", "dark, bright")):
        decide(a=cell)
        with pytest.raises(InputError, match=message):
            new_cases(Path("out"))


def test_findings_that_are_not_listed_are_absent():
    labels = LabelScheme(("mass", "fluid"), multi_label=True)
    predict(Brightness("classification", labels=labels, regions=True), "in", "out")
    decide(a="accept", b="reject:Fluid, mass", c=":fluid")
    targets = [labels.target(case).tolist() for case in new_cases(Path("out")).cases]
    assert targets == [[0, 0], [1, 1], [0, 1]]
