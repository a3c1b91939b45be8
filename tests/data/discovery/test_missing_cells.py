"""Cells that hold no value, several labels, or a mask itself."""

import pytest

from dfq_mm.data.errors import InputError
from dfq_mm.data.layouts import load_cases
from dfq_mm.data.splits import split_cases
from tests.data.site_files import touch

MISSING = ["#N/A", "nan", "NaN", "NA", "<NA>", "NULL", "#VALUE!", "#DIV/0!", "#NV", "Err:502", "?"]
MISSING += ["#HIÁNYZIK", "#NENÍ_K_DISPOZICI", "#####"]


def read(folder, **columns):
    count = len(next(iter(columns.values())))
    images = [f"scans/{number}.png" for number in range(count)]
    columns = {"site": ["Leeds"] * count, "image": images, "label": ["x"] * count, **columns}
    rows = [columns, *zip(*columns.values(), strict=True)]
    (folder / "cases.csv").write_text("".join("\t".join(row) + "\n" for row in rows))
    return load_cases(folder)


@pytest.mark.parametrize("cell", MISSING)
def test_a_missing_value_is_no_class_site_or_patient(tmp_path, cell):
    for column in ("label", "site"):
        with pytest.raises(InputError, match=f"line 3 has the {column} .*missing value"):
            read(tmp_path, **{column: ["Lyon", cell, "Porto"]})
    table = read(tmp_path, patient=["p1", "p1", cell, cell], split=["val", "val", cell, ""])
    assert [case.patient for case in table.cases] == ["p1", "p1", "2", "3"]
    assert [case.split for case in table.cases] == ["val", "val", None, None]


def test_none_is_a_class_among_words_and_missing_among_numbers(tmp_path):
    assert read(tmp_path, label=["None", "Mild"]).class_names == ("Mild", "None")
    with pytest.raises(InputError, match="line 4 has the label 'None'"):
        read(tmp_path, label=["0", "1", "None"])


def test_na_is_a_name_among_codes_or_where_its_files_say_so(tmp_path):
    assert read(tmp_path, site=["NA", "EU", "APAC"]).sites == ("APAC", "EU", "NA")
    assert read(tmp_path, site=["NA", "Lyon"], image=["na/1.png", "2.png"]).sites == ("Lyon", "NA")
    assert [c.patient for c in read(tmp_path, patient=["NA", "NA", "JB"]).cases] == [
        "NA",
        "NA",
        "JB",
    ]


def test_a_label_column_beside_masks_is_not_judged(tmp_path):
    table = read(tmp_path, mask=["a.png", "b.png"], label=["#N/A", "cyst|mass"])
    assert table.task == "segmentation"


@pytest.mark.parametrize("joint", ["+", "/", " and ", " "])
def test_what_may_be_one_label_or_several_is_refused(tmp_path, joint):
    with pytest.raises(InputError, match="line 4 has several labels") as refusal:
        read(tmp_path, label=["Effusion", "Mass", f"Effusion{joint}Mass"])
    assert f"'Effusion{joint}Mass'" in str(refusal.value)


@pytest.mark.parametrize(
    "labels",
    [
        ["3+3", "3+4", "4+3"],
        ["ER+/PR-", "ER-/PR+", "HER2+"],
        ["tumour", "non tumour", "Carcinoma, ductal", "Carcinoma"],
        ["+", "-"],
    ],
)
def test_names_that_only_look_joined_are_classes(tmp_path, labels):
    assert set(read(tmp_path, label=labels).class_names) == set(labels)


@pytest.mark.parametrize(
    "cell",
    ["105 6 125 6", "[105, 6]", "[[1.5,2],[3,4],[5,1]]", "{'size': [4, 4], 'counts': '52203'}"],
)
def test_a_run_length_mask_is_refused_as_that(tmp_path, cell):
    with pytest.raises(InputError, match="line 2 has a run-length encoded mask"):
        read(tmp_path, segmentation=[cell])


def test_a_run_that_began_with_such_a_patient_keeps_its_split_and_fingerprint(tmp_path):
    touch(tmp_path, *(f"scans/{number}.png" for number in range(6)))
    table = read(tmp_path, patient=["#N/A"] * 3 + ["p1", "p2", "p3"])
    assert table.fingerprint() == "4cc032afd4aa6be0"
    assert [case.name for case in split_cases(table, None, seed=1, version=1).val] == [*"012"]
