"""Scheduling, through real submitit jobs whose command is a stand-in for training."""

import json
import os
import shutil
import signal
import subprocess
import time

import pytest
from PIL import Image
from rich.console import Console

from dfq_mm.cli.main import main
from dfq_mm.data.errors import InputError
from dfq_mm.data.storage.tables import read_own_csv
from dfq_mm.study import Local, Variant, run_study
from dfq_mm.study.job import is_busy
from dfq_mm.study.progress import progress_table
from dfq_mm.study.runner import exclusive

pytest.importorskip("nnunetv2")

ETTA = "nnunet:nnUNetTrainerETTA:2d"
TWO_SITES = ("Domain1", "Domain2")


def study(bench, *own, sites=("Domain1",), **options):
    method = Variant(ETTA, "a", own)
    return run_study([method], data_root=bench.data, out=bench.out, target_sites=sites, **options)


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.fixture
def halfway(bench):
    """A study in a process of its own, with Domain1 finished and Domain2 paused."""
    (bench.orders / "pause-a-Domain2-0").touch()
    # A shell's background jobs ignore SIGINT.
    command = ["sh", "-c", 'trap "" INT; exec "$@"', "sh", *bench.command(sites=TWO_SITES)]
    process = subprocess.Popen(command, start_new_session=True)
    wait_until((bench.out / "runs/a/Domain2/seed0/progress.json").exists)
    yield process
    process.kill()
    process.wait()


def test_a_failed_run_stops_no_other_shows_and_is_retried(bench, capsys):
    order = bench.orders / "fail-a-Domain1-0"
    order.touch()
    assert main(bench.arguments(sites=TWO_SITES)) == 1
    assert "RuntimeError: told to fail" in capsys.readouterr().out
    (row,) = read_own_csv(bench.out / "tables/dice.csv")
    assert (row["Domain1 remark"], row["Domain2"], row["Mean"]) == ("failed", "61.0", "")

    order.unlink()
    assert main(bench.arguments(sites=TWO_SITES)) == 0
    assert [job["name"] for job in bench.started()[2:]] == ["a-Domain1-0"]
    assert read_own_csv(bench.out / "tables/dice.csv")[0]["Mean"] == "61.0"


def test_after_a_kill_finished_runs_are_kept_and_broken_ones_resume(bench, halfway):
    with pytest.raises(InputError, match="Another study is writing"):
        study(bench)
    os.killpg(halfway.pid, signal.SIGKILL)
    halfway.wait()
    (bench.orders / "pause-a-Domain2-0").unlink()
    assert [run.state for run in study(bench, sites=TWO_SITES)] == ["finished"] * 2
    assert [(job["name"], job["start"]) for job in bench.started()[2:]] == [("a-Domain2-0", 2)]


def test_a_job_that_outlives_its_study_is_awaited_not_doubled(bench, halfway):
    halfway.kill()
    halfway.wait()
    with pytest.raises(InputError, match=r"still at work on a, Domain2.*set\.num_epochs"):
        study(bench, "num_epochs=1", sites=TWO_SITES)
    console = Console(record=True, width=100)

    def watch(statuses):
        console.print(progress_table(statuses, most_rows=1))
        (bench.orders / "pause-a-Domain2-0").unlink(missing_ok=True)

    assert [run.state for run in study(bench, sites=TWO_SITES, watch=watch)] == ["finished"] * 2
    assert len(bench.started()) == 2
    assert "2/4, 1:07 h left" in console.export_text()


def test_terminating_the_study_ends_its_jobs(bench, halfway):
    halfway.terminate()
    assert halfway.wait(60) == 130
    wait_until(lambda: not is_busy(bench.out / "runs/a/Domain2/seed0"))
    assert not (bench.out / "runs/a/Domain2/seed0/summary.json").exists()


def test_changed_settings_train_again_and_lose_nothing(bench, capsys):
    study(bench, "num_epochs=1")
    assert main(bench.arguments("--nnunet-options", "num_epochs=2", "--dry-run")) == 0
    assert "train again; changed: set.num_epochs" in capsys.readouterr().out
    study(bench, "num_epochs=2", "regions=True", "modality=CT", max_iters=7)
    passed = "--max-iters=7 --modality=CT --regions --set num_epochs=2 --target-site"
    assert passed in " ".join(bench.started()[1]["argv"])

    (run,) = study(bench, "num_epochs=1")
    record = json.loads((run.folder / "study_run.json").read_text())
    assert (run.state, record["settings"]["set"]) == ("finished", {"num_epochs": "1"})
    assert len(bench.started()) == 2
    assert len(list(bench.out.glob("superseded/**/summary.json"))) == 1


