"""One or two odd cases, or one odd small site, do not spoil a plan, and `check` names them."""

import nibabel as nib
import numpy as np
import pytest
from PIL import Image

from dfq_mm.data.checks import check_cases
from dfq_mm.data.layouts import load_cases
from dfq_mm.data.planning.budget import named_budget
from dfq_mm.data.planning.fingerprint import fingerprint
from dfq_mm.data.planning.rules import make_plan
from dfq_mm.data.preprocessing import Preprocessing
from dfq_mm.data.scans import read_case

AFFINE = np.diag([-1.5, -1.5, 3, 1])


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def disc(radius, row=0.5, column=0.5, side=48):
    offsets = np.indices((side, side)) + 0.5 - side * np.reshape((row, column), (2, 1, 1))
    return (np.linalg.norm(offsets, axis=0) < radius).astype(np.uint8)


def shade(mask, rng):
    return (80 + 80 * (mask > 0) + rng.normal(0, 8, mask.shape)).astype(np.uint8)


def ct(mask, rng, organ=60):
    body = np.where(mask > 0, organ, np.where(disc(21), -80, -1000))
    return (body + rng.integers(-3, 4, mask.shape)).astype(np.int16)


def save(path, array, affine=AFFINE):
    path.parent.mkdir(parents=True, exist_ok=True)
    if len(array) > 8:
        Image.fromarray(array).save(path.with_suffix(".png"))
    else:
        nib.save(nib.Nifti1Image(array.T, affine), path.with_suffix(".nii"))


def write(root, cases, site=None):
    """Each case is an image, a mask and perhaps an affine. By default A and B take turns."""
    for number, (image, mask, *affine) in enumerate(cases):
        folder = root / (site or "AB"[number % 2])
        save(folder / "images" / f"{number:02}", image, *affine)
        save(folder / "masks" / f"{number:02}", mask, *affine)
    return root


def pictures(root, masks, rng, site=None):
    return write(root, [(shade(mask, rng), mask) for mask in masks], site)


def planned(root, weights="hub"):
    return make_plan(fingerprint(load_cases(root)), named_budget("quick"), weights)


def warning(root, words):
    found = [text for text in check_cases(load_cases(root)).warnings if words in text]
    assert len(found) == 1
    return found[0]


ORGAN = np.stack([disc(8)] * 4)
LEFT, RIGHT = disc(6, column=0.7), disc(6, column=0.3)


@pytest.mark.parametrize("swapped", [1, 2])
@pytest.mark.parametrize("other", [0, 2], ids=["one organ", "both"])
def test_swapped_masks_do_not_turn_mirroring_on(tmp_path, rng, swapped, other):
    masks = [RIGHT + other * LEFT] * swapped + [LEFT + other * RIGHT] * (16 - swapped)
    write(tmp_path, [(shade(LEFT + RIGHT, rng), mask) for mask in masks])
    assert planned(tmp_path).mirror_axes == (-2,)
    assert f": {', '.join(['A/00', 'B/01'][:swapped])}." in warning(tmp_path, "on the other side")


def test_lesions_on_either_side_are_mirrored_and_not_named(tmp_path, rng):
    places = [
        (row, column) for row in (0.3, 0.7) for column in (0.2, 0.35, 0.65, 0.8) for _ in "AB"
    ]
    pictures(tmp_path, [disc(5, *place) for place in places], rng)
    assert planned(tmp_path).mirror_axes == (-1, -2)
    assert not [text for text in check_cases(load_cases(tmp_path)).warnings if "side" in text]


def classes(root, images_by_class, site):
    for name, images in images_by_class.items():
        for number, image in enumerate(images):
            save(root / site / name / f"{name}{number}", image)
    return root


def test_a_small_site_that_looks_symmetric_does_not_turn_mirroring_on(tmp_path, rng):
    write(tmp_path, [(shade(disc(12, 0.25), rng), disc(4)) for _ in range(16)])
    write(tmp_path, [(shade(disc(12, row), rng), disc(4)) for row in (0.25, 0.75)], "C")
    assert planned(tmp_path).mirror_axes == (-1,)


@pytest.mark.parametrize("radius", [2, 10])
def test_classes_that_differ_by_their_side_are_not_mirrored(tmp_path, rng, radius):
    def shown(column):
        return shade(disc(10), rng) + 30 * disc(radius, column=column)

    for site in "AB":
        one, other = ([shown(column) for _ in range(6)] for column in (0.2, 0.8))
        classes(tmp_path, {"one": one, "other": other}, site)
    classes(tmp_path, {"one": [shown(0.2), shown(0.8)], "other": [shown(0.2), shown(0.8)]}, "C")
    assert planned(tmp_path).mirror_axes == (-2,)


