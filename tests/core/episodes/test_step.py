import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from dfq_mm.core import EpisodeSettings, EpisodeShape, episodic_losses
from dfq_mm.core.episodes.embeddings import Embedded, alignment_losses
from dfq_mm.core.episodes.fast_weights import call_with

SHAPE = EpisodeShape(train_sites=2, samples_per_site=2, meta_test_size=2)
VARIANTS = [
    {},
    {"inner_clip": 0.05},
    {"adapt": "classifier"},
    {"sample_weight": 0, "prototype_weight": 0},
    {"meta_test_weight": 0.7},
]


@pytest.fixture
def problem():
    torch.manual_seed(0)
    layers = nn.Conv2d(1, 3, 2), nn.BatchNorm2d(3), nn.Tanh(), nn.Conv2d(3, 2, 1)
    return (
        nn.Sequential(*layers).double(),
        torch.randn(6, 1, 4, 4).double(),
        torch.randint(2, (6, 3, 3)),
    )


def objective(network, x, y, settings, **options):
    terms = episodic_losses(
        network,
        network[3],
        task_loss=lambda part: F.cross_entropy(network(x[part]), y[part]),
        forward=lambda part: network(x[part]),
        labels=y,
        shape=SHAPE,
        settings=settings,
        **options,
    )
    return sum(terms.values())


def gradient(loss, network):
    return parameters_to_vector(torch.autograd.grad(loss, list(network.parameters())))


def by_copying(network, x, y, settings):
    """The task loss at θ, the meta loss at θ′ and the network at θ′, made with a real optimiser."""
    fast = copy.deepcopy(network)
    F.cross_entropy(fast(x[:4]), y[:4]).backward()
    adapted = list((fast if settings.adapt == "all" else fast[3]).parameters())
    norm = parameters_to_vector([p.grad for p in adapted]).norm().item()
    torch.optim.SGD(adapted, settings.inner_lr * min(1, settings.inner_clip / norm)).step()
    sample, prototype = alignment_losses(Embedded(fast[:3](x), fast[3].weight.flatten(1)), y, SHAPE)
    meta = settings.sample_weight * sample + settings.prototype_weight * prototype
    weight = settings.meta_test_weight or float(settings.sample_weight == 0)
    meta = meta + weight * F.cross_entropy(fast(x[4:]), y[4:])
    return F.cross_entropy(network(x[:4]), y[:4]), meta, fast


@pytest.mark.parametrize("variant", VARIANTS)
def test_first_order_adds_the_gradients_at_both_weights(problem, variant):
    network = problem[0]
    settings = EpisodeSettings(inner_lr=0.3, **variant)
    task, meta, fast = by_copying(*problem, settings)
    expected = gradient(task, network) + gradient(meta, fast)
    loss = objective(*problem, settings)
    assert loss.item() == pytest.approx((task + meta).item())
    torch.testing.assert_close(gradient(0.25 * loss, network), 0.25 * expected)


@pytest.mark.parametrize("variant", VARIANTS)
def test_second_order_equals_finite_differences(problem, variant):
    network = problem[0]
    settings = EpisodeSettings(inner_lr=0.3, second_order=True, **variant)
    found = gradient(objective(*problem, settings), network)
    first = gradient(objective(*problem, EpisodeSettings(inner_lr=0.3, **variant)), network)
    centre = parameters_to_vector(network.parameters()).detach()

    def value_at(weights):
        vector_to_parameters(weights, network.parameters())
        return sum(by_copying(*problem, settings)[:2]).detach()

    steps = 1e-6 * torch.eye(len(centre), dtype=torch.float64)
    expected = torch.stack([(value_at(centre + h) - value_at(centre - h)) / 2e-6 for h in steps])
    torch.testing.assert_close(found, expected, atol=1e-7, rtol=1e-5)
    assert (first - expected).abs().max() > 1e-4


@pytest.mark.parametrize("second_order", [False, True])
def test_only_the_meta_train_pass_leaves_a_trace(problem, second_order):
    network, x, _ = problem
    parameters = list(network.parameters())
    expected = copy.deepcopy(network)
    expected(x[:4])
    objective(*problem, EpisodeSettings(0.3, second_order=second_order, meta_test_weight=1))
    assert all(a is b for a, b in zip(parameters, network.parameters(), strict=True))
    assert all(parameter.grad is None for parameter in parameters)
    torch.testing.assert_close(network.state_dict(), expected.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("second_order", [False, True])
def test_the_loss_scale_does_not_reach_the_inner_step(problem, second_order):
    settings = EpisodeSettings(inner_lr=0.3, inner_clip=None, second_order=second_order)
    plain = gradient(objective(*problem, settings), problem[0])
    scaled = gradient(objective(*problem, settings, loss_scale=1024.0), problem[0])
    torch.testing.assert_close(scaled, plain)


def test_fast_weights_stay_fp32_under_autocast(problem):
    network, x, y = problem
    seen = []
    network.float()[3].register_forward_pre_hook(lambda m, _: seen.append(m.weight.detach()))
    with torch.autocast("cpu", torch.bfloat16):
        objective(network, x.float(), y, EpisodeSettings()).backward()
    assert seen[1].dtype == torch.float32
    assert (seen[0] != seen[1]).all()


def test_aliases_and_tied_weights_see_the_fast_weights_and_get_their_own_back():
    shared, tied = nn.Linear(2, 2), nn.Linear(2, 2)
    tied.weight = own = shared.weight
    network = nn.ModuleList([shared, nn.Sequential(shared), tied])
    fast = torch.zeros(2, 2)

    def weights():
        return network[0].weight, network[1][0].weight, network[2].weight

    assert all(weight is fast for weight in call_with(network, {own: fast}, weights))
    assert all(weight is own for weight in weights())


def test_a_spatial_classifier_is_refused(problem):
    network, x, y = problem
    network[3] = nn.Conv2d(3, 2, 3, padding=1).double()
    with pytest.raises(ValueError, match="1×1"):
        objective(network, x, y, EpisodeSettings())
