import numpy as np
import pytest
import torch
from mmengine import ConfigDict, DefaultScope
from torch.nn import functional as F

from dfq_mm.core import rdwt_loss
from dfq_mm.engine.host.tasks import Task
from dfq_mm.seg import CrossEntropyDiceLoss, DFQHead, FusionHead
from dfq_mm.seg.feature_queries import attend
from dfq_mm.seg.regions import class_scores, region_logits, region_targets

WIDTHS = [8, 16, 40, 64]
REGIONS = dict(num_classes=3, regions=[[1, 2], [2]])


@pytest.fixture(autouse=True)
def _seeded_in_mmseg():
    torch.manual_seed(0)
    with DefaultScope.overwrite_default_scope("mmseg"):
        yield


def stages(height=13, width=18):
    return [torch.randn(2, c, -(-height // 2**i), -(-width // 2**i)) for i, c in enumerate(WIDTHS)]


def segmentor(backbone, head):
    from mmseg.registry import MODELS

    model = dict(
        type="EncoderDecoder", backbone=backbone, decode_head=head, test_cfg=dict(mode="whole")
    )
    return MODELS.build(ConfigDict(model))


def test_the_head_on_mit_b3_has_the_authors_size():
    head = DFQHead([64, 128, 320, 512], 768, **REGIONS)
    assert sum(p.numel() for p in head.parameters()) == pytest.approx(4.78e6, abs=1e4)
    assert [(block.heads, block.pool) for block in head.queries] == [(2, 2), (5, 4), (8, 8)]


@pytest.mark.parametrize("norm_cfg", [dict(type="BN"), None])
def test_fusion_equals_resizing_then_concatenating(norm_cfg):
    head = FusionHead(WIDTHS, 12, num_classes=3, norm_cfg=norm_cfg).double()
    inputs = [stage.double() for stage in stages()]
    resized = [F.interpolate(stage, (13, 18), mode="bilinear") for stage in inputs]
    torch.testing.assert_close(head.fuse(inputs), head.fusion(torch.cat(resized, 1)))


@pytest.mark.parametrize("kind", [FusionHead, DFQHead])
@pytest.mark.parametrize(("classes", "outputs"), [(dict(num_classes=4), 4), (REGIONS, 2)])
def test_the_embedding_is_a_linear_map_that_the_classifier_reads(kind, classes, outputs):
    head, seen = kind(WIDTHS, 12, embedding_channels=5, **classes).eval(), []
    head.fusion.activate.register_forward_hook(lambda _, __, fused: seen.append(fused))
    head.conv_seg.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    assert head(stages()).shape == (2, outputs, 13, 18)
    fused, embedded = seen
    expected = torch.einsum("ec,bchw->behw", head.embedding.weight[..., 0, 0], fused)
    torch.testing.assert_close(embedded, expected + head.embedding.bias.view(5, 1, 1))
    assert fused.min() >= 0 > embedded.min()


def test_a_head_without_an_embedding_has_no_weights_for_one():
    layers = {key.partition(".")[0] for key in FusionHead(WIDTHS, 12, **REGIONS).state_dict()}
    assert layers == {"fusion", "conv_seg"}
    with pytest.raises(ValueError, match="embedding_channels must be 1 or more"):
        FusionHead(WIDTHS, 12, embedding_channels=0, **REGIONS)


def test_attention_equals_equation_12():
    q, k, v = (torch.randn(1, n, 6, dtype=torch.float64) for n in (5, 3, 3))
    heads = [
        (q[0, :, h] @ k[0, :, h].T / np.sqrt(3)).softmax(1) @ v[0, :, h]
        for h in (slice(0, 3), slice(3, 6))
    ]
    torch.testing.assert_close(attend(q, k, v, 2)[0], torch.cat(heads, 1))


@pytest.mark.parametrize("decoupled", [None, [0], [0, 1, 2], []])
def test_only_decoupled_stages_ignore_each_channels_gain_and_offset(decoupled):
    head = DFQHead(WIDTHS, 8, num_classes=3, decoupled_stages=decoupled).eval()
    inputs = stages(32, 32)
    for index in range(4):
        styled = list(inputs)
        styled[index] = inputs[index] * (1 + torch.rand(2, WIDTHS[index], 1, 1)) + 2
        unchanged = torch.allclose(head(styled), head(inputs), atol=1e-4)
        assert unchanged == (decoupled is None or index in decoupled)


@pytest.mark.parametrize("size", [(32, 32), (45, 77)])
@pytest.mark.parametrize(
    ("backbone", "widths"),
    [
        (
            dict(
                type="MixVisionTransformer",
                embed_dims=8,
                num_layers=[1] * 4,
                num_heads=[1, 2, 5, 8],
            ),
            WIDTHS,
        ),
        (dict(type="ResNet", depth=18, stem_channels=8, base_channels=8), [8, 16, 32, 64]),
        (
            dict(type="TIMMBackbone", model_name="test_resnet", pretrained=False),
            [32, 32, 48, 192, 96],
        ),
    ],
)
def test_any_backbone_and_size_trains_every_parameter(backbone, widths, size):
    model = segmentor(
        backbone, dict(type="DFQHead", in_channels=widths, channels=8, **REGIONS)
    ).eval()
    images, labels = torch.randn(2, 3, *size), torch.randint(3, (2, *size))
    losses = model(images, Task.of(model).samples(labels), mode="loss")
    expected = 1e-4 * sum(rdwt_loss(stage) for stage in model.backbone(images))
    torch.testing.assert_close(losses["decode.loss_rdwt"], expected)
    model.parse_losses(losses)[0].backward()
    assert all(p.grad is not None and p.grad.isfinite().all() for p in model.parameters())
    assert model(images, mode="predict")[0].pred_sem_seg.shape == size


def test_the_stock_arg_max_paints_regions_in_order():
    logits = torch.randn(4, 3, 9, 9)
    painted = torch.zeros(4, 9, 9, dtype=torch.long)
    for index in range(3):
        painted[logits[:, index] > 0] = index + 1
    assert torch.equal(class_scores(logits).argmax(1), painted)
    torch.testing.assert_close(region_logits(class_scores(logits)), logits)


def soft_dice(probability, truth):
    return (2 * (probability * truth).sum() + 1) / (probability.sum() + truth.sum() + 1)


def test_the_softmax_loss_equals_torchs_on_the_pixels_that_count():
    logits, labels = torch.randn(2, 3, 5, 5).double(), torch.randint(3, (2, 5, 5))
    labels[0, :2] = 255
    kept, truth = logits.movedim(1, -1)[labels != 255], labels[labels != 255]
    dice = sum(soft_dice(kept.softmax(1)[:, c], truth == c) for c in (1, 2)) / 2
    expected = F.cross_entropy(kept, truth) + 1 - dice
    torch.testing.assert_close(CrossEntropyDiceLoss()(logits, labels), expected)


def test_the_region_loss_is_bce_and_dice_of_disc_and_cup():
    model = segmentor(
        dict(type="ResNet", depth=18), dict(type="FusionHead", in_channels=[4], **REGIONS)
    )
    logits, labels = torch.randn(2, 2, 5, 5), torch.randint(3, (2, 5, 5))
    truth = torch.stack([labels >= 1, labels == 2], 1).float()
    dice = sum(soft_dice(logits[:, r].sigmoid(), truth[:, r]) for r in range(2)) / 2
    found = model.decode_head.loss_by_feat(logits, Task.of(model).samples(labels))
    expected = F.binary_cross_entropy_with_logits(logits, truth) + 1 - dice
    torch.testing.assert_close(found["loss_ce_dice"], expected)


@pytest.mark.parametrize("sigmoid", [False, True])
def test_the_recall_term_counts_a_tiny_class_as_much_as_a_large_one(sigmoid):
    logits, labels = torch.randn(2, 4, 5, 5), torch.randint(2, (2, 5, 5))
    labels[0, 0, 0], labels[1, 0] = 2, 255
    logs = F.logsigmoid(logits) if sigmoid else logits.log_softmax(1)
    # Class 3 is absent, and adds nothing.
    expected = -sum(logs[:, kind][labels == kind].mean() for kind in (1, 2)) / 3
    if sigmoid:
        logits, labels = logits[:, 1:], region_targets(labels, [[1], [2], [3]], 255)
    plain, weighted = (CrossEntropyDiceLoss(recall_weight=w)(logits, labels) for w in (0, 0.5))
    torch.testing.assert_close(weighted - plain, 0.5 * expected)


@pytest.mark.parametrize("label", [0, 255])
def test_an_empty_or_ignored_batch_has_a_finite_loss(label):
    logits = torch.randn(2, 3, 4, 4, requires_grad=True)
    loss = CrossEntropyDiceLoss()(logits, torch.full((2, 4, 4), label))
    loss.backward()
    assert loss.isfinite()
    assert logits.grad.isfinite().all()


def test_the_fast_modules_equal_the_stock_ones():
    backbone = dict(
        type="MixVisionTransformer", embed_dims=8, num_layers=[1] * 4, num_heads=[1, 2, 5, 8]
    )
    head = dict(
        type="SegformerHead", in_channels=WIDTHS, in_index=[0, 1, 2, 3], channels=8, num_classes=3
    )
    model = segmentor(backbone, head).double().eval()
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    task, labels = Task.of(model), torch.randint(3, (2, 40, 56))
    labels[0, :9] = 255
    images, keys = torch.randn(2, 3, 40, 56).double(), list(model.state_dict())

    def run():
        loss, logged = model.parse_losses(model(images, task.samples(labels), mode="loss"))
        return (
            loss,
            logged["decode.acc_seg"].float(),
            torch.autograd.grad(loss, list(model.parameters())),
        )

    stock = run()
    with task.fast_modules(fused_attention=True):
        assert list(model.state_dict()) == keys
        torch.testing.assert_close(run(), stock)
    assert not any("forward" in vars(module) for module in model.modules())


def test_regions_refuse_a_softmax_loss_and_a_wrong_class_count():
    with pytest.raises(ValueError, match="softmax loss"):
        DFQHead(WIDTHS, **REGIONS, loss_decode=dict(type="CrossEntropyLoss"))
    with pytest.raises(ValueError, match="num_classes=3"):
        DFQHead(WIDTHS, num_classes=2, regions=[[1, 2], [2]])
