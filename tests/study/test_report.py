"""Tables and pages from invented scores, whose right answers can be worked out by hand."""

import json
import re
import shutil
import subprocess
from html.parser import HTMLParser

import numpy as np
import pytest
from markdown_it import MarkdownIt

from dfq_mm.cli.main import main
from dfq_mm.data.errors import InputError
from dfq_mm.data.storage.records import write_record
from dfq_mm.data.storage.tables import read_own_csv
from dfq_mm.metrics.learning_curve import read_curves
from dfq_mm.metrics.results import CaseScore, write_results
from dfq_mm.study import write_report
from dfq_mm.study.report import findings
from dfq_mm.study.report.collect import collect_runs
from dfq_mm.study.report.comparison import case_means, comparisons
from dfq_mm.study.report.figures.curves import gap_charts
from dfq_mm.study.report.figures.galleries import FigureOptions
from dfq_mm.study.report.page import build_report
from dfq_mm.study.report.tables import builders
from tests.study.made_up_runs import ODD_SITE, write_log, write_run, write_study

ODD_METHOD = r"=[λ] a|b *c* $\frac$ ~^#{ --ü 北京"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts, self.addresses = set(), [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.addresses += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.texts.append(data.strip())


def compare(folder, baseline=None):
    (comparison,) = comparisons(collect_runs(folder), baseline)
    return comparison


def shown(table):
    return {
        row.labels: [" ".join(filter(None, [c.figure, c.uncertainty, c.aside])) for c in row.cells]
        for row in table.rows
    }


@pytest.fixture(scope="module")
def odd_report(tmp_path_factory):
    folder = tmp_path_factory.mktemp("study")
    dice = {
        (method, site, seed): [0.8 + gain + seed / 100, 0.6, 0.7 + gain]
        for method, gain in (("deepall", 0), (ODD_METHOD, 0.1))
        for site in (ODD_SITE, "B")
        for seed in (0, 1)
    }
    write_study(folder, dice | {(ODD_METHOD, "B", 1): "failed"})
    write_report(folder)
    return folder


def test_mean_spread_and_worst_site(tmp_path):
    dice = {("m", "A", 0): [0.9, 0.7], ("m", "A", 1): [0.9, 0.9]}
    comparison = compare(write_study(tmp_path, dice | {("m", "B", 0): [0.6], ("m", "B", 1): [0.7]}))
    assert shown(builders.score_table(comparison, "dice"))["m",] == [
        "85.00 ± 7.07",
        "65.00 ± 7.07",
        "75.00 ± 7.07",
        "65.00 ± 7.07 (B)",
    ]
    assert shown(builders.score_table(comparison, "hd95"))["m",][-1] == "7.00 ± 1.41 (B)"
    source = shown(builders.source_table(comparison))
    assert [source["m", name][-1] for name in ("source", "unseen", "change")] == [
        "94.00 ± 0.00",
        "75.00 ± 7.07",
        "−19.00 ± 7.07",
    ]


def test_the_overview_has_the_worst_site_the_gap_and_the_median_time(tmp_path):
    for site, seed, dice, seconds in (("A", 0, 0.9, 60), ("B", 0, 0.5, 600), ("C", 0, 0.7, 90)):
        write_run(tmp_path / site, "m", site, seed, [dice], train_seconds=seconds)
    comparison = compare(tmp_path)
    table = builders.overview_table(comparison, builders.score_table(comparison, "dice"))
    assert shown(table)["m",] == ["70.00", "50.00 (B)", "94.00", "24.00", "1.50 [1.00, 10.00]"]


def test_a_lead_within_the_seeds_spread_is_named(tmp_path):
    dice = {("top", "A", 0): [0.8], ("top", "A", 1): [0.9]}
    dice |= {("near", "A", 0): [0.79], ("far", "A", 0): [0.77]}
    comparison = compare(write_study(tmp_path, dice))
    _, spread, _ = findings.findings(comparison, builders.score_table(comparison, "dice"))
    assert spread.endswith("between seeds for near (6.00 against ± 7.07).")


def test_missing_runs_are_never_a_silent_gap(tmp_path):
    dice = {(m, s, k): [0.5, 0.6] for m in ("deepall", "x", "y") for s in "AB" for k in (0, 1)}
    dice |= {("x", "A", 0): [0.9, 0.9], ("x", "A", 1): "failed"}
    dice |= {("y", "B", 0): "unfinished", ("y", "B", 1): "unfinished"}
    comparison = compare(write_study(tmp_path, dice))
    table = builders.score_table(comparison, "dice")
    assert shown(table)["x",][0::2] == ["90.00 (1 of 2 failed)", "72.50 (incomplete)"]
    assert shown(table)["y",][1:] == ["unfinished", "incomplete", "incomplete"]
    assert not any(cell.bold for row in table.rows for cell in row.cells)
    assert shown(builders.difference_table(comparison, "dice"))["y",][-1] == "2 of 8 unfinished"
    first, _, against_x, against_y = findings.findings(comparison, table)
    assert first.startswith("deepall has a mean Dice of 55.00")
    assert "some runs are missing" in against_x
    assert "no comparison" in against_y


def test_distances_left_out_are_counted(tmp_path):
    comparison = compare(write_study(tmp_path, {("m", "A", 0): [0.0, 0.5]}))
    assert shown(builders.score_table(comparison, "asd"))["m",][0] == "5.00 (2 left out)"


def test_differences_pair_cases_by_name_and_resample_patients(tmp_path):
    def write(method, dice, patient):
        rows = [
            CaseScore("A", case, "x", dict(dice=value, asd=0, assd=0, hd95=0), patient(case))
            for case, value in dice.items()
        ]
        write_results(tmp_path / method, rows, task="segmentation", protocol="strict")

    dice = {"a1": 0.1, "a2": 0.5, "b1": 0.8}
    write("deepall", dice, str)
    write("new", {case: dice[case] + 0.1 for case in reversed(dice)}, lambda case: case[0])
    table = builders.difference_table(compare(tmp_path), "dice")
    assert shown(table)["new",][0] == "+10.00 [+10.00, +10.00]"
    write("new", dice, lambda case: "one patient")
    assert shown(builders.difference_table(compare(tmp_path), "dice"))["new",][0] == (
        "+0.00 (no interval)"
    )


def test_each_method_meets_its_own_deepall(tmp_path):
    pairs = {
        "dfq_mit-b0_fundus": "deepall_mit-b0_fundus",
        "etta_unet_fundus": "deepall_unet_fundus",
        "nnUNetTrainerETTA_2d": "nnUNetTrainer_2d",
    }
    write_study(tmp_path, {(name, "A", 0): [0.5] for name in (*pairs, *pairs.values())})
    assert {c.method: c.baseline for c in compare(tmp_path).contrasts} == pairs
    assert len({c.method for c in compare(tmp_path, "etta_unet_fundus").contrasts}) == 5
    with pytest.raises(InputError, match="none of"):
        compare(tmp_path, "typo")


def test_an_oracle_is_labelled_and_wins_nothing(tmp_path):
    write_run(tmp_path / "1", "m", "A", 0, [0.5])
    write_run(tmp_path / "2", "m", "A", 0, [0.9], selection="oracle")
    write_run(tmp_path / "3", "n", "A", 0, [0.6])
    table = builders.score_table(compare(tmp_path), "dice")
    bold = {row.labels[0]: row.cells[0].bold for row in table.rows}
    assert bold == {"m": False, "m (oracle)": False, "n": True}
    assert "the site is not unseen) for m (oracle)" in table.caption


def test_loose_runs_are_never_averaged_across_protocols_data_or_folders(tmp_path):
    write_run(tmp_path / "one", "m", "A", 0, [0.5])
    write_run(tmp_path / "two", "m", "A", 0, [0.7], selection="last")
    write_run(tmp_path / "one/previous", "m", "A", 1, [0.1])
    write_run(tmp_path / "x", "m", "A", 1, [0.9], protocol="paper")
    write_run(tmp_path / "y", "m", "A", 2, [0.9], data_fingerprint="other")
    (write_run(tmp_path / "z", "m", "A", 3, [0.9]) / "summary.json").write_text("{")
    collection = collect_runs(tmp_path)
    assert [found.methods for found in comparisons(collection, None)] == [
        ("m (one)", "m (two)"),
        ("m",),
        ("m",),
    ]
    assert "damaged" in collection.notes[0]


def test_a_departure_from_the_protocol_is_named(tmp_path):
    write_run(tmp_path / "1", "m", "A", 0, [0.5], largest_component=False)
    write_run(tmp_path / "2", "n", "A", 0, [0.5], largest_component=True, fill_holes=False)
    assert compare(tmp_path).protocol == "strict for m; strict, with largest component for n"


def test_methods_that_are_not_alike_get_a_caution(tmp_path):
    write_run(tmp_path / "1", "deepall", "A", 0, [0.5], versions={"torch": "2.3"})
    write_run(tmp_path / "2", "m", "A", 0, [0.5, 0.6], versions={"torch": "2.4"})
    cases, versions = findings.cautions(compare(tmp_path))
    assert "not all scored on the same cases" in cases
    assert "torch: 2.3, 2.4" in versions


def digests(by_site="x", **shared):
    return dict(settings=dict(shared=shared, by_site={"batch_size": by_site}))


@pytest.mark.parametrize(
    ("first", "second", "site", "named"),
    [
        (digests(form="a"), digests(form="b"), "A", "form"),
        (digests(form="a"), digests(form="b"), "B", "form"),
        (digests("x"), digests("y"), "A", "batch_size"),
        (digests("x"), digests("y"), "B", None),
        (dict(max_iters=10), dict(max_iters=20), "A", "max_iters"),
        (dict(source_sites=["B"]), dict(source_sites=["B", "C"]), "A", "source_sites"),
        ({}, digests(), "B", "the version of dfq-mm"),
        (dict(versions={"torch": "2.3"}), dict(versions={"torch": "2.4"}), "A", None),
    ],
)
def test_a_row_holds_only_runs_that_trained_alike(tmp_path, first, second, site, named):
    write_run(tmp_path / "1", "m", "A", 0, [0.5], **first)
    write_run(tmp_path / "2", "m", site, 1, [0.7], **second)
    comparison = compare(tmp_path)
    if named is None:
        assert comparison.methods == ("m",)
        return
    assert comparison.methods == ("m (settings 1)", "m (settings 2)")
    assert comparison.values("m (settings 2)", site, "dice") == {1: 0.7}
    assert f"differ in: {named}." in "".join(findings.cautions(comparison))


@pytest.mark.parametrize(
    ("theirs", "ours", "difference"),
    [
        ({"vessel": 0.5}, {"foreground": 0.6}, "+10.00"),
        ({"disc": 0.8, "cup": 0.4}, {"Cup": 0.6, "Disc": 0.8}, "+10.00"),
        ({"liver": 0.8, "tumour": 0.4}, {"liver": 0.8, "class_2": 0.6}, "+10.00"),
        ({"liver": 0.8, "tumour": 0.4}, {"liver": 0.9}, "+10.00"),
        ({"liver": 0.8, "tumour": 0.4}, {"foreground": 0.9}, ""),
        ({"liver": 0.8}, {"in no truth": 0}, ""),
    ],
)
def test_a_structure_is_paired_whatever_each_method_calls_it(tmp_path, theirs, ours, difference):
    for method, dice in (("deepall", theirs), ("new", ours)):
        rows = [
            CaseScore("A", case, name, dict(dice=d, asd=1, assd=1, hd95=1, in_truth=bool(d)))
            for case in "ab"
            for name, d in dice.items()
        ]
        write_results(tmp_path / method, rows, task="segmentation", protocol="strict")
    comparison = compare(tmp_path)
    (row,) = builders.difference_table(comparison, "dice").rows
    assert row.cells[0].figure == difference
    assert not difference or comparison.structures == tuple(theirs)


def test_structures_are_paired_by_their_words_before_their_order(tmp_path):
    for method, names in dict(
        deepall=("left eye", "right eye"), new=("eye_right", "Eye-Left")
    ).items():
        rows = [CaseScore("A", "a", name, dict(dice=0.5, asd=1, assd=1, hd95=1)) for name in names]
        write_results(tmp_path / method, rows, task="segmentation", protocol="strict")
    assert compare(tmp_path).renamed["new"] == {"eye_right": "right eye", "Eye-Left": "left eye"}


def test_the_page_quotes_no_log_and_no_path(tmp_path):
    write_study(tmp_path, {("m", "A", 0): [0.5], ("m", "A", 1): "failed", ("m", "A", 2): [0.5]})
    reason = f"Ended with status 2.\nerror: {tmp_path}/Jane_Doe.png cannot be read"
    write_record(tmp_path / "runs/m/A/seed1/study_failure.json", {"reason": reason})
    (tmp_path / "runs/m/A/seed2/cases.csv").unlink()
    for folder in (tmp_path, tmp_path / "runs"):
        page = write_report(folder, data_root=tmp_path / "runs/m").read_text(encoding="utf-8")
        assert "missing or damaged" in page
        assert ("Ended with status 2." in page) == (folder == tmp_path)
        assert "Jane" not in page
        assert str(tmp_path) not in page


@pytest.mark.parametrize("ours", [True, False], ids=["our trainer", "a stock trainer"])
def test_a_finished_nnunet_fold_is_called_finished(tmp_path, capsys, ours):
    (tmp_path / "fold_0/validation").mkdir(parents=True)
    for name in ["checkpoint_final.pth"] + ["progress.json"] * ours:
        (tmp_path / "fold_0" / name).touch()
    (tmp_path / "fold_0/validation/summary.json").write_text('{"foreground_mean": {"Dice": 0.75}}')
    assert main(["report", str(tmp_path)]) == 2
    assert "finished nnU-Net fold, with a validation Dice of 75.00" in capsys.readouterr().err


def test_classification(tmp_path):
    for method, chances in (("deepall", [0.9, 0.9, 0.9, 0.6]), ("etta", [0.9, 0.9, 0.9, 0.1])):
        rows = [
            CaseScore("A", str(i), true, dict(correct=(p > 0.5) == (true == "x"), p_x=p, p_y=1 - p))
            for i, (true, p) in enumerate(zip("xxxy", chances, strict=True))
        ]
        write_results(tmp_path / method, rows, task="classification", protocol="strict")
    write_report(tmp_path)
    for score, gain in (("accuracy", "25.0"), ("balanced_accuracy", "50.0")):
        assert read_own_csv(tmp_path / f"tables/{score}_difference.csv")[0]["Mean"] == gain
    assert [row["Mean"] for row in read_own_csv(tmp_path / "tables/auc.csv")] == ["100.0"] * 2


def test_page_is_self_contained_and_names_stay_text(odd_report):
    page = Page((odd_report / "report.html").read_text(encoding="utf-8"))
    assert {ODD_SITE, ODD_METHOD, "<i>out of memory</i>"} <= set(page.texts)
    assert page.tags.isdisjoint({"b", "i", "script"})
    assert "img" in page.tags
    assert all(address.startswith(("data:", "#")) for address in page.addresses)


def test_names_stay_text_in_markdown_and_csv(odd_report):
    text = (odd_report / "tables/dice.md").read_text(encoding="utf-8")
    page = Page(MarkdownIt().enable("table").render(text))
    assert {ODD_SITE, ODD_METHOD} <= set(page.texts)
    assert "\n'=" in (odd_report / "tables/dice.csv").read_text(encoding="utf-8")
    assert read_own_csv(odd_report / "tables/dice.csv")[1]["Method"] == ODD_METHOD
    table = json.loads((odd_report / "tables/all.json").read_bytes())["tables"]["dice"]
    assert (table["columns"][1], table["rows"][1][:2]) == (ODD_SITE, [ODD_METHOD, 76.8333])


def test_every_table_names_protocol_and_selection(odd_report):
    files = list((odd_report / "tables").iterdir())
    assert len(files) == 14 * 3 + 3
    for path in files:
        assert re.search(r"strict.*\s*.*source", path.read_text(encoding="utf-8")), path


def test_names_are_escaped_for_latex_and_other_scripts_stay_text(odd_report):
    text = (odd_report / "tables/dice.tex").read_text(encoding="utf-8")
    assert r"={[}\ensuremath{\lambda}{]} a\textbar{}b {*}c{*} \${\textbackslash}frac\$" in text
    assert r"\#\{ -{}-ü 北京" in text


@pytest.mark.skipif(not all(map(shutil.which, ["pdflatex", "pdftotext"])), reason="needs LaTeX")
def test_latex_compiles_and_prints_the_names(odd_report, tmp_path):
    source = odd_report / "tables/all.tex"
    subprocess.run(["pdflatex", "-halt-on-error", source], cwd=tmp_path, check=True, input=b"")
    text = subprocess.check_output(["pdftotext", tmp_path / "all.pdf", "-"], text=True)
    assert ODD_SITE in text
    assert r"$\frac$" in text


def test_a_new_report_removes_its_own_stale_files_only(tmp_path):
    write_run(tmp_path / "runs/1", "deepall", "A", 0, [0.5, 0.6], synthetic=True)
    write_run(tmp_path / "runs/2", "new", "A", 0, [0.6, 0.8], synthetic=True)
    write_report(tmp_path / "runs", out=tmp_path)
    assert (tmp_path / "tables/dice_difference.tex").exists()
    (tmp_path / "tables/mine.tex").touch()
    edited = ("dice.tex", "dice_difference.md")
    for name in edited:
        (tmp_path / "tables" / name).write_text("For the paper.")
    assert main(["report", str(tmp_path / "runs/2"), "--out", str(tmp_path)]) == 0
    assert not (tmp_path / "tables/dice_difference.tex").exists()
    assert (tmp_path / "tables/mine.tex").exists()
    kept = {path.name: path.read_text() for path in tmp_path.glob("previous/*/*/*")}
    assert kept == dict.fromkeys(edited, "For the paper.")
    assert "synthetic" in (tmp_path / "tables/dice.tex").read_text()


def test_curves_survive_a_kill_and_a_resume(tmp_path):
    log = tmp_path / "losses.jsonl"
    write_log(log, [dict(iteration=i, loss=v) for i, v in ((1, 3.0), (2, 9.0), (2, 2.0))])
    log.write_text(log.read_text() + '{"iteration": 3, "lo')
    np.testing.assert_array_equal(read_curves(log)["loss"], [[1, 2], [3, 2]])


def test_the_gap_is_the_shaded_area_over_its_width(tmp_path):
    write_run(tmp_path, "m", "A", 0, [0.5])
    steps = ((0, 1.0), (10, 3.0), (40, 3.0))
    entries = [dict(iteration=i, meta_test=dict(task=1), unseen=dict(task=v)) for i, v in steps]
    write_log(tmp_path / "gap.jsonl", entries)
    (panel,) = gap_charts(compare(tmp_path).runs[0])
    assert panel.caption.endswith("task loss, mean gap 1.75")


def test_a_folder_without_runs(tmp_path, capsys):
    assert main(["report", str(tmp_path)]) == 2
    assert "holds no finished run" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_a_study_in_which_nothing_finished(tmp_path):
    write_study(tmp_path, {("deepall", "A", 0): "failed", ("m", "A", 0): "unfinished"})
    assert "1 failed and 1 unfinished" in write_report(tmp_path).read_text(encoding="utf-8")


def write_organ(folder, cases, **facts):
    """Each case is its Dice, or "absent", "alarm" or "miss"; a distance is 10 × (1 − Dice)."""
    special = {"absent": (np.nan, 0, 0), "alarm": (0, 0, 1), "miss": (0, 1, 0)}
    rows = []
    for index, case in enumerate(cases):
        dice, truth, prediction = special.get(case, (case, 1, 1))
        scores = dict.fromkeys(("asd", "assd", "hd95"), 10 * (1 - dice) if dice else np.nan)
        scores |= dict(dice=dice, in_truth=truth, in_prediction=prediction)
        rows.append(CaseScore("A", str(index), "organ", scores))
    write_results(folder, rows, task="segmentation", protocol="strict", run=facts)
    return folder


def in_bold(table, column=0):
    return [row.labels[-1] for row in table.rows if row.cells[column].bold]


def test_false_alarms_are_counted_and_show_in_the_difference(tmp_path):
    write_organ(tmp_path / "deepall", [0.8, 0.8, 0.8, "absent", "absent"])
    write_organ(tmp_path / "eager", [0.8, 0.8, 0.8, "alarm", "absent"])
    comparison = compare(tmp_path)
    assert shown(builders.score_table(comparison, "dice"))["eager",][0] == "60.00"
    assert shown(builders.score_table(comparison, "asd"))["deepall",][0] == "2.00"
    (difference,) = builders.difference_table(comparison, "dice").rows
    assert difference.cells[0].figure == "−20.00"
    assert difference.cells[0].interval[0] < -20 < difference.cells[0].interval[1]
    alarms = builders.false_alarm_table(comparison)
    assert (shown(alarms)["eager",][0], in_bold(alarms)) == ("1.00", ["deepall"])
    assert case_means(comparison.runs[0], "dice").keys() == {"0", "1", "2"}


def test_the_two_rules_for_absence_share_a_table_only_where_they_agree(tmp_path):
    def released(dice):
        path = write_run(tmp_path / "old", "old", "A", 0, dice) / "summary.json"
        summary = json.loads(path.read_text())
        del summary["absent"]
        path.write_text(json.dumps(summary))
        return build_report(tmp_path, None, FigureOptions(model_figures=False), print)

    write_organ(tmp_path / "new", [0.8, "absent"], data_fingerprint="f00d")
    assert len(released([0.8, 0.9]).sections) == 1
    report = released([0.8, 1.0])
    new, old = report.sections
    assert "different parts" in report.notes[0]
    assert "neither mask are left out" in new.tables[0].caption
    assert "neither mask score as perfect" in old.tables[0].caption


def test_bold_goes_to_the_lowest_distance_that_no_miss_has_bought(tmp_path):
    write_organ(tmp_path / "deepall", [0.5, 0.5])
    write_organ(tmp_path / "near", [0.7, 0.7])
    write_organ(tmp_path / "shy", [0.9, "miss"])
    write_organ(tmp_path / "seen", [0.99, 0.99], target_was_seen=True)
    write_organ(tmp_path / "worse", [0.1, 0.1])
    comparison = compare(tmp_path)
    for score in ("dice", "asd", "assd", "hd95"):
        table = builders.score_table(comparison, score)
        assert [in_bold(table, column) for column in range(3)] == [["near"]] * 3
        assert in_bold(builders.difference_table(comparison, score)) == ["near", "seen (site seen)"]


def test_distances_in_different_units_get_no_bold(tmp_path):
    write_organ(tmp_path / "a", [0.5], distance_unit="mm")
    write_organ(tmp_path / "b", [0.7], distance_unit="px")
    tables = [builders.score_table(compare(tmp_path), score) for score in ("dice", "asd")]
    assert list(map(in_bold, tables)) == [["b"], []]
