import shutil
from functools import reduce
from operator import getitem

import pytest
import torch
from mmengine import DefaultScope
from mmengine.registry import MODELS

from dfq_mm.cli.main import main
from dfq_mm.core.augment import build_augmentations
from dfq_mm.engine.host.tasks import Task
from dfq_mm.engine.run.configs import RunOptions, load_config, shipped_configs
from tests import outcomes
from tests.runs import QUIET, TINY_MIT, python

RIVALS = tuple(name.lower() for name in (*outcomes.RIVALS, *outcomes.HEADS))
ETTA = dict(type="ETTA", alter=1)


@pytest.mark.parametrize("name", shipped_configs())
def test_every_shipped_config_builds_and_fits_its_classes(name):
    cfg = load_config(name, RunOptions(pretrained="none"))
    build_augmentations(cfg.train_cfg.get("augmentations"))
    if cfg.model.backbone.type == "HuggingFaceBackbone":
        cfg.model.backbone.architecture = dict(
            model_type="dinov2", hidden_size=384, num_attention_heads=6
        )
    cfg.model.backbone.update(
        dict(num_layers=[1] * 4) if "num_layers" in cfg.model.backbone else {}
    )
    with DefaultScope.overwrite_default_scope(cfg.default_scope):
        task = Task.of(MODELS.build(cfg.model).eval())
    with torch.no_grad():
        outputs = task.logits(task.normalize(torch.rand(1, 3, 64, 64))).shape[1]
    has_background = task.sigmoid and not cfg.data.labels.get("multi_label")
    assert outputs + has_background == len(cfg.data.labels.classes)


def test_the_papers_settings():
    fundus, prostate, liver = map(
        load_config, ("dfq_mit-b3_fundus", "dfq_mit-b3_prostate", "etta_unet_liver")
    )
    found = [
        (
            c.optim_wrapper.optimizer.lr,
            c.train_cfg.get("max_epochs"),
            c.train_dataloader.batch_size,
            c.data.preprocessing.size,
        )
        for c in (fundus, prostate, liver)
    ]
    assert found == [(5e-4, 400, 16, 256), (3e-4, 200, 10, 256), (5e-5, None, 3 * 60, 128)]
    assert fundus.model.backbone.init_cfg.checkpoint.startswith("https://download.openmmlab.com/")


@pytest.mark.parametrize("data", ["fundus", "prostate"])
@pytest.mark.parametrize("method", ["bigaug", "dfq", "etta", "robust"])
def test_compared_configs_share_their_baselines_backbone_data_and_budget(method, data):
    def terms(name):
        cfg = load_config(f"{name}_mit-b0_{data}-128")
        budget = (
            cfg.train_cfg.max_iters,
            cfg.train_cfg.val_interval,
            cfg.train_dataloader.batch_size,
        )
        fitting = cfg.optim_wrapper, cfg.param_scheduler, cfg.val_evaluator, cfg.test_evaluator
        return cfg.model.backbone, cfg.data, budget, fitting

    assert terms(method) == terms("deepall")


@pytest.mark.parametrize("name", [name for name in shipped_configs() if name.startswith(RIVALS)])
def test_a_rivals_config_is_its_baselines_but_for_the_method(name):
    method, _, setting = name.partition("_")
    rival, pooled = (load_config(f"{n}_{setting}").to_dict() for n in (method, "deepall"))
    assert [name.lower() for name in rival["train_cfg"].pop("methods")] == [method]
    for cfg in (rival, pooled):
        cfg.pop("method"), cfg["model"].get("decode_head", {}).pop("type", None)
    assert rival == pooled


def test_max_iters_scales_a_stock_schedule(tmp_path):
    base = "mmseg::segformer/segformer_mit-b0_8xb2-160k_ade20k-512x512.py"
    (tmp_path / "stock.py").write_text(f"_base_ = [{base!r}]")
    cfg = load_config(tmp_path / "stock.py", RunOptions(max_iters=1600))
    assert [(s.begin, s.end) for s in cfg.param_scheduler] == [(0, 15), (15, 1600)]
    assert cfg.train_cfg.val_interval == 160


