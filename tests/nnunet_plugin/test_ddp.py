import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.nnunet_plugin.tiny import write_cases


def test_two_ranks_with_different_episodes_stay_equal(folders, tmp_path, monkeypatch):
    write_cases(folders)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    script = Path(__file__).with_name("ddp_rank.py")
    ranks = [subprocess.Popen([sys.executable, script, rank, tmp_path]) for rank in "01"]
    assert [rank.wait() for rank in ranks] == [0, 0]
    for first, second in zip(*(torch.load(tmp_path / f"{rank}.pth") for rank in "01"), strict=True):
        assert first["own"] != second["own"]
        assert not torch.equal(first["end"], first["start"])
        assert torch.equal(first["end"], second["end"])
        assert first["logged"] == pytest.approx(sum(first["own"] + second["own"]) / 6)
