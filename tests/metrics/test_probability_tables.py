import pytest

import dfq_mm
from dfq_mm.data.errors import InputError
from tests.data.site_files import touch


def score(folder, labels, table, **options):
    touch(folder, *(f"{site}/{n}.png" for site in "AB" for n in range(len(labels))))
    rows = [f"{site},{site}/{n}.png,{label}" for site in "AB" for n, label in enumerate(labels)]
    (folder / "cases.csv").write_text("\n".join(["site,image,label", *rows]))
    (folder / "other.csv").write_text(table)
    return dfq_mm.score(folder / "other.csv", folder, **options).summary


def test_another_tools_table_is_scored(tmp_path):
    table = "image;p_x;p_y\n" + "".join(
        f"D:\\scans\\B\\{n}.png;{row}\n" for n, row in enumerate(["0,9;0,2", "0,3;0,7", "0,4;0,1"])
    )
    findings = score(tmp_path, ["x|y", "x", "No Finding"], table)["sites"]["B"]["structures"]
    assert (findings["x"]["auc"], findings["y"]["auc"]) == (0.5, 0.5)
    assert score(tmp_path, ["x", "y", "y"], table)["mean"]["accuracy"] == pytest.approx(2 / 3)


def test_one_sites_class_folders_are_scored(tmp_path):
    touch(tmp_path / "Porto", "benign/1.png", "benign/2.png", "malignant/3.png")
    table = tmp_path / "other.csv"
    table.write_text("input,p_benign,p_malignant\n1.png,1,0\n2.png,0,1\n3.png,0,1")
    scored = dfq_mm.score(table, tmp_path / "Porto").summary["sites"]["Porto"]
    assert scored["mean"]["accuracy"] == pytest.approx(2 / 3)


def test_columns_are_matched_to_classes_however_they_are_capitalised(tmp_path):
    table = "File name,P_BENIGN,P Malignant\nA/0.png,0.9,0.1\nA/1.png,0.2,0.8\nA/2.png,0.2,0.8"
    summary = score(tmp_path, ["benign", "malignant", "cyst"], table)
    assert summary["mean"]["accuracy"] == pytest.approx(2 / 3)
    assert "counts as wrong: cyst" in summary["warnings"][-1]


@pytest.mark.parametrize("table", ["input,p_0,p_1\n{},1,0\n{},0,1", "input,p_y\n{},0\n{},1"])
def test_a_table_without_the_classes_gets_no_accuracy(tmp_path, table):
    with pytest.raises(InputError, match="a column p_NAME for each class"):
        score(tmp_path, ["x", "y"], table.format("A/0.png", "A/1.png"))


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("input,p_x,p_y\n0.png,1,0", "could be any of A/0, B/0"),
        ("input,p_x,p_y\nA/0.png,1,0", "1 of 2 cases have no prediction"),
        ("input,p_x,p_y\nA/0.png,1,0\nA/0.png,0,1", "two predictions"),
        ("input,p_x,p_y\nA/0.png,2.5,0", "line 2 needs a number from 0 to 1"),
        ("input,p_x,p_x\nA/0.png,1,0", "two columns called p_x"),
        ("input,p_u,p_v\nA/0.png,1,0\nA/1.png,1,0", "none of the findings"),
    ],
)
def test_a_table_that_does_not_fit_is_refused(tmp_path, table, message):
    with pytest.raises(InputError, match=message):
        score(tmp_path, ["x|y", "x"], table)
