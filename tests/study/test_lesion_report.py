"""A report on an organ in every case, and a lesion in a fifth of them."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from dfq_mm.data.labels import LabelScheme
from dfq_mm.data.layouts import load_cases
from dfq_mm.metrics.protocols import get_protocol, score_structures
from dfq_mm.metrics.results import CaseScore, write_results
from dfq_mm.study.report.collect import collect_runs
from dfq_mm.study.report.comparison import mean_percentiles
from dfq_mm.study.report.figures import model_figures
from dfq_mm.study.report.figures.galleries import FigureOptions
from dfq_mm.study.report.page import build_report
from tests.data.site_files import picture_sites, save, square
from tests.study.made_up_runs import write_run

LABELS = LabelScheme(("background", "organ", "spot"), structures={"organ": (1, 2), "spot": (2,)})
TRUTHS = [square(inner=2 if number % 5 == 0 else None) for number in range(10)]
# It never predicts the spot, and gets the organ of the healthy case 1 badly wrong.
BLIND = [square(shift=7 * (number == 1)) for number in range(10)]
# It finds the spot of case 0, misses that of case 5, and invents one in case 2.
KEEN = [square(inner=2 if number in (0, 2) else None) for number in range(10)]


def write(folder: Path, predictions):
    rows = [
        CaseScore("A", str(number), *entry)
        for number, masks in enumerate(zip(predictions, TRUTHS, strict=True))
        for entry in score_structures(*masks, LABELS.structures, get_protocol()).items()
    ]
    write_results(folder, rows, task="segmentation", protocol="strict", run={"seed": 0})
    return folder


def section_of(folder):
    (section,) = build_report(folder, None, FigureOptions(model_figures=False), print).sections
    return section


def test_the_headline_gives_each_structure_its_lesions_and_what_was_never_found(tmp_path):
    write(tmp_path / "blind", BLIND)
    write(tmp_path / "keen", KEEN)
    section = section_of(tmp_path)
    assert "Dice of keen by structure: organ 100.00, spot 33.33." in section.findings
    assert [line for line in section.findings if "never found" in line] == [
        "blind never found spot on A."
    ]
    tables = {
        table.name: {row.labels: row.cells[0].figure for row in table.rows}
        for table in section.headline
    }
    assert tables["lesion_sensitivity"] == {("spot", "blind"): "0.00", ("spot", "keen"): "50.00"}
    assert list(tables["false_positives_per_scan"].values()) == ["0.00", "0.10"]


def test_runs_without_counts_of_lesions_get_no_number(tmp_path):
    write(tmp_path / "keen", KEEN)
    write_run(tmp_path / "old", "old", "A", 0, [0.8] * 10, data_fingerprint=None)
    (table,) = (t for t in section_of(tmp_path).tables if t.name == "lesion_sensitivity")
    assert [row.cells[0].figure or row.cells[0].remark for row in table.rows] == ["50.00", "n/a"]


def test_the_band_is_averaged_as_its_mean_is(tmp_path):
    (run,) = collect_runs(write(tmp_path, [square()] * 10)).runs
    assert run.summary["mean"]["dice"] == 0.5
    assert mean_percentiles([run], "dice", [25, 75]) == pytest.approx([0.5, 0.5])


def test_the_worst_picture_is_of_the_missed_structure(tmp_path):
    data = picture_sites(tmp_path / "data", sites="A", names=range(10))
    for number, truth in enumerate(TRUTHS):
        save(data / "A" / "masks" / f"{number}.png", truth)
    (run,) = collect_runs(write(tmp_path / "blind", BLIND)).runs
    probe = SimpleNamespace(labels=LABELS, predict=lambda case, _: np.array(BLIND[int(case.name)]))
    worst = model_figures.contour_panels(run, probe, load_cases(data))[-1]
    assert worst.caption == "blind, A: worst, Dice 50.0; spot missed"
