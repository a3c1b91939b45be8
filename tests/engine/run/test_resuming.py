"""A run goes on as it began, from whatever a kill or a power cut left of it."""

import json
import shutil
from functools import partial
from pathlib import Path

import pytest
import timm
import torch

from dfq_mm.data.errors import InputError
from dfq_mm.engine.backbones.sources import Source
from dfq_mm.engine.checkpoints.files import read_checkpoint
from dfq_mm.engine.predicting.trained import load_trained
from dfq_mm.engine.run import configs, evaluation, training
from dfq_mm.engine.run.configs import RunOptions, load_config
from dfq_mm.engine.run.training import train
from tests.runs import QUIET, assert_same_weights, tiny_config, weights

BEGUN = (
    "default_hooks.checkpoint.interval=1",
    "train_cfg.augmentations=[Flip]",
    "train_cfg.methods=[MixStyle]",
)


def begun(data, folder, *options, **settings):
    cfg = tiny_config(data, folder, *BEGUN, *options, **dict(iterations=2) | settings)
    cfg.custom_hooks = [dict(type="EmptyCacheHook", priority="LOW")]
    return cfg


@pytest.fixture(scope="module")
def finished(tiny_sites, tmp_path_factory):
    return train(begun(tiny_sites("fundus"), tmp_path_factory.mktemp("run"))).work_dir


@pytest.fixture
def resumed(tiny_sites, folder):
    return partial(begun, tiny_sites("fundus"), folder, resume=True)


@pytest.fixture
def folder(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


def interrupt(*_, **__):
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"train_dataloader.batch_size": 3}, "batch_size: 6 → 3"),
        ({"train_cfg.augmentations": ["Flip", "GIN"]}, "augmentations"),
        ({"train_cfg.methods": [dict(type="MixStyle", alpha=0.9)]}, "MixStyle.alpha"),
        ({"train_dataloader.sampler.type": "DefaultSampler"}, "sampler"),
        ({"data.empty_slices": False}, "empty_slices"),
        ({"param_scheduler": [dict(type="ConstantLR", by_epoch=False)]}, "param_scheduler"),
        ({"custom_hooks": [dict(type="EMAHook")]}, "EMAHook"),
        ({"optim_wrapper.clip_grad": dict(max_norm=1)}, "clip_grad"),
        ({"val_evaluator.largest_component": True}, "val_evaluator"),
        ({"randomness.seed": 1}, "seed: 0 → 1"),
    ],
)
def test_any_setting_that_changes_the_training_is_refused(resumed, change, named):
    cfg = resumed(iterations=3)
    cfg.merge_from_dict(change)
    with pytest.raises(InputError, match=named):
        train(cfg)


def test_another_selection_is_refused_with_no_word_of_its_hook(resumed, capsys):
    with pytest.raises(InputError, match="selection: source → last"):
        train(resumed(selection="last"))
    assert "SelectionHook" not in capsys.readouterr().err


def test_another_spelling_speed_or_length_is_no_change(resumed):
    cfg = resumed("train_cfg.fast.cache=False", "val_dataloader.batch_size=2", max_iters=3)
    cfg.train_cfg.update(augmentations=(dict(type="Flip"),), methods=dict(type="MixStyle"))
    cfg.train_dataloader.pin_memory = False
    assert train(cfg).summary["max_iters"] == 3


def test_a_run_resumes_with_another_validation_sample(tiny_sites, tmp_path):
    def run(sample, **settings):
        options = f"val_dataloader.dataset.max_cases={sample}"
        return train(begun(tiny_sites("fundus"), tmp_path, options, selection="last", **settings))

    run(2)
    assert run(1, resume=True, max_iters=3).summary["max_iters"] == 3


@pytest.mark.parametrize(
    ("planned", "steps", "sample"), [(400, 100, 100), (400, 2, 24), (400, 800, 400), (6, 2, 6)]
)
def test_the_validation_sample_shrinks_with_the_run(planned, steps, sample, tiny_sites, tmp_path):
    options = f"val_dataloader.dataset.max_cases={planned}"
    cfg = tiny_config(tiny_sites("fundus"), tmp_path, options, iterations=400, max_iters=steps)
    assert cfg.val_dataloader.dataset.max_cases == sample


def test_another_number_of_processes_is_refused(resumed, folder):
    checkpoint = read_checkpoint(folder / "iter_2.pth")
    checkpoint["meta"]["dfq_mm_processes"] = 4
    torch.save(checkpoint, folder / "iter_2.pth")
    with pytest.raises(InputError, match="processes: 4 → 1"):
        train(resumed())


@pytest.mark.parametrize("damage", ["cut short", "a hole"])
def test_damaged_files_are_passed_over(resumed, folder, finished, damage):
    for name in ("iter_2.pth", "best.pth", "losses.jsonl"):
        data = (folder / name).read_bytes()
        third = len(data) // 3
        rest = b"" if damage == "cut short" else bytes(third) + data[2 * third :]
        (folder / name).write_bytes(data[:third] + rest)
    assert_same_weights(weights(train(resumed()).checkpoint), weights(finished / "best.pth"))
    assert not list(folder.glob("previous-*/*.pth"))


def test_with_no_whole_checkpoint_nothing_is_trained(resumed, folder):
    for path in folder.glob("iter_*.pth"):
        path.write_bytes(b"")
    with pytest.raises(InputError, match=r"is damaged: iter_2\.pth, iter_1\.pth"):
        train(resumed())


