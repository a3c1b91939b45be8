"""The wheel holds all that a checkout does, since the other tests run on a checkout."""

import shutil
import subprocess
import sys
import zipfile
from importlib.metadata import PathDistribution
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGES = [path.parent.name for path in ROOT.glob("*/__init__.py") if path.parent.name != "tests"]


def files_in(source, folder):
    paths = (source / folder).rglob("*")
    return {path.relative_to(source).as_posix() for path in paths if path.is_file()}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    copy = tmp_path_factory.mktemp("source")
    for folder in (*PACKAGES, "configs"):
        shutil.copytree(ROOT / folder, copy / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "setup.py", "MANIFEST.in", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, copy)
    return copy


@pytest.fixture(scope="module")
def wheel(source):
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--no-isolation", source], check=True)
    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as archive:
        yield archive


def test_every_package_config_and_template_is_shipped(source, wheel):
    assert {"dfq_mm", "dfq_mm_configs", "nnunet_plugin"} <= set(PACKAGES)
    expected = {name for package in PACKAGES for name in files_in(source, package)}
    expected |= {f"dfq_mm/{name}" for name in files_in(source, "configs")}
    assert expected - set(wheel.namelist()) == set()


def test_the_entry_points_lead_to_shipped_modules(wheel):
    (metadata,) = (path for path in zipfile.Path(wheel).iterdir() if ".dist-info" in path.name)
    entries = PathDistribution(metadata).entry_points
    assert entries.select(group="console_scripts").names == {"dfq-mm"}
    assert entries.select(group="dfq_mm.models").names == {"mm", "nnunet"}
    assert {f"{entry.module.replace('.', '/')}.py" for entry in entries} <= set(wheel.namelist())
