import pytest
import torch

from dfq_mm.core import WhiteningSettings
from dfq_mm.core.methods.rdwt import RDWT


def stages(widths):
    """Channels that all share one signal, so that every pair's correlation is near ½."""
    torch.manual_seed(0)
    return [torch.randn(1, width, 16, 16) + torch.randn(1, 1, 16, 16) for width in widths]


@pytest.mark.parametrize("chosen", [None, [0, 1]])
def test_the_default_is_the_papers_loss_on_the_papers_backbone(chosen):
    features = stages([64, 128, 320, 512])
    expected = WhiteningSettings(1e-4, chosen, reduction="sum").loss(features)
    torch.testing.assert_close(RDWT(stages=chosen).settings.loss(features), expected)


@pytest.mark.parametrize(
    "widths", [[8, 16], [32, 64, 128, 256, 320, 320], [256, 512, 1024, 2048]], ids=str
)
def test_the_default_does_not_depend_on_width(widths):
    on_mit = RDWT().settings.loss(stages([64, 128, 320, 512]))
    torch.testing.assert_close(RDWT().settings.loss(stages(widths)), on_mit, rtol=0.1, atol=0)


@pytest.mark.parametrize(
    ("given", "meaning"),
    [(dict(weight=1e-3), (1e-3, "sum")), (dict(reduction="mean"), (1e-4, "mean"))],
)
def test_a_stated_weight_or_reduction_means_what_it_did(given, meaning):
    settings = RDWT(**given).settings
    assert (settings.weight, settings.reduction) == meaning
