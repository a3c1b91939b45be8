"""The runs that are added to a study are split as its first ones were."""

import json
from pathlib import Path

from dfq_mm.cli.main import main
from dfq_mm.engine.predicting.trained import load_trained
from dfq_mm.study.records import MANIFEST
from tests.released import fixtures


def test_a_run_that_had_not_begun_takes_the_studys_split(tmp_path, monkeypatch):
    monkeypatch.chdir(fixtures.unpack(tmp_path))
    study = Path("finished/study")
    for checkpoint in study.rglob("*.pth"):
        checkpoint.unlink()
    summary = next(study.rglob("summary.json"))
    summary.unlink()
    assert main(fixtures.STUDY) == 0
    (checkpoint,) = summary.parent.glob("[bl][ea]st.pth")
    assert load_trained(checkpoint).data["split_version"] == 1
    assert json.loads((study / MANIFEST).read_text())["split_version"] == 1