def test_changed_data_train_again_and_moved_data_do_not(bench):
    study(bench)
    bench.data = shutil.move(bench.data, bench.data.with_name("moved"))
    bench.out = shutil.move(bench.out, bench.out.with_name("moved study"))
    study(bench)
    assert len(bench.started()) == 1
    Image.new("RGB", (16, 16), "red").save(next(bench.data.glob("Domain3/train/ROIs/image/*")))
    study(bench)
    assert [job["start"] for job in bench.started()] == [0, 0]


def test_damaged_results_are_made_again(bench):
    (run,) = study(bench)
    (run.folder / "cases.csv").unlink()
    assert study(bench)[0].state == "finished"
    assert [job["start"] for job in bench.started()] == [0, 2]


def test_one_job_a_gpu(bench, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-aa,3")
    (bench.orders / "pause-a-Domain1-0").touch()

    def watch(statuses):
        assert sum(status.state == "running" for status in statuses) <= 2
        if statuses[-1].state == "finished":
            (bench.orders / "pause-a-Domain1-0").unlink(missing_ok=True)

    study(bench, seeds=[0, 1, 2], executor=Local(), watch=watch)
    assert {job["name"][-1]: job["gpu"] for job in bench.started()} == {
        "0": "GPU-aa",
        "1": "3",
        "2": "3",
    }


def test_names_reach_the_job_as_text_and_stay_inside_the_folder(bench):
    site = "-$(touch x) &%j"
    (bench.data / "Domain1").rename(bench.data / site)
    method = Variant(ETTA, "../../up")
    (run,) = run_study([method], data_root=bench.data, out=bench.out, target_sites=[site])
    assert run.state == "finished"
    assert run.folder.resolve().parents[2] == bench.out / "runs"
    assert f"--target-site={site}" in bench.started()[0]["argv"]


def test_python_has_autos_budget_as_the_command_does(bench):
    run_study(
        ["auto"], data_root=bench.data, out=bench.out, target_sites=["Domain1"], budget="full"
    )
    assert "--budget=full" in bench.started()[0]["argv"]


def test_dry_run_writes_nothing(bench, capsys):
    assert main(bench.arguments("--dry-run", "--seeds", "0", "1", sites=TWO_SITES)) == 0
    assert capsys.readouterr().out.count("--trainer=nnUNetTrainerETTA") == 4
    assert not bench.out.exists()


def test_a_second_study_is_refused(bench, capsys):
    with exclusive(bench.out):
        assert main(bench.arguments()) == 2
    assert "Another study" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (["--seeds", "1", "1"], "--seeds"),
        (["--target-sites", "Paris"], "Domain1, Domain2"),
        (["--variant", "a", ETTA], "name of its own"),
        (["--variant", "A", ETTA], "differ only in case"),
        (["--variant", "b"], "takes a label, a config"),
        (["--variant", "b", "nnunet:Best:2d"], "nnUNetTrainerRDWT"),
        (["--variant", "b", ETTA, "num_epochs"], "not KEY=VALUE"),
        (["--nnunet-options", "num_epoch=1"], "num_epoch"),
        (["--cfg-options", "a=1"], "--nnunet-options"),
        (["--baseline", "b"], "--baseline 'b' is none of: a"),
        (["--figure-sites", "Domain2"], "--figure-sites"),
        (["--partition", "gpu"], "--executor slurm"),
        (["--jobs", "0"], "--jobs is 0"),
        (["--max-iters", "0"], "--max-iters is 0"),
    ],
)
def test_mistakes_are_refused_before_anything_is_written(bench, capsys, more, message):
    assert main(bench.arguments(*more)) == 2
    assert message in capsys.readouterr().err
    assert not bench.out.exists()


def test_a_variant_has_the_name_that_the_earlier_manual_gave_it_too():
    from dfq_mm.study import Method

    assert Method(ETTA, "a") == Variant(ETTA, "a")
