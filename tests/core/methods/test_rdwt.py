from dataclasses import replace

import pytest
import torch
from torch import nn

from dfq_mm.core import rdwt_loss
from tests.core.toy import ToyRun, toy_batch


def network(width=8, depth=0):
    """Its encoder is a stem that gives the toy's 3 by 3 map, and ``depth`` more layers."""
    torch.manual_seed(0)
    layers = [nn.Conv2d(1, width, 4, 4)]
    for _ in range(depth):
        layers += [nn.InstanceNorm2d(width), nn.ReLU(), nn.Conv2d(width, width, 3, padding=1)]
    model = nn.Sequential()
    model.encoder, model.head = nn.Sequential(*layers), nn.Conv2d(width, 3, 1)
    return model.double()


def terms_of(model, **settings):
    return ToyRun([dict(type="RDWT", **settings)], model).terms(toy_batch())


def gradient_size(term, model):
    gradients = torch.autograd.grad(term, list(model.encoder.parameters()), retain_graph=True)
    return torch.cat([gradient.flatten() for gradient in gradients]).norm()


@pytest.mark.parametrize("reduction", [None, "scaled", "sum", "mean"])
def test_the_term_is_proportional_to_the_weight_whether_or_not_that_is_stated(reduction):
    model = network()
    default, stated, double = (
        terms_of(model, reduction=reduction, **given)["rdwt"].item()
        for given in ({}, {"weight": 1e-4}, {"weight": 2e-4})
    )
    assert default == stated == pytest.approx(double / 2)


def test_the_sum_is_the_papers_term():
    model = network()
    correlations = [torch.corrcoef(x.flatten(1)) for x in model.encoder(toy_batch().inputs)]
    expected = 1e-4 * sum(matrix.triu(1).abs().sum() for matrix in correlations) / 6
    torch.testing.assert_close(
        terms_of(model, reduction="sum")["rdwt"], expected, rtol=1e-2, atol=0
    )


@pytest.mark.parametrize(("width", "depth"), [(4, 0), (512, 0), (16, 6), (128, 2)])
def test_by_default_the_task_leads_at_any_width_and_depth(width, depth):
    model = network(width, depth)
    modules = [f"encoder.{layer}" for layer in range(0, 3 * depth + 1, 3)]
    terms = terms_of(model, modules=modules)
    assert 0.01 * terms["task"] < terms["rdwt"] <= 0.1 * terms["task"]
    assert gradient_size(terms["rdwt"], model) < gradient_size(terms["task"], model)


def test_dwt_of_large_features_stays_within_a_tenth_of_the_task_loss():
    model = network()
    with torch.no_grad():
        model.encoder[0].weight *= 100
        model.head.weight /= 100
    terms = terms_of(model, kind="dwt")
    assert terms["dwt"].item() == pytest.approx(0.1 * terms["task"].item())
    assert gradient_size(terms["dwt"], model) > 0


def test_the_task_loss_gets_no_gradient_through_the_term():
    model = network()
    terms_of(model)["rdwt"].backward()
    assert model.head.weight.grad is None


def test_the_default_decorrelates_and_the_task_is_learnt_as_well():
    def batch_of(seed):
        """Each position's class is the brightness of its corner pixel."""
        batch = toy_batch(seed)
        return replace(batch, labels=(3 * batch.inputs[:, 0, ::4, ::4]).long())

    def trained(methods):
        run = ToyRun(methods, network())
        run.optimizer = torch.optim.Adam(run.network.parameters(), 0.02)
        for seed in range(200):
            run.step(batch_of(seed))
        correlation = rdwt_loss(run.network.encoder(batch_of(-1).inputs), "mean")
        return correlation.item(), run.terms(batch_of(-1))["task"].item()

    (plain_correlation, plain_loss), (correlation, loss) = trained([]), trained(["RDWT"])
    assert correlation < 0.9 * plain_correlation
    assert loss < 1.05 * plain_loss
