import json
import runpy
from functools import partial

import pytest

from dfq_mm.cli import benchmark
from dfq_mm.cli.main import main
from dfq_mm.data.storage.records import paired_settings
from dfq_mm.data.synthetic import make_sites
from dfq_mm.engine.run.training import train
from dfq_mm.metrics.results import read_results
from dfq_mm.study.demo import DEMOS, outcome
from tests.processes import jobs_here, run_here
from tests.runs import ROOT, tiny_config
from tests.study.made_up_runs import write_run


def test_the_demo_ends_in_scores_contours_a_review_and_a_report(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    jobs_here(monkeypatch)
    monkeypatch.setattr(
        "dfq_mm.cli.demo.make_sites", partial(make_sites, cases_per_site=24, size=48)
    )
    monkeypatch.setattr("dfq_mm.study.report.figures.model_figures._PIXELS_A_CLASS_AND_CASE", 1)
    assert main(["demo", "--max-iters", "2"]) == 0
    shown = capsys.readouterr()
    assert "was planned from" not in shown.err
    printed = shown.out.partition("\nDeepAll\n")[2]
    folder = tmp_path / "demo" / "fundus"
    summaries = [json.loads(path.read_text()) for path in folder.rglob("summary.json")]
    assert {summary["method"] for summary in summaries} == {"DeepAll", "auto"}
    for summary in summaries:
        assert summary["synthetic"]
        assert f"{100 * summary['mean']['dice']:.2f}" in printed
        assert f"{100 * summary['source']['mean']['dice']:.2f} on source validation" in printed
    baseline, recipe = (
        json.loads(path.read_text())["settings"]["config"]
        for path in sorted(folder.glob("runs/*/*/*/study_run.json"))
    )
    differing = [key for key, old, new in paired_settings(baseline, recipe) if old != new]
    assert sorted(differing) == ["method", "train_cfg.augmentations"]
    assert (folder / "predictions" / "review.html").read_text("utf-8").count("image/jpeg") >= 6
    assert len(list((folder / "contours").glob("*.png"))) == 6
    assert "ynthetic" in (folder / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("unseen", "verdict"),
    [
        (0.8, "new recovers 20.00 of the 34.00 points that old loses."),
        (0.5, "At the unseen site, new is 10.00 points below old."),
        (0.6, "At the unseen site, new and old score the same."),
        (0.99, "At the unseen site, new is 39.00 points above old."),
    ],
)
def test_the_demo_says_what_it_measured_whoever_wins(unseen, verdict, tmp_path):
    runs = [
        read_results(write_run(tmp_path / name, name, "A", 0, [dice]))
        for name, dice in (("old", 0.6), ("new", unseen))
    ]
    first, _, last = outcome(*runs)
    assert (first.endswith("a drop of 34.00 points."), last) == (True, verdict)


@pytest.mark.parametrize("kind", ["ct", "histology"])
def test_the_other_demos_train_episodically(kind, tiny_sites, tmp_path):
    demo = DEMOS[kind]
    settings = dict(name=demo.methods[1].config, target_site=demo.target_site, iterations=1)
    run = train(tiny_config(tiny_sites(kind), tmp_path, *demo.cfg_options, **settings))
    assert list(run.summary["sites"]) == [demo.target_site]
    assert "loss_prototype_alignment" in (tmp_path / "losses.jsonl").read_text()


def test_the_quick_benchmark_prints_only_json_whose_ratios_are_its_timings(monkeypatch, capfd):
    fewer = dict(warm_up=2, blocks=2, block_steps=1, predicted_images=2)
    monkeypatch.setattr(benchmark, "QUICK", benchmark.QUICK | fewer)
    script = str(ROOT / "tools" / "benchmark.py")
    start = partial(runpy.run_path, script, run_name="__main__")
    assert run_here([script, "--quick", "--json"], start) == 0
    result = json.loads(capfd.readouterr().out)
    ms = {name: run["ms_per_iteration"] for name, run in result["training"].items()}
    assert result["train_speedup"] == pytest.approx(ms[result["baseline"]] / ms["dfq"])
    assert result["episode_ratio"] == pytest.approx(ms["dfq_episodic"] / ms["dfq"])
    assert all(run["peak_memory_mb"] > 100 for run in result["training"].values())
    assert result["hardware"]["cpu"]
