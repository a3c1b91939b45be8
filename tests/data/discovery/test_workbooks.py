import zipfile

import openpyxl
import pytest

from dfq_mm.data.errors import InputError
from dfq_mm.data.layouts import load_cases
from dfq_mm.data.storage import workbooks
from dfq_mm.data.storage.workbooks import read_workbook
from tests.data.site_files import touch

ROWS = [
    ["Site", "Image", "Mask", "Patient ID", "Split"],
    ["Leeds", "1.png", "1m.png", 12345678901, "train"],
    [None, "2.png", "2m.png", None, "train"],
    [3, "3.png", "3m.png", "007", "val"],
]


def save(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
        if rows[-1] is ROWS[-1]:
            for column in "AD":
                sheet.merge_cells(f"{column}{len(rows) - 2}:{column}{len(rows) - 1}")
    book.save(path)
    return path


def test_numbers_merged_cells_titles_and_other_sheets(tmp_path):
    save(tmp_path / "Cases.xlsx", About=[["Made in March"]], List=[[], ["Our cases"], *ROWS])
    table = load_cases(tmp_path)
    assert [(str(case), case.patient, case.split) for case in table.cases] == [
        ("3/3", "007", "val"),
        ("Leeds/1", "12345678901", "train"),
        ("Leeds/2", "12345678901", "train"),
    ]
    assert table.notes == ("The sheet List of Cases.xlsx is used, and not About.",)


def test_a_problem_has_its_row_number(tmp_path):
    path = save(tmp_path / "mine.xlsx", List=[[], *ROWS[:3]])
    with pytest.raises(InputError, match="line 4 has no site"):
        load_cases(path)


def test_a_table_that_is_not_used_is_named(tmp_path):
    touch(tmp_path, "A/images/1.png", "A/masks/1.png")
    save(tmp_path / "cases.xlsx", Ages=[["patient", "age"], ["a", 50]])
    assert "cases.xlsx" in load_cases(tmp_path).notes[0]
    (tmp_path / "cases.csv").write_text("site,image,mask\nA,1.png,2.png")
    assert load_cases(tmp_path).notes == ("cases.csv is used, and not cases.xlsx.",)


def test_a_damaged_or_huge_workbook_is_refused(tmp_path, monkeypatch):
    path = save(tmp_path / "cases.xlsx", List=ROWS)
    monkeypatch.setattr(workbooks, "MAX_CELLS", 10)
    with pytest.raises(InputError, match=r"cases\.xlsx is too large"):
        load_cases(tmp_path)
    path.write_bytes(path.read_bytes()[:-300])
    with pytest.raises(InputError, match=r"cases\.xlsx cannot be read"):
        load_cases(tmp_path)


def test_error_cells_are_no_patient_and_no_site(tmp_path):
    rows = [["Leeds", f"{n}.png", f"{n}m.png", cell] for n, cell in enumerate(["#N/A", "nan"] * 2)]
    save(tmp_path / "cases.xlsx", List=[ROWS[0], *rows])
    assert [case.patient for case in load_cases(tmp_path).cases] == ["0", "1", "2", "3"]
    save(tmp_path / "cases.xlsx", List=[ROWS[0], ["#REF!", "1.png", "1m.png"]])
    with pytest.raises(InputError, match="line 2 has no site"):
        load_cases(tmp_path)


def test_a_patient_merged_over_rows_of_an_open_document_is_that_of_each(tmp_path):
    def cell(text, span=""):
        start = f'<table:table-cell office:value-type="string" {span}>'
        return f"{start}<text:p>{text}</text:p></table:table-cell>"

    blank = '<table:table-cell table:number-columns-repeated="2"/>'
    rows = [
        cell("a.png") + blank + cell("P1", 'table:number-rows-spanned="2"'),
        cell("b.png") + blank + "<table:covered-table-cell/>",
        cell("c.png"),
    ]
    spaces = " ".join(
        f'xmlns:{name}="urn:oasis:names:tc:opendocument:xmlns:{name}:1.0"'
        for name in ("office", "table", "text")
    )
    with zipfile.ZipFile(tmp_path / "cases.ods", "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest/>")
        archive.writestr(
            "content.xml",
            f"<office:document-content {spaces}><office:body><office:spreadsheet>"
            '<table:table table:name="Cases"><table:table-row table:number-rows-repeated="2">'
            f"{blank}</table:table-row>"
            + "".join(f"<table:table-row>{row}</table:table-row>" for row in rows)
            + "</table:table></office:spreadsheet></office:body></office:document-content>",
        )
    cells = read_workbook(tmp_path / "cases.ods", 2**20, 100)["Cases"]
    assert [row[3] for row in cells] == ["", "", "P1", "P1", ""]
