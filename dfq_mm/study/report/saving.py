"""Putting a report's files in place without losing any that someone else wrote or edited."""

import shutil
from pathlib import Path

from dfq_mm.data.storage.cache import content_digest
from dfq_mm.data.storage.files import atomic_path
from dfq_mm.data.storage.records import read_record, write_record
from dfq_mm.data.storage.shelf import Shelf

_WRITTEN = ".report_files.json"


def _digests(folder: Path) -> dict[str, str]:
    paths = (folder / "report.html", *folder.glob("tables/*"), *folder.glob("figures/*"))
    return {p.relative_to(folder).as_posix(): content_digest(p) for p in paths if p.is_file()}


def replace_report(new: Path, out: Path) -> Path | None:
    """Copy the report in ``new`` to ``out``. Returns the folder of any files that had to move.

    What an earlier report wrote and this one does not is removed, lest it end up in a paper.
    """
    record, written, shelf = read_record(out / _WRITTEN), _digests(new), Shelf(out)
    for name, on_disk in _digests(out).items():
        if on_disk != written.get(name) and name in (*written, *record.get("files", ())):
            if on_disk != record.get("digests", {}).get(name):
                shelf.move(out / name)
            elif name not in written:
                (out / name).unlink()
    for name in written:
        with atomic_path(out / name) as temporary:
            shutil.copyfile(new / name, temporary)
    write_record(out / _WRITTEN, {"files": list(written), "digests": written})
    return shelf.folder
