"""Runs that are added to a study which an earlier version began."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from dfq_mm.engine.checkpoints.files import read_checkpoint
from dfq_mm.study import Variant, run_study
from dfq_mm.study.report.collect import collect_runs
from dfq_mm.study.report.comparison import comparisons
from tests.processes import jobs_here
from tests.released import fixtures, fixtures_9927954


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    jobs_here(monkeypatch)


def study_of(release, name, **more):
    """The study whose first run, of seed 0, is that half-finished one."""
    release.unpack(Path.cwd())
    _, config, data, site, _, _, _, *options = release.train_command(name, "unused")
    data, site = data.partition("=")[2], site.partition("=")[2]
    settings = dict(data_root=data, out="study", pretrained="none", cfg_options=options)

    def study(seeds=(0,), sites=(site,)):
        return run_study([Variant(config, "m")], seeds=seeds, target_sites=sites, **settings)

    def plant(_, job, *__):
        shutil.copytree(f"half/{name}", job.folder, dirs_exist_ok=True)
        record = json.loads((job.folder / "study_run.json").read_text())
        record["settings"] |= more
        (job.folder / "study_run.json").write_text(json.dumps(record))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("dfq_mm.study.executors.Dispatcher._start_here", plant)
        study()
    return study


def rows():
    (comparison,) = comparisons(collect_runs(Path("study")), None)
    return {(run.site, run.seed): run.method for run in comparison.finished}


@pytest.mark.parametrize(
    ("release", "sites", "reduction"),
    [(fixtures, ["Domain3", "Domain4"], "sum"), (fixtures_9927954, ["B", "C"], "scaled")],
    ids=["0.1.0", "9927954"],
)
def test_they_train_as_the_earlier_ones_did_and_share_their_row(release, sites, reduction):
    runs = study_of(release, "rdwt-hook")(sites=sites)
    hubs = [read_checkpoint(run.folder / "iter_4.pth")["message_hub"] for run in runs]
    forms = [hub["runtime_info"]["dfq_mm_whitening_defaults"] for hub in hubs]
    assert [form["reduction"] for form in forms] == [reduction] * 2
    assert list(rows().values()) == ["m"] * 2


def test_auto_keeps_its_plan_at_a_site_and_a_newly_planned_site_gets_its_own_row():
    study = study_of(fixtures_9927954, "auto", rules="an earlier version")
    first, _ = study(seeds=[0, 1])
    assert not Path("study/superseded").exists()
    ended = fixtures.weights_in(first.folder / "iter_4.pth")
    with np.load("expected/auto/weights.npz") as released:
        for name in released:
            assert ended[name] == pytest.approx(released[name], rel=1e-4, abs=1e-4)
    assert rows() == {("C", 0): "m", ("C", 1): "m"}

    # As that version left it: the settings are then read from the checkpoint.
    summary = json.loads((first.folder / "summary.json").read_text())
    del summary["settings"]
    (first.folder / "summary.json").write_text(json.dumps(summary))
    assert rows() == {("C", 0): "m", ("C", 1): "m"}

    study(sites=["B", "C"])
    assert rows() == {("B", 0): "m (settings 1)", ("C", 0): "m (settings 2)"}


def test_two_forms_of_a_method_under_nnunet_get_two_rows():
    fixtures.unpack(Path.cwd())
    for seed in range(3):
        folder = shutil.copytree("finished/nnunet", Path("study", str(seed)))
        summary = json.loads((folder / "summary.json").read_text())
        (folder / "summary.json").write_text(json.dumps(summary | {"seed": seed}))
    checkpoint = torch.load(path := folder / summary["checkpoint"], weights_only=False)
    defaults = {"RDWT": {"reduction": "sum"}, "ETTA": {"form": "projected"}}
    checkpoint["optimizer_state"]["dfq_mm_methods"] = {"defaults": defaults}
    torch.save(checkpoint, path)
    assert [name[-12:] for name in rows().values()] == [f"(settings {n})" for n in "112"]
