import json
import shutil
import subprocess
import sys
import time

import pytest
import torch
from mmengine.hooks import Hook
from mmengine.registry import HOOKS
from PIL import Image, ImageOps

from dfq_mm.cli.main import main
from dfq_mm.data.errors import InputError
from dfq_mm.engine.datasets.mirroring import mirrored_sides
from dfq_mm.engine.run.training import train
from tests.runs import ROOT, assert_same_weights, tiny_config, weights

OFTEN = (
    "train_cfg.val_interval=2",
    "default_hooks.checkpoint.interval=2",
    "default_hooks.logger.interval=2",
)
EPISODIC = ("train_cfg.type=EpisodicTrainLoop", "train_dataloader.sampler.type=MixedTaskSampler")
OPENED = []
sys.addaudithook(
    lambda event, args: OPENED[-1].append(str(args[0])) if event == "open" and OPENED else None
)


@HOOKS.register_module()
class StopsAt(Hook):
    """Fails after an iteration's checkpoint, and before its validation."""

    priority = "LOWEST"

    def __init__(self, iteration):
        self.iteration = iteration

    def after_train_iter(self, runner, batch_idx, **_):
        if runner.iter + 1 == self.iteration:
            raise KeyboardInterrupt


def outcome(folder):
    return [
        (folder / name).read_text() for name in ("cases.csv", "source_cases.csv", "losses.jsonl")
    ]


def test_a_killed_run_resumes_to_the_weights_of_an_unbroken_one(tiny_sites, tmp_path):
    options = ("train_cfg.val_interval=10", "default_hooks.checkpoint.interval=10")
    options += ("train_cfg.methods=[MixStyle,ETTA]",)
    cfg = tiny_config(tiny_sites("fundus"), tmp_path / "whole", *options, iterations=40)
    cfg.dump(str(tmp_path / "tiny.py"))
    assert main(["train", str(tmp_path / "tiny.py")]) == 0
    broken = tmp_path / "broken"
    arguments = [str(tmp_path / "tiny.py"), "--work-dir", str(broken), "--resume"]
    with subprocess.Popen([sys.executable, ROOT / "tools" / "train.py", *arguments]) as process:
        while not (broken / "iter_10.pth").exists() and process.poll() is None:
            time.sleep(0.02)
        process.kill()
    assert not (broken / "iter_40.pth").exists()
    assert main(["train", *arguments]) == 0
    for name in ("iter_40.pth", "best.pth"):
        assert_same_weights(weights(broken / name), weights(tmp_path / "whole" / name))
    assert outcome(broken) == outcome(tmp_path / "whole")


@pytest.mark.parametrize(
    "variant", ["episodic", "methods", "workers", "stock sampler", "weight average"]
)
def test_resuming_repeats_an_unbroken_run(variant, tiny_sites, tmp_path):
    def run(folder, *hooks, **settings):
        options = EPISODIC if variant == "episodic" else ()
        cfg = tiny_config(tiny_sites("fundus"), tmp_path / folder, *OFTEN, *options, **settings)
        cfg.custom_hooks = list(hooks)
        if variant == "methods":
            cfg.train_cfg.methods = ["MixStyle", dict(type="ETTA", form="authors"), "SWAD"]
        elif variant == "workers":
            steps = ("PhotoMetricDistortion", "PackSegInputs")
            cfg.train_dataloader.dataset.pipeline = [dict(type=step) for step in steps]
            cfg.train_dataloader.num_workers = 2 if folder == "broken" else 0
        elif variant == "stock sampler":
            cfg.train_dataloader.sampler = dict(type="DefaultSampler")
        elif variant == "weight average":
            cfg.custom_hooks.append(dict(type="EMAHook", momentum=0.5, update_buffers=True))
        return train(cfg)

    whole = run("whole")
    with pytest.raises(KeyboardInterrupt):
        run("broken", dict(type="StopsAt", iteration=2))
    moved = (tmp_path / "broken").rename(tmp_path / "moved")
    run("moved", resume=True)
    assert_same_weights(weights(moved / "iter_4.pth"), weights(whole.work_dir / "iter_4.pth"))
    assert outcome(moved) == outcome(whole.work_dir)


@HOOKS.register_module()
class NotesOpenedFiles(Hook):
    priority = "HIGHEST"

    def before_run(self, runner):
        OPENED.append([])

    def after_train(self, runner):
        NotesOpenedFiles.files = OPENED.pop()


def test_the_target_site_takes_no_part_in_training_or_selection(tiny_sites, tmp_path):
    data = shutil.copytree(tiny_sites("fundus"), tmp_path / "data")
    cfg = tiny_config(data, tmp_path / "first", *OFTEN, target_site="Domain2")
    cfg.custom_hooks = [dict(type="NotesOpenedFiles")]
    first = train(cfg)
    read = {
        site
        for site in range(1, 5)
        if any(f"data/Domain{site}" in f for f in NotesOpenedFiles.files)
    }
    assert read == {1, 3, 4}

    for path in (data / "Domain2").rglob("image/*.png"):
        ImageOps.invert(Image.open(path)).save(path)
    second = train(
        tiny_config(data, tmp_path / "second", *OFTEN, "unseen_gap=True", target_site="Domain2")
    )
    assert_same_weights(weights(first.checkpoint), weights(second.checkpoint))
    assert first.summary["source"] == second.summary["source"]
    assert first.summary["mean"] != second.summary["mean"]
    gap = [json.loads(line) for line in (second.work_dir / "gap.jsonl").read_text().splitlines()]
    assert [line["iteration"] for line in gap] == [1, 2, 3, 4]
    assert gap[0]["meta_test"]["task"] != gap[0]["unseen"]["task"]


