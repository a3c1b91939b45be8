"""Machines that are not here, by faking what torch, mmengine and the driver report."""

import io
import pkgutil
import platform
import re
import shutil
import sys
from functools import cache
from pathlib import Path

import mmengine.device.utils
import numpy as np
import onnxruntime
import pytest
import SimpleITK as sitk
import torch
from mmengine.utils.dl_utils import mmcv_full_available

from dfq_mm.data.errors import InputError
from dfq_mm.data.gpus import listed_gpu
from dfq_mm.data.scans import read_scan
from dfq_mm.engine import compat
from dfq_mm.engine.run.training import train
from dfq_mm.inference import networks, onnx_file
from dfq_mm.study.executors import Dispatcher, Local, _visible_gpus
from tests.inference.test_exported import write_file
from tests.processes import dfq_mm, stand_in_programs
from tests.runs import tiny_config

V100 = "Tesla V100-SXM2-32GB, 580.65.06, 7.0"
INSTALL = " torchvision --index-url https://download.pytorch.org/whl/"


@pytest.fixture
def driver(monkeypatch, tmp_path):
    """Makes nvidia-smi list a GPU. As the real one, it refuses a field that it does not know."""

    def listing(line):
        refusal = "" if line.count(",") == 2 else 'case "$1" in *compute_cap*) exit 2;; esac\n'
        script = f"{refusal}echo '{line}'"
        stand_in_programs(tmp_path / "bin", monkeypatch, **{"nvidia-smi": script})
        networks._warn_of_unused_gpu.cache_clear()

    torch.cuda.is_available()  # CUDA reads the variable once, and so a real GPU stays hidden.
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    monkeypatch.setattr(torch.version, "cuda", None)
    return listing


