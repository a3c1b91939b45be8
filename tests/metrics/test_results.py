import json
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.console import Console

from dfq_mm.data.errors import InputError
from dfq_mm.metrics.results import CaseScore, read_results, results_table, summarize, write_results

NAMES = st.sampled_from(["007", "NA", "=1+1", "-a", "'q", ' é;,"', "a\nb", "[red]x[/]"])


def row(site, case, structure, dice, distance=1.0, patient=""):
    scores = dict(dice=dice, asd=distance, assd=distance, hd95=distance)
    return CaseScore(site, case, structure, scores, patient)


def write(folder, rows, **options):
    return write_results(folder, rows, task="segmentation", protocol="strict", **options)


def test_sites_count_equally_and_missing_distances_are_counted():
    rows = [row("A", "1", "cup", 0.0, math.nan), row("A", "2", "cup", 0.5, 4.0)]
    summary = summarize([*rows, row("B", "1", "cup", 0.75, 2.0)], "segmentation")
    assert summary["mean"] == dict(dice=0.5, asd=3, assd=3, hd95=3)
    assert summary["sites"]["A"]["structures"]["cup"]["distances_left_out"] == 1


def test_classification_means():
    rows = [
        CaseScore("A", str(index), true, {"correct": correct, "p_x": p, "p_y": 1 - p})
        for index, (true, p, correct) in enumerate([("x", 0.9, 1), ("x", 0.4, 0), ("y", 0.2, 1)])
    ]
    assert summarize(rows, "classification")["mean"] == pytest.approx(
        dict(accuracy=2 / 3, balanced_accuracy=0.75, auc=1)
    )


@given(NAMES, NAMES, NAMES, st.floats(0, 1))
def test_round_trip(tmp_path_factory, site, case, structure, dice):
    folder = tmp_path_factory.mktemp("run")
    rows, source_rows = (row(site, case, structure, dice, patient="p"),), (row("S", case, "c", 1),)
    summary = write(folder, rows, source_rows=source_rows, run={"seed": 3})
    results = read_results(folder)
    assert (results.rows, results.source_rows, results.summary) == (rows, source_rows, summary)


def test_undefined_means_are_null_and_printed_as_such(tmp_path):
    summary = write(tmp_path, [row("[red]A", "1", "cup", 0.0, math.nan)], run={"synthetic": True})
    assert json.loads((tmp_path / "summary.json").read_text())["mean"]["asd"] is None
    assert math.isnan(read_results(tmp_path).rows[0].scores["asd"])
    console = Console(record=True, width=120)
    console.print(results_table(summary))
    text = console.export_text()
    assert all(part in text for part in ("[red]A", "n/a", "synthetic", "strict", "Left out"))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("summary.json", '{"format_v', "summary.json is missing or damaged"),
        ("summary.json", '{"format_version": 3}', "newer"),
        ("cases.csv", "site,case,structure,dice\nA,1,cup,high\n", "cases.csv is missing or dam"),
    ],
)
def test_damaged_files_are_named(tmp_path, name, content, message):
    write(tmp_path, [row("A", "1", "cup", 0.5)])
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=message):
        read_results(tmp_path)