def test_a_dumped_config_loads_the_same(tmp_path):
    cfg = load_config("etta_unet_liver", RunOptions("d", "A b", "none", 7, 3, selection="last"))
    cfg.dump(str(tmp_path / "again.py"))
    assert load_config(tmp_path / "again.py").to_dict() == cfg.to_dict()


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_amp_on_a_cpu_says_that_it_is_left_out(capsys):
    assert (
        load_config("dfq_mit-b3_fundus", RunOptions(amp=True)).optim_wrapper.type == "OptimWrapper"
    )
    assert "--amp needs a GPU" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--data-root", "nowhere"], ["nowhere", "github.com", "Domain1..Domain4", "dfq-mm demo"]),
        (["--target-site", "Paris"], ["Paris", "Domain3"]),
        (["--max-iters", "0"], ["--max-iters"]),
        (["--cfg-options", "lr"], ["KEY=VALUE"]),
        (["--cfg-options", "lr=0.1"], ["optim_wrapper.optimizer.lr?"]),
        (["--cfg-options", "methods=[ETTA]"], ["train_cfg.methods?"]),
        (["--cfg-options", "train_config.max_iters=9"], ["train_cfg.max_iters?"]),
        (["--cfg-options", "train_cfg.methods=[dict(type=A B,c=1)]"], ["in quotes"]),
        (["--cfg-options", "model.backbone.init_cfg=dict(checkpoint=/a.pth)"], ["in quotes"]),
        (["--cfg-options", "visualizer.vis_backends.0=dict(type=A)"], ["the whole list"]),
        (["--cfg-options", "custom_hooks=[EmaHook]"], ["EmaHook"]),
        (["--cfg-options", "model.decode_head.rdwt_wieght=1"], ["model", "rdwt_wieght"]),
        (["--cfg-options", "model.decode_head.num_classes=5"], ["num_classes=5", "cup"]),
        (["--cfg-options", "data.val_fractoin=0.2"], ["val_fractoin"]),
        (["--cfg-options", "data.labels.label_map=None"], ["128", ".png"]),
        (["--cfg-options", "train_cfg.fast.graph=True"], ["capture"]),
        (["--cfg-options", "train_dataloader.sampler.type=MixedTaskSampler"], ["Episodic"]),
        (["--cfg-options", "train_cfg.methods=[ETTA,MLDG]"], ["ETTA and MLDG"]),
        (["--cfg-options", "val_dataloader.dataset.split_seed=1"], ["split the cases differently"]),
    ],
)
def test_a_mistake_gets_status_2_and_its_cause(arguments, words, tiny_sites, tmp_path, capsys):
    usual = ["--data-root", str(tiny_sites("fundus")), "--pretrained", "none", "--max-iters", "1"]
    usual += ["--work-dir", str(tmp_path), "--cfg-options", *QUIET, *TINY_MIT]
    assert main(["train", "dfq_mit-b0_fundus-128", *usual, *arguments]) == 2
    error = capsys.readouterr().err
    assert [word for word in words if word not in error] == []
    assert not list(tmp_path.glob("*.pth"))


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("train_cfg.methods", '[DSU, dict(type="ETTA", alter=1)]', ["DSU", ETTA]),
        ("train_cfg.methods", "[dict(type=ETTA,alter=1)]", [ETTA]),
        ("train_cfg.methods", "[MixStyle,Epi-FCR]", ["MixStyle", "Epi-FCR"]),
        ("train_cfg.fast", '{"bf16": false}', dict(bf16=False)),
        ("optim_wrapper.optimizer", "dict(type=SGD,lr=1e-2)", dict(type="SGD", lr=0.01)),
        ("data.labels.label_map", "{0: cup, 128: rim}", {0: "cup", 128: "rim"}),
        ("custom_hooks", "[EMAHook]", [dict(type="EMAHook")]),
        ("method", "{mine}", "{mine}"),
    ],
)
def test_an_option_takes_a_value_as_a_config_writes_it(key, text, value):
    cfg = load_config("dfq_mit-b0_fundus-128", RunOptions(cfg_options=[f"{key}={text}"]))
    assert reduce(getitem, key.split("."), cfg.to_dict()) == value


def test_an_option_for_a_variable_says_that_it_comes_too_late(capsys):
    load_config("own-data_segmentation", RunOptions(cfg_options=["classes=[a,b]"]))
    assert "Did you mean data.labels.classes?" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("target", "warns"), [("Domain1", True), ("domain4", False), ("none", False), (None, False)]
)
def test_a_planned_config_warns_of_another_target(tmp_path, capsys, target, warns):
    base = str(shipped_configs()["deepall_unet_fundus-64"])
    (tmp_path / "planned.py").write_text(f"_base_ = [{base!r}]\nmethod = 'auto'\n")
    load_config(tmp_path / "planned.py", RunOptions(target_site=target))
    assert ("may have measured" in capsys.readouterr().err) == warns


def test_the_templates_load_from_copies_anywhere(tmp_path):
    names = [name for name in shipped_configs() if name.startswith("own-data")]
    copies = [shutil.copy(shipped_configs()[name], tmp_path) for name in names]
    assert len(copies) == 3
    for name, copy in zip(names, copies, strict=True):
        assert load_config(copy).to_dict() == load_config(name).to_dict()


def test_a_mistyped_config_gets_suggestions(capsys):
    assert main(["train", "dfq_mit_b3_fundus"]) == 2
    assert "dfq_mit-b3_fundus" in capsys.readouterr().err


def test_help_imports_no_torch():
    code = """
import contextlib, sys
from dfq_mm.cli.main import COMMANDS, main
for arguments in [[], *([command] for command in COMMANDS)]:
    with contextlib.suppress(SystemExit):
        main([*arguments, "--help"])
assert not {"torch", "mmengine"} & set(sys.modules)
"""
    assert "--target-site" in python("-c", code).stdout


def test_max_iters_scales_a_schedule_in_epochs(tmp_path):
    (tmp_path / "stock.py").write_text(
        "_base_ = ['mmpretrain::resnet/resnet18_8xb32_in1k.py']\n"
        "train_cfg = dict(_delete_=True, type='SiteTrainLoop', max_epochs=100)"
    )
    (scheduler,) = load_config(tmp_path / "stock.py", RunOptions(max_iters=50)).param_scheduler
    assert (scheduler.by_epoch, scheduler.milestones) == (False, [15, 30, 45])
