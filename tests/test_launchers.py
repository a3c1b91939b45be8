import os
import subprocess

import pytest

from tests.processes import stand_in_programs
from tests.runs import ROOT


@pytest.fixture(autouse=True)
def _echoing_programs(tmp_path, monkeypatch):
    echo = 'printf "%s\\n" "$@"'
    stand_in_programs(tmp_path, monkeypatch, srun=echo, python=echo)


def launched(script, *arguments, **settings):
    """The words that a launcher passes to srun or to Python."""
    environment = {"PATH": os.environ["PATH"], **settings}
    command = [ROOT / "tools" / script, *arguments]
    return subprocess.check_output(command, env=environment, text=True).splitlines()


def test_dist_train_keeps_each_argument_whole():
    words = launched("dist_train.sh", "my config.py", "4", "--target-site", "St Mary's")
    assert "--nproc_per_node=4" in words
    assert words[-5:] == ["my config.py", "--launcher", "pytorch", "--target-site", "St Mary's"]


@pytest.mark.parametrize(("gpus", "launcher"), [("1", "none"), ("8", "slurm")])
def test_slurm_train_asks_for_a_task_a_gpu(gpus, launcher):
    words = launched("slurm_train.sh", "gpu", "a job", "c.py", "--resume", GPUS=gpus)
    assert {"--job-name=a job", f"--ntasks={gpus}", f"--gres=gpu:{gpus}"} <= set(words)
    assert words[-4:] == ["c.py", "--launcher", launcher, "--resume"]
