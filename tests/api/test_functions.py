"""The six functions as a user of Python meets them. Their commands have tests of their own."""

import inspect
import re
import sys
from html.parser import HTMLParser
from typing import get_type_hints

import numpy as np
import pytest

import dfq_mm
from dfq_mm.api.arguments import annotation_parts
from dfq_mm.cli.main import main
from dfq_mm.metrics import protocols, scoring
from tests.data.site_files import picture_sites, save, square
from tests.runs import python

FUNCTIONS = ("check", "train", "predict", "score", "audit", "finetune", "export")


class Page(HTMLParser):
    def __init__(self, result):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(result._repr_html_())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, text):
        self.text += text


@pytest.fixture(autouse=True)
def _folders(tmp_path, monkeypatch):
    picture_sites(tmp_path / "data")
    for name in ("1", "2"):
        save(tmp_path / f"masks/A/{name}.png", square(shift=2))
    monkeypatch.chdir(tmp_path)


def test_nothing_is_imported_until_it_is_needed():
    code = f"""
import sys, dfq_mm
assert [name for name in sys.modules if name.startswith(("dfq_mm.", "numpy"))] == []
assert set({FUNCTIONS}) < set(dir(dfq_mm))
assert all(callable(getattr(dfq_mm, name)) for name in {FUNCTIONS})
dfq_mm.check("data")._repr_html_(), dfq_mm.score("masks", "data")._repr_html_()
assert not {{"torch", "mmengine", "matplotlib.pyplot"}} & set(sys.modules)
"""
    python("-c", code)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_each_parameter_is_typed_described_and_an_option(name, capsys):
    function = getattr(dfq_mm, name)
    parameters = list(inspect.signature(function).parameters)
    assert list(get_type_hints(function)) == [*parameters, "return"]
    assert re.findall(r"^    ([a-z_]+): ", inspect.getdoc(function), re.M) == parameters
    with pytest.raises(SystemExit):
        main([name, "--help"])
    usage = capsys.readouterr().out.partition("\n\n")[0].replace("-", "_").lower()
    assert [parameter for parameter in parameters if parameter not in usage] == []


def test_the_choices_are_those_that_scoring_knows():
    known = dict(protocol=protocols.PROTOCOLS, absent=protocols.ABSENT)
    for name, choices in (known | dict(values=scoring.VALUES, missing=scoring.MISSING)).items():
        parts = annotation_parts(get_type_hints(dfq_mm.score)[name])
        assert [part for part in parts if isinstance(part, str)] == list(choices)


@pytest.mark.parametrize(
    ("name", "arguments", "keywords", "message"),
    [
        ("check", [None], {}, r"data must be str \| Path, not None"),
        ("check", ["nowhere"], {}, "nowhere"),
        ("check", ["data"], dict(labels=["liver"]), "labels must be"),
        ("check", ["data"], dict(labels={"class": []}), "labels needs classes"),
        ("check", ["data"], dict(labels="{}", config="c.py"), "Leave one out"),
        ("score", ["masks"], {}, "missing a required argument: 'data'"),
        ("score", ["masks", "data"], dict(protocol="loose"), "'strict' or 'paper', not 'loose'"),
        ("score", ["masks", "data"], dict(site=[1]), "site must be"),
        ("score", ["masks", "data"], dict(out="masks/A/1.png"), "Choose another path"),
        ("train", ["data"], dict(site="A"), "'site'. It takes data_root, config, target_site"),
        ("train", ["data"], dict(max_iters=2.5), "max_iters must be int"),
        ("train", ["data"], dict(max_iters=0), "`max_iters` must be 1 or more"),
        ("train", ["data"], dict(resume="perhaps"), "resume must be bool"),
        ("train", ["data"], dict(cfg_options="a=1"), r"cfg_options must be Sequence\[str\]"),
        ("train", ["data"], dict(cfg_options={"a": 1}), "cfg_options must be"),
        ("train", [], {}, "Pass `data_root`"),
        ("predict", ["a.pth", np.zeros((4, 4)), "out"], {}, "inputs must be"),
        ("predict", ["a.pth", [], "out"], {}, "at least one scan"),
        ("predict", ["a.pth", "masks", "out"], {}, "a.pth"),
        ("finetune", ["a.pth", "data", "out"], dict(folds="some"), "folds must be int"),
        ("export", ["a.pth", "model.txt"], {}, r"\.onnx"),
    ],
)
def test_a_mistake_is_an_input_error(name, arguments, keywords, message, tmp_path):
    with pytest.raises(dfq_mm.InputError, match=message):
        getattr(dfq_mm, name)(*arguments, **keywords)
    assert {path.name for path in tmp_path.iterdir()} == {"data", "masks"}


