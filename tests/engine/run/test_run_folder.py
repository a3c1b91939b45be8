import shutil

import pytest
import torch

from dfq_mm.data.errors import InputError
from dfq_mm.engine.run.configs import RunOptions, load_config
from dfq_mm.engine.run.testing import score_checkpoint
from dfq_mm.engine.run.training import train
from tests.runs import tiny_config

STAGES = "model.decode_head.decoupled_stages=[0]"


@pytest.fixture(scope="module")
def finished(tiny_sites, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    train(tiny_config(tiny_sites("fundus"), folder, STAGES, iterations=2))
    return folder


@pytest.fixture
def folder(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


@pytest.fixture
def again(tiny_sites, folder):
    def run(*options, **settings):
        return train(tiny_config(tiny_sites("fundus"), folder, STAGES, *options, **settings))

    return run


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


@pytest.mark.parametrize(
    ("options", "settings", "message"),
    [
        ([], dict(resume=True, selection="oracle"), "selection: source → oracle"),
        (["optim_wrapper.optimizer.lr=0.1"], dict(resume=True), "optimizer.lr"),
        (["model.decode_head.channels=4"], dict(resume=True), "channels: 8 → 4"),
        (["optim_wrapper.optimizer.lrr=1"], {}, "lrr"),
        (["data.preprocessing.size=8"], {}, "3×8×8"),
        ([], dict(pretrained="absent.pth"), "absent.pth"),
    ],
)
def test_a_refused_run_leaves_the_earlier_one_as_it_was(again, folder, options, settings, message):
    before = contents(folder)
    with pytest.raises(InputError, match=message):
        again(*options, **settings)
    assert contents(folder) == before


def test_starting_from_the_folders_own_weights_keeps_them_and_remembers_their_sites(again, folder):
    (folder / "iter_2.pth").unlink()
    before = contents(folder)
    run = again(
        f"load_from={folder / 'best.pth'}", resume=True, target_site="Domain1", iterations=1
    )
    assert contents(next(folder.glob("previous-*"))) == before
    assert (run.summary["iteration"], run.summary["target_was_seen"]) == (1, True)


def test_load_from_that_fits_nothing_is_refused(again, tmp_path):
    torch.save({"layers.0.weight": torch.ones(1)}, tmp_path / "backbone.pth")
    with pytest.raises(InputError, match="--pretrained"):
        again(f"load_from={tmp_path / 'backbone.pth'}")


def test_the_saved_config_starts_another_run_and_spares_a_users_own(finished, tmp_path):
    (tmp_path / "config.py").write_text("mine = 1")
    options = RunOptions(work_dir=tmp_path, max_iters=1, cfg_options=["data.target_site=Domain2"])
    summary = train(load_config(finished / "config.py", options)).summary
    assert (summary["target_site"], summary["target_was_seen"]) == ("Domain2", False)
    assert (tmp_path / "config.py").read_text() == "mine = 1"


def test_testing_refuses_another_network_with_the_same_keys_and_spares_the_run(folder):
    text = (folder / "config.py").read_text()
    (folder.parent / "other.py").write_text(
        text + "model['decode_head']['decoupled_stages'] = None"
    )
    with pytest.raises(InputError, match="decoupled_stages"):
        score_checkpoint(folder.parent / "other.py", folder / "best.pth")
    before = contents(folder)
    tested = score_checkpoint(
        folder / "config.py", folder / "best.pth", RunOptions(work_dir=folder)
    )
    assert contents(folder) == before
    assert tested.work_dir.parent == folder
