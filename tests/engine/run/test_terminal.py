"""What `dfq-mm train` shows, and what it leaves to the log."""

import json
import logging
import re
import warnings

import pytest
import torch
from mmengine.logging import MMLogger
from PIL import Image

from dfq_mm.display import warn
from dfq_mm.engine.checkpoints.saved_config import build_saved_model
from dfq_mm.engine.host.tasks import Task
from dfq_mm.engine.run.configs import RunOptions, load_config
from dfq_mm.engine.run.records import main_score
from dfq_mm.engine.run.terminal import terminal_output
from dfq_mm.engine.run.training import train
from dfq_mm.metrics.results import read_results
from tests.processes import dfq_mm
from tests.runs import assert_same_weights, weights

SMALL = (
    *("train_dataloader.batch_size=2", "data.preprocessing.size=32", "data.val_fraction=0.3"),
    *("val_dataloader.dataset.max_cases=2", "visualizer.vis_backends=None"),
)


@pytest.fixture
def auto(tiny_sites, tmp_path, capsys):
    def run(*options, settings=(), status=0):
        where = ["--data-root", tiny_sites("fundus"), "--target-site", "Domain4"]
        where += ["--work-dir", tmp_path, "--pretrained", "none"]
        options = (*options, "--cfg-options", *SMALL, *settings)
        assert dfq_mm("train", "auto", *where, *options) == status
        return capsys.readouterr()

    return run


def validations(folder):
    return list(map(json.loads, (folder / "validations.jsonl").read_text().splitlines()))


def test_piped_it_is_a_few_plain_lines_and_the_log_is_in_its_file(auto, tmp_path):
    out, err = auto("--max-iters", 20)
    assert len((out + err).splitlines()) < 40, out + err
    assert "\x1b" not in out
    assert "mmengine" not in out + err
    assert "20 steps of 2 should take" in out
    assert "1,300" not in out
    assert re.search(r"Step 12/20, loss \d\.\d+, validation Dice [\d.]+, 0:\d\d:\d\d left\n", out)
    assert re.search("Validation Dice (rose|fell) by", out)
    (log,) = tmp_path.glob("*/*.log")
    assert str(log) in out
    assert "Iter(train) [20/20]" in log.read_text()
    assert Image.open(tmp_path / "learning_curve.png").width > 500

    sampled = [(line["iteration"], line["cases"]) for line in validations(tmp_path)]
    assert sampled == [(step, 2) for step in (4, 8, 12, 16, 20)]
    summary = read_results(tmp_path).summary
    assert sum(site["cases"] for site in summary["source"]["sites"].values()) > 2
    assert (summary["selection"], summary["plan"]["weights"]) == ("last", "none")
    assert_same_weights(weights(tmp_path / "best.pth"), weights(tmp_path / "iter_20.pth"))


def test_a_terminal_gets_a_bar_in_place_of_those_lines(auto, monkeypatch):
    for name, value in dict(TTY_COMPATIBLE="1", TTY_INTERACTIVE="1", TERM="xterm").items():
        monkeypatch.setenv(name, value)
    out = auto("--max-iters", 2).out
    assert re.search("━.* Preparing", out)
    assert "Step 2/2" in out
    assert not re.search("(?m)^Step 1/2", out)


def test_the_score_that_is_shown_is_a_single_number():
    by_class = {"confusion_matrix/result": torch.eye(2), "single-label/f1_classwise": [50.0, 70.0]}
    assert main_score(by_class) is None
    assert main_score(by_class | {"accuracy/top1": 60.0}) == ("top1", 60.0)
    assert main_score({"aAcc": 90.0, "case/dice": 0.5}) == ("dice", 0.5)


@pytest.mark.parametrize(
    ("setting", "cause"),
    [("model.decode_head.chanels=3", "chanels"), ("train_dataloader.batch_size=0", "batch_size")],
)
def test_a_mistaken_option_is_named_after_the_plan(auto, setting, cause):
    assert cause in auto("--max-iters", 1, settings=[setting], status=2).err


def test_resuming_is_as_quiet(auto):
    auto("--max-iters", 1)
    out = auto("--max-iters", 2, "--resume").out
    assert "Resuming at step 1" in out
    assert "Loads checkpoint" not in out


def test_building_a_saved_model_prints_nothing(tmp_path, capsys):
    Task.load_host("classification")
    MMLogger.get_instance(tmp_path.name)
    backbone = dict(type="TIMMBackbone", model_name="resnet10t", features_only=True)
    build_saved_model(dict(type="ImageClassifier", backbone=backbone), "mmpretrain")
    assert capsys.readouterr().out == ""


def test_verbose_shows_mmengines_log(auto):
    out = auto("--max-iters", 1, "--verbose").out
    assert "System environment" in out
    assert "Iter(train)" in out


def test_weights_are_chosen_on_all_the_validation_cases_or_on_none(tiny_sites, tmp_path):
    options = dict(work_dir=tmp_path, cfg_options=(*SMALL, "log_level=ERROR"), selection="source")
    run = train(load_config("auto", RunOptions(tiny_sites("fundus"), None, "none", 1, **options)))
    cases = sum(site["cases"] for site in run.summary["source"]["sites"].values())
    assert validations(tmp_path)[0]["cases"] == cases > 2


def test_warnings_and_errors_show_once_and_the_hosts_notices_do_not(tmp_path, capsys):
    with terminal_output(), warnings.catch_warnings(record=False):
        warnings.simplefilter("always")
        logger = MMLogger.get_instance(tmp_path.name, log_file=str(tmp_path / "log"))
        logger.info("the environment")
        for text in ("size mismatch for head", "size mismatch for head", '"FileClient" will be'):
            logger.warning(text)
        logger.log(logging.ERROR, "broken")
        warnings.warn("the cache is full", stacklevel=1)
        warnings.warn("renamed", FutureWarning, stacklevel=1)
    shown = "warning: size mismatch for head\nerror: broken\nwarning: the cache is full\n"
    assert tuple(capsys.readouterr()) == ("", shown)
    assert re.search("(?s)environment.*FileClient.*renamed", (tmp_path / "log").read_text())


@pytest.mark.parametrize(("rank", "shown"), [("0", ("plan\n", "warning: odd\n")), ("1", ("", ""))])
def test_only_the_first_rank_prints(rank, shown, monkeypatch, capsys):
    monkeypatch.setenv("RANK", rank)
    with terminal_output(launcher="pytorch"):
        print("plan")
        warn(["odd"])
    assert tuple(capsys.readouterr()) == shown
