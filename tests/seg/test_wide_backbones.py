"""DFQ's head on a wider backbone than the paper's, where the paper's sum swamps the task."""

import pytest
import torch
from mmengine.runner import Runner
from mmengine.structures import PixelData
from mmseg.structures import SegDataSample

from dfq_mm.core import rdwt_loss
from dfq_mm.engine.datasets.data_block import share_data
from dfq_mm.seg import DFQHead
from tests.runs import assert_same_weights, tiny_config, weights, without_validation


@pytest.mark.parametrize(
    ("widths", "is_sum"),
    [([64, 128, 320, 512], True), ([64, 128, 256, 512], True), ([96, 192, 384, 768], False)],
    ids=["MiT-B3", "ResNet-18", "Swin-T"],
)
def test_the_default_is_the_papers_sum_only_up_to_the_papers_widths(widths, is_sum):
    stages = [torch.randn(1, width, 4, 4) for width in widths]
    truth = SegDataSample(gt_sem_seg=PixelData(data=torch.randint(2, (1, 4, 4))))
    losses = DFQHead(widths, 8, num_classes=2, mlp_ratio=1).loss(stages, [truth], None)
    if is_sum:
        expected = 1e-4 * sum(map(rdwt_loss, stages))
    else:
        expected = 0.1 * losses["loss_ce_dice"] * sum(rdwt_loss(s, "mean") for s in stages) / 4
    torch.testing.assert_close(losses["loss_rdwt"], expected)


@pytest.mark.parametrize("began_with", ["sum", None])
def test_a_stock_runner_resumes_with_the_reduction_that_it_began_with(
    tiny_sites, tmp_path, began_with
):
    def trained(name, reduction, **settings):
        cfg = tiny_config(tiny_sites("fundus"), tmp_path / name, iterations=2)
        without_validation(cfg).merge_from_dict(
            settings | {"experiment_name": f"{name}{began_with}"}
        )
        cfg.data.preprocessing.size = 32
        cfg.model.backbone = dict(
            type="ResNet", depth=50, stem_channels=4, base_channels=72, num_stages=2,
            strides=(2, 2), dilations=(1, 1), out_indices=(0, 1),
        )  # fmt: skip
        head = dict(in_channels=[288, 576], mlp_ratio=1, num_heads=None, pool_ratios=None)
        cfg.model.decode_head.update(head, rdwt_reduction=reduction)
        cfg.default_hooks.checkpoint = dict(type="CheckpointHook", by_epoch=False, interval=1)
        share_data(cfg)
        model = Runner.from_cfg(cfg).train()
        assert model.decode_head.whitening.reduction == (began_with or "relative")
        return weights(tmp_path / name / "iter_2.pth")

    unbroken = trained("unbroken", began_with)
    # When the sum was the default, a config did not name it.
    checkpoint = torch.load(tmp_path / "unbroken/iter_1.pth", weights_only=False)
    checkpoint["meta"]["cfg"] = checkpoint["meta"]["cfg"].replace("rdwt_reduction='sum',", "")
    torch.save(checkpoint, tmp_path / "unbroken/iter_1.pth")
    resumed = trained("resumed", None, resume=True, load_from=f"{tmp_path}/unbroken/iter_1.pth")
    assert_same_weights(resumed, unbroken, 1e-6)
