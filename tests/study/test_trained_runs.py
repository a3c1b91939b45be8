"""Studies and reports on real, very short trainings."""

import os
import re
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from dfq_mm.cli.main import main
from dfq_mm.data.errors import InputError
from dfq_mm.data.layouts import load_cases
from dfq_mm.data.scans import read_scan
from dfq_mm.data.synthetic import make_sites
from dfq_mm.inference.predictor import Predictor
from dfq_mm.metrics import get_protocol
from dfq_mm.metrics.protocols import score_structures
from dfq_mm.study import Variant, run_study, write_report
from dfq_mm.study.methods import StudyOptions
from dfq_mm.study.report.collect import collect_runs
from dfq_mm.study.report.comparison import case_means
from dfq_mm.study.report.figures import model_figures
from dfq_mm.study.report.figures.galleries import FigureOptions
from dfq_mm.study.report.page import build_report
from dfq_mm.study.report.probes import Probe, true_classes
from dfq_mm.study.runner import plan_study
from tests.runs import QUIET

pytest.importorskip("mmengine")

TINY = ("data.preprocessing.size=64", "train_dataloader.batch_size=6", "unseen_gap=True", *QUIET)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A finished study of one run, whose config is a file that tests may edit."""
    from dfq_mm.engine.run.configs import find_config

    root = tmp_path_factory.mktemp("trained")
    base = find_config("etta-dfq_mit-b0_fundus-128")
    (root / "base.py").write_text(f"_base_ = [{str(base)!r}]\nlimits = dict(top=float('inf'))\n")
    (root / "mine.py").write_text('_base_ = ["base.py"]\n')
    (run,) = run_study(
        [Variant(root / "mine.py", "v1.0 'mine'")],
        data_root=make_sites("fundus", root / "data", cases_per_site=12, size=48),
        out=root / "study",
        target_sites=["domain2"],
        seeds=[3],
        max_iters=3,
        pretrained="none",
        cfg_options=TINY,
    )
    assert run.state == "finished", run.detail
    return root


def outlook(root, pretrained="none", max_iters=3):
    options = StudyOptions(
        root / "data", root / "study", [3], ["Domain2"], max_iters, pretrained, TINY
    )
    return plan_study([Variant(root / "mine.py", "v1.0 'mine'")], options).runs[0]


def test_the_run_is_the_one_asked_for(trained):
    (run,) = collect_runs(trained / "study").runs
    assert (run.summary["target_site"], run.summary["seed"]) == ("Domain2", 3)
    assert run.summary["max_iters"] == 3
    assert list(run.summary["sites"]["Domain2"]["structures"]) == ["disc", "cup"]
    assert run.summary["data_fingerprint"] == load_cases(trained / "data").fingerprint()


def test_an_edit_to_an_inherited_config_is_noticed_and_a_comment_is_not(trained):
    base = trained / "base.py"
    text = base.read_text()
    base.write_text(f"{text}# a remark\n")
    assert outlook(trained).outlook() == "keep"
    base.write_text(f"{text}optim_wrapper = dict(optimizer=dict(lr=0.5))\n")
    assert outlook(trained).changes() == ["config.optim_wrapper.optimizer.lr"]
    base.write_text(text)


def test_pretrained_weights_count_by_content(trained, tmp_path):
    digests = []
    for name, content in (("a.pth", b"1"), ("b.pth", b"1"), ("b.pth", b"2")):
        (tmp_path / name).write_bytes(content)
        digests.append(outlook(trained, tmp_path / name).job.digest)
    assert digests[0] == digests[1] != digests[2]
    with pytest.raises(InputError, match="not a file"):
        outlook(trained, tmp_path / "absent.pth")


def test_fine_tuning_starts_from_load_from_and_resumes_from_its_own_checkpoint(trained, tmp_path):
    settings = [*TINY, f"load_from={next(trained.glob('**/best.pth'))}"]
    options = StudyOptions(trained / "data", tmp_path, [0], ["Domain1"], 3, "none", settings)
    (run,) = plan_study([trained / "mine.py"], options).runs
    run.prepare()
    job = replace(run.job, command=("echo", *run.command))
    job()
    (run.folder / "last_checkpoint").touch()
    job()
    first, second = (run.folder / "job.log").read_text().splitlines()
    assert "--resume" not in first
    assert second.endswith("--resume --cfg-options load_from=None")


def test_a_config_for_other_data_is_refused_before_any_job(trained, tmp_path, capsys):
    where = ["--data-root", str(trained / "data"), "--out", str(tmp_path / "out")]
    assert main(["study", "deepall_alexnet_histology", *where]) == 2
    assert "deepall_alexnet_histology cannot train on" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("config", "option", "words"),
    [
        ("deepall_unet_fundus-64", "train_cfg.methods=ETA", "there is no method ETA"),
        ("deepall_unet_fundus-64", "train_cfg.method=ETTA", "Did you mean train_cfg.methods?"),
        ("etta_unet_fundus-128", "train_cfg.methods=MLDG", "cannot be combined"),
        ("auto", "train_cfg.augmentations=[Flipp]", "'Flipp' is no augmentation"),
        ("auto", "methods=[ETTA]", "Did you mean train_cfg.methods?"),
    ],
)
def test_a_mistake_in_the_loop_is_refused_before_any_job(trained, capsys, config, option, words):
    where = ["--data-root", str(trained / "data"), "--out", str(trained / "other")]
    assert main(["study", "--dry-run", "--variant", "mine", config, option, *where]) == 2
    assert words in capsys.readouterr().err


def test_contours_show_the_prediction_that_was_scored(trained):
    (run,) = collect_runs(trained / "study").runs
    table = load_cases(trained / "data")
    probe, dice = Probe(run, table), case_means(run, "dice")
    assert max(dice.values()) > 0
    for case in (case for case in table.of_site(run.site) if case.name in dice):
        scan = read_scan(case.image)
        masks = probe.predict(case, scan), true_classes(case, scan, probe.labels)
        scores = score_structures(*masks, probe.labels.structures, get_protocol())
        drawn = np.mean([structure["dice"] for structure in scores.values()])
        assert drawn == pytest.approx(dice[case.name], abs=2e-3)
    missed = {row.case for row in run.rows if row.scores["dice"] == 0}
    worst = min(missed or dice, key=dice.get)
    caption = model_figures.contour_panels(run, probe, table)[2].caption
    assert f": worst, Dice {100 * dice[worst]:.1f}; " in caption


def test_correlations_are_numpys_on_the_unseen_site(trained):
    (run,) = collect_runs(trained / "study").runs
    table = load_cases(trained / "data")
    probe = Probe(run, table)
    sample = model_figures.sample_features(run, probe, table)
    stages = [probe.features(c)[0][0] for c in table.of_site(run.site) if c.split == "test"]
    expected = np.mean([abs(np.corrcoef(s.reshape(len(s), -1))) for s in stages], axis=0)
    np.testing.assert_allclose(sample.correlations[1], expected, atol=0.01)
    assert (set(sample.sites), set(sample.classes)) == (set(table.sites), {0, 1, 2})


def test_every_figure_is_drawn_and_images_can_be_left_out(trained, tmp_path, monkeypatch):
    monkeypatch.setattr(model_figures, "_PIXELS_A_CLASS_AND_CASE", 1)
    page = write_report(trained / "study", out=tmp_path).read_text(encoding="utf-8")
    kinds = {path.name.split("_v1")[0] for path in (tmp_path / "figures").iterdir()}
    assert {
        "correlation",
        "tsne_site",
        "tsne_class",
        "losses",
        "risk_coverage",
        "gap_task",
        "gap_sample_alignment",
    } <= kinds
    assert page.count("data:image/jpeg") == 3
    assert 'class="caution"' not in page
    for path in filter(Path.is_file, tmp_path.rglob("*")):
        assert not re.search(b"synthetic_2_|" + re.escape(bytes(trained)), path.read_bytes()), path

    assert main(["report", str(trained / "study"), "--out", str(tmp_path), "--no-images"]) == 0
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "data:image/jpeg" not in page
    assert "figure-tsne" in page


def test_confidences_are_the_reviews_and_outlive_the_checkpoint(trained, tmp_path, monkeypatch):
    monkeypatch.setattr("dfq_mm.study.report.page.draw_galleries", lambda *_: {})
    (run,) = collect_runs(trained / "study").runs
    copy = shutil.copytree(run.folder, tmp_path / "run", ignore=shutil.ignore_patterns("*.pth"))

    def section(folder, **options):
        return build_report(folder, None, FigureOptions(**options), print, tmp_path).sections[0]

    assert [note.partition(": ")[2] for note in section(copy).cautions] == [
        "its checkpoint best.pth is gone."
    ] * 2
    (late,) = section(trained / "study", confidence_seconds=0).cautions
    assert "ran out" in late
    assert not section(trained / "study").cautions
    cached = section(copy)
    assert cached.comparison.majority
    assert not cached.cautions

    dice, predictor = case_means(run, "dice"), Predictor.load(run.folder)
    cases = [case for case in load_cases(trained / "data").of_site(run.site) if case.name in dice]
    cases.sort(key=lambda case: -predictor(read_scan(case.image)).confidence)
    kept = [1 - np.mean([dice[case.name] for case in cases[:n]]) for n in (1, 2, 3)]
    (curves,) = cached.comparison.risks.values()
    np.testing.assert_allclose(curves.confidence, kept)


def test_other_data_are_not_drawn_as_if_they_were_the_scored_ones(trained, tmp_path):
    other = make_sites("fundus", tmp_path / "other", cases_per_site=12, size=16, seed=1)
    page = write_report(trained / "study", out=tmp_path, data_root=other).read_text("utf-8")
    assert "no longer holds the data" in page
    assert str(tmp_path) not in page
    assert "data:image/jpeg" not in page


def test_a_killed_study_ends_with_the_tables_of_an_unbroken_one(real_data, tmp_path):
    command = [sys.executable, "-m", "dfq_mm", "study", "dfq_mit-b0_fundus-128"]
    command += ["--data-root", real_data / "fundus", "--target-sites", "Domain2"]
    command += ["--max-iters", "16", "--pretrained", "none", "--no-model-figures"]
    command += ["--cfg-options", *TINY[:2], "--out"]
    subprocess.run([*command, tmp_path / "unbroken"], check=True)

    process = subprocess.Popen([*command, tmp_path / "killed"], start_new_session=True)
    while not any(tmp_path.glob("killed/runs/*/*/*/last_checkpoint")):
        assert process.poll() is None
        time.sleep(0.05)
    os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    assert not any(tmp_path.glob("killed/runs/*/*/*/summary.json"))
    subprocess.run([*command, tmp_path / "killed"], check=True)
    for name in ("runs.csv", "dice.csv", "source_and_unseen.csv"):
        tables = (tmp_path / study / "tables" / name for study in ("killed", "unbroken"))
        assert len({table.read_text() for table in tables}) == 1
