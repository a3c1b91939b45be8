"""A report on runs with several labels a case."""

import csv

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from dfq_mm.metrics.findings import MULTI_LABEL, finding_row
from dfq_mm.metrics.results import CaseScore, write_results
from dfq_mm.study.report.figures.galleries import FigureOptions
from dfq_mm.study.report.page import build_report, save_report

ODD = "<b>Mass</b>"


def test_each_finding_has_its_auc_and_a_one_sided_one_is_named(tmp_path):
    random, aucs = np.random.default_rng(0), {}
    for site in "AB":
        truth = {name: random.choice([0, 1, 255], 40) for name in ("Effusion", ODD)}
        truth[ODD] *= site == "A"
        for method, strength in (("DeepAll", 0.1), ("ETTA", 0.5)):
            rows = []
            for name, targets in truth.items():
                chances, known = random.random(40) / 2 + strength * (targets == 1), targets < 2
                each = enumerate(map(finding_row, targets, chances))
                rows += [CaseScore(site, f"case{n}", name, row) for n, row in each]
                if targets.any():
                    aucs[method, site, name] = roc_auc_score(targets[known], chances[known])
            run = dict(method=method, target_site=site, seed=0)
            write_results(
                tmp_path / method / site, rows, task=MULTI_LABEL, protocol="strict", run=run
            )
    report = build_report(tmp_path, None, FigureOptions(model_figures=False), print)
    (section,) = report.sections
    plain = ((aucs["DeepAll", "A", "Effusion"] + aucs["DeepAll", "A", ODD]) / 2) / 2
    plain += aucs["DeepAll", "B", "Effusion"] / 2
    (contrast,) = section.comparison.contrasts
    assert contrast.overall.estimate == pytest.approx(1 - plain)
    assert contrast.overall.over_patients[0] > 0
    assert section.findings[0] == "Highest mean AUC on 2 unseen sites: ETTA, 100.00."
    assert f"{ODD} 100.00 (on 1 of 2 sites)" in " ".join(section.findings)
    assert f"{ODD} at B" in " ".join(section.cautions)
    page = save_report(report, tmp_path / "out").read_text()
    assert ODD not in page
    assert ">nan" not in page
    with (tmp_path / "out/tables/auc_by_finding.csv").open() as file:
        cells = [cell for row in csv.reader(file) for cell in row]
    assert any(f"{100 * aucs['DeepAll', 'A', ODD]:.2f}"[:4] in cell for cell in cells)
