"""The manual's links lead somewhere, and its configs and options are the program's."""

import importlib
import re

import pytest
import torch
from mmengine.config import Config
from mmengine.model import revert_sync_batchnorm
from mmengine.registry import DefaultScope
from mmengine.structures import PixelData
from mmseg.registry import MODELS
from mmseg.structures import SegDataSample

from dfq_mm.core import Method
from dfq_mm.engine.run.configs import find_config, shipped_configs
from dfq_mm.engine.run.training import build_runner, train
from tests.manual.pages import PAGES, page_name
from tests.runs import ROOT, tiny_config, without_validation
from tools.manual_hooks import relinked, with_plain_bars


def anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(encoding="utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=page_name)
def test_links_and_config_names(page):
    text = page.read_text(encoding="utf-8")
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), (path, anchor)
    for name in re.findall(
        r"[a-z-]+_(?:mit-b\d|unet|alexnet|resnet\d+|dinov2-\w+)_[a-z]+(?:-\d+)?", text
    ):
        assert name in shipped_configs()


@pytest.mark.parametrize(
    ("page", "written", "built"),
    [
        ("data.md", "[a](../configs/README.md#b)", "[a](configs/README.md#b)"),
        ("configs/README.md", "[a](../docs/data.md#splits)", "[a](../data.md#splits)"),
        ("CONTRIBUTING.md", "[a](docs/data.md)", "[a](data.md)"),
        ("api/parts.md", "[`a`](../data.md)", "[`a`](../data.md)"),
        ("data.md", "[a](../configs/templates)", "a"),
        # The build has to see this one, to fail on it.
        ("data.md", "[a](../nowhere)", "[a](../nowhere)"),
        ("data.md", "`a[0](../configs)`", "`a[0](../configs)`"),
    ],
)
def test_the_site_relinks_what_lies_outside_it(page, written, built):
    assert relinked(written, page) == built


def test_the_site_prints_no_backslash_before_a_bar():
    assert with_plain_bars(r"| `a\|b` | c\|d |") == r"| `a|b` | c\|d |"


@pytest.mark.parametrize("package", ["core", "metrics", "seg", "study"])
def test_the_api_has_each_exported_name(package):
    pages = "".join(page.read_text(encoding="utf-8") for page in ROOT.glob("docs/api/*.md"))
    listed = re.findall(rf"^::: dfq_mm\.{package}\.(\w+)$", pages, re.M)
    assert set(importlib.import_module(f"dfq_mm.{package}").__all__) <= set(listed)


def test_the_list_of_methods_is_complete():
    importlib.import_module("dfq_mm.seg")
    listed = (ROOT / "docs" / "methods.md").read_text(encoding="utf-8")
    shipped = [kind for kind in Method.__subclasses__() if kind.__module__.startswith("dfq_mm.")]
    assert [kind for kind in shipped if f"`{kind.__name__}`" not in listed] == []


def test_the_list_of_configs_is_complete():
    listed = (ROOT / "configs" / "README.md").read_text(encoding="utf-8")
    assert [name for name in shipped_configs() if name not in listed] == []


def test_every_ablation_option_changes_the_loss(tiny_sites, tmp_path):
    page = (ROOT / "docs" / "reproducing.md").read_text(encoding="utf-8")
    options = re.findall(r"`((?:model|train_cfg)\.\S+=[^`]+)`", page)
    assert len(options) == 8

    def first_loss(*changes):
        name = "etta-dfq_mit-b0_fundus-128"
        cfg = tiny_config(tiny_sites("fundus"), tmp_path, *changes, name=name, iterations=1)
        runner = build_runner(without_validation(cfg))
        runner.train()
        return runner.message_hub.get_scalar("train/loss").current()

    assert len({first_loss(), *(first_loss(*option.split()) for option in options)}) == 9


def test_the_manuals_dfq_head_trains_on_upernet(tmp_path):
    page = (ROOT / "docs" / "openmmlab.md").read_text(encoding="utf-8")
    config = re.search(r"## Use DFQ's head\s+```python\n(.*?)```", page, re.S)[1]
    assert "mmseg::upernet/" in config
    (tmp_path / "mine.py").write_text(config, encoding="utf-8")
    with DefaultScope.overwrite_default_scope("mmseg"):
        model = revert_sync_batchnorm(MODELS.build(Config.fromfile(tmp_path / "mine.py").model))
    truth = SegDataSample(gt_sem_seg=PixelData(data=torch.randint(150, (1, 64, 64))))
    losses = model.loss(torch.randn(2, 3, 64, 64), [truth, truth])
    assert losses["decode.loss_rdwt"] > 0
    losses["decode.loss_ce_dice"].backward()
    assert model.decode_head.conv_seg.weight.grad.any()
    assert model.backbone.stem[0].weight.grad.any()


def test_the_template_trains_from_a_copy_anywhere(tiny_sites, tmp_path):
    template = find_config("own-data_segmentation").read_text(encoding="utf-8")
    (tmp_path / "mine.py").write_text(template.replace('"organ"', '"liver"'), encoding="utf-8")
    small = ("data.preprocessing.size=48", "train_dataloader.batch_size=3")
    settings = dict(name=str(tmp_path / "mine.py"), target_site="Site3", iterations=1)
    run = train(tiny_config(tiny_sites("ct"), tmp_path / "run", *small, **settings))
    assert list(run.summary["sites"]["Site3"]["structures"]) == ["liver"]
