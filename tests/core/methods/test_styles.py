import numpy as np
import pytest
import torch

from dfq_mm.core.methods.dsu import perturb_style
from dfq_mm.core.methods.mixstyle import MixStyle, mix_style
from tests.core.toy import ToyRun, toy_batch


@pytest.fixture
def features():
    torch.manual_seed(0)
    return (
        torch.randn(4, 3, 5, 6) * torch.rand(4, 3, 1, 1).add(1) + torch.randn(4, 3, 1, 1)
    ).double()


def statistics(features):
    flat = features.detach().flatten(2).numpy()
    return np.stack([flat.mean(2), flat.std(2, ddof=1)])


def test_mixstyle_mixes_means_and_deviations_that_take_no_gradient(features):
    partners, share = torch.tensor([2, 0, 3, 1]), torch.tensor([0.0, 0.3, 0.9, 1.0]).double()
    mixed, own = mix_style(features.requires_grad_(), partners, share), statistics(features)
    weight = share.numpy()[:, None]
    expected = weight * own + (1 - weight) * own[:, partners]
    np.testing.assert_allclose(statistics(mixed), expected, atol=1e-5)
    (slope,) = torch.autograd.grad(mixed.sum(), features)
    np.testing.assert_allclose(slope[:, :, 0, 0], expected[1] / own[1], atol=1e-5)


def test_mixstyles_share_is_beta_distributed():
    torch.manual_seed(0)
    pair = torch.tensor([[[-1.0, 1.0]], [[0.0, 2.0]]]).repeat(2000, 1, 1)
    means = MixStyle(alpha=0.1).mix(pair).mean((1, 2))
    # Half of the partners have the other mean. Beta(α, α) has E[λ(1 − λ)] = α / (4α + 2).
    assert (means * (1 - means)).mean() == pytest.approx(0.5 * 0.1 / 2.4, rel=0.15)


def test_dsus_noise_is_as_wide_as_the_batchs_spread(features):
    own = statistics(features * 0.1 + features - features.mean((2, 3), keepdim=True))
    features = features * 0.1 + features - features.mean((2, 3), keepdim=True)
    moves = np.stack([statistics(perturb_style(features)) - own for _ in range(1500)])
    np.testing.assert_allclose(moves.std((0, 2)), own.std(1, ddof=1), rtol=0.05)
    assert np.abs(moves.mean(0) / own.std(1, ddof=1)[:, None]).max() < 0.12
    assert perturb_style(features[:1]).isfinite().all()


@pytest.mark.parametrize(("name", "untouched"), [("MixStyle", 1 / 2), ("DSU", 1 / 4)])
def test_each_stage_is_restyled_in_half_of_the_steps_and_never_outside_them(name, untouched):
    run, batch = ToyRun([dict(type=name)]), toy_batch()
    plain = ToyRun([]).terms(batch)["task"]
    same = [torch.equal(run.terms(batch)["task"], plain) for _ in range(300)]
    assert np.mean(same) == pytest.approx(untouched, abs=0.08)
    assert all(run.net.task_loss(batch.inputs, batch.labels) == plain for _ in range(10))
