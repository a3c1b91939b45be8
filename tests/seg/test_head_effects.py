"""Each head gives the outcome that it exists for, and its plain counterpart does not."""

from dataclasses import dataclass

import pytest
from mmengine import DefaultScope
from mmengine.structures import PixelData
from mmseg.structures import SegDataSample
from torch import nn
from torch.nn import functional as F

from dfq_mm.seg import DCACHead, DFQHead, DoFEHead, FusionHead
from tests.core.problems import Centre, Discs, at_unseen_site, independence, network, train


class TwoStages(nn.Conv2d):
    def forward(self, images):
        features = super().forward(images)
        return [features, F.max_pool2d(features, 2)]


@dataclass(frozen=True)
class WithHead(Discs):
    head: type = FusionHead
    options: tuple = ()
    steps: int = 50

    def network(self):
        encoder = Centre(), TwoStages(1, 4, 3, padding=1, padding_mode="replicate")
        with DefaultScope.overwrite_default_scope("mmseg"):
            options = dict(self.options, channels=8, num_classes=2, dropout_ratio=0)
            return network(encoder, self.head(in_channels=[4, 4], **options))

    def task_loss(self, module, inputs, labels):
        if self.head is not DFQHead:
            return super().task_loss(module, inputs, labels)
        samples = [SegDataSample(gt_sem_seg=PixelData(data=mask[None])) for mask in labels]
        losses = module.head.loss(module.encoder(inputs), samples, None)
        return sum(value for name, value in losses.items() if name.startswith("loss"))


def test_dfq_holds_at_a_brighter_site_where_its_baseline_does_not():
    dfq, baseline = (
        train(WithHead(background=(0.38, 0.4, 0.42, 0.68), head=head))
        for head in (DFQHead, FusionHead)
    )
    assert at_unseen_site(dfq) > 0.6 > at_unseen_site(baseline)


def test_dfqs_whitening_leaves_channels_that_do_not_repeat_each_other():
    def trained(weight):
        net = train(WithHead(head=DFQHead, options=(("rdwt_weight", weight),)))
        return independence(net.encoder(net.problem.sample(90).inputs)[0])

    # The paper's weight is for 190,000 pairs of channels, and here there are 12.
    assert trained(0.1) > 0.7 > trained(0)


@pytest.mark.parametrize(
    ("head", "method", "branch"),
    [(DoFEHead, "DoFE", "site_branch"), (DCACHead, "DCAC", "site_classifier")],
)
def test_a_site_head_recognises_the_sites_only_with_its_method(head, method, branch):
    problem = WithHead(background=(0.2, 0.4, 0.6, 0.4), head=head, steps=80, learned=0.6)

    def recognition(net):
        batch, tap = problem.sample(90), net.watch(net.module.head.get_submodule(branch))
        with net.stepping():
            net.logits(batch.inputs)
            return (tap.output[:, :3].argmax(1) == batch.sites).float().mean()

    assert recognition(train(problem, method)) > 0.6 > recognition(train(problem))