def test_an_error_names_the_keyword_in_python_and_the_option_in_a_command(capsys):
    with pytest.raises(dfq_mm.InputError, match=r"^`out` data is the data set's own"):
        dfq_mm.score("masks", "data", out="data")
    assert main(["score", "masks", "data", "--out", "data"]) == 2
    assert "error: --out data is the data set's own" in capsys.readouterr().err


def test_a_command_expands_home_where_the_shell_does_not(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert main(["score", "masks", "data", "--out=~/scores"]) == 0
    assert {path.name for path in tmp_path.iterdir()} == {"data", "masks", "scores"}


@pytest.mark.parametrize(
    ("keywords", "message"),
    [({}, "sets no model"), ({"max_iters": 1}, "a loop"), ({"pretrained": "none"}, "backbone")],
)
def test_a_part_of_a_config_is_refused(keywords, message, tmp_path):
    (tmp_path / "schedule.py").write_text("param_scheduler = []")
    with pytest.raises(dfq_mm.InputError, match=message):
        dfq_mm.train(config="schedule.py", **keywords)


def test_the_test_command_points_from_auto_to_its_config(capsys):
    assert main(["test", "auto", "run/best.pth", "--data-root", "data"]) == 2
    assert "run/config.py" in capsys.readouterr().err


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "mmengine", None)
    monkeypatch.delitem(sys.modules, "dfq_mm.engine.run.configs")
    with pytest.raises(dfq_mm.InputError, match=r"pip install '\.\[mm\]'"):
        dfq_mm.check("data", config="dfq_mit-b3_fundus")


def test_check_returns_the_faults_of_cases(tmp_path):
    (tmp_path / "data/A/images/1.png").write_bytes(b"not a picture")
    labels = {"classes": ["background", "liver"], "label_map": {255: 1, "other": 0}}
    report = dfq_mm.check(tmp_path / "data", labels=labels, sheet=False)
    assert (report.labels.classes, report.sheet) == (("background", "liver"), None)
    assert repr(report).startswith("<DataReport: 4 cases, 2 sites, 1 errors")
    with pytest.raises(dfq_mm.InputError, match=r"1\.png"):
        report.raise_errors()


def test_score_expands_home_and_takes_any_collection(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    scores = dfq_mm.score("~/masks", "data", site=np.array(["A"]), out="~/scores")
    assert [row.scores["dice"] for row in scores.rows] == [0.75, 0.75]
    assert repr(scores) == "<Scores: Dice 75.00 on A>"
    assert {path.name for path in tmp_path.iterdir()} == {"data", "masks", "scores"}


def test_mistyped_labels_leave_earlier_scores_as_they_were(tmp_path):
    dfq_mm.score("masks", "data", out="scores")
    with pytest.raises(dfq_mm.InputError, match="neither JSON"):
        dfq_mm.score("masks", "data", out="scores", labels="lables.json")
    assert (tmp_path / "scores/summary.json").is_file()


def test_names_stay_text_in_html(tmp_path):
    name = "<script>&[red]"
    for folder in ("data", "masks"):
        (tmp_path / folder / "A").rename(tmp_path / folder / name)
    for result in (dfq_mm.check("data"), dfq_mm.score("masks", "data", out=f"{name} out")):
        page = Page(result)
        assert name in page.text
        assert "table" in page.tags
        assert "script" not in page.tags
