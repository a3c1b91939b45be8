"""The majority's scores and the confidences, with a stand-in for the trained model."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from dfq_mm.cli.main import main
from dfq_mm.data.labels import FUNDUS, LabelScheme
from dfq_mm.data.layouts import load_cases
from dfq_mm.data.splits import split_cases
from dfq_mm.data.synthetic import make_sites
from dfq_mm.metrics.results import CaseScore, write_results
from dfq_mm.study.report.figures.galleries import FigureOptions
from dfq_mm.study.report.measuring import majority_baseline
from dfq_mm.study.report.page import build_report
from tests.study.made_up_runs import write_run


@pytest.fixture(autouse=True)
def no_figures(monkeypatch):
    monkeypatch.setattr("dfq_mm.study.report.page.draw_galleries", lambda *_: {})


def section_of(folder, **options):
    return build_report(folder, None, FigureOptions(**options), print, folder).sections[0]


def write_scored(folder, table, split, labels, monkeypatch, scores_of):
    probe = SimpleNamespace(labels=labels, training_cases=split.train)
    monkeypatch.setattr(majority_baseline, "Probe", lambda run, table: probe)
    rows = [
        CaseScore(case.site, case.name, *scored)
        for case in split.test
        for scored in scores_of(case)
    ]
    facts = dict(data_root=str(table.root), source_sites=split.source_sites)
    write_results(folder, rows, task=table.task, protocol="strict", run=facts)


def test_the_majority_mask_is_scored_as_a_method_and_is_no_rival(tmp_path, monkeypatch):
    table = load_cases(make_sites("fundus", tmp_path / "data", cases_per_site=8, size=32))
    split, runs = split_cases(table, "Domain2"), tmp_path / "runs"
    for name, dice in (("deepall", 0.01), ("new", 0.02)):
        scored = [(part, dict(dice=dice, asd=1, assd=1, hd95=1)) for part in ("disc", "cup")]
        write_scored(runs / name, table, split, FUNDUS, monkeypatch, lambda _, own=scored: own)

    def masks(cases, below):
        return np.array([np.asarray(Image.open(case.mask)) < below for case in cases])

    expected = [
        2 * (guess & truth).sum() / (guess.sum() + truth.sum())
        for below in (200, 50)
        for guess in [masks(split.train, below).mean(axis=0) > 0.5]
        for truth in masks(split.test, below)
    ]
    section = section_of(runs)
    *_, new, reference = section.tables[0].rows
    assert reference.labels == ("Majority mask",)
    assert reference.cells[0].value == pytest.approx(100 * np.mean(expected))
    assert (new.cells[0].bold, reference.cells[0].bold) == (True, False)
    assert {contrast.method for contrast in section.comparison.contrasts} == {"new"}
    assert section.findings[0].endswith("new, 2.00.")
    assert section.findings[1] == "Dice of new by structure: disc 2.00, cup 2.00."
    assert section.findings[2].endswith("No better than it: deepall, new.")

    (cached,) = runs.glob(".report_cache/majority_*")
    assert [*json.loads(cached.read_text())["values"]] == [f"/{n}" for n in range(len(split.test))]
    assert section_of(runs, model_figures=False).tables[0].rows[-1] == reference
    cached.write_text(json.dumps({"format_version": 1, "values": {split.test[0].name: 3}}))
    assert not section_of(runs, model_figures=False).comparison.majority
    assert section_of(runs).tables[0].rows[-1] == reference


def test_a_classifier_meets_the_training_majority_and_is_ranked_by_what_it_stored(
    tmp_path, monkeypatch
):
    data = make_sites("histology", tmp_path / "data", cases_per_site=4, size=16)
    for path in (*data.glob("Site[123]/epithelium/*0.png"), *data.glob("Site4/stroma/*1.png")):
        path.unlink()
    table = load_cases(data)
    split = split_cases(table, "Site4", val_fraction=0)
    chances = {"synthetic_4_000": 0.9, "synthetic_4_002": 0.2, "synthetic_4_003": 0.4}

    def scores_of(case):
        p = chances[case.image.stem]
        correct = (p > 0.5) == (case.label == "epithelium")
        return [(case.label, dict(correct=correct, p_epithelium=p, p_stroma=1 - p))]

    labels = LabelScheme(table.class_names)
    write_scored(tmp_path / "run", table, split, labels, monkeypatch, scores_of)
    section = section_of(tmp_path / "run")
    assert "Site4 no better than chance" in section.findings[-1]
    accuracy, _, risk = section.headline
    assert accuracy.rows[-1].cells[0].figure == "33.33"
    areas = [(0 + 1 / 2 + 1 / 3) / 3] * 2 + [1 / 3, (0 + 0 + 1 / 3) / 3]
    assert [cell.value / 100 for cell in risk.rows[0].cells] == pytest.approx(areas)


def test_runs_whose_data_are_gone_share_one_line(tmp_path):
    for seed in range(3):
        write_run(tmp_path / str(seed), "m", "A", seed, [0.5], data_root=str(tmp_path / "gone"))
    section = section_of(tmp_path)
    majority, curves = section.cautions
    assert majority.startswith("No majority mask")
    assert "m, A, seed 0, and 2 more like it: its data are not where they were" in curves
    assert [table.name for table in section.headline] == ["dice", "overview"]


@pytest.mark.parametrize("seconds", ["-1", "nan", "soon"])
def test_a_wrong_time_is_refused(seconds, tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["report", str(tmp_path), f"--confidence-seconds={seconds}"])
    assert "0 or more" in capsys.readouterr().err
