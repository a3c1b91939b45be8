"""Hosts are found through entry points alone."""

import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest

import dfq_mm
from dfq_mm.data.errors import InputError
from dfq_mm.inference import models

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