def test_a_run_with_a_summary_has_what_its_flags_need(resumed, folder, finished, monkeypatch):
    write_results = evaluation.write_results
    monkeypatch.setattr(
        evaluation, "write_results", lambda *a, **k: interrupt(write_results(*a, **k))
    )
    with pytest.raises(KeyboardInterrupt):
        train(resumed(resume=False))
    assert (folder / "summary.json").exists()
    references = [load_trained(run / "best.pth").reference for run in (folder, finished)]
    assert references[0].ranges == references[1].ranges != {}


def test_a_kill_while_a_finished_run_is_scored_again_spares_its_checkpoint(
    resumed, folder, finished, monkeypatch
):
    monkeypatch.setattr(training, "score_run", interrupt)
    with pytest.raises(KeyboardInterrupt):
        train(resumed())
    assert (folder / "best.pth").read_bytes() == (finished / "best.pth").read_bytes()


def test_no_checkpoint_falls_within_an_accumulation(resumed, folder):
    train(resumed("optim_wrapper.accumulative_counts=2", resume=False, iterations=4))
    assert sorted(path.name for path in folder.glob("iter_*")) == ["iter_2.pth", "iter_4.pth"]


SMALL = (
    *(*QUIET, "train_dataloader.batch_size=4", "data.preprocessing.size=32"),
    *("model.backbone.model_name=test_resnet", "model.head.in_channels=96"),
    *("model.backbone.out_indices=[4]", "model.backbone.frozen_stages=0"),
    "train_cfg.val_interval=600",
)


@pytest.fixture(scope="module")
def auto_run(tiny_sites, tmp_path_factory):
    """In its default folder, planned while the hub had weights."""
    root = tmp_path_factory.mktemp("auto")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(root)
        patch.setattr(Source, "fetch", lambda _: [])
        patch.setattr(Source, "weights", lambda _: timm.create_model("test_resnet").state_dict())
        options = RunOptions(tiny_sites("histology"), "site4", max_iters=2, cfg_options=SMALL)
        train(load_config("auto", options))
    return root


@pytest.fixture
def auto(auto_run, tiny_sites, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(auto_run, tmp_path / "copy"))
    monkeypatch.setattr(configs, "plan_config", lambda *_: pytest.fail("it planned again"))

    def run(*options, **settings):
        settings = dict(target_site="site4", max_iters=2, resume=True) | settings
        given = RunOptions(tiny_sites("histology"), cfg_options=(*SMALL, *options), **settings)
        return train(load_config("auto", given))

    return run


def test_auto_goes_on_with_its_stored_plan(auto):
    folder = Path("work_dirs/auto/Site4")
    before = json.loads((folder / "summary.json").read_text())
    (folder / "iter_2.pth").unlink()
    (folder / "config.py").write_text("raise SystemExit")
    unbroken = weights((folder / "best.pth").rename("unbroken.pth"))
    run = auto()
    assert_same_weights(weights(run.checkpoint), unbroken)
    assert (run.summary["config"], run.summary["settings"]) == ("auto", before["settings"])


@pytest.mark.parametrize(
    ("options", "settings", "message"),
    [
        (["train_dataloader.batch_size=8"], {}, "batch_size: 4 → 8"),
        (["data.preprocessing.size=16"], {}, "preprocessing"),
        ([], dict(budget="full"), "--budget quick"),
        ([], dict(target_site="Site1", work_dir="work_dirs/auto/Site4"), "source_sites"),
        ([], dict(target_site="Site1", like="work_dirs/auto/Site4"), "Leave out --like"),
    ],
)
def test_auto_refuses_other_options(auto, options, settings, message):
    with pytest.raises(InputError, match=message):
        auto(*options, **settings)


def test_a_stored_plan_names_no_code(auto):
    checkpoint = read_checkpoint(path := Path("work_dirs/auto/Site4/iter_2.pth"))
    checkpoint["meta"]["cfg"] += "\ncustom_hooks = [dict(type='os.mkdir', path='ran')]"
    torch.save(checkpoint, path)
    with pytest.raises(InputError, match=r"names os\.mkdir"):
        auto()
    assert not Path("ran").exists()


def test_a_stock_config_by_epochs_resumes_and_refuses_another_pipeline(tiny_sites, tmp_path):
    (config := tmp_path / "stock.py").write_text(f"""
_base_ = ["mmpretrain::resnet/resnet18_8xb16_cifar10.py"]
model = dict(backbone=dict(base_channels=2, stem_channels=2), head=dict(in_channels=16))
steps = [dict(type=name) for name in ("LoadImageFromFile", "RandomFlip", "PackInputs")]
steps[1]["prob"] = 0.5
pictures = dict(type="CustomDataset", data_root={str(tiny_sites("histology") / "Site1")!r})
train_dataloader = dict(
    num_workers=0, persistent_workers=False, dataset=dict(_delete_=True, pipeline=steps, **pictures)
)
val_cfg = val_dataloader = val_evaluator = test_cfg = test_dataloader = test_evaluator = None
""")

    def run(epochs, *options):
        options = (*QUIET, f"train_cfg.max_epochs={epochs}", *options)
        given = RunOptions(work_dir=tmp_path, resume=True, cfg_options=options)
        return train(load_config(config, given)).checkpoint.name

    assert [run(1), run(2)] == ["epoch_1.pth", "epoch_2.pth"]
    with pytest.raises(InputError, match=r"dataset\.pipeline"):
        run(3, "train_dataloader.dataset.pipeline.1.prob=0")
