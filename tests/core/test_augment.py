import numpy as np
import pytest
import torch
from scipy import ndimage

from dfq_mm.core import augment
from dfq_mm.core.augment import build_augmentations
from dfq_mm.engine.loop.sync_probe import SyncProbe

KINDS = sorted(set(augment.__all__) - {"Augmentation", "Stack", "build_augmentations"})


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def batch(*spatial):
    masks = torch.zeros(6, *spatial, dtype=torch.long)
    masks[..., 6:20, 5:16] = 1
    return 0.2 + 0.5 * masks.unsqueeze(1) + 0.05 * torch.rand(6, 3, *spatial), masks


@pytest.mark.parametrize("spatial", [(32, 28), (3, 32, 28)])
@pytest.mark.parametrize("kind", KINDS)
def test_every_augmentation_keeps_the_contract(kind, spatial):
    images, masks = batch(*spatial)
    sites, always = torch.arange(6) % 3, build_augmentations([{"type": kind, "prob": 1}])
    with SyncProbe(images.device) as probe:
        changed, moved = always(images, masks, sites)
    assert probe.obstacle is None
    assert (changed.shape, moved.shape, moved.dtype) == (images.shape, masks.shape, masks.dtype)
    assert 0 <= changed.min() <= changed.max() <= 1
    assert ((changed - images).flatten(1).abs().amax(1) > 1e-5).all()
    assert torch.equal(moved, masks) != always.moves_pixels

    same, unmoved = build_augmentations([{"type": kind, "prob": 0}])(images, masks, sites)
    torch.testing.assert_close(same, images, atol=1e-5, rtol=0)
    assert torch.equal(unmoved, masks)


@pytest.mark.parametrize("kind", ["Flip", "EnlargeAndCrop", "Warp"])
def test_masks_move_with_their_images(kind):
    images, masks = build_augmentations([{"type": kind, "prob": 1}])(*batch(2, 32, 28))
    assert ((images[:, 0] > 0.475) != masks).float().mean() < 0.005


def test_rotation_keeps_a_circle_round_in_an_oblong_image():
    y, x = np.mgrid[:60, :120]
    circle = torch.from_numpy((y - 29.5) ** 2 + (x - 59.5) ** 2 < 400).long().expand(8, -1, -1)
    _, turned = augment.Warp(1, 90, scale=1, shift=0, elastic=0)(circle[:, None].float(), circle)
    assert (turned != circle).float().mean() < 0.005


def test_enlarging_stays_inside_the_image_and_below_the_limit():
    ramp = torch.linspace(0, 1, 64).expand(200, 1, 64, 64)
    span = augment.EnlargeAndCrop(1, 1.5)(ramp)[0][:, 0, 0].diff(dim=-1)[:, 1:-1] * 63
    assert 1 / 1.5 - 1e-3 < span.min() < 0.7 < 0.97 < span.max() < 1 + 1e-3


def test_sharpness_moves_along_scipys_gaussian():
    images = 0.4 + 0.2 * torch.rand(1, 1, 20, 20)
    blurred = ndimage.gaussian_filter(images[0, 0].numpy(), 1.5, mode="nearest", truncate=2)
    change = (augment.Sharpness(1)(images)[0] - images).numpy().ravel()
    assert abs(np.corrcoef(change, (blurred - images.numpy()).ravel())[0, 1]) > 0.9999


def test_amplitude_mixing_takes_low_amplitudes_from_another_site_and_keeps_the_phase():
    images = 0.05 * torch.rand(4, 1, 20, 20).double() + torch.tensor([0.3, 0.3, 0.6, 0.6]).view(
        -1, 1, 1, 1
    )
    mixed, _ = augment.AmplitudeMix(1, band=0.11)(images, sites=torch.tensor([0, 0, 1, 1]))
    gain = np.fft.fft2(mixed.numpy()) / np.fft.fft2(images.numpy())
    assert np.abs(gain.imag).max() < 1e-6 < gain.real.min()
    np.testing.assert_allclose(gain[..., 3:-2, :], 1, atol=1e-6)
    assert (gain.real[:2, 0, 0, 0] > 1.01).all()
    assert (gain.real[2:, 0, 0, 0] < 0.99).all()


def test_slices_share_one_mapping_and_one_bias_field():
    slices = (0.3 + 0.2 * torch.rand(4, 1, 16, 16)).expand(-1, 3, -1, -1)
    steps = [
        {"type": "GIN", "prob": 1, "mix_channels": False},
        {"type": "BiasField", "prob": 1},
        {"type": "Intensity", "prob": 1, "colour": 1},
    ]
    changed, _ = build_augmentations(steps)(slices)
    torch.testing.assert_close(changed[:, 0], changed[:, 2])


def test_a_mistyped_augmentation_is_named():
    with pytest.raises(ValueError, match=r"Bigaug.*BigAug"):
        build_augmentations([{"type": "Bigaug"}])
    with pytest.raises(ValueError, match="degree"):
        build_augmentations([{"type": "Warp", "degree": 3}])


def test_flipping_the_depth_leaves_a_flat_batch_alone():
    images, masks = torch.rand(4, 3, 5, 5), torch.randint(3, (4, 5, 5))
    torch.testing.assert_close(augment.Flip(1, [-3])(images, masks), (images, masks))
