import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from dfq_mm.cli import gpu_check as command
from dfq_mm.cli.main import main
from dfq_mm.doctor.gpu_check import rows, speed, training, uses
from dfq_mm.doctor.gpu_check.setting import FULL, TINY, Result, Setting
from dfq_mm.engine.loop import steps
from dfq_mm.inference.results import Prediction, Predictions
from tests.engine.loop.replay import ReplayRecorder


@pytest.fixture
def check(capsys, monkeypatch, tmp_path):
    """Runs the CPU form, and gives each row's verdict and text."""
    monkeypatch.chdir(tmp_path)

    def run(status, *options):
        found = main(["gpu-check", "--cpu", *options])
        printed = capsys.readouterr().out
        assert found == status, printed
        cells = re.findall(r"^\| (\S+) \| (\w+) \| \d+ \| (.*) \|$", printed, re.M)
        return {name: f"{verdict}: {text}" for name, verdict, text in cells}

    return run


@pytest.fixture
def recorder(monkeypatch):
    monkeypatch.setattr(steps, "recorder_for", lambda device: ReplayRecorder())


def test_the_cpu_form_passes_and_leaves_only_the_log(check, tmp_path):
    # These take longest, and run the same code as the rows of the other models.
    slow = ("adapt-nnunet", "finetune-nnunet")
    table = check(0, "--skip", *slow)
    assert list(table) == [row.name for row in rows.ROWS if row.name not in slow]
    assert table.pop("replay") == "skipped: capture needs CUDA"
    assert [text for text in table.values() if not text.startswith("ok")] == []
    assert [path.name for path in tmp_path.iterdir()] == ["gpu-check.log"]


def test_without_a_gpu_it_says_so_and_fails(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    assert main(["gpu-check"]) == 1
    assert "There is no usable GPU" in capsys.readouterr().err


@pytest.mark.parametrize("options", ["--only predicts", "--only replay --skip replay"])
def test_a_choice_of_no_row_is_a_mistake(options):
    assert main(["gpu-check", "--cpu", *options.split()]) == 2


def test_chosen_rows_bring_the_training_that_they_need():
    chosen = rows.chosen_rows(["adapt", "benchmark"], ["nnunet", "train", "adapt-auto"])
    assert [row.name for row in chosen] == ["train-classifier", "adapt-classifier", "benchmark"]


def test_a_failed_row_shows_its_cause_and_stops_no_other(check, monkeypatch):
    def breaks(*_):
        raise RuntimeError("no kernel | image\nis available")

    monkeypatch.setattr(training, "auto", breaks)
    monkeypatch.setattr(speed, "benchmark", lambda *_: Result("quick"))
    monkeypatch.setattr(rows, "installed", lambda package: package != "nnunetv2")
    assert check(1, "--only", "adapt", "benchmark", "--skip", "classifier") == {
        "train-auto": r"FAILED: RuntimeError: no kernel \| image",
        "train-nnunet": "skipped: nnunetv2 is not installed",
        "adapt-auto": "skipped: train-auto left no model",
        "adapt-nnunet": "skipped: nnunetv2 is not installed",
        "benchmark": "ok: quick",
    }
    assert "in breaks" in Path("gpu-check.log").read_text(encoding="utf-8")


@pytest.mark.usefixtures("recorder")
def test_a_run_that_falls_back_or_scores_low_fails(check, monkeypatch):
    size = replace(TINY.models["auto"], steps=5, least_score=0.99)
    monkeypatch.setattr(command, "TINY", replace(TINY, models={"auto": size}))
    monkeypatch.setattr(ReplayRecorder, "record", lambda *_: torch.ones(2) @ torch.ones(3))
    text = check(1, "--only", "train-auto")["train-auto"]
    assert "validation Dice is under 99; not captured, because recording failed" in text


@pytest.mark.usefixtures("recorder")
def test_replays_of_a_stale_batch_differ_from_the_eager_run(check, monkeypatch):
    assert check(0, "--only", "replay")["replay"].startswith("ok")
    fill = steps.CapturedStep._fill
    monkeypatch.setattr(steps.CapturedStep, "_fill", lambda s, b: s._steps > 3 or fill(s, b))
    assert check(1, "--only", "replay")["replay"].startswith("FAILED: 1e-02 is allowed")


@pytest.mark.parametrize("losses", [[1.0, 0.5, 0.5, 1.1], [1.0, 0.5, 0.5, float("nan")]])
def test_a_loss_that_does_not_fall_is_a_fault(losses, tmp_path):
    learned = Setting(tmp_path, torch.device("cpu"), FULL).learned("auto", losses, "Dice", 0.9)
    assert learned.faults == ["the loss did not fall"]


def test_masks_that_differ_from_the_cpus_are_a_fault(monkeypatch, tmp_path):
    def predicted(_setting, _name, _model, out, **_):
        mask = np.zeros((10, 10), np.uint8)
        mask[0, :2] = out == "on_cpu"
        Image.fromarray(mask).save(path := tmp_path / f"{out}.png")
        return Predictions((Prediction(path, path),), {})

    monkeypatch.setattr(uses, "_predicted", predicted)
    monkeypatch.setattr(uses, "_scored", lambda *_: Result("Dice 90"))
    result = uses.predict(None, "auto", tmp_path)
    assert result.measured.endswith("2.000% of a mask")
    assert result.faults == ["it is over 0.5% off the CPU"]
