import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dfq_mm.data.cases import Case
from dfq_mm.data.errors import InputError
from dfq_mm.data.layouts import load_cases
from dfq_mm.data.storage import tables
from tests.data.site_files import touch

CLEAN = """\
site,case,patient,image,mask,split
NA,007,0012,na/007.png,na/007_mask.png,train
Zürich,1.10,NA,zürich/a b.png,zürich/a b_mask.png,
"""
HEADER, BODY = CLEAN.split("\n", 1)


def read(folder, content):
    (folder / "cases.csv").write_bytes(content.encode() if isinstance(content, str) else content)
    return load_cases(folder)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("cp1252"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        CLEAN.replace(",", ";"),
        "sep=;\n" + CLEAN.replace(",", ";"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", " ,\u00a0"),
        CLEAN.replace("\n", ",,\n"),
        CLEAN.replace("/", "\\"),
        CLEAN.replace("train", "Training"),
        " Site ,Case ID,Patient_ID,IMAGE PATH,Mask file,Split\n" + BODY,
        CLEAN.replace("mask,", "label,"),
        "Cases by site, March;,,,,\n,,,,,\n" + CLEAN,
        CLEAN.replace("\n", "\n\n,,,,,\n"),
        CLEAN.replace("train\n", f"train\n{HEADER}\n# the second site\n"),
        "".join(f"{number or ''},{line}\n" for number, line in enumerate(CLEAN.splitlines())),
        "\n".join([HEADER, *reversed(BODY.splitlines())]),
    ],
)
def test_however_it_was_saved_the_table_is_the_same(tmp_path, content):
    na, zurich = tmp_path / "na", tmp_path / "zürich"
    assert read(tmp_path, content).cases == (
        Case("NA", "007", na / "007.png", na / "007_mask.png", None, "0012", "train"),
        Case("Zürich", "1.10", zurich / "a b.png", zurich / "a b_mask.png", None, "NA", None),
    )


names = st.text("abÉüß07 ,;\"'|.", min_size=1, max_size=8).map(lambda text: f"x{text}x")


@given(
    st.lists(names, min_size=1, max_size=4, unique=True),
    st.sampled_from(",;\t"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_any_names_survive(tmp_path_factory, cases, delimiter, encoding, quoting):
    text = io.StringIO()
    rows = [("site", "image", "label", "case"), *(("A", "1.png", "a", name) for name in cases)]
    csv.writer(text, delimiter=delimiter, quoting=quoting).writerows(rows)
    table = read(tmp_path_factory.mktemp("table"), text.getvalue().encode(encoding))
    assert sorted(case.name for case in table.cases) == sorted(cases)


@pytest.mark.parametrize("site", ["№ 5", "Œ½", "北京协和", "Łódź"])
def test_unicode_is_never_taken_for_a_code_page(tmp_path, site):
    table = read(tmp_path, f"site,image,label\n{site},1.png,a\n")
    assert (table.sites, table.notes) == ((site,), ())


@pytest.mark.parametrize(("site", "encoding"), [("Москва", "cp1251"), ("Zürich", "cp850")])
def test_a_code_page_is_not_assumed_in_silence(tmp_path, site, encoding):
    table = read(tmp_path, f"site,image,label\n{site},1.png,a\n".encode(encoding))
    assert "CSV UTF-8" in table.notes[0]


@given(st.binary(max_size=60) | st.text(',;"\n\\/.a~\0', max_size=30).map(str.encode))
def test_damage_is_an_input_error_or_a_table(tmp_path_factory, tail):
    try:
        table = read(tmp_path_factory.mktemp("table"), CLEAN.encode() + tail)
    except InputError as error:
        message = str(error)
    else:
        message = str(table.root / "cases.csv")
        assert len(table.cases) >= 2
    assert "cases.csv" in message


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "no header row"),
        (HEADER, "no cases"),
        ("place,image,mask\nA,1.png,2.png", "Its header is: place, image, mask"),
        ("site,image\nA,1.png", "needs a column mask"),
        ("site,image,mask,Mask\nA,1.png,2.png,3.png", "two columns"),
        ("site,image,mask\nLeeds, UK,1.png,2.png", "line 2 has more cells"),
        ("site,image,mask\nA,1.png,2.png\n,3.png,4.png", "line 3 has no site"),
        ("site,image,mask\nA,1.png,2.png\nA,1.png,2.png", "lines 2 and 3"),
        ("site,image,mask\nLeeds,1.png,2.png\nleeds,3.png,4.png", "one site is spelt"),
        ("site,image,mask\nMary's,1.png,2.png\nMary’s,3.png,4.png", "one site is spelt"),
        ("site,image,mask\nA,C:\\scans\\1.png,2.png", "relative"),
        ("site,image,mask,patient\nA,1.png,2.png,1.23457E+11", "rounded"),
        ('site,image,mask,note\nA,1.png,2.png,"oops\nA,3.png,4.png,', "unclosed"),
        (b"PK\x05\x06" + bytes(18), "no workbook"),
        ("site,image,mask\nA,1.png," + "105 6 " * 30_000, "run-length"),
    ],
    ids=lambda value: repr(value)[:40],
)
def test_a_refusal_names_the_cause(tmp_path, content, cause):
    with pytest.raises(InputError, match=cause):
        read(tmp_path, content)


