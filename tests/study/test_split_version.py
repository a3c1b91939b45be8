"""The runs that are added to a study are split as its first ones were."""

import json
import shutil
from pathlib import Path

import pytest

from dfq_mm.cli.main import main
from dfq_mm.data.layouts import load_cases
from dfq_mm.data.synthetic import make_sites
from dfq_mm.engine.predicting.trained import load_trained
from dfq_mm.study.methods import StudyOptions
from dfq_mm.study.records import MANIFEST
from dfq_mm.study.runner import plan_study
from tests.processes import jobs_here
from tests.released import fixtures


def test_a_run_that_had_not_begun_takes_the_studys_split(tmp_path, monkeypatch):
    monkeypatch.chdir(fixtures.unpack(tmp_path))
    jobs_here(monkeypatch)
    study = Path("finished/study")
    for checkpoint in study.rglob("*.pth"):
        checkpoint.unlink()
    summary = next(study.rglob("summary.json"))
    summary.unlink()
    assert main(fixtures.STUDY) == 0
    (checkpoint,) = summary.parent.glob("[bl][ea]st.pth")
    assert load_trained(checkpoint).data["split_version"] == 1
    assert json.loads((study / MANIFEST).read_text())["split_version"] == 1


def versions_asked_for(data, method, *cfg_options):
    """By target site, in a study that began before splits had versions."""
    out = data.parent / "study"
    out.mkdir(exist_ok=True)
    begun = dict(runs=[], task="segmentation", data_root=str(data), baseline=None)
    (out / MANIFEST).write_text(
        json.dumps(begun | {"data_fingerprint": load_cases(data).fingerprint()})
    )
    runs = plan_study([method], StudyOptions(data, out, cfg_options=cfg_options)).runs
    return {
        run.key.site: [word[-1] for word in run.command if "split" in word and "version=" in word]
        for run in runs
    }


@pytest.mark.parametrize("method", ["auto", "nnunet:nnUNetTrainer:2d"])
def test_but_no_added_run_trains_on_its_targets_patients(tmp_path, method):
    if method != "auto":
        pytest.importorskip("nnunetv2")
    data = make_sites("fundus", tmp_path / "data", cases_per_site=2, size=16)
    shutil.copy(*(min(data.glob(f"{site}/*/ROIs/image/*")) for site in ("Domain1", "Domain4")))
    expected = dict(Domain1=[], Domain2=["1"], Domain3=["1"], Domain4=[])
    assert versions_asked_for(data, method) == expected


def test_a_version_that_the_user_states_is_not_overruled(tmp_path):
    data = make_sites("fundus", tmp_path / "data", cases_per_site=2, size=16)
    config = "deepall_mit-b0_fundus-128"
    assert versions_asked_for(data, config)["Domain2"] == ["1"]
    assert versions_asked_for(data, config, "data.split_version=2")["Domain2"] == []