@pytest.mark.parametrize(
    ("names", "axes"),
    [
        (("left_eye", "right_eye"), (-2,)),
        (("eyeLeft", "eyeRight"), (-2,)),
        (("Eye_L", "Eye_R"), (-2,)),
        (("L_eye", "R_eye"), (-2,)),
        (("bright", "cleft"), (-1, -2)),
    ],
)
def test_classes_that_are_named_for_a_side_are_not_mirrored(tmp_path, rng, names, axes):
    for site in "AB":
        classes(tmp_path, {name: [shade(disc(9), rng) for _ in "123"] for name in names}, site)
    assert planned(tmp_path).mirror_axes == axes


def test_a_site_without_its_intercept_gets_no_shared_window(tmp_path, rng):
    write(tmp_path, [(ct(ORGAN, rng), ORGAN) for _ in range(8)])
    write(tmp_path, [(ct(ORGAN, rng) + 1024, ORGAN) for _ in range(2)], "Porto")
    preprocessing = Preprocessing.from_dict(planned(tmp_path).preprocessing)
    first, *_, porto = (preprocessing.images(read_case(c)) for c in load_cases(tmp_path).cases)
    np.testing.assert_allclose(porto, first, atol=0.02)
    assert "site Porto" in warning(tmp_path, "not in Hounsfield units")


def test_one_scan_without_its_intercept_and_one_with_metal_leave_the_window(tmp_path, rng):
    images = [ct(ORGAN, rng) + 1024, ct(ORGAN, rng, 3000), *(ct(ORGAN, rng) for _ in range(6))]
    write(tmp_path, [(image, ORGAN) for image in images])
    assert planned(tmp_path).preprocessing["window"] == (-43, 163)
    assert "of A/00 are" in warning(tmp_path, "not in Hounsfield units")


def test_a_window_holds_both_of_two_phases_whichever_has_one_case_more(tmp_path, rng):
    write(tmp_path, [(ct(ORGAN, rng, organ), ORGAN) for organ in [40, 400] * 4 + [40]])
    assert planned(tmp_path).preprocessing["window"] == (-63, 503)


def test_a_window_holds_a_small_site_with_contrast(tmp_path, rng):
    write(tmp_path, [(ct(ORGAN, rng, 40), ORGAN) for _ in range(14)])
    write(tmp_path, [(ct(ORGAN, rng, 400), ORGAN) for _ in range(3)], "C")
    assert planned(tmp_path).preprocessing["window"] == (-63, 503)


def test_empty_masks_do_not_set_the_window(tmp_path, rng):
    write(tmp_path, [(ct(mask, rng, 400), mask) for mask in [ORGAN] * 3 + [0 * ORGAN] * 4])
    assert planned(tmp_path).preprocessing["window"] == (297, 503)


def test_subtraction_mri_is_not_ct(tmp_path, rng):
    images = [gain * (600.0 * ORGAN + rng.normal(0, 50, ORGAN.shape)) for gain in (1, 6, 1, 6)]
    for image in images:
        image[0, 0, :6] = -1000
    write(tmp_path, [(image.astype(np.int16), ORGAN) for image in images])
    assert planned(tmp_path).preprocessing["normalization"] == "percentile"


@pytest.mark.parametrize(
    ("affine", "words"),
    [
        (np.eye(4), "lost their geometry"),
        (np.diag([-1.0, -1, 1, 1]), "lost their geometry"),
        (np.eye(4) + 9 * np.eye(4, k=3), "lost their geometry"),
        (np.diag([-150.0, -150, 300, 1]), "larger or smaller"),
        (np.diag([-3, -1.5, 1.5, 1]), "along another axis"),
    ],
)
def test_a_scan_with_odd_geometry_is_named_and_moves_no_resolution(tmp_path, rng, affine, words):
    cases = [(ct(ORGAN, rng), ORGAN) for _ in range(4)]
    write(tmp_path, [(ct(ORGAN, rng), ORGAN, affine), *cases])
    settings = planned(tmp_path, "none").preprocessing
    assert (settings["spacing"], settings["slice_distance"]) == (1.5, 3)
    assert warning(tmp_path, words).endswith(": A/00.")


