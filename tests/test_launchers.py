import os
import subprocess

import pytest

from tests.runs import ROOT


def launched(script, tmp_path, *arguments, **settings):
    """The words that a launcher passes to srun or to Python."""
    for name in ("srun", "python"):
        (tmp_path / name).write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
        (tmp_path / name).chmod(0o755)
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}", **settings}
    command = [ROOT / "tools" / script, *arguments]
    return subprocess.check_output(command, env=environment, text=True).splitlines()


def test_dist_train_keeps_each_argument_whole(tmp_path):
    words = launched("dist_train.sh", tmp_path, "my config.py", "4", "--target-site", "St Mary's")
    assert "--nproc_per_node=4" in words
    assert words[-5:] == ["my config.py", "--launcher", "pytorch", "--target-site", "St Mary's"]


@pytest.mark.parametrize(("gpus", "launcher"), [("1", "none"), ("8", "slurm")])
def test_slurm_train_asks_for_a_task_a_gpu(gpus, launcher, tmp_path):
    words = launched("slurm_train.sh", tmp_path, "gpu", "a job", "c.py", "--resume", GPUS=gpus)
    assert {"--job-name=a job", f"--ntasks={gpus}", f"--gres=gpu:{gpus}"} <= set(words)
    assert words[-4:] == ["c.py", "--launcher", launcher, "--resume"]
