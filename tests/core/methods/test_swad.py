import itertools

import pytest
import torch
from torch import nn
from torch.nn.utils import parameters_to_vector

from dfq_mm.core.methods.swad import Valley
from tests.core.toy import ToyRun, toy_batch, toy_network


@pytest.mark.parametrize(
    ("losses", "inside"),
    [
        ([9, 5, 1, 1.1, 1.2, 1.3, 2, 2, 2, 1], [2, 3, 4, 5]),
        ([9, 1, 1, 1, 2, 2, 1.2, 2], [1, 2, 3, 4, 5, 6]),
        ([2, 3, 1, 1, 1], [2, 3, 4]),
        ([5, 4, 3, 2, 1], [4]),
    ],
)
def test_the_valley_opens_and_closes_as_published(losses, inside):
    valley = Valley(opening=3, closing=3, tolerance=1.3)
    for stretch, loss in zip(torch.eye(len(losses)), losses, strict=True):
        if not valley.closed:
            valley.add(2 * stretch, 2, loss)
    assert valley.average().tolist() == pytest.approx(
        [(place in inside) / len(inside) for place in range(len(losses))]
    )


def test_the_run_ends_with_the_mean_of_every_step_inside_and_fresh_statistics():
    def start(specs):
        torch.manual_seed(0)
        return ToyRun(specs, toy_network(nn.BatchNorm2d), iterations=12)

    plain, path = start([]), []
    run = start([dict(type="SWAD", every=2, norm_batches=3)])
    run.net.validation_loss = iter([3, 2, 1, 1.1, 1, 5]).__next__
    for batch in map(toy_batch, range(12)):
        run.step(batch)
        plain.step(batch)
        path.append(parameters_to_vector(plain.network.parameters()).detach())
    found = parameters_to_vector(run.network.parameters())
    torch.testing.assert_close(found, torch.stack(path[4:10]).mean(0))
    convolution, norm, _ = run.network.encoder[0]
    inputs = torch.cat([b.inputs for b in itertools.islice(run.net.batches("train"), 3)])
    torch.testing.assert_close(norm.running_mean, convolution(inputs).mean((0, 2, 3)))


def test_frozen_batch_norm_keeps_its_statistics():
    class Frozen(torch.nn.BatchNorm2d):
        def train(self, mode=True):
            return super().train(False)

    run = ToyRun(["SWAD"], toy_network(Frozen), iterations=2)
    norm = run.network.train().encoder[0][1]
    norm.running_mean.fill_(3)
    for seed in range(2):
        run.step(toy_batch(seed))
    assert norm.running_mean.tolist() == [3] * 4