@pytest.fixture
def _mac(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", cache(lambda: True))  # As torch's is.
    monkeypatch.setattr(mmengine.device.utils, "DEVICE", "mps")


@pytest.mark.usefixtures("_mac")
def test_a_mac_trains_and_resumes_on_the_cpu(tiny_sites, tmp_path):
    train(tiny_config(tiny_sites("fundus"), tmp_path, iterations=1))
    mmengine.device.utils.DEVICE = "mps"
    run = train(tiny_config(tiny_sites("fundus"), tmp_path, iterations=2, resume=True))
    assert run.summary["device"] == "cpu"


@pytest.mark.usefixtures("_mac")
def test_a_stock_runner_on_a_mac_gets_the_cpu_too():
    compat.apply()
    assert mmengine.device.get_device() == "cpu"


def test_mmengine_finds_its_operators_without_find_loader(monkeypatch):
    expected = mmcv_full_available()
    monkeypatch.delattr(pkgutil, "find_loader")
    compat.apply()
    assert mmcv_full_available() == expected


@pytest.mark.parametrize(
    ("line", "build"),
    [
        (V100, "cu126"),
        ("NVIDIA A100-PCIE-40GB, 535.183.01, 8.0", "cu126"),
        ("NVIDIA GeForce RTX 5090, 570.86, 12.0", "cu128"),
        ("NVIDIA GeForce RTX 4070, 591.44, 8.9", "cu130"),
        ("Tesla T4, 470.57.02", "cu118"),
    ],
)
def test_a_cpu_build_beside_a_gpu_is_told_once_with_its_remedy(driver, capsys, line, build):
    driver(line)
    assert networks.chosen_device(None) == networks.chosen_device(None) == torch.device("cpu")
    said = capsys.readouterr().err
    assert said.count(f"warning: this machine has a {line.partition(',')[0]}") == 1
    assert INSTALL + build in said


def test_the_remedy_keeps_the_bound_that_nnunet_needs(driver):
    driver(V100)
    project = (Path(__file__).parents[1] / "pyproject.toml").read_text("utf-8")
    (bound,) = re.findall(r'"torch<.*"', project)
    assert f"pip install {bound}{INSTALL}" in networks.why_no_cuda()


def test_plan_and_study_tell_that_they_take_the_cpu(driver, capsys, tiny_sites, tmp_path):
    driver(V100)
    assert (
        dfq_mm("plan", tiny_sites("fundus"), "--pretrained", "none", "--out", tmp_path / "p.py")
        == 0
    )
    assert INSTALL in capsys.readouterr().err
    driver(V100)
    assert _visible_gpus() == []
    assert INSTALL in capsys.readouterr().err


def test_only_a_driver_that_is_too_old_calls_for_another_torch(driver, monkeypatch):
    driver("NVIDIA A40, 550.54, 8.6")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    for built_for, remedy in (("13.0", f"{INSTALL}cu126"), ("12.8", "driver is new enough")):
        monkeypatch.setattr(torch.version, "cuda", built_for)
        for name in (None, "cuda"):
            with pytest.raises(InputError, match=remedy):
                networks.chosen_device(name)


def test_a_gpu_number_that_may_not_exist_is_suspected_before_the_machine(driver, monkeypatch):
    driver("NVIDIA A40, 580.65.06, 8.6")
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    assert networks.why_no_cuda().endswith("Try restarting the machine.")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    with pytest.raises(InputError, match="Check that `nvidia-smi -L` lists GPU 1"):
        networks.chosen_device(None)


@pytest.mark.parametrize(("capability", "works"), [((7, 0), False), ((8, 9), True)])
def test_a_gpu_needs_kernels_in_the_build(driver, monkeypatch, capability, works):
    def launch(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")

    driver(V100)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_80", "sm_86", "sm_90"])
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Tesla V100")
    monkeypatch.setattr(torch, "ones", launch)
    if works:
        assert networks.chosen_device(None).type == "cuda"
    else:
        with pytest.raises(InputError, match=f"(?s)V100: CUDA error: no kernel.*{INSTALL}cu126"):
            networks.chosen_device(None)


@pytest.mark.parametrize("hidden", ["", "-1", "-1,0", "NoDevFiles", " "])
def test_hidden_gpus_are_hidden_from_all(driver, monkeypatch, capsys, hidden):
    driver(V100)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", hidden)
    assert (networks.chosen_device(None).type, _visible_gpus(), listed_gpu()) == ("cpu", [], None)
    assert onnx_file._providers(None, ["CUDAExecutionProvider"]) == ["CPUExecutionProvider"]
    assert not capsys.readouterr().err


@pytest.mark.parametrize("line", ["", "No devices were found", "a, b, c"])
def test_a_driver_that_lists_nothing_is_no_gpu(driver, line):
    driver(line)
    assert listed_gpu() is None


def test_onnx_runtime_tells_of_a_gpu_that_it_leaves_idle(driver, monkeypatch, capsys, tmp_path):
    driver(V100)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CPUExecutionProvider"])
    onnx_file.OnnxFile(path := write_file(tmp_path / "model.onnx"), "cpu")
    assert not capsys.readouterr().err
    assert onnx_file.OnnxFile(path).on_cpu
    assert 'pip install "onnxruntime-gpu' in capsys.readouterr().err


def test_windows_is_told_that_it_cannot_run_a_study(monkeypatch, tmp_path):
    monkeypatch.setattr(platform, "system", lambda: "Windows")
    with pytest.raises(InputError, match="WSL"):
        Dispatcher(Local(), tmp_path)


def test_a_name_that_itk_refuses_is_read_without_links(monkeypatch, tmp_path):
    def refuse(*_):
        raise OSError("A required privilege is not held by the client")

    voxels = np.arange(60, dtype=np.int16).reshape(3, 4, 5)
    sitk.WriteImage(sitk.GetImageFromArray(voxels), tmp_path / "a.mhd")
    expected = read_scan(tmp_path / "a.mhd").array
    monkeypatch.setattr(Path, "symlink_to", refuse)
    renamed = (tmp_path / "a.mhd").rename(tmp_path / "b.MHD")
    np.testing.assert_array_equal(read_scan(renamed).array, expected)


def test_output_in_a_code_page_takes_any_name(monkeypatch, tiny_sites, tmp_path):
    data = shutil.copytree(tiny_sites("fundus") / "Domain1", tmp_path / "data" / "Łódź").parent
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True))
    assert dfq_mm("check", data) == 0
    assert rb"\u0141" in sys.stdout.buffer.getvalue()
