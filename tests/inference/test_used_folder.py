"""Predicting into a folder that people have worked in loses nothing, and mixes nothing up."""

import csv
import json
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from dfq_mm.data.errors import InputError
from dfq_mm.data.layouts import load_cases
from dfq_mm.data.scans import read_case, read_mask
from dfq_mm.data.storage.cache import content_digest
from dfq_mm.data.storage.tables import read_own_csv
from dfq_mm.inference.predict import predict
from dfq_mm.inference.tuning.corrections import new_cases
from dfq_mm.metrics.scoring import score_folder
from tests.data.scan_files import save_picture, save_series, save_volume
from tests.inference.page_contents import listed_on
from tests.inference.stand_in import Brightness, spot

CORRECTED = 6


@pytest.fixture(autouse=True)
def _inside(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@dataclass
class Retrained(Brightness):
    identity: str = "retrained"


def put(path, column):
    return save_picture(Path(path), spot(column))


def put_beside(path, column):
    return save_volume(Path(path), spot(column)[None] // 255, spacing=(1, 1, 1))


def column_of(picture):
    array = picture if isinstance(picture, np.ndarray) else np.array(Image.open(picture))
    return int(array.reshape(-1, 8).any(axis=0).argmax())


def kept(folder="out"):
    return {path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def corrections(folder="out"):
    """For each case that ``finetune`` would take, where its image's and its mask's spots are."""
    table = new_cases(Path(folder))
    scans = [(case, read_case(case)) for case in table.cases]
    return sorted((column_of(s.array), column_of(read_mask(c.mask, s))) for c, s in scans)


def copy_visible(source, target):
    """As a drag in a file manager does, which also gives the files new times."""
    skip = shutil.ignore_patterns(".*")
    shutil.copytree(source, target, ignore=skip, copy_function=shutil.copyfile)


def add_notes(path, notes, delimiter=",", encoding="utf-8", decimal="."):
    with open(path, newline="") as file:
        header, *rows = csv.reader(file)
    rows = [
        [c.replace(".", decimal) if c[:1].isdigit() and c[1:2] == "." else c for c in row]
        for row in rows
    ]
    with open(path, "w", newline="", encoding=encoding) as file:
        noted = [[*row, notes.get(row[0], "")] for row in rows]
        csv.writer(file, delimiter=delimiter).writerows([[*header, "note"], *noted])


def test_predicting_again_leaves_no_copies_of_what_nobody_changed():
    save_series(Path("in/series"), np.stack([spot()] * 3).astype(np.int16), [2, 0, 1])
    extras = dict(overlays=True, probabilities=True, dicom_seg=True)
    first = predict(Brightness(), "in", "out", **extras)
    copy_visible("out", "copy")
    shutil.move("in", "moved")
    for folder in ("out", "copy"):
        again = predict(Brightness(), "moved", folder, **extras)
        assert (again.shelf, again.notes) == (None, first.notes)
        assert [row["mask"] for row in read_own_csv(f"{folder}/review.csv")] == ["series.nii.gz"]


@pytest.mark.parametrize("model", [Brightness, Retrained])
def test_a_mask_drawn_for_a_scan_not_yet_predicted_stays_where_it_is(model):
    predict(Brightness(), put("in/a.png", 1), "out", overlays=True)
    put("in/b.png", 2), put("out/b.png", CORRECTED), put("out/overlays/b.png", 4)
    for _ in range(2):
        row = predict(model(), "in", "out", overlays=True).done[1]
        assert (column_of("out/b.png"), column_of("out/overlays/b.png")) == (CORRECTED, 4)
        assert (row.mask, column_of(row.mask)) == (Path("out/b_pred.png"), 2)
        assert corrections() == [(2, CORRECTED)]


def test_a_mask_drawn_beforehand_is_not_paired_with_a_later_scan_of_its_name():
    predict(Brightness(), put("in/a.png", 1), "out")
    put("out/b.png", CORRECTED)
    predict(Brightness(), put("in/b.png", 2), "out")
    predict(Brightness(), put("in/b.png", 3), "out")
    with pytest.raises(InputError, match="No usable mask"):
        corrections()
    predict(Brightness(), put("moved/b.png", 2), "out")
    assert corrections() == [(2, CORRECTED)]


PLACES = ("a.png", "a.seg.nrrd", "a-label.nrrd", "slicer/a.seg.nrrd", "twin.png")


@pytest.mark.parametrize("model", [Brightness, Retrained])
@pytest.mark.parametrize("last", PLACES)
def test_of_several_corrections_of_a_scan_the_one_saved_last_is_used(last, model):
    put("in/a.png", 1), put("in/twin.png", 1)
    predict(Brightness(), "in", "out", seg_nrrd=True)
    for column, name in enumerate([*(place for place in PLACES if place != last), last], start=2):
        (put if name.endswith(".png") else put_beside)(f"out/{name}", column)
        os.utime(f"out/{name}", (column, column))
    assert corrections() == [(1, CORRECTED)]
    for _ in range(2):
        predict(model(), "in", "out", seg_nrrd=True)
        assert corrections() == [(1, CORRECTED)]
    put_beside("out/a.seg.nrrd", 0)
    assert corrections() == [(1, 0)]


def test_the_later_correction_counts_in_a_copy_until_it_is_deleted():
    predict(Brightness(), put("in/a.png", 1), "first")
    os.utime(put_beside("first/a.seg.nrrd", 5), (1, 1))
    put("first/a.png", CORRECTED)
    predict(Brightness(), "in", "first")
    copy_visible("first", "out")
    assert corrections() == [(1, CORRECTED)]
    shutil.rmtree("out/previous")
    assert corrections() == [(1, 5)]


@pytest.mark.parametrize("model", [Brightness, Retrained])
def test_corrections_survive_a_copy_and_predicting_again(model):
    for column, name in enumerate("abc"):
        put(f"in/{name}.png", column)
    predict(Brightness(), "in", "first")
    put("first/a.png", CORRECTED), put_beside("first/b.seg.nrrd", 5)
    copy_visible("first", "out")
    assert corrections() == [(0, CORRECTED), (1, 5)]
    for _ in range(2):
        assert column_of(predict(model(), "in", "out").done[0].mask) == 0
        assert corrections() == [(0, CORRECTED), (1, 5)]
    put("out/a.png", 4)
    assert corrections() == [(0, 4), (1, 5)]
    predict(model(), "in", "out")
    assert corrections() == [(0, 4), (1, 5)]


def test_a_corrected_mask_keeps_its_detached_voxels():
    save_volume(Path("in/v.mhd"), np.stack([spot(1)] * 2))
    predict(Brightness(), "in", "out")
    save_volume(Path("out/v.mhd"), np.stack([spot(CORRECTED) // 255] * 2))
    predict(Brightness(), "in", "out")
    assert corrections() == [(1, CORRECTED)]


@pytest.mark.parametrize("kind", ["overlay", "probability_map", "dicom_seg", "review"])
def test_any_edited_file_is_kept(kind):
    save_series(Path("in/series"), np.stack([spot()] * 3).astype(np.int16), [2, 0, 1])
    extras = dict(overlays=True, probabilities=True, dicom_seg=True)
    result = predict(Brightness(), "in", "out", **extras)
    getattr(result.done[0], kind, result.review).write_bytes(b"edited")
    predict(Brightness(), "in", "out", **extras)
    assert b"edited" in kept()


@pytest.mark.parametrize("name", ["predictions.json", "predictions.csv", "review.csv"])
def test_another_tools_file_is_kept(name):
    Path("out").mkdir()
    Path("out", name).write_text('{"input": 1}')
    predict(Brightness("classification"), put("in/a.png", 1), "out")
    assert b'{"input": 1}' in kept()
    assert len(read_own_csv("out/predictions.csv")) == 1


@pytest.mark.parametrize("model", [Brightness, Retrained])
@pytest.mark.parametrize("second", ["porto/001.png", "porto/001.bmp", "leeds/001.png"])
def test_a_second_hospitals_scan_never_gets_the_firsts_correction(second, model):
    predict(Brightness(), put("leeds/001.png", 1), "out")
    correction = put_beside("out/001.seg.nrrd", CORRECTED).read_bytes()
    shutil.copytree("leeds", "archive")
    (row,) = predict(model(), put(second, 3), "out").done
    assert column_of(row.mask) == 3
    assert correction in kept()
    assert sorted(map(column_of, Path("out").rglob("001*.[pb]*"))) == [1, 3]
    if second.startswith("leeds"):
        # The scan itself was replaced, so its correction waits until it turns up again.
        with pytest.raises(InputError, match="mask in out has changed"):
            corrections()
        predict(model(), "archive", "out")
    assert corrections() == [(1, CORRECTED)]


def test_a_scan_that_was_replaced_is_not_paired_with_the_earlier_ones_correction():
    predict(Brightness(), put("in/a.png", 1), "out")
    put("out/a.png", CORRECTED)
    save_picture(Path("in/a.png"), spot(1), compress_level=0)
    assert corrections() == [(1, CORRECTED)]
    put("in/a.png", 3)
    with pytest.raises(InputError, match="another scan"):
        corrections()


def test_a_folder_that_moved_with_its_scans_still_finds_them():
    predict(Brightness(), put("project/in/a.png", 1), "project/out")
    put("project/out/a.png", CORRECTED)
    shutil.move("project", "elsewhere")
    assert corrections("elsewhere/out") == [(1, CORRECTED)]


def test_names_that_are_not_text_are_known_again():
    path = put(os.fsdecode(b"in/caf\xe9.png") if os.uname().sysname == "Linux" else "in/a.png", 1)
    first = predict(Brightness(), path, "out")
    put(first.done[0].mask, CORRECTED)
    assert predict(Brightness(), path, "out").done == first.done
    assert corrections() == [(1, CORRECTED)]


def test_two_hospitals_masks_are_scored_as_their_own_cases():
    for site, column in (("leeds", 1), ("porto", 4)):
        put(f"data/{site}/masks/001.png", column)
        predict(Brightness(), put(f"data/{site}/images/001.png", column), "out")
    shutil.copytree("data", "copy")
    for root in ("data", "copy"):
        rows = score_folder(Path("out"), load_cases(root)).rows
        assert {row.site: row.scores["dice"] for row in rows} == {"leeds": 1, "porto": 1}


@pytest.mark.parametrize(
    ("task", "table"),
    [("segmentation", "review.csv"), ("classification", "predictions.csv")],
)
@pytest.mark.parametrize("saved_as", [(), (";", "cp1252", ","), ("\t", "utf-16")])
def test_tables_keep_earlier_batches_and_their_notes(task, table, saved_as):
    note = "Läsion; see\nagain"
    predict(Brightness(task), [put("leeds/a.png", 1), put("leeds/b.png", 2)], "out")
    before = read_own_csv(path := Path("out", table))
    add_notes(path, {"leeds/a.png": note, "leeds/b.png": "fine"}, *saved_as)
    noted = path.read_bytes()
    predict(Brightness(task), put("porto/a.png", 3), "out")
    predict(Brightness(task), Path("leeds/b.png").absolute(), "out")
    rows = {"/".join(Path(row["input"]).parts[-2:]): row for row in read_own_csv(path)}
    notes = {name: row.pop("note") for name, row in rows.items()}
    assert notes == {"leeds/a.png": note, "leeds/b.png": "fine", "porto/a.png": ""}
    assert len(read_own_csv(path)) == 3
    assert rows["leeds/a.png"] in before
    assert noted in kept()
    shown = [case["name"] for case in listed_on("out/review.html") if case["image"]]
    assert sorted(shown) == ["a", "a-2", "b"]


@pytest.mark.parametrize("table", [b"", b"PK\x03\x04 a workbook", None])
def test_the_page_of_a_batch_whose_table_is_lost_is_kept(table):
    page = predict(Brightness(), put("leeds/a.png", 1), "out").review.read_bytes()
    Path("out/review.csv").unlink() if table is None else Path("out/review.csv").write_bytes(table)
    notes = predict(Brightness(), put("porto/b.png", 3), "out").notes
    assert page in kept()
    assert ("starts anew" in str(notes)) == (table is not None)


def test_the_same_relative_path_in_two_directories_gives_two_rows(tmp_path, monkeypatch):
    for site, brightness in (("leeds", 255), ("porto", 0)):
        save_picture(tmp_path / site / "a.png", np.full((6, 8), brightness, np.uint8))
        monkeypatch.chdir(tmp_path / site)
        result = predict(Brightness("classification"), "a.png", tmp_path / "out")
    assert [row["class"] for row in read_own_csv(result.table)] == ["bright", "dark"]


def test_a_killed_run_forgets_no_file():
    def copy_midway(done, total):
        if done == 1 and not Path("killed").exists():
            shutil.copytree("out", "killed")

    put("in/a.png", 1), put("in/b.png", 2)
    predict(Brightness(), "in", "out", batch_size=1, progress=copy_midway)
    put("killed/a.png", CORRECTED)
    assert corrections("killed") == [(1, CORRECTED)]
    assert [row.mask.name for row in predict(Brightness(), "in", "killed").done] == [
        "a.png",
        "b.png",
    ]
    assert corrections("killed") == [(1, CORRECTED)]


def test_a_received_record_cannot_lead_outside_the_folder():
    predict(Brightness(), put("in/a.png", 1), "out")
    record = Path("out/predictions.json")
    record.write_text(record.read_text().replace('"a.png"', '"../thesis.png"'))
    with pytest.raises(InputError, match="outside"):
        predict(Brightness(), "in", "out")


def without_digests(folder, *, journal=True):
    """Make a folder's record as it was before it held digests."""
    record = json.loads(Path(folder, "predictions.json").read_text())
    keys = ("input", "channels", "mask", "probability_map", "overlay", "dicom_seg")
    for part in ("outputs", "earlier_outputs"):
        record[part] = [{key: row[key] for key in keys} for row in record[part]]
    record = {k: v for k, v in record.items() if k not in ("digests", "corrections", "folder")}
    Path(folder, "predictions.json").write_text(json.dumps(record))
    lines = [[row["mask"], content_digest(Path(folder, row["mask"]))] for row in record["outputs"]]
    Path(folder, ".written.jsonl").write_text("\n".join(map(json.dumps, lines * journal)))
    return record


@pytest.mark.parametrize("journal", [True, False])
def test_a_folder_without_digests_keeps_its_corrections_and_its_review(journal):
    predict(Brightness(), [put("leeds/a.png", 1), put("leeds/b.png", 2)], "out")
    without_digests("out", journal=journal)
    put("out/a.png", CORRECTED)
    add_notes("out/review.csv", {"leeds/a.png": "redrawn"})
    assert predict(Brightness(), put("porto/a.png", 3), "out").done[0].mask.name == "a-2.png"
    assert [row.mask.name for row in predict(Brightness(), "leeds", "out").done] == [
        "a.png",
        "b.png",
    ]
    assert corrections() == [(1, CORRECTED)]
    notes = {row["mask"]: row["note"] for row in read_own_csv("out/review.csv")}
    assert notes == {"a.png": "redrawn", "b.png": "", "a-2.png": ""}


def test_a_mask_that_was_cleaned_more_strictly_is_not_taken_for_a_correction():
    save_picture(Path("in/a.png"), spot(1) + spot(5) * (np.arange(8) == 5).astype(np.uint8))
    predict(Brightness(), "in", "out", largest_component=True)
    without_digests("out", journal=False)
    model = Brightness()
    model.cleaned = ("bright",)
    assert np.count_nonzero(Image.open(predict(model, "in", "out").done[0].mask)) == 9
    with pytest.raises(InputError, match="mask in out has changed"):
        corrections()


def test_a_correction_beside_a_name_that_two_scans_had_is_not_guessed():
    predict(Brightness(), put("porto/a.png", 3), "out")
    record = without_digests("out")
    first = {**record["outputs"][0], "input": str(put("leeds/a.png", 1).absolute())}
    Path("out/predictions.json").write_text(json.dumps({**record, "earlier_outputs": [first]}))
    put_beside("out/a.seg.nrrd", CORRECTED)
    with pytest.raises(InputError, match=r"could be for .*leeds.* or for .*porto"):
        corrections()
