import pytest
import torch
from mmengine import DefaultScope
from torch.nn import functional as F

from dfq_mm.data.errors import InputError
from dfq_mm.seg import DCACHead, DoFEHead
from dfq_mm.seg.site_heads.dofe import soft_site_labels
from tests.core.toy import ToyRun, toy_batch


class Pyramid(torch.nn.Conv2d):
    def forward(self, inputs):
        features = super().forward(inputs)
        return [features, F.max_pool2d(features, 2).repeat(1, 2, 1, 1)]


def run_with(kind, method, **options):
    torch.manual_seed(0)
    network = torch.nn.Sequential()
    network.encoder = Pyramid(1, 4, 4, 4)
    with DefaultScope.overwrite_default_scope("mmseg"):
        network.head = kind(
            in_channels=[4, 8], channels=4, num_classes=3, dropout_ratio=0, **options
        )
    return ToyRun(method, network.double())


@pytest.mark.parametrize("decoder", ["unet", "linear"])
def test_dofe_adds_the_pool_of_the_sites_that_an_image_resembles(decoder):
    run, batch = run_with(DoFEHead, ["DoFE"], decoder=decoder), toy_batch()
    head, stages = run.network.head, run.network.encoder(batch.inputs)
    features = head.fuse(stages)
    head.pool.fill_(1)
    run.terms(batch[:4])
    means = head.fuse(run.network.encoder(batch.inputs[:4])).view(2, 2, 4, -1).mean((1, 3))
    torch.testing.assert_close(head.pool[:2], 0.9 + 0.1 * means)
    assert (head.pool[2:] == 1).all()
    likeness = head.site_branch(stages[1].amax((2, 3)))[:, :3].softmax(1)
    known = sum(likeness[:, k, None] * head.pool[k] for k in range(3))[..., None, None]
    expected = head.conv_seg(features + head.selector(features).tanh() * known)
    torch.testing.assert_close(head(stages), expected, atol=1e-6, rtol=0)


def test_dofe_learns_the_sites_by_their_squared_error_even_from_one_sample(monkeypatch):
    monkeypatch.setattr("dfq_mm.seg.site_heads.dofe.soft_site_labels", lambda own, _: own * 1.0)
    run, batch = run_with(DoFEHead, ["DoFE"]), toy_batch()[4:5]
    deepest = run.network.encoder(batch.inputs)[1].amax((2, 3))
    likeness = run.network.head.site_branch(deepest)[0, :3].softmax(0)
    expected = 0.1 * F.mse_loss(likeness, torch.eye(3).double()[2])
    assert run.terms(batch)["site"].item() == pytest.approx(expected.item())


def test_soft_site_labels_give_the_true_site_most_and_unused_sites_nothing():
    own = F.one_hot(torch.arange(300) % 3, 5).bool()
    labels = soft_site_labels(own, torch.arange(5) < 3)
    torch.testing.assert_close(labels.sum(1), torch.ones(300))
    assert 0.8 <= labels[own].min() < 0.82
    assert not labels[:, 3:].any()


def test_dcac_convolves_by_the_true_site_in_training_and_by_the_predicted_one_after():
    run, batch = run_with(DCACHead, ["DCAC"]), toy_batch()
    head, stages = run.network.head, run.network.encoder(batch.inputs)
    pooled = [stage.mean((2, 3)) for stage in stages]
    site_logits = head.site_classifier(torch.cat(pooled, 1))[:, :3]

    def dynamic(layer, features, code):
        made = layer.controller(code).view(-1, len(features) + 1)
        return F.conv2d(features, made[:, :-1, None, None], made[:, -1])

    def logits(codes):
        each = []
        for f, code, content in zip(
            head.conv_seg(head.fuse(stages)), codes, pooled[1], strict=True
        ):
            f = f - F.instance_norm(dynamic(head.by_site, f, F.pad(code, (0, 5)))[None])[0]
            for layer in head.by_content:
                f = dynamic(layer, F.leaky_relu(f), content)
            each.append(f)
        return torch.stack(each)

    terms = run.terms(batch)
    told = F.cross_entropy(logits(F.one_hot(batch.sites).double()), batch.labels)
    assert terms["task"].item() == pytest.approx(told.item())
    assert terms["task_site"].item() == pytest.approx(
        F.cross_entropy(site_logits, batch.sites).item()
    )
    terms["task_site"].backward()
    assert run.network.encoder.weight.grad is None
    torch.testing.assert_close(head(stages), logits(site_logits.softmax(1)), atol=1e-6, rtol=0)


def test_a_head_and_its_method_each_name_the_other():
    with pytest.raises(ValueError, match="type=DCACHead"):
        ToyRun(["DCAC"])
    with pytest.raises(InputError, match=r"methods=\['DoFE'\]"):
        run_with(DoFEHead, []).network.head.loss([], [], None)
    with pytest.raises(ValueError, match="Raise the head's max_sites"):
        run_with(DoFEHead, ["DoFE"], max_sites=2)
