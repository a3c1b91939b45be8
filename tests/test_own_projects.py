"""The parts in a user's own project: any backbone, either config style, and stock inference."""

import numpy as np
import pytest
import torch
from mmengine import Config
from mmengine.registry import RUNNERS

import dfq_mm.seg  # noqa: F401
from dfq_mm.core.contract.hooks import Hooked
from dfq_mm.core.methods.rdwt import RDWT
from dfq_mm.data.errors import InputError
from dfq_mm.data.layouts import load_cases
from dfq_mm.data.scans import read_case
from dfq_mm.engine.checkpoints.migrations import upgrade
from dfq_mm.engine.checkpoints.saved_config import build_saved_model, saved_settings
from dfq_mm.engine.run.configs import RunOptions, load_config
from dfq_mm.engine.run.testing import score_checkpoint
from dfq_mm.engine.run.training import train
from dfq_mm.inference.predictor import Predictor
from tests.runs import QUIET, tiny_config

NEW_STYLE = """
from mmengine.config import read_base
from mmcv.transforms import LoadImageFromFile
from mmseg.datasets.transforms import LoadAnnotations, PackSegInputs
from mmseg.models import EncoderDecoder, MixVisionTransformer
from torch.nn import BatchNorm2d
from torch.optim import AdamW

from dfq_mm.engine import FlipAveragingHook, SiteRunner, SiteTrainLoop
from dfq_mm.seg import CaseMetric, DFQHead, MultiSiteSegDataset

with read_base():
    from dfq_mm_configs.shipped import inherit

inherit("dfq_mit-b0_fundus-128", globals())
runner_type = SiteRunner
data.update(data_root={root!r}, preprocessing=dict(size=48))
model.update(type=EncoderDecoder)
model.backbone.update(type=MixVisionTransformer, embed_dims=4, num_layers=[1] * 4, init_cfg=None)
model.decode_head.update(
    type=DFQHead, in_channels=[4, 8, 20, 32], channels=8, norm_cfg=dict(type=BatchNorm2d)
)
steps = [dict(type=LoadImageFromFile), dict(type=LoadAnnotations), dict(type=PackSegInputs)]
train_dataloader.update(batch_size=3, dataset=dict(type=MultiSiteSegDataset, pipeline=steps))
test_evaluator.update(type=CaseMetric, largest_component=True)
train_cfg.update(type=SiteTrainLoop, max_iters=2)
optim_wrapper.optimizer.update(type=AdamW)
custom_hooks = [dict(type=FlipAveragingHook, axes=[-2])]
kept_as_a_class = dict(norm_layer=BatchNorm2d)
log_level, visualizer = "ERROR", None
"""


def unet(head, in_channels):
    decode_head = dict(type=head, in_channels=in_channels, channels=4, num_classes=2)
    backbone = dict(type="UNet", base_channels=2)
    return dict(type="EncoderDecoder", backbone=backbone, decode_head=decode_head)


@pytest.mark.parametrize("head", ["FusionHead", "DFQHead", "UNetHead"])
@pytest.mark.parametrize("widths", [[32, 16, 8, 4, 2], [2, 4, 8, 16, 32]])
def test_a_backbone_that_gives_its_stages_deepest_first_gets_fine_logits(head, widths):
    model = build_saved_model(unet(head, widths), "mmseg")
    assert model(torch.rand(2, 3, 64, 64), mode="tensor").shape == (2, 2, 64, 64)


def test_a_released_checkpoint_keeps_the_order_that_it_was_trained_in():
    settings = unet("DFQHead", [32, 16, 8, 4, 2])
    meta = {"cfg": f"model = {settings}", "dataset_meta": {"dfq_mm": {"task": "segmentation"}}}
    upgrade({"meta": meta})
    model = build_saved_model(saved_settings(meta)["model"], "mmseg")
    assert model(torch.rand(2, 3, 64, 64), mode="tensor").shape == (2, 2, 4, 4)


def test_whitening_counts_stages_from_the_finest():
    model = build_saved_model(unet("FusionHead", [32, 16, 8, 4, 2]), "mmseg")
    method, net = RDWT(stages=[0, 1]), Hooked(model)
    method.watch(net, ["backbone"])
    with net.stepping():
        model(torch.rand(2, 3, 64, 64), mode="tensor")
        assert [stage.shape[-1] for stage in method.features()] == [64, 32, 16, 8, 4]


@pytest.mark.parametrize("by", ["dfq-mm", "the host"])
def test_a_pure_python_config_trains_resumes_tests_and_predicts(tiny_sites, tmp_path, by):
    config, folder = tmp_path / "mine.py", tmp_path / "run"
    config.write_text(NEW_STYLE.format(root=str(tiny_sites("fundus"))))
    if by == "dfq-mm":
        assert load_config(config).kept_as_a_class.norm_layer is torch.nn.BatchNorm2d
        train(load_config(config, RunOptions(work_dir=folder)))
    else:
        cfg = Config.fromfile(config)
        cfg.work_dir = str(folder)
        RUNNERS.build(cfg).train()
    predictor = Predictor.load(folder / "iter_2.pth")
    assert (predictor.model.flip_axes, predictor.protocol.largest_component) == ((-2,), True)
    assert score_checkpoint(config, folder / "iter_2.pth").summary["sites"]
    longer = RunOptions(work_dir=folder, resume=True, max_iters=3)
    assert train(load_config(config, longer)).summary["iteration"] == 3


def test_stock_inference_gives_the_scored_masks_at_any_size(tiny_sites, tmp_path):
    from mmseg.apis import inference_model, init_model

    data = tiny_sites("fundus")
    run = train(tiny_config(data, tmp_path, "data.preprocessing.size=36", iterations=2))
    stock = init_model(tmp_path / "config.py", str(run.checkpoint), "cpu")
    scan = read_case(load_cases(data).cases[0])
    ours = Predictor.load(run.checkpoint)(scan).mask
    assert len(np.unique(ours)) > 1
    for image in (str(scan.path), scan.array[..., ::-1]):
        assert (inference_model(stock, image).pred_sem_seg.data[0].numpy() == ours).mean() > 0.99


def test_stock_inference_says_what_to_call_for_volumes(tiny_sites, tmp_path):
    from mmseg.apis import inference_model, init_model

    name = "dfq_mit-b0_prostate-128"
    options = dict(name=name, iterations=1, target_site="Site4")
    run = train(tiny_config(tiny_sites("ct"), tmp_path, *QUIET, **options))
    stock = init_model(tmp_path / "config.py", str(run.checkpoint), "cpu")
    with pytest.raises(InputError, match=r"Call dfq_mm\.Predictor"):
        inference_model(stock, np.zeros((48, 48, 3), np.uint8))
