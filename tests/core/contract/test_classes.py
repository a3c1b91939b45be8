from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy import ndimage

from dfq_mm.core.contract.classes import edge_and_ring, members


def host(sigmoid, outputs):
    classifier = torch.nn.Conv2d(1, outputs, 1)
    return SimpleNamespace(sigmoid=sigmoid, classifier=classifier, targets=lambda labels: labels)


def test_regions_get_a_background_and_ignored_pixels_belong_nowhere():
    regions = torch.tensor([[[[0, 1, 1, -1]], [[0, 0, 1, -1]]]])
    found = members(host(True, 2), regions, (1, 4))[0, :, 0]
    assert found.tolist() == [[1, 0, 0, 0], [0, 1, 1, 0], [0, 0, 1, 0]]


@pytest.mark.parametrize("depth", [(), (3,)])
def test_edges_and_rings_are_scipys_within_each_plane(depth):
    rng = np.random.default_rng(0)
    mask = np.zeros((*depth, 14, 16), bool)
    mask[..., 4:9, :7] = mask[..., 2:11, 5:9] = True
    mask[(0,) * len(depth) + (6, 3)] = False
    features = rng.normal(size=(2, 4, *mask.shape))
    labels = torch.from_numpy(np.stack([mask, np.zeros_like(mask)])).long()
    points, sides = edge_and_ring(host(False, 2), labels, torch.from_numpy(features), 2)
    square = np.ones((*[1] * len(depth), 3, 3), bool)
    edge = mask & ~ndimage.binary_erosion(mask, square, border_value=1)
    ring = ndimage.binary_dilation(mask, square, iterations=2) & ~mask
    np.testing.assert_allclose(points[:2], [features[0][:, band].mean(1) for band in (edge, ring)])
    assert sides.tolist() == [0, 1, -1, -1]