@HOOKS.register_module()
class PeaksAtTwo(Hook):
    priority = "HIGHEST"

    def after_val_epoch(self, runner, metrics):
        metrics["case/dice"] = float(runner.iter == 2)
        PeaksAtTwo.sites = {key for key in metrics if "Domain" in key}


@pytest.mark.parametrize(
    ("selection", "label", "iteration", "sites"),
    [
        ("source", "source validation", 2, "123"),
        ("last", "last", 4, "123"),
        ("oracle", "oracle", 2, "4"),
    ],
)
def test_selection_rules(selection, label, iteration, sites, tiny_sites, tmp_path):
    cfg = tiny_config(tiny_sites("fundus"), tmp_path, *OFTEN, selection=selection)
    cfg.custom_hooks = [dict(type="PeaksAtTwo")]
    run = train(cfg)
    assert (run.summary["selection"], run.summary["iteration"]) == (label, iteration)
    assert PeaksAtTwo.sites == {f"case/Domain{site}.dice" for site in sites}
    assert list(run.summary["source"]["sites"]) == ["Domain1", "Domain2", "Domain3"]
    assert_same_weights(weights(run.checkpoint), weights(tmp_path / f"iter_{iteration}.pth"))


def test_a_finished_run_can_be_lengthened_but_not_retargeted_and_is_never_overwritten(
    tiny_sites, tmp_path
):
    data = tiny_sites("fundus")
    train(tiny_config(data, tmp_path, iterations=2))
    train(tiny_config(data, tmp_path, iterations=5, resume=True))
    rates = torch.load(tmp_path / "iter_5.pth")["message_hub"]["log_scalars"]["train/lr"].data[0]
    assert rates[2:] / rates[0] == pytest.approx([0.5**0.9, 0.25**0.9, 0])
    with pytest.raises(InputError, match="source_sites"):
        train(tiny_config(data, tmp_path, iterations=6, resume=True, target_site="Domain1"))
    kept = (tmp_path / "best.pth").read_bytes()
    train(tiny_config(data, tmp_path, iterations=1))
    assert next(tmp_path.glob("previous-*/best.pth")).read_bytes() == kept
    assert [path.name for path in tmp_path.glob("iter_*.pth")] == ["iter_1.pth"]


def test_intra_site_trains_and_scores_on_other_cases_of_one_site(tiny_sites, tmp_path):
    summary = train(
        tiny_config(tiny_sites("fundus"), tmp_path, "data.intra_site=True", iterations=1)
    ).summary
    assert summary["source_sites"] == list(summary["sites"]) == ["Domain4"]
    assert summary["intra_site"]


def test_tensorboard_gets_the_losses(tiny_sites, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    cfg = tiny_config(tiny_sites("fundus"), tmp_path, *OFTEN)
    cfg.visualizer.vis_backends = [dict(type="TensorboardVisBackend")]
    train(cfg)
    events = EventAccumulator(str(next(tmp_path.glob("*/vis_data")))).Reload()
    assert {2, 4} <= {event.step for event in events.Scalars("decode.loss_rdwt")}


def test_divergence_stops_the_run(tiny_sites, tmp_path):
    with pytest.raises(InputError, match="diverged"):
        train(tiny_config(tiny_sites("fundus"), tmp_path, "optim_wrapper.optimizer.lr=1e30"))


RANDOM_FLIP = dict(type="RandomFlip", prob=0.5)


@pytest.mark.parametrize(
    ("classes", "change", "named"),
    [
        (["left eye", "right eye"], dict(pipeline=[RANDOM_FLIP]), "RandomFlip"),
        (["eye_L", "eye_R"], dict(pipeline=[dict(transforms=[RANDOM_FLIP])]), "RandomFlip"),
        (["left eye", "cup"], dict(augmentations=["Warp", "Flip"]), "Flip"),
        (["left eye", "cup"], dict(hooks=[dict(type="FlipAveragingHook")]), "FlipAveragingHook"),
        (["left eye", "cup"], dict(augmentations=[dict(type="Flip", axes=[-2])]), None),
        (["left eye", "cup"], dict(pipeline=[RANDOM_FLIP | dict(direction="vertical")]), None),
        (["eye_L", "eye_R"], dict(pipeline=[RANDOM_FLIP | dict(swap_seg_labels=[(1, 2)])]), None),
        (["eye_L", "eye_R"], dict(pipeline=[RANDOM_FLIP | dict(prob=0)]), None),
        (["left eye", "cup"], dict(augmentations="Flip", planes=["sagittal"]), None),
        (["disc", "cup"], dict(pipeline=[RANDOM_FLIP], augmentations="Flip"), None),
    ],
)
def test_mirroring_a_class_that_has_a_side_is_named(classes, change, named):
    cfg = dict(
        train_dataloader=dict(dataset=dict(pipeline=change.get("pipeline"))),
        train_cfg=dict(augmentations=change.get("augmentations")),
        custom_hooks=change.get("hooks"),
        data=dict(preprocessing=dict(slice_planes=change.get("planes"))),
    )
    warnings = mirrored_sides(cfg, ["background", *classes])
    assert [warning.split()[0] for warning in warnings] == [named] * bool(named)


def test_a_run_warns_of_mirrored_sides(tiny_sites, tmp_path, capsys):
    cfg = tiny_config(tiny_sites("fundus"), tmp_path, iterations=1)
    cfg.data.labels = dict(classes=["background", "left eye"], label_map="binary")
    cfg.model.decode_head.update(num_classes=2, regions=[[1]])
    cfg.train_dataloader.dataset.pipeline = [RANDOM_FLIP, dict(type="PackSegInputs")]
    train(cfg)
    assert "RandomFlip mirrors left and right, but left eye" in capsys.readouterr().err
