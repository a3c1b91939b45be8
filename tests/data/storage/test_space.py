import errno
import logging
import threading

import numpy as np
import pytest
import SimpleITK as sitk
import torch

from dfq_mm.cli import cache
from dfq_mm.cli.main import main
from dfq_mm.data.storage.files import atomic_path
from dfq_mm.metrics.results import CaseScore, write_results
from tests.full_disk import room_for

WRITERS = {
    "a.pth": lambda path: torch.save(torch.zeros(10**6), path),
    "a.npy": lambda path: np.save(path, np.zeros(10**6)),
    "a.mha": lambda path: sitk.WriteImage(sitk.Image(2000, 2000, sitk.sitkUInt8), path),
}


@pytest.mark.parametrize("name", WRITERS)
def test_any_writers_full_disk_is_named_and_keeps_the_old_file(name, tmp_path, monkeypatch, capsys):
    def write(args):
        with atomic_path(tmp_path / name) as temporary:
            WRITERS[name](temporary)

    (tmp_path / name).write_text("earlier")
    monkeypatch.setattr(cache, "run", write)
    with room_for(10**6):
        assert main(["cache"]) == 2
    assert f"no room on the disk for {tmp_path / name}" in capsys.readouterr().err
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]


def test_logs_and_threads_give_no_traceback(tmp_path, monkeypatch, capsys):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    def write(args):
        handler = logging.StreamHandler(type("Full", (), {"write": fail})())
        handler.emit(logging.makeLogRecord({"msg": "a line"}))
        (thread := threading.Thread(target=fail)).start()
        thread.join()
        with (tmp_path / "a.pth").open("wb") as file:
            WRITERS["a.pth"](file)

    monkeypatch.setattr(threading, "excepthook", threading.__excepthook__)
    monkeypatch.setattr(cache, "run", write)
    with room_for(10**6):
        assert main(["cache"]) == 2
    assert capsys.readouterr().err.startswith("error: there is no room on the disk")


def test_another_failure_is_not_taken_for_a_full_disk(tmp_path):
    with pytest.raises(RuntimeError, match="a bug"), atomic_path(tmp_path / "a"):
        raise RuntimeError("a bug")
    assert not list(tmp_path.iterdir())


def test_scores_without_room_leave_the_earlier_ones_whole(tmp_path):
    def write(source_name):
        rows = [[CaseScore("A", name, "x", {"dice": len(source_name)})] for name in "ab"]
        rows[1] = [CaseScore("A", source_name, "x", {"dice": 1})]
        write_results(
            tmp_path, rows[0], task="segmentation", protocol="strict", source_rows=rows[1]
        )
        return {path.read_bytes() for path in tmp_path.iterdir()}

    before = write("short")
    with room_for(10**6), pytest.raises(OSError, match="too large"):
        write("long" * 10**6)
    assert {path.read_bytes() for path in tmp_path.iterdir()} == before