def test_one_millimetre_scans_among_their_like_are_not_named(tmp_path, rng):
    affines = [np.diag([-side, -side, 1, 1]) + 9 * np.eye(4, k=3) for side in (1, 0.9, 0.9, 1.1)]
    write(tmp_path, [(ct(ORGAN, rng), ORGAN, affine) for affine in affines])
    assert not [text for text in check_cases(load_cases(tmp_path)).warnings if "spacing" in text]


def test_one_scan_with_no_spacing_leaves_the_others_in_millimetres(tmp_path, rng):
    write(tmp_path, [(ct(ORGAN, rng), ORGAN) for _ in range(4)])
    for folder, array in (("images", ct(ORGAN, rng)), ("masks", ORGAN)):
        header = b"NRRD0004\ntype: short\ndimension: 3\nsizes: 48 48 4\n"
        content = header + b"endian: little\nencoding: raw\n\n" + array.astype("<i2").tobytes()
        (tmp_path / "A" / folder / "09.nrrd").write_bytes(content)
    assert planned(tmp_path, "none").preprocessing.get("spacing") == 1.5
    assert warning(tmp_path, "state no spacing").endswith(": A/09.")


def test_a_stray_class_changes_neither_resolution_nor_network_nor_loss(tmp_path, rng):
    organ = disc(30, side=160)
    stray = organ.copy()
    stray[80, 80] = 2
    clean = planned(pictures(tmp_path / "clean", [organ] * 8, rng))
    odd = planned(pictures(tmp_path / "odd", [stray, stray, *[organ] * 6], rng))
    assert (odd.preprocessing, odd.network) == (clean.preprocessing, clean.network)
    assert odd.regions is None
    assert "A/00, B/01" in warning(tmp_path / "odd", "class_2 is only in")


def test_a_class_of_one_or_two_cases_does_not_turn_mirroring_off(tmp_path, rng):
    speck = disc(10) + 2 * disc(2, 0.15, 0.15)
    assert planned(pictures(tmp_path / "a", [speck, *[disc(10)] * 15], rng)).mirror_axes == (-1, -2)
    for site in "AB":
        usual = {
            name: [shade(disc(size), rng) for _ in range(8)] for name, size in [("x", 6), ("y", 9)]
        }
        classes(tmp_path / "b", usual | {"rare": [shade(disc(9, 0.3, 0.3), rng)]}, site)
    assert planned(tmp_path / "b").mirror_axes == (-1, -2)


def test_a_stray_blob_does_not_take_vessels_their_resolution(tmp_path, rng):
    lines = (np.indices((96, 96))[0] % 16 < 2).astype(np.uint8)
    blob = np.maximum(lines, 2 * disc(12, side=96))
    odd = planned(pictures(tmp_path / "odd", [blob, *[lines] * 7], rng))
    assert (
        odd.preprocessing == planned(pictures(tmp_path / "clean", [lines] * 8, rng)).preprocessing
    )


def test_one_large_picture_does_not_make_cameras_into_crops(tmp_path, rng):
    masks = [disc(12, side=192), *[disc(12)] * 7]
    assert "zoom" not in planned(pictures(tmp_path, masks, rng)).preprocessing


def test_one_mask_inside_out_leaves_the_regions(tmp_path, rng):
    outer, inner = disc(16), disc(7)
    pictures(tmp_path, [2 * outer - inner, *[outer + inner] * 7], rng)
    assert planned(tmp_path).regions == [[1, 2], [2]]
    assert ": A/00." in warning(tmp_path, "inside out")


def test_one_inverted_mask_is_named_and_moves_no_resolution(tmp_path, rng):
    organ = disc(12, side=160)
    clean = planned(pictures(tmp_path / "clean", [organ] * 4, rng))
    odd = planned(pictures(tmp_path / "odd", [1 - organ, *[organ] * 11], rng))
    assert (odd.preprocessing, odd.network) == (clean.preprocessing, clean.network)
    assert "00.png" in warning(tmp_path / "odd", "every corner")


def test_one_deep_or_colour_picture_changes_neither_scaling_nor_augmentation(tmp_path, rng):
    grey = [shade(disc(9), rng) for _ in range(8)]
    pink = (grey[1][..., None] * np.array([1, 0.6, 0.9]) + 60).astype(np.uint8)
    images = [grey[0] * np.uint16(16), pink, *grey[2:]]
    plan = planned(write(tmp_path, [(image, disc(9)) for image in images]))
    assert plan.preprocessing["normalization"] == "auto"
    assert plan.augmentations[1:] == [dict(type="BigAug", colour=False)]
    assert warning(tmp_path, "bit depth").endswith(": A/00.")


