import pytest

from nnunet_plugin.folders import Folders


@pytest.fixture
def folders(tmp_path, monkeypatch):
    """nnU-Net's three folders, empty, in an environment that starts few processes."""
    made = Folders.under(tmp_path)
    quiet = {"nnUNet_n_proc_DA": "0", "nnUNet_def_n_proc": "1", "OMP_NUM_THREADS": "1"}
    for name, value in {**made.environment(), **quiet}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("nnUNet_extTrainer", raising=False)
    return made
