import re

import pytest
import torch

from dfq_mm.cli.main import main
from dfq_mm.data.errors import InputError
from dfq_mm.doctor import examination, precision, trial_runs
from dfq_mm.engine.loop import steps
from tests.engine.loop.replay import ReplayRecorder
from tests.processes import stand_in_programs

CPU = torch.device("cpu")
pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="these describe a CPU machine")


@pytest.fixture
def doctor(capsys, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")

    def run(status):
        assert main(["doctor"]) == status
        lines = capsys.readouterr().out.splitlines()
        return {line[:16].strip(): line[16:] for line in lines[:-2]} | {"end": lines[-1]}

    return run


@pytest.fixture
def _without_hosts(monkeypatch):
    monkeypatch.setattr(examination, "installed", lambda package: package == "torch")


def test_a_healthy_cpu_machine(doctor):
    report = doctor(0)
    assert f"torch {torch.__version__.partition('+')[0]}" in report["packages"]
    assert report["device"].startswith("cpu")
    assert report["mmsegmentation"] == "loads with dfq-mm"
    assert re.match(r"\d+ ms a step on cpu in fp32", report["training"])
    assert (report["capture"], report["end"]) == ("not used: it needs CUDA", "No fault found.")


@pytest.mark.usefixtures("_without_hosts")
def test_missing_hosts_are_no_fault(doctor):
    report = doctor(0)
    assert "the extra `nnunet`" in report["nnU-Net"]
    assert report["training"].startswith("not tested")
    assert report["fp32"].startswith("gradients are within")


def test_a_broken_host_is_named_and_the_rest_goes_on(doctor, monkeypatch, tmp_path):
    (tmp_path / "broken_part.py").write_text("raise OSError('undefined symbol: _ZN2at')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(examination, "_HOSTS", {"mmsegmentation": ("mmseg", "broken_part", "mm")})
    report = doctor(1)
    assert report["mmsegmentation"] == "FAILED: OSError: undefined symbol: _ZN2at"
    assert ("fp32" in report, report["end"]) == (True, "Failed: mmsegmentation.")


@pytest.mark.usefixtures("_without_hosts")
def test_a_gpu_that_torch_cannot_use_is_a_fault_unless_hidden(doctor, monkeypatch, tmp_path):
    stand_in_programs(tmp_path, monkeypatch, **{"nvidia-smi": "echo 'Tesla T4, 470.57'"})
    doctor(0)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    assert "assigns GPU 0" in doctor(1)["device"]
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    assert "Tesla T4 with driver 470.57, but runs use the CPU" in doctor(1)["device"]


@pytest.mark.usefixtures("_without_hosts")
def test_the_forks_are_listed_and_must_not_lie_over_the_originals(doctor, monkeypatch):
    present = {"onedl-mmengine": "0.10.12", "onedl-mmcv": "2.3.6"}

    def versions(names):
        return {name: present[name] for name in names if name in present}

    monkeypatch.setattr(examination, "installed_versions", versions)
    assert doctor(0)["packages"] == "onedl-mmengine 0.10.12, onedl-mmcv 2.3.6"
    present["mmcv-lite"] = "2.1.0"
    assert "pip uninstall mmcv-lite onedl-mmcv" in doctor(1)["conflict"]


@pytest.mark.parametrize("name", ["fp32", "bf16"])
def test_a_wrong_kernel_fails_the_test_of_precision(name, monkeypatch):
    assert "within" in precision.check(CPU, name)
    right = torch.nn.functional.gelu
    monkeypatch.setattr(
        precision.F, "gelu", lambda x: right(x) if x.dtype == torch.float64 else x.relu()
    )
    with pytest.raises(InputError, match="off those of float64"):
        precision.check(CPU, name)


def test_capture_is_tried_where_there_is_a_recorder(monkeypatch):
    recorder = ReplayRecorder()
    monkeypatch.setattr(steps, "recorder_for", lambda device: recorder)
    assert trial_runs.captured(CPU).startswith("replays match")
    recorder.record = lambda function: torch.ones(2) @ torch.ones(3)
    with pytest.raises(InputError, match="recording failed: inconsistent tensor size"):
        trial_runs.captured(CPU)
