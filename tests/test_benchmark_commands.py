import json
import os
from pathlib import Path
from unittest import mock

import nibabel
import numpy as np
import pytest

from dfq_mm.benchmark.commands import rows, timing
from dfq_mm.benchmark.commands.children import THIS_CHECKOUT, ProgramFailed, run_python
from dfq_mm.benchmark.commands.inputs import QUICK, Inputs
from dfq_mm.cli.main import _parse, main

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs the resource module")

BUSY = "import time; held = b'x' * (200 << 20)\nwhile time.process_time() < 0.4: pass"


def test_a_programs_usage_counts_its_children_and_neither_sleep_nor_our_own_memory(tmp_path):
    held = b"x" * (100 << 20)
    idle = run_python(["-c", "import time; time.sleep(0.6)"], THIS_CHECKOUT, tmp_path)
    assert idle.cpu_seconds < 0.5
    assert idle.peak_memory_mb < len(held) / 2**20
    parent = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {BUSY!r}])"
    busy = run_python(["-c", parent], THIS_CHECKOUT, tmp_path)
    assert busy.cpu_seconds >= 0.4
    assert 200 < busy.peak_memory_mb < 300
    with pytest.raises(ProgramFailed, match="ZeroDivisionError"):
        run_python(["-c", "1 / 0"], THIS_CHECKOUT, tmp_path)


def test_a_row_runs_with_this_checkout_and_with_another(tmp_path, capsys):
    (package := tmp_path / "other" / "dfq_mm").mkdir(parents=True)
    (package / "__init__.py").touch()
    (package / "__main__.py").write_text("import sys; print('the other', sys.argv[1])")
    options = ["--beside", str(package.parent), "--work-dir", str(tmp_path), "--quick", "--json"]
    assert main(["benchmark", "--commands", "check", *options]) == 0
    ours, beside = json.loads(capsys.readouterr().out)["check"].values()
    assert beside["speedup"] == pytest.approx(beside["cpu_seconds"] / ours["cpu_seconds"])
    logs = {log.parent.name: log.read_text("utf-8") for log in tmp_path.glob("timed/*/*/*.log")}
    assert "Domain4" in logs["ours"]
    assert logs["beside"].strip() == "the other check"


def test_a_row_that_fails_shows_why_and_fails_the_command(monkeypatch, capsys):
    monkeypatch.setitem(rows.ROWS, "check", lambda made: ["-c", "raise SystemExit('[/broken]')"])
    assert main(["benchmark", "--commands", "check"]) == 1
    assert "[/broken]" in capsys.readouterr().out


def test_the_contenders_masks_are_compared(tmp_path, monkeypatch):
    def writing(classes):
        file = tmp_path / f"{classes}.nii.gz"
        nibabel.save(nibabel.Nifti1Image(np.tile(np.uint8(classes), (2, 2, 1)), np.eye(4)), file)
        program = f"import os, shutil; os.mkdir('out'); shutil.copy({str(file)!r}, 'out')"
        return lambda made: ["-c", program]

    monkeypatch.setitem(rows.ROWS, "row", writing([0, 1, 1, 2]))
    monkeypatch.setitem(rows.PEERS, "row", writing([0, 0, 1, 1]))
    peer = timing.time_row("row", Inputs(tmp_path, QUICK, THIS_CHECKOUT), None)["peer"]
    assert (peer["differing_voxels"], peer["dice"]) == (8, pytest.approx(2 / 5))


@pytest.mark.parametrize("name", [name for name in rows.ROWS if not name.startswith("api")])
def test_each_row_is_a_command_of_today(name):
    made = mock.create_autospec(Inputs, instance=True, sizes=QUICK)
    for method in (name for name in vars(Inputs) if not name.startswith("_")):
        getattr(made, method).return_value = Path(method)
    arguments = list(map(str, rows.ROWS[name](made)))
    assert _parse(arguments[2:]).command == name.split("-")[0]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--commands", "chek"], "chek"),
        (["--commands", "--beside", "nowhere"], "is no checkout"),
        (["--beside", "."], "--commands"),
    ],
)
def test_mistakes_are_named(options, cause, capsys):
    assert main(["benchmark", *options]) == 2
    assert cause in capsys.readouterr().err
