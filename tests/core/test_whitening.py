import itertools

import numpy as np
import pytest
import torch

from dfq_mm.core import WhiteningSettings, dwt_loss, rdwt_loss

SHAPES = [(3, 5, 4, 6), (2, 4, 3, 2, 5), (1, 9, 2, 2), (2, 3, 7)]


def features(shape):
    generator = torch.Generator().manual_seed(len(shape))
    return torch.randn(shape, dtype=torch.float64, generator=generator) * 3 + 2


def rdwt_by_the_equation(batch):
    total = 0.0
    for sample in batch.numpy():
        rows = [(c.ravel() - c.mean()) / np.sqrt(c.var() + 1e-5) for c in sample]
        total += sum(abs(np.mean(a * b)) for a, b in itertools.combinations(rows, 2))
    return total / len(batch)


@pytest.mark.parametrize("shape", SHAPES)
def test_rdwt_equals_equation_9(shape):
    x = features(shape)
    expected = rdwt_by_the_equation(x)
    assert rdwt_loss(x).item() == pytest.approx(expected, rel=1e-12)
    pairs = shape[1] * (shape[1] - 1) / 2
    assert rdwt_loss(x, "mean").item() == pytest.approx(expected / pairs, rel=1e-12)


@pytest.mark.parametrize("shape", SHAPES)
def test_dwt_equals_equation_4(shape):
    x = features(shape)
    distances = [
        np.abs(np.cov(sample.reshape(shape[1], -1), bias=True) - np.eye(shape[1])).sum()
        for sample in x.numpy()
    ]
    assert dwt_loss(x).item() == pytest.approx(np.mean(distances), rel=1e-12)


@pytest.mark.parametrize("loss", [rdwt_loss, dwt_loss])
def test_gradient_equals_finite_differences(loss):
    assert torch.autograd.gradcheck(loss, features((2, 3, 2, 3)).requires_grad_())


@pytest.mark.parametrize("loss", [rdwt_loss, dwt_loss])
def test_a_single_position_costs_nothing(loss):
    x = features((2, 6, 1, 1)).requires_grad_()
    value = loss(x)
    value.backward()
    assert value.item() == 0
    assert not x.grad.any()


def test_constant_channels_have_finite_gradients():
    x = torch.ones(2, 4, 3, 3, requires_grad=True)
    rdwt_loss(x).backward()
    assert x.grad.isfinite().all()


def test_autocast_does_not_lower_the_precision():
    x = features((2, 16, 8, 8)).bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        value = rdwt_loss(x)
    assert value.dtype == torch.float32
    assert value.item() == pytest.approx(rdwt_by_the_equation(x.double()), rel=1e-5)


def test_channels_last_features_give_the_same_loss():
    x = features((2, 6, 4, 5))
    other = x.contiguous(memory_format=torch.channels_last)
    assert rdwt_loss(other).item() == pytest.approx(rdwt_by_the_equation(x), rel=1e-12)


def test_settings_weight_the_sum_of_the_chosen_stages():
    stages = [features(shape) for shape in SHAPES]
    expected = 0.5 * (rdwt_by_the_equation(stages[0]) + rdwt_by_the_equation(stages[3]))
    assert WhiteningSettings(0.5, (0, -1)).loss(stages).item() == pytest.approx(expected)
    with pytest.raises(ValueError, match="4 stages"):
        WhiteningSettings(stages=(4,)).loss(stages)
