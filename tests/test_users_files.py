"""A user's scripts in the working directory are not run in place of Python's own modules."""

import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor

import pytest

from dfq_mm.cli import cache
from dfq_mm.study import Local, Slurm, methods
from dfq_mm.study.executors import Dispatcher
from dfq_mm.study.job import Job
from tests.processes import dfq_mm, stand_in_programs
from tests.runs import ROOT, python


@pytest.fixture(autouse=True)
def scripts(tmp_path, monkeypatch):
    """Each of them leaves a mark if it is run."""
    for name in ("statistics", "random", "argparse", "logging", "socket"):
        (tmp_path / f"{name}.py").write_text(
            f"open({str(tmp_path / 'ran')!r}, 'a').write(__name__)"
        )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(filter(None, sys.path)))


@pytest.mark.parametrize("executor", [Local(), Slurm()], ids=["local", "slurm"])
def test_a_studys_job_and_its_workers(executor, tmp_path, monkeypatch):
    stand_in_programs(
        tmp_path / "bin",
        monkeypatch,
        sbatch='cp "$1" submitted.sh; echo Submitted batch job 7',
        srun=f'while [ "$1" != "{sys.executable}" ]; do shift; done; exec "$@"',
        squeue="true",
        sacct="true",
    )
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("DFQ_MM_CACHE", "relative")
    (tmp_path / "run").mkdir()
    (tmp_path / "run/study_run.json").write_text('{"digest": "d"}')
    dispatcher = Dispatcher(executor, tmp_path / "logs")
    dispatcher.start([Job((*methods.PROGRAM, "cache"), tmp_path / "run", "d")], [])
    for job in dispatcher._local.values():
        job._process.wait(60)
    if isinstance(executor, Slurm):
        subprocess.run(["bash", "submitted.sh"], env=os.environ | {"SLURM_JOB_ID": "7"}, check=True)
    assert not (tmp_path / "ran").exists()
    assert "relative" in (tmp_path / "run/job.log").read_text()


def test_python_dash_m(tmp_path):
    assert "dfq-mm" in python("-m", "dfq_mm", "--version").stdout
    assert not (tmp_path / "ran").exists()


def test_the_launcher_of_several_processes(tmp_path):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/__init__.py").write_text("open('ran', 'a')")
    installed = tmp_path / "installed/torch/distributed"
    installed.mkdir(parents=True)
    (installed.parent / "__init__.py").touch()
    (installed / "run.py").write_text("import statistics\ndef main(): print('launched')")
    environment = {**os.environ, "PYTHON": sys.executable, "PYTHONPATH": "installed"}
    command = [ROOT / "tools/dist_train.sh", "config.py", "2"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert not (tmp_path / "ran").exists()
    assert done.stdout == "launched\n"


@pytest.mark.skipif(sys.version_info < (3, 11), reason="PYTHONSAFEPATH is new in 3.11")
def test_workers_that_a_command_spawns(tmp_path, monkeypatch):
    def run(_):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return pool.submit(abs, -7).result()

    monkeypatch.setattr(cache, "run", run)
    assert dfq_mm("cache") == 7
    assert not (tmp_path / "ran").exists()


def test_a_child_finds_the_users_module_if_its_parent_does(tmp_path):
    from dfq_mm.data.processes import python_command

    (tmp_path / "my_method.py").write_text("import statistics; print(statistics.mean([1, 3]))")
    assert subprocess.run(python_command("my_method"), check=False).returncode == 1
    sys.path.insert(0, str(tmp_path))
    assert python(*python_command("my_method")[1:]).stdout == "2\n"
