import errno
import subprocess
import sys

import pytest

from dfq_mm.data.errors import InputError
from dfq_mm.data.storage import locks
from dfq_mm.data.storage.locks import is_locked, locked_folder
from dfq_mm.study.job import is_busy
from tests.runs import ROOT

HOLDER = """
import errno, fcntl, sys
from dfq_mm.data.storage import locks

def unsupported(*_):
    raise OSError(int(sys.argv[2]), "no locks")

if int(sys.argv[2]):
    fcntl.flock = unsupported
locks._LEASE_SECONDS = 1.0
with locks.locked_folder(sys.argv[1]):
    print(flush=True)
    sys.stdin.read()
"""


@pytest.mark.parametrize("refusal", [0, errno.ENOSYS, errno.ENOLCK])
def test_a_folder_is_held_until_its_holder_is_killed(refusal, tmp_path, monkeypatch):
    def unsupported(*_):
        raise OSError(refusal, "no locks")

    if refusal:
        monkeypatch.setattr("fcntl.flock", unsupported)
    monkeypatch.setattr(locks, "_WAIT_SECONDS", 0.2)
    monkeypatch.setattr(locks, "_LEASE_SECONDS", 1.0)
    command = [sys.executable, "-c", HOLDER, tmp_path, str(refusal)]
    pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    with subprocess.Popen(command, cwd=ROOT, **pipes) as holder:
        holder.stdout.readline()
        assert is_busy(tmp_path) == (not refusal)
        with pytest.raises(InputError, match="another --out"), locked_folder(tmp_path, "--out"):
            pass
        holder.kill()
    assert not is_locked(tmp_path)
    with locked_folder(tmp_path):
        (tmp_path / "mine").touch()
    assert [path.name for path in tmp_path.iterdir()] == ["mine"]


def test_folders_made_for_nothing_go_again(tmp_path):
    with locked_folder(tmp_path / "a/b") as folder:
        assert is_locked(folder)
    assert not list(tmp_path.iterdir())
