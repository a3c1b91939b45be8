"""RAM-DSIR, SLAug and JiGen."""

import numpy as np
import pytest
import torch
from scipy import interpolate, optimize, spatial, special
from torch.nn import functional as F

from dfq_mm.core.methods import slaug
from dfq_mm.core.methods.jigen import distant_orders, shuffled
from dfq_mm.core.methods.ram_dsir import SiteNorm, consistency
from tests.core.toy import ToyRun, toy_batch


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("sigmoid", [False, True])
def test_consistency_is_scipys_relative_entropy_both_ways(sigmoid):
    logits = torch.randn(2, 4, 3, 5, 5).double()
    a, b = (logits.sigmoid() if sigmoid else logits.softmax(2)).numpy()
    expected = special.rel_entr(a, b).mean() + special.rel_entr(b, a).mean()
    assert consistency(*logits, sigmoid).item() == pytest.approx(expected)


def test_site_norm_is_a_batch_norm_for_each_site():
    norm, features = SiteNorm(4, 3), torch.randn(6, 3, 4, 5) * 3 + 1
    norm.weight.data.normal_(), norm.bias.data.normal_()
    sites = torch.tensor([3, 0, 3, 1, 0, 3])
    for site in (0, 1, 3):
        own = norm.weight[site, :, 0], norm.bias[site, :, 0]
        expected = F.batch_norm(features[sites == site], None, None, *own, training=True)
        torch.testing.assert_close(norm(features, sites)[sites == site], expected)


def test_ram_dsir_restores_the_original_from_the_altered_copys_features():
    run, batch, seen = ToyRun(["RAM-DSIR"]), toy_batch(), []
    run.network.encoder.register_forward_pre_hook(lambda _, given: seen.append(given[0]))
    terms, (plain, altered) = run.terms(batch), seen
    assert torch.equal(plain, batch.inputs)
    assert not torch.allclose(altered, plain)
    restored = run.methods["RAMDSIR"].restorer(run.network.encoder(altered), batch.sites, (12, 12))
    scaled = torch.stack([2 * (x - x.min()) / (x.max() - x.min()) - 1 for x in plain])
    errors = [F.mse_loss(restored[s : s + 2], scaled[s : s + 2]) for s in (0, 2, 4)]
    torch.testing.assert_close(terms["restoration"], 0.1 * sum(errors))
    logits = run.network(plain), run.network(altered)
    torch.testing.assert_close(terms["task_altered"], F.cross_entropy(logits[1], batch.labels))
    torch.testing.assert_close(terms["consistency"], 0.5 * consistency(*logits, False))


def test_the_bezier_table_is_scipys_bernstein_curve():
    controls = torch.tensor([[0.8, 0.3], [0.1, 0.6]]).double()
    x, y = (interpolate.BPoly(np.r_[0, c, 1][:, None], [0, 1]) for c in controls.numpy())
    expected = [y(optimize.brentq(lambda t, at=at: x(t) - at, 0, 1)) for at in (0.2, 0.6, 0.8)]
    np.testing.assert_allclose(slaug.bezier_table(controls)[[51, 153, 204]], expected, atol=1e-4)


def test_the_local_view_inverts_the_background_always_and_a_structure_half_the_time():
    ramps = torch.linspace(0, 1, 32).expand(200, 1, 2, 32)
    classes = torch.eye(2, dtype=torch.bool).view(1, 2, 2, 1).expand(200, 2, 2, 32)
    whole, local = (slaug.Remap(1.0, c)(ramps)[0][:, 0].diff() for c in (None, classes))
    assert (whole >= 0).all()
    assert (local[:, 0] <= 0).all()
    assert 0.4 < (local[:, 1].sum(1) > 0).float().mean() < 0.6
    assert (whole.sum(2) > 0.3).all()


def test_the_blend_keeps_the_global_view_where_the_loss_is_sensitive(monkeypatch):
    def flat(self, images, _sites):
        return images if self.classes is None else torch.zeros_like(images)

    monkeypatch.setattr(slaug.Remap, "change", flat)
    run, batch, seen = ToyRun([dict(type="SLAug", cells=12)]), toy_batch(), []
    inputs = batch.inputs.clone().requires_grad_()
    size = torch.autograd.grad(F.cross_entropy(run.network(inputs), batch.labels), inputs)[0].abs()
    share = torch.stack([(one - one.min()) / (one.max() - one.min()) for one in size])
    run.network.encoder.register_forward_pre_hook(lambda _, given: seen.append(given[0]))
    run.terms(batch)
    torch.testing.assert_close(seen[1], share * batch.inputs)


def test_the_puzzles_orders_are_far_apart_and_the_first_is_none():
    orders = distant_orders(30)
    assert orders[0].tolist() == list(range(9))
    assert (orders.sort(1).values == orders[0]).all()
    assert 9 * spatial.distance.pdist(orders, "hamming").min() >= 7


@pytest.mark.parametrize("between", [(), (2,), (2, 3)])
def test_shuffling_moves_whole_tiles_and_leaves_the_remainder(between):
    planes, orders = torch.rand(2, *between, 7, 11), distant_orders(2)[1:]
    expected = planes.clone()

    def tile(number):
        return (
            ...,
            slice(number // 3 * 2, number // 3 * 2 + 2),
            slice(number % 3 * 3, number % 3 * 3 + 3),
        )

    for sample, order in enumerate(orders.tolist()):
        for place, source in enumerate(order):
            expected[sample][tile(place)] = planes[sample][tile(source)]
    assert torch.equal(shuffled(planes, orders), expected)


def test_jigen_shuffles_the_mask_with_its_image_and_names_the_order():
    run, batch, seen = ToyRun([dict(type="JiGen", whole=0)]), toy_batch(), []
    run.network.encoder.register_forward_pre_hook(lambda _, given: seen.append(given[0]))
    terms, method = run.terms(batch), run.methods["JiGen"]
    # The toy network sees each tile by itself, so its loss is that of the unshuffled batch.
    torch.testing.assert_close(terms["task"], run.net.task_loss(batch.inputs, batch.labels))
    fits = [(shuffled(batch.inputs, o.expand(6, 9)) == seen[0]).flatten(1) for o in method.orders]
    drawn = torch.stack(fits).all(2).int().argmax(0)
    assert drawn.all()
    guesses = method.solver(run.network.encoder(seen[0]).mean((2, 3)))
    torch.testing.assert_close(terms["puzzle"], 0.7 * F.cross_entropy(guesses, drawn))
