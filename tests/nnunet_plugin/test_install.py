"""These work on a stand-in for nnU-Net's folder, since other tests use the real one meanwhile."""

import os
import subprocess
import sys
from pathlib import Path

import nnunetv2
import pytest
from nnunetv2.utilities.find_class_by_name import recursive_find_python_class

import nnunet_plugin
from dfq_mm.cli.main import main
from nnunet_plugin import TRAINERS, install, trainers


@pytest.fixture
def trainer_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(install, "nnunet_folder", lambda: tmp_path)
    (tmp_path / "training/nnUNetTrainer").mkdir(parents=True)
    return tmp_path / "training/nnUNetTrainer"


def search(folder, name):
    return recursive_find_python_class(
        str(folder), name, None, cleanup_imports_from_base_folder=True
    )


def test_the_real_folder_is_the_one_that_nnunet_searches():
    assert install.nnunet_folder() == Path(nnunetv2.__path__[0])


def test_install_twice_and_uninstall_twice(trainer_folder):
    assert main(["nnunet", "install"]) == 0
    (written,) = trainer_folder.iterdir()
    first = written.stat()
    assert main(["nnunet", "install"]) == 0
    assert written.stat().st_ino == first.st_ino
    for name in TRAINERS:
        assert search(trainer_folder, name) is getattr(trainers, name)
    assert search(trainer_folder, "nnUNetTrainer") is None

    assert main(["nnunet", "uninstall"]) == main(["nnunet", "uninstall"]) == 0
    assert not [path for path in trainer_folder.rglob("*") if path.is_file()]


def test_the_installed_module_is_harmless_once_dfq_mm_is_gone(trainer_folder):
    main(["nnunet", "install"])
    code = "import dfq_mm_trainers as m; assert not hasattr(m, 'nnUNetTrainerETTA')"
    subprocess.run(
        [sys.executable, "-S", "-c", code], cwd=trainer_folder, check=True, env={"PYTHONPATH": "."}
    )


def test_a_read_only_environment_is_told_about_the_variable(trainer_folder, monkeypatch, capsys):
    def refuse(*_):
        raise OSError(30, "Read-only file system")

    monkeypatch.setattr(install, "write_text", refuse)
    assert main(["nnunet", "install"]) == 2
    assert f"nnUNet_extTrainer to {install.DISCOVERY_FOLDER}" in capsys.readouterr().err


def test_either_folder_serves_as_the_external_one(capsys):
    main(["nnunet", "install", "--print-path"])
    for folder in (capsys.readouterr().out.strip(), os.path.dirname(nnunet_plugin.__file__)):
        assert search(folder, "nnUNetTrainerETTA").__name__ == "nnUNetTrainerETTA"


def test_install_imports_no_torch():
    code = (
        "import sys; from dfq_mm.cli.main import main; main(['nnunet', 'install', '--print-path']);"
        "import nnunet_plugin.install as i; i.nnunet_folder(); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
