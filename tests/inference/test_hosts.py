"""Hosts are found through entry points alone."""

import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

import pytest

import dfq_mm
from dfq_mm.data.errors import InputError
from dfq_mm.inference import models
from dfq_mm.study.report.probes import open_model
from tests.runs import python

HOSTS_MODULE = re.compile(
    r"nnunet_plugin|dfq_mm\.(engine|seg|cls)\b"
    r"""|\b(mmengine|mmcv|mmseg|mmpretrain|nnunetv2)(\.[a-z_]|["'](?!s))"""
)


@pytest.mark.parametrize("package", ["core", "data", "metrics", "inference"])
def test_no_hosts_module_is_named_even_in_a_string(package):
    files = list(Path(dfq_mm.__file__).with_name(package).rglob("*.py"))
    assert files
    assert [(f.name, m[0]) for f in files if (m := HOSTS_MODULE.search(f.read_text()))] == []


def test_the_predictor_imports_no_torch():
    code = "import sys, dfq_mm.inference.predict, dfq_mm.inference.tiled; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "dfq_mm.inference.predictor" in imported
    assert "torch" not in imported


@pytest.mark.parametrize(
    ("loaders", "message"),
    [([], "this installation lacks"), (["absent_host:load"], "needs absent_host")],
)
def test_a_missing_host_or_a_stale_install_names_the_remedy(
    tmp_path, monkeypatch, loaders, message
):
    points = [metadata.EntryPoint("nnunet", loader, models.LOADERS) for loader in loaders]
    monkeypatch.setattr(metadata, "entry_points", lambda group: metadata.EntryPoints(points))
    with pytest.raises(InputError, match=rf"no best.pth.*{message}.*pip install '\.\[nnunet\]'"):
        models.load_model(tmp_path)


def test_a_report_tells_a_missing_host_from_a_damaged_checkpoint(tmp_path, monkeypatch):
    monkeypatch.setattr(metadata, "entry_points", lambda group: metadata.EntryPoints([]))
    (tmp_path / "best.pth").touch()
    run = SimpleNamespace(folder=tmp_path, summary={"checkpoint": "best.pth"})
    with pytest.raises(InputError, match=r"^its model needs the extra mm\.$"):
        open_model(run)


def test_without_torch_a_command_names_the_extra_of_the_models_host(tmp_path):
    script = "import sys; sys.modules['torch'] = None; from dfq_mm.cli.main import main; "
    script += "main(sys.argv[1:]); main(sys.argv[2:])"
    done = python("-c", script, "nnunet", "export", tmp_path, "--out", tmp_path / "model.onnx")
    of_nnunet, of_either = done.stderr.split("\n", 1)
    assert of_nnunet.endswith("run: pip install '.[nnunet]'")
    assert all(f"pip install '.[{extra}]'" in of_either for extra in ("mm", "nnunet"))
