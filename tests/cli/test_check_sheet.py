"""`check --sheet` loses no file, and no rare class."""

from dfq_mm.cli.main import main
from dfq_mm.data.checks import contact_sheet
from tests.data.site_files import picture_sites, save, square


def test_a_replaced_file_is_kept_and_none_is_replaced_among_the_data(tmp_path):
    data = tmp_path / "data"
    picture_sites(data)
    for folder, status in ((tmp_path, 0), (data, 2)):
        (folder / "notes.pdf").write_bytes(b"notes")
        assert main(["check", str(data), "--sheet", str(folder / "notes.pdf")]) == status
    assert (tmp_path / "notes.pdf").read_bytes().startswith(b"%PDF")
    (kept,) = (tmp_path / "previous").rglob("notes.pdf")
    assert kept.read_bytes() == (data / "notes.pdf").read_bytes() == b"notes"


def test_the_one_case_with_a_lesion_is_drawn(tmp_path, monkeypatch):
    data = picture_sites(tmp_path / "data", sites="A", names=range(40))
    drawn, draw = [], contact_sheet.draw_contours

    def recording(*arguments, truth, **options):
        drawn.append(truth.max())
        return draw(*arguments, truth=truth, **options)

    monkeypatch.setattr(contact_sheet, "draw_contours", recording)
    save(data / "A" / "masks" / "17.png", square(inner=2))
    save(data / "A" / "masks" / "30.png", square(inner=3))
    assert main(["check", str(data), "--sheet", str(tmp_path / "sheet.png")]) == 0
    assert sorted(drawn) == [1, 1, 1, 1, 2, 3]
