"""Operations that must give the same whatever the compiler, the precision or the device."""

import shutil

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from dfq_mm.core import rdwt_loss
from dfq_mm.seg import FusionHead
from dfq_mm.seg.fast_mit import fast_forward
from dfq_mm.seg.feature_queries import attend, window_means
from dfq_mm.seg.regions import region_logits


def gradient(function, features):
    return torch.autograd.grad(function(features), features)[0]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.mark.skipif(not shutil.which("g++"), reason="compiling for a CPU needs g++")
def test_compiled_pooling_has_the_right_gradient_in_a_part_window():
    features = torch.rand(1, 1, 3, 3, requires_grad=True)
    # Finding the CPU's vector instructions would take most of this test's time.
    compiled = torch.compile(lambda x: window_means(x, 2).sum(), options={"cpp.vec_isa_ok": False})
    shares = torch.tensor([0.5, 0.5, 1.0])
    torch.testing.assert_close(gradient(compiled, features)[0, 0], shares.outer(shares))


def test_compiled_whitening_keeps_its_small_gradients_under_fp16():
    features = torch.randn(2, 4, 16, 16, requires_grad=True)

    def faint(x):
        return 1e-7 * rdwt_loss(x)

    with torch.autocast("cpu", torch.float16):
        loss = torch.compile(faint, backend="aot_eager", fullgraph=True)(features)
    found = torch.autograd.grad(loss, features)[0]
    torch.testing.assert_close(found, gradient(faint, features), atol=1e-14, rtol=1e-3)


def test_attention_in_bf16_is_the_fused_kernels():
    tokens = [torch.randn(2, count, 8) for count in (9, 5, 5)]
    found = attend(*(each.bfloat16() for each in tokens), heads=2)
    torch.testing.assert_close(found.float(), attend(*tokens, heads=2), atol=0.03, rtol=0)


def test_pointwise_layers_stay_convolutions_which_alone_get_tf32_on_cuda():
    from mmseg.models.backbones.mit import MixFFN

    block, head = MixFFN(4, 8), FusionHead([4, 8], 4, num_classes=2)
    tokens = torch.randn(2, 6, 4)
    with FlopCounterMode(display=False) as counter:
        found = fast_forward(block)(block, tokens, (2, 3))
        head.fuse([torch.randn(2, 4, 4, 4), torch.randn(2, 8, 2, 2)])
    assert list(counter.get_flop_counts()["Global"]) == [torch.ops.aten.convolution]
    torch.testing.assert_close(found, block(tokens, (2, 3)))


def test_a_regions_logits_can_be_exported():
    layer, scores = torch.nn.Identity().eval(), torch.randn(2, 4, 3, 3)
    layer.forward = region_logits
    (found,) = torch.onnx.export(layer, (scores,), dynamo=True, verbose=False)(scores)
    torch.testing.assert_close(found, scores[:, 1:] - scores[:, :-1].cummax(1).values)
