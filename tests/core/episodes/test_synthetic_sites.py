import numpy as np
import pytest
import torch
from scipy import ndimage

from dfq_mm.core.augment import LabelContrast
from dfq_mm.core.episodes.synthetic_sites import synthetic_site
from dfq_mm.engine.loop.sync_probe import SyncProbe


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def dark_lesions(count, channels, *depth):
    masks = torch.zeros(count, *depth, 24, 24, dtype=torch.long)
    masks[..., 8:16, 8:16] = 1
    images = 0.6 - 0.3 * masks.unsqueeze(1) + 0.02 * torch.randn(count, 1, *depth, 24, 24)
    return images.repeat_interleave(channels, 1), masks


@pytest.mark.parametrize("depth", [(), (4,)])
@pytest.mark.parametrize("alteration", ["grey", "contrast"])
def test_slices_change_alike_and_sequences_each_in_their_own_way(alteration, depth):
    images, masks = dark_lesions(32, 6, *depth)
    with SyncProbe(images.device) as probe:
        changed, same_masks = synthetic_site(alteration, 0.5, 2)(images, masks)
    assert probe.obstacle is None
    assert torch.equal(same_masks, masks)
    means = changed.flatten(2).mean(2).view(32, 2, 3)
    assert means.std(2).max() < 0.005
    assert (means[:, 0] - means[:, 1]).abs().mean() > 0.03


@pytest.mark.parametrize(
    ("alteration", "least", "most"), [("colour", 0, 0), ("grey", 0, 0), ("contrast", 0.2, 0.5)]
)
def test_only_another_contrast_makes_a_dark_structure_bright(alteration, least, most):
    images, masks = dark_lesions(200, 1)
    changed = synthetic_site(alteration, 0.5, 1)(images, masks)[0][:, 0]
    inside, around = changed[:, 10:14, 10:14], changed[:, 10:14, 2:6]
    assert least <= ((inside - around).mean((1, 2)) > 0).float().mean() <= most


def test_each_label_gets_one_gain_and_offset_with_blurred_edges():
    masks = torch.zeros(1, 12, 12, dtype=torch.long)
    masks[:, 2:7], masks[:, 7:] = 3, 255
    images = 0.45 + 0.1 * torch.rand(1, 1, 12, 12, dtype=torch.float64)
    changed = LabelContrast(1, 0.3)(images, masks)[0][0, 0].numpy()
    plane = images[0, 0].numpy() - images.mean().item()
    fields = np.empty((2, 12, 12))
    for rows, inner in ((slice(2), 0), (slice(2, 7), 4), (slice(7, 12), 10)):
        gain, offset = np.polyfit(plane[inner], changed[inner] - images.mean().item(), 1)
        fields[:, rows] = np.reshape([np.log(gain), offset], (2, 1, 1))
    assert np.abs(fields).max() <= 0.3
    assert len(np.unique(fields.round(6))) == 6
    gain, offset = ndimage.uniform_filter(fields, (0, 3, 3), mode="nearest")
    np.testing.assert_allclose(changed, plane * np.exp(gain) + images.mean().item() + offset)
