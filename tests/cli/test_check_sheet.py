"""`check --sheet` loses no file."""

from dfq_mm.cli.main import main
from tests.data.site_files import picture_sites


def test_a_replaced_file_is_kept_and_none_is_replaced_among_the_data(tmp_path):
    data = tmp_path / "data"
    picture_sites(data)
    for folder, status in ((tmp_path, 0), (data, 2)):
        (folder / "notes.pdf").write_bytes(b"notes")
        assert main(["check", str(data), "--sheet", str(folder / "notes.pdf")]) == status
    assert (tmp_path / "notes.pdf").read_bytes().startswith(b"%PDF")
    (kept,) = (tmp_path / "previous").rglob("notes.pdf")
    assert kept.read_bytes() == (data / "notes.pdf").read_bytes() == b"notes"
