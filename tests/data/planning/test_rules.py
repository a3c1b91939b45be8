"""What the rules make of data sets whose right plan is known."""

from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from dfq_mm.data.layouts import load_cases
from dfq_mm.data.planning.budget import named_budget
from dfq_mm.data.planning.fingerprint import fingerprint
from dfq_mm.data.planning.rules import make_plan
from dfq_mm.data.planning.shapes import measure_shapes
from dfq_mm.data.preprocessing import Preprocessing
from dfq_mm.data.scans import read_case, scan_from_array, write_mask, write_volume


def disc(side, radius, centre=(0.5, 0.5)):
    offsets = np.indices((side, side)) + 0.5 - side * np.reshape(centre, (2, 1, 1))
    return np.linalg.norm(offsets, axis=0) < radius


def write(root, cases, spacing=None):
    """Cases are (image, mask): pictures in 0..1, or with a spacing volumes."""
    for number, (image, mask) in enumerate(cases):
        site = root / "AB"[number % 2]
        for folder in ("images", "masks"):
            (site / folder).mkdir(parents=True, exist_ok=True)
        scan = scan_from_array(image, spacing)
        suffix = ".nii" if spacing else ".png"
        if spacing:
            write_volume(site / "images" / f"{number}.nii", image.astype(np.float32), scan)
        else:
            picture = Image.fromarray((255 * image.clip(0, 1)).astype(np.uint8))
            picture.save(site / "images" / f"{number}.png")
        write_mask(site / "masks" / f"{number}{suffix}", mask.astype(np.uint8), scan)
    return root


def pictures(root, masks):
    rng = np.random.default_rng(0)
    return write(root, [(0.3 + 0.3 * (m > 0) + rng.normal(0, 0.05, m.shape), m) for m in masks])


def planned(root, budget="quick"):
    return make_plan(fingerprint(load_cases(root)), named_budget(budget))


def test_a_strips_width_and_a_rings_content_are_measured():
    mask = np.zeros((1, 100, 300), np.uint8)
    mask[0, :, :100] = disc(100, 30).astype(np.uint8) + disc(100, 12)
    mask[0, 10:20, 110:290] = 3
    shapes = measure_shapes(mask, (0.5, 0.5))
    assert [shape.within for shape in shapes.values()] == [0, 1, 0]
    assert shapes[1].share == pytest.approx(np.pi * 30**2 / mask.size, rel=0.02)
    assert (shapes[3].thickness, shapes[3].extent) == pytest.approx((5, 90), rel=0.05)
    assert shapes[3].position.centre == pytest.approx((-0.35, 1 / 6))


def test_thin_structures_keep_the_stored_resolution_and_thick_ones_do_not(tmp_path):
    lines = np.indices((256, 256))[0] % 32 < 2
    thin = planned(pictures(tmp_path / "thin", [lines] * 4))
    thick = planned(pictures(tmp_path / "thick", [disc(256, 70)] * 4))
    assert thin.preprocessing["long_side"] >= 256
    assert thick.preprocessing["long_side"] == thick.preprocessing["size"][0] < 256
    assert (thin.try_largest_component, thick.try_largest_component) == (False, True)


def test_cameras_share_a_field_of_view_and_crops_a_magnification(tmp_path):
    sides = (64, 100, 150, 256)
    cameras = planned(pictures(tmp_path / "cameras", [disc(side, side / 4) for side in sides]))
    crops = planned(pictures(tmp_path / "crops", [disc(side, 20) for side in sides]))
    assert "long_side" in cameras.preprocessing
    assert "zoom" in crops.preprocessing.keys() - cameras.preprocessing.keys()


def test_left_and_right_organs_are_never_mirrored(tmp_path):
    pair = disc(64, 8, (0.5, 0.3)) + 2 * disc(64, 8, (0.5, 0.7))
    plan = planned(pictures(tmp_path / "pair", [np.roll(pair, n, 0) for n in range(-3, 3)]))
    assert plan.mirror_axes == (-2,)
    assert plan.augmentations[0] == dict(type="Flip", axes=[-2])
    assert plan.regions is None


def test_anatomy_with_a_top_is_not_turned_upside_down(tmp_path):
    assert planned(pictures(tmp_path, [disc(64, 12, (0.25, 0.5))] * 4)).mirror_axes == (-1,)


def test_nested_structures_become_regions(tmp_path):
    plan = planned(pictures(tmp_path, [disc(64, 20).astype(int) + disc(64, 8)] * 4))
    assert (plan.regions, plan.mirror_axes) == ([[1, 2], [2]], (-1, -2))


def test_padding_and_metal_do_not_change_what_an_organ_looks_like_in_ct(tmp_path):
    organ = np.stack([disc(32, 6)] * 6)
    body = np.where(organ, 60.0, np.where(disc(32, 13), -50, -1024))
    padded, metal = np.where(disc(32, 16), body, -3024), body.copy()
    metal[0, 16, 16] = 30000
    root = write(tmp_path, [(image, organ) for image in (body, padded, metal, body)], (3, 1, 1))
    preprocessing = Preprocessing.from_dict(planned(root).preprocessing)
    first, *others = (preprocessing.images(read_case(case))[3] for case in load_cases(root).cases)
    assert 0.3 < first.max() < 0.7
    np.testing.assert_array_equal(others, [first] * 3)


def test_mri_is_scaled_by_percentiles_and_resampled_in_millimetres(tmp_path):
    organ = np.stack([disc(200, 50)] * 5)
    settings = planned(
        write(tmp_path, [(900.0 * organ + 9, organ)] * 2, (4, 0.5, 0.5))
    ).preprocessing
    assert (settings["normalization"], settings["slice_distance"]) == ("percentile", 4)
    assert settings["spacing"] * settings["size"][0] == pytest.approx(100, rel=0.01)


def test_only_stained_tissue_gets_stain_jitter(tiny_sites):
    for kind, stained in (("histology", True), ("fundus", False)):
        names = [step["type"] for step in planned(tiny_sites(kind)).augmentations]
        assert ("StainJitter" in names) == stained


def test_full_grows_with_the_device_and_quick_does_not():
    small, large = named_budget("full", 4 << 30), named_budget("full", 80 << 30)
    assert small.batch * small.side**2 < large.batch * large.side**2
    assert named_budget("quick", 80 << 30) == named_budget("quick")


def test_a_structure_on_one_side_of_a_symmetric_body_is_not_mirrored(tmp_path):
    left, right = (disc(64, 6, (0.5, side)) for side in (0.3, 0.7))
    assert planned(write(tmp_path, [(0.8 * (left | right), left)] * 4)).mirror_axes == (-2,)


def test_a_small_organ_does_not_take_a_large_ones_surroundings(tmp_path):
    organs = disc(256, 60) + 2 * disc(256, 3, (0.1, 0.5))
    plan = planned(pictures(tmp_path, [organs] * 2))
    assert plan.preprocessing["size"][0] * 256 / plan.preprocessing["long_side"] > 110


def test_a_budget_bounds_the_pixels_of_a_scan(tmp_path):
    found = fingerprint(load_cases(pictures(tmp_path, [disc(256, 3)] * 2)))
    plan = make_plan(found, replace(named_budget("quick"), scan_pixels=100**2))
    assert plan.preprocessing["long_side"] == 100
    assert "too slow for this budget" in plan.reasons["geometry"]