def test_a_small_grey_site_does_not_stop_stain_jitter(tmp_path, rng):
    def stained():
        return (shade(disc(9), rng)[..., None] * np.array([1, 0.6, 0.9]) + 60).astype(np.uint8)

    write(tmp_path, [(stained(), disc(9)) for _ in range(8)])
    pictures(tmp_path, [disc(9)] * 2, rng, "C")
    assert "StainJitter" in [step["type"] for step in planned(tmp_path).augmentations]


@pytest.mark.parametrize(
    ("sites", "weights"),
    [
        ([dict(a=6, b=6), dict(a=6, b=6, c=1)], None),
        ([dict(a=9, b=3), dict(a=9, b=3, c=1)], [0.667, 2, 1]),
        ([dict(a=8, b=8), dict(a=8, b=8), dict(a=2)], None),
        ([dict(a=15), dict(a=15), dict(b=3)], [0.683, 1.864]),
    ],
)
def test_no_class_weight_lets_a_few_pictures_fill_the_loss(tmp_path, rng, sites, weights):
    for site, counts in zip("ABC", sites, strict=False):
        images = {name: [shade(disc(9), rng) for _ in range(n)] for name, n in counts.items()}
        classes(tmp_path, images, site)
    assert planned(tmp_path).class_weights == (weights and pytest.approx(weights, abs=0.01))


@pytest.mark.parametrize(("split", "cleans"), [(1, True), (4, False)])
def test_cleaning_is_tried_despite_one_split_mask_but_not_on_mixed_evidence(
    tmp_path, rng, split, cleans
):
    pictures(tmp_path, [LEFT + RIGHT] * split + [LEFT] * (16 - split), rng)
    assert planned(tmp_path).try_largest_component == cleans


@pytest.mark.parametrize("weights", ["hub", "none"])
@pytest.mark.parametrize("tiny", [8, 3], ids=["all", "some"])
def test_tiny_lesions_in_a_large_organ_keep_their_pixels(tmp_path, rng, weights, tiny):
    masks = np.zeros((8, 256, 256), np.uint8)
    masks[:, 48:208, 48:208] = 1
    for number, mask in enumerate(masks):
        side = 2 if number < tiny else 20
        mask[100 + number :, 90 + number :][:side, :side] = 2
    plan = planned(pictures(tmp_path, masks, rng), weights)
    preprocessing = Preprocessing.from_dict(plan.preprocessing)
    scan = read_case(load_cases(tmp_path).cases[0])
    assert min((preprocessing.masks(mask, scan) == 2).sum() for mask in masks[:tiny]) >= 4


def test_sagittal_volumes_are_measured_in_their_plane_and_not_mirrored(tmp_path, rng):
    sagittal = np.array([[0, 0, 4, 0], [-1, 0, 0, 0], [0, -1, 0, 0], [0, 0, 0, 1.0]])
    plan = planned(write(tmp_path, [(ct(ORGAN, rng), ORGAN, sagittal) for _ in range(4)]), "none")
    assert (plan.preprocessing["slice_distance"], plan.preprocessing["size"]) == (4, (48, 48))
    assert (plan.preprocessing["slice_planes"], plan.mirror_axes) == (["sagittal"], ())


@pytest.mark.parametrize(
    ("radii", "small", "is_kept"),
    [((14, 20, 28), 4, True), ((14, 20, 28), 1.5, False), ((20, 21, 22), 4, False)],
    ids=["lesions", "specks", "islands of an organ"],
)
def test_a_small_lesion_beside_a_large_one_keeps_its_pixels(tmp_path, rng, radii, small, is_kept):
    def shrinkage(name, radius):
        masks = [disc(r, 0.2, 0.2, 320) | disc(radius, 0.8, 0.8, 320) for r in radii * 4]
        for mask in masks:
            mask[-1, -1] = 1  # So that the class spans as much with and without.
        settings = planned(pictures(tmp_path / name, masks, rng), "none").preprocessing
        return 320 / settings["long_side"]

    with_small, without = shrinkage("with", small), shrinkage("without", 0)
    assert without > 4
    assert with_small < 3 if is_kept else with_small == pytest.approx(without, rel=0.1)
