import shutil
from types import SimpleNamespace

import pytest
import torch
from PIL import Image, ImageOps

from dfq_mm.cli.main import main
from dfq_mm.data.errors import InputError
from dfq_mm.data.storage import locks
from dfq_mm.engine.checkpoints.files import read_checkpoint
from dfq_mm.engine.checkpoints.saved_config import saved_settings
from dfq_mm.engine.run import selection, training
from dfq_mm.engine.run.configs import RunOptions, load_config
from dfq_mm.engine.run.testing import score_checkpoint
from dfq_mm.engine.run.training import train
from tests.full_disk import room_for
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
    return {path.name: path.read_bytes() for path in folder.glob("[!.]*") if path.is_file()}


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


def test_resuming_takes_moved_data_and_refuses_changed_data(tiny_sites, folder, tmp_path):
    data = shutil.copytree(tiny_sites("fundus"), tmp_path / "data")
    cfg = tiny_config(data, folder, STAGES, iterations=2, resume=True)
    assert train(cfg).summary["iteration"] == 2
    assert not list(folder.glob("previous-*"))
    changed = next((data / "Domain1").rglob("image/*.png"))
    ImageOps.invert(Image.open(changed)).save(changed)
    for path in list((data / "Domain2").rglob("*_000.png")):
        path.unlink()
    with pytest.raises(
        InputError, match=r"Domain1 has other images.*Domain2 had 8 cases and has 7"
    ):
        train(cfg)


def test_a_run_validated_by_the_earlier_rule_goes_on_by_it(again, folder):
    checkpoint = read_checkpoint(folder / "iter_2.pth")
    del checkpoint["meta"]["dataset_meta"]["dfq_mm"]["written_by"]
    torch.save(checkpoint, folder / "iter_2.pth")
    assert again(resume=True, iterations=3).summary["absent"] == "skip"
    saved = saved_settings(read_checkpoint(folder / "iter_3.pth")["meta"])
    assert saved["val_evaluator"]["absent"] == "perfect"
    with pytest.raises(InputError, match="absent: perfect → skip"):
        again("val_evaluator.absent=skip", resume=True)


def test_a_folder_in_use_is_refused(again, folder, monkeypatch):
    monkeypatch.setattr(locks, "_WAIT_SECONDS", 0)
    before = contents(folder)
    with locks.locked_folder(folder), pytest.raises(InputError, match="another run is using"):
        again()
    with (
        locks.locked_folder(folder / "test_Domain4_strict"),
        pytest.raises(InputError, match="another run is using"),
    ):
        score_checkpoint(folder / "config.py", folder / "best.pth")
    assert contents(folder) == before


def test_a_restart_that_crashes_at_once_leaves_no_current_summary(again, folder, monkeypatch):
    before = (folder / "summary.json").read_bytes()
    monkeypatch.setattr(training, "build_runner", lambda cfg: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        again()
    assert not (folder / "summary.json").exists()
    assert (folder / "summary.earlier.json").read_bytes() == before


def test_a_full_disk_loses_nothing_and_leaves_no_current_scores(folder, capfd):
    (folder / "test_Domain4_paper").mkdir()
    shutil.copy(folder / "summary.json", folder / "test_Domain4_paper")
    before = contents(folder)
    command = ["train", str(folder / "config.py"), f"--work-dir={folder}", "--resume"]
    with room_for((folder / "best.pth").stat().st_size // 2):
        assert main([*command, "--max-iters=3"]) == 2
    printed = capfd.readouterr().err
    assert f"no room on the disk for {folder / 'iter_3.pth'}" in printed
    assert "Traceback" not in printed
    (aside,) = folder.glob("previous-*")
    assert sorted(folder.rglob("summary*")) == sorted(aside.rglob("summary*"))
    assert (aside / "summary.json").read_bytes() == before["summary.json"]
    weights = {name: data for name, data in contents(folder).items() if name.endswith(".pth")}
    assert weights == {name: before[name] for name in ("iter_2.pth", "best.pth")}
    assert main([*command, "--max-iters=3"]) == 0


@pytest.mark.parametrize(
    ("head", "message"),
    [
        (dict(loss_decode=dict(type="CrossEntropyLoss")), "needs a sigmoid"),
        (dict(loss_decode=[dict(type="DiceLoss")]), "needs a sigmoid"),
        (dict(loss_decode=dict(type="LovaszLoss", reduction="none")), "needs a sigmoid"),
        (dict(num_classes=3), "cannot tell 3 classes apart"),
        (dict(num_classes=3, out_channels=3, regions=[[1], [1, 2]]), "outer structure first"),
    ],
)
def test_a_head_that_cannot_learn_its_masks_is_refused(head, message):
    from dfq_mm.engine.run.settings import check_heads
    from dfq_mm.seg import FusionHead

    def model(**changes):
        settings = dict(num_classes=2, out_channels=1, threshold=0.5) | changes
        return torch.nn.ModuleDict({"auxiliary_head": FusionHead([4], 4, **settings)})

    check_heads(model(loss_decode=dict(type="CrossEntropyLoss", use_sigmoid=True)))
    with pytest.raises(InputError, match=f"auxiliary_head.*{message}"):
        check_heads(model(**head))


def test_one_output_without_a_sigmoid_is_refused_before_the_first_step(tiny_sites, tmp_path):
    name = "deepall_mit-b0_prostate-128"
    cfg = tiny_config(tiny_sites("ct"), tmp_path / "run", name=name, target_site="Site1")
    cfg.model.decode_head.update(
        out_channels=1, threshold=0.5, loss_decode=dict(type="CrossEntropyLoss")
    )
    with pytest.raises(InputError, match="use_sigmoid=True"):
        train(cfg)


@pytest.mark.parametrize(
    ("key", "scores", "kept"),
    [("case/hd95", [None, 9, 2, 5, None], 2), ("case/dice", [float("nan"), 0.7, 0.2], 0.7)],
)
def test_selection_keeps_the_best_also_where_lower_is_better(key, scores, kept, monkeypatch):
    saved, runner = [], SimpleNamespace(work_dir="unused", iter=0)
    monkeypatch.setattr(selection, "save_weights", lambda *_, best_score: saved.append(best_score))
    hook = selection.SelectionHook(key)
    hook.before_train(runner)
    for score in scores:
        hook.after_val_epoch(runner, {"case/dice": 0} if score is None else {key: score})
    assert saved[-1] == kept