def test_all_bad_rows_are_named_at_once(tmp_path):
    with pytest.raises(InputError, match=r"(?s)line 3 has the split 'fold1'.*line 4 has no image"):
        read(tmp_path, "title\nsite,image,mask,split\nA,1.png,2.png,fold1\nA,,3.png,")


def test_names_come_from_the_paths_and_unused_columns_are_mentioned(tmp_path):
    table = read(
        tmp_path, "site,image,label,age\nA,p1/t2.nii.gz,0,1\nA,p2/t2.nii.gz,1,2\nA,3.png,1"
    )
    assert {case.name: case.label for case in table.cases} == {"p1_t2": "0", "p2_t2": "1", "3": "1"}
    assert "age" in table.notes[0]


def test_accents_find_a_file_copied_from_macos(tmp_path):
    touch(tmp_path, "e\u0301.png")
    assert read(tmp_path, "site,image,label\nA,é.png,a").cases[0].image.exists()


def test_two_encodings_of_an_accent_are_one_site(tmp_path):
    assert read(tmp_path, "site,image,label\nAé,1.png,a\nAe\u0301,2.png,b").sites == ("Aé",)


def test_the_limits_refuse_before_parsing(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "_read_rows", None)
    with pytest.raises(InputError, match="1,000,000 rows"):
        read(tmp_path, "site,image,mask\n" + "a,b,c\n" * 1_000_100)
    with (tmp_path / "cases.csv").open("wb") as file:
        file.truncate(tables.MAX_BYTES + 1)
    with pytest.raises(InputError, match="256 MiB"):
        load_cases(tmp_path)


@pytest.mark.parametrize(
    ("first", "second", "same"),
    [
        ("Leeds", "Leeds.", True),
        ("Leeds", "Ｌｅｅｄｓ", True),
        ("Leeds", "Le\u200beds", True),
        ("Zürich", "Zurich", True),
        ("St. Mary's", "St Marys", True),
        ("Site-01", "site 1", True),
        ("1", "1.0", True),
        ("ISBI_1.5", "ISBI_15", False),
        ("HER2+", "HER2-", False),
        ("HER2", "HER2-", False),
        ("1", "-1", False),
        ("1.01", "1.1", False),
        ("10", "100", False),
        ("かわ", "がわ", False),
    ],
)
def test_names_that_differ_only_in_spelling_are_refused(tmp_path, first, second, same):
    content = f"site,image,mask\n{first},1.png,2.png\n{second},3.png,4.png"
    if same:
        with pytest.raises(InputError, match=r"one site is spelt .*line 2.*line 3"):
            read(tmp_path, content)
    else:
        assert len(read(tmp_path, content).sites) == 2
