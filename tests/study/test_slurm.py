"""The Slurm path. Set DFQ_MM_TEST_SLURM=1 on a test cluster to submit real jobs."""

import os
import pickle
import subprocess

import pytest

from dfq_mm.cli.main import main
from dfq_mm.data.errors import InputError
from dfq_mm.data.storage.records import read_record
from dfq_mm.data.storage.tables import read_own_csv
from dfq_mm.study import Slurm, Variant, run_study
from dfq_mm.study.records import JOB_RECORD
from tests.processes import stand_in_programs

pytest.importorskip("nnunetv2")

real_slurm = pytest.mark.skipif(
    not os.environ.get("DFQ_MM_TEST_SLURM"), reason="DFQ_MM_TEST_SLURM is not set"
)
ON_CPU = ("--executor", "slurm", "--gpus", "0", "--cpus", "1")


@pytest.fixture
def scripted_slurm(tmp_path, monkeypatch):
    """An sbatch that keeps its script and runs nothing, and an squeue that prints a file."""
    folder = tmp_path / "bin"
    scripts = {
        "sbatch": f'cat "$1" >> {folder}/submitted; echo Submitted batch job 7',
        "squeue": f"cat {folder}/queue",
        "srun": "exit 1",
    }
    return stand_in_programs(folder, monkeypatch, **scripts)


def test_one_array_and_no_second_job_for_a_queued_run(bench, scripted_slurm, capsys):
    arguments = bench.arguments("--executor", "slurm", "--no-wait", "--seeds", "0", "1", "2")
    assert main([*arguments, "--jobs", "2", "--partition", "p", "--sbatch", "mem=3G"]) == 0
    script = (scripted_slurm / "submitted").read_text()
    for flag in ("array=0-2%2", "partition=p", "mem=3G", "gpus-per-node=1", "time=720"):
        assert f"#SBATCH --{flag}\n" in script

    assert main(arguments) == 2
    assert "squeue cannot say" in capsys.readouterr().err
    (scripted_slurm / "queue").write_text("7_0 RUNNING\n7_1 PENDING\n7_2 PENDING\n")
    assert main(arguments) == 0
    assert (scripted_slurm / "submitted").read_text() == script


@pytest.mark.parametrize(("options", "cpus"), [((), 3), (("cpus-per-task=6",), 6)])
def test_srun_gets_the_cpus_and_submitit_the_time_limit(bench, scripted_slurm, options, cpus):
    slurm = ("--executor", "slurm", "--no-wait", "--cpus", "3", "--sbatch", "time=1:30:00")
    assert main(bench.arguments(*slurm, *options)) == 0
    script = (scripted_slurm / "submitted").read_text()
    (srun,) = (line for line in script.splitlines() if line.startswith("srun"))
    assert f" --cpus-per-task={cpus} " in srun
    assert "#SBATCH --time=1:30:00\n" in script
    (job,) = bench.out.rglob("*_submitted.pkl")
    assert pickle.loads(job.read_bytes())._timeout_min == 90


def test_slurms_ways_to_write_a_time():
    times = {"45": 45, "10:30": 11, "2:05:00": 125, "1-2": 1560, "1-0:30": 1470, "1-0:0:1": 1441}
    assert {text: Slurm(options={"time": text}).time_limit() for text in times} == times
    assert Slurm(options={"time": "0"}).time_limit() > 100_000
    with pytest.raises(InputError, match="time is 2h"):
        Slurm(options={"time": "2h"})


def test_a_job_that_vanishes_has_failed(bench, scripted_slurm):
    (scripted_slurm / "queue").touch()
    (run,) = run_study(
        [Variant("nnunet:nnUNetTrainer:2d")],
        data_root=bench.data,
        out=bench.out,
        target_sites=["Domain1"],
        executor=Slurm(),
    )
    assert run.state == "failed"
    assert "cancelled" in run.detail


def test_a_refusal_is_passed_on(bench, scripted_slurm, monkeypatch, capsys):
    stand_in_programs(scripted_slurm, monkeypatch, sbatch="echo invalid partition >&2; exit 1")
    assert main(bench.arguments("--executor", "slurm")) == 2
    assert "invalid partition" in capsys.readouterr().err


def test_without_slurm(bench, monkeypatch, capsys):
    monkeypatch.setenv("PATH", "")
    assert main(bench.arguments("--executor", "slurm")) == 2
    assert "--executor local" in capsys.readouterr().err


@real_slurm
def test_array_with_a_failure_and_a_second_command(bench):
    (bench.orders / "fail-a-Domain2-0").touch()
    sites = ("Domain1", "Domain2", "Domain3")
    assert main(bench.arguments(*ON_CPU, sites=sites)) == 1
    assert read_own_csv(bench.out / "tables/dice.csv")[0]["Domain2 remark"] == "failed"
    (bench.orders / "fail-a-Domain2-0").unlink()
    assert main(bench.arguments(*ON_CPU, "--no-wait", sites=sites)) == 0
    assert main(bench.arguments(*ON_CPU, sites=sites)) == 0
    assert len(bench.started()) == 4


@real_slurm
def test_a_job_warned_of_its_time_limit_is_requeued_and_resumes(bench):
    pause = bench.orders / "pause-a-Domain1-0"
    pause.touch()
    signalled = []

    def watch(statuses):
        (run,) = statuses
        if not signalled and run.detail.startswith("2/4"):
            signalled.append(read_record(run.folder / JOB_RECORD)["id"])
            subprocess.run(["scancel", "--signal=USR2", *signalled], check=True)
        elif signalled and run.state == "queued" and pause.exists():
            pause.unlink()
            # Slurm holds a requeued job for two minutes.
            subprocess.run(["scontrol", "update", f"job={signalled[0]}", "start=now"], check=True)

    (run,) = run_study(
        [Variant("nnunet:nnUNetTrainer:2d", "a")],
        data_root=bench.data,
        out=bench.out,
        target_sites=["Domain1"],
        executor=Slurm(gpus=0, cpus=1),
        watch=watch,
    )
    assert run.state == "finished"
    assert [job["start"] for job in bench.started()] == [0, 2]
