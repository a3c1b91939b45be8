"""Masks as painting tools, converters and scripts really save them."""

import json
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image
from scipy import ndimage

from dfq_mm.data.cases import Case
from dfq_mm.data.checks import check_cases
from dfq_mm.data.errors import InputError
from dfq_mm.data.labels import LabelScheme
from dfq_mm.data.layouts import load_cases
from dfq_mm.data.prepared import prepare_cases
from dfq_mm.data.preprocessing import Preprocessing
from dfq_mm.data.scans import read_mask, read_scan
from dfq_mm.metrics.scoring import score_folder
from tests.data.readers.test_pictures import STORED, exif
from tests.data.scan_files import noise, save_picture, save_volume

SHAPE = (48, 56)
FIRST, SECOND = np.zeros((2, *SHAPE), bool)
FIRST[10:30, 13:35] = SECOND[34:44, 5:21] = True
BOTH = (FIRST + 2 * SECOND).astype(np.uint8)
WHITE = FIRST * np.uint8(255)
TWO = ("background", "lesion")
RED, GREEN, BLACK = (255, 0, 0), (0, 255, 0), (0, 0, 0)


def mask_path(root, name, shape=SHAPE):
    """Where the mask of a new case goes."""
    stem = Path(name).stem
    save_picture(
        root / f"A/images/{stem}.png", noise(shape, np.uint8, 256, seed=list(stem.encode()))
    )
    (root / "A/masks").mkdir(exist_ok=True)
    return root / "A/masks" / name


def classes_of(root, labels=None):
    """Each case's classes, as training reads them."""
    table = load_cases(root)
    report = check_cases(table, labels)
    report.raise_errors()
    return [report.labels.read(case, read_scan(case.image)) for case in table.cases]


def best_dice(classes, truth):
    parts = [classes == index for index in np.unique(classes)]
    return max(2 * (part & truth).sum() / (part.sum() + truth.sum()) for part in parts)


def blurred(array, axes=(0, 1)):
    return np.rint(ndimage.uniform_filter(array.astype(float), 3, axes=axes)).astype(np.uint8)


def save_indices(path, indices, colours, **options):
    image = Image.fromarray(indices.astype(np.uint8))
    image.putpalette(np.ravel(colours).tolist())
    image.save(path, **options)


@pytest.mark.parametrize(
    "colours", [(GREEN, RED), ((128, 0, 0), (0, 128, 0)), ((128,) * 3, (255,) * 3)]
)
def test_a_jpeg_keeps_its_classes_at_any_quality(tmp_path, colours):
    for quality in (75, 90, 98):
        rgb = np.uint8([BLACK, *colours])[BOTH]
        save_picture(mask_path(tmp_path, f"{quality}.jpg"), rgb, quality=quality)
    named = {"#{:02x}{:02x}{:02x}".format(*colour): i for i, colour in enumerate(colours, 1)}
    for classes in classes_of(tmp_path) + classes_of(tmp_path, LabelScheme((*TWO, "x"), named)):
        assert np.unique(classes).tolist() == [0, 1, 2]
        assert min(best_dice(classes, FIRST), best_dice(classes, SECOND)) > 0.97


@pytest.mark.parametrize("form", ["jpg", "misnamed", "saved again", "webp", "red"])
def test_ringing_is_not_foreground(tmp_path, form):
    path = mask_path(
        tmp_path, {"jpg": "1.jpg", "webp": "1.webp", "red": "1.jpg"}.get(form, "1.png")
    )
    array = np.uint8([BLACK, RED])[FIRST * 1] if form == "red" else WHITE
    save_picture(path, array, format="WEBP" if form == "webp" else "JPEG", quality=80)
    if form == "saved again":
        save_picture(path, np.array(Image.open(path)))
    for labels in (None, LabelScheme(TWO, "binary")):
        np.testing.assert_array_equal(classes_of(tmp_path, labels), [FIRST])


def test_class_indices_in_a_jpeg_are_refused(tmp_path):
    save_picture(mask_path(tmp_path, "1.jpg"), BOTH)
    with pytest.raises(InputError, match=r"1\.jpg.*JPEG's lossy"):
        classes_of(tmp_path)


@pytest.mark.parametrize("label_map", ["guessed", "binary", None, {255: 1, "other": 0}])
def test_smoothed_edges_are_cut_at_half(tmp_path, label_map):
    save_picture(mask_path(tmp_path, "1.png"), blurred(WHITE))
    (classes,) = classes_of(
        tmp_path, None if label_map == "guessed" else LabelScheme(TWO, label_map)
    )
    assert classes.sum() == 436
    np.testing.assert_array_equal(classes, blurred(WHITE) > 127)


@pytest.mark.parametrize("seed", range(12))
def test_any_shape_smoothed_in_any_way_is_one_class(tmp_path, seed):
    field = ndimage.gaussian_filter(noise((192, 224), float, seed=seed), 12)
    large = Image.fromarray((field > np.quantile(field, 0.7)) * np.uint8(255))
    filters = (Image.BOX, Image.BILINEAR, Image.BICUBIC, Image.LANCZOS)
    soft = np.array(large.resize(SHAPE[::-1], filters[seed % 4]))
    soft = ndimage.gaussian_filter(soft, seed // 4 * 0.8)
    save_picture(mask_path(tmp_path, "1.png"), soft)
    np.testing.assert_array_equal(classes_of(tmp_path), [soft > 127])


@pytest.mark.parametrize("form", ["red", "alpha", "red with alpha", "palette", "16-bit"])
def test_smoothed_edges_in_other_forms(tmp_path, form):
    soft, path = blurred(WHITE), mask_path(tmp_path, "1.png")
    if form == "palette":
        save_indices(path, soft // 28, [(min(28 * i, 255), 0, 0) for i in range(10)])
    else:
        layers = {
            "red": [soft, 0 * soft, 0 * soft],
            "alpha": [0 * soft, soft],
            "red with alpha": [(soft > 0) * np.uint8(255), 0 * soft, 0 * soft, soft],
            "16-bit": [soft * np.uint16(256)],
        }
        save_picture(path, np.dstack(layers[form]).squeeze())
    np.testing.assert_array_equal(classes_of(tmp_path), [soft > 127])


@pytest.mark.parametrize("colours", [(GREEN, RED), ((128,) * 3, (255,) * 3)])
def test_a_smoothed_edge_gains_no_rim_of_another_class(tmp_path, colours):
    save_picture(mask_path(tmp_path, "1.png"), blurred(np.uint8([BLACK, *colours])[BOTH]))
    np.testing.assert_array_equal(classes_of(tmp_path), [ndimage.median_filter(BOTH, 3)])


@pytest.mark.parametrize("axes", [(1, 2), (0, 1, 2)])
@pytest.mark.parametrize("as_fractions", [False, True])
def test_a_smoothed_volume_is_cut_at_half(tmp_path, axes, as_fractions):
    soft = blurred(np.stack([WHITE * (0 < z < 4) for z in range(6)]), axes)
    save_volume(tmp_path / "A/images/1.nii", noise(soft.shape))
    save_volume(tmp_path / "A/masks/1.nii", soft / np.float32(255) if as_fractions else soft, "LAS")
    np.testing.assert_array_equal(classes_of(tmp_path), [soft > 127])


@pytest.mark.parametrize("smooth", [blurred, lambda a: ndimage.gaussian_filter(a, 1)])
def test_a_small_grey_class_is_not_taken_for_a_faded_speck(tmp_path, smooth):
    speck, spot = WHITE.copy(), WHITE.copy()
    speck[36:38, 8:10], spot[36:40, 8:13] = 255, 128
    save_picture(mask_path(tmp_path, "1.png"), smooth(speck))
    np.testing.assert_array_equal(classes_of(tmp_path), [smooth(speck) > 127])
    save_picture(mask_path(tmp_path, "1.png"), smooth(spot))
    with pytest.raises(InputError, match="smoothing has blurred"):
        classes_of(tmp_path)


def label_maps_like_ramps():
    rows, columns = np.indices(SHAPE)
    yield np.maximum(abs(rows - 24), abs(columns - 28)).clip(8, 14) - 8  # rings one pixel wide
    yield np.hypot(rows - 24, columns - 28).astype(int).clip(8, 14) - 8
    yield (rows + 3 * np.sin(columns / 5)).astype(int).clip(20, 26) - 20  # thin layers
    yield FIRST * ((columns - 13) // 4 + 1)
    yield np.where((rows == 9) & (columns % 8 == 0), columns // 8, 0)  # landmarks
    yield np.where((rows == 10) & (columns == 20), 1, FIRST * 3 + SECOND * 2)


@pytest.mark.parametrize("indices", [*label_maps_like_ramps()])
def test_a_label_map_may_look_like_a_ramp(tmp_path, indices):
    indices = indices if indices.flat[0] == 0 else indices.max() - indices
    save_picture(mask_path(tmp_path, "1.png"), np.uint8([0, 28, 57, 85, 113, 170, 255])[indices])
    np.testing.assert_array_equal(classes_of(tmp_path), [indices])


def test_labels_that_list_every_value_get_them(tmp_path):
    save_picture(mask_path(tmp_path, "1.png"), blurred(WHITE))
    labels = LabelScheme(TWO, dict.fromkeys((28, 57, 85, 113, 170, 255), 1))
    np.testing.assert_array_equal(classes_of(tmp_path, labels), [blurred(WHITE) > 0])


@pytest.mark.parametrize("first", [(120, 120, 120), BLACK, (255, 255, 255)])
def test_a_palettes_indices_do_not_depend_on_the_classes_that_a_case_has(tmp_path, first):
    masks = [BOTH, 0 * BOTH, 2 * SECOND]
    for number, indices in enumerate(masks):
        save_indices(mask_path(tmp_path, f"{number}.png"), indices, [first, RED, (99, 99, 99)])
    np.testing.assert_array_equal(classes_of(tmp_path), masks)


def test_black_and_white_in_a_systems_palette_stay_so(tmp_path):
    Image.fromarray(WHITE).convert("RGB").convert("P").save(path := mask_path(tmp_path, "1.png"))
    np.testing.assert_array_equal(read_mask(path, read_scan(path)), WHITE)


def test_palettes_that_were_numbered_anew_are_refused(tmp_path):
    save_indices(mask_path(tmp_path, "1.png"), BOTH, [BLACK, RED, GREEN])
    save_indices(mask_path(tmp_path, "2.png"), SECOND, [BLACK, GREEN])
    with pytest.raises(InputError, match=r"#00ff00 .*1\.png, .*2\.png"):
        classes_of(tmp_path)
    assert classes_of(tmp_path, LabelScheme(TWO, "binary"))[1].sum() == SECOND.sum()


@pytest.mark.parametrize(
    "colours",
    [
        [(0, 0, 0, 0), (*RED, 255), (*RED, 0)],
        [(0, 0, 0, 255), (*RED, 255), (*GREEN, 0)],
        [(255, 255, 255, 0), (*RED, 90), (*RED, 0)],
        [(255, 255, 255, 0), (*BLACK, 255), (*BLACK, 0)],
        [(0, 0), (255, 255), (255, 0)],
    ],
)
@pytest.mark.parametrize("form", ["png", "tif", "16-bit", "palette"])
def test_what_is_transparent_was_erased(tmp_path, colours, form):
    path, table = mask_path(tmp_path, "1.tif" if form == "tif" else "1.png"), np.uint8(colours)
    if form == "16-bit":
        path.write_bytes(imagecodecs.png_encode(table[BOTH] * np.uint16(257)))
    elif form == "palette":
        rgb = np.broadcast_to(table[:, :-1], (3, 3))
        save_indices(path, BOTH, rgb, transparency=table[:, -1].tobytes())
    else:
        save_picture(path, table[BOTH])
    np.testing.assert_array_equal(classes_of(tmp_path), [FIRST])


def test_a_layer_is_one_class_whatever_colour_its_clear_pixels_have(tmp_path):
    for number, clear in enumerate((BLACK, RED, (255, 255, 255))):
        rgba = np.uint8([(*clear, 0), (*RED, 255)])[FIRST * int(number < 2)]
        save_picture(mask_path(tmp_path, f"{number}.png"), rgba)
    np.testing.assert_array_equal(classes_of(tmp_path), [FIRST, FIRST, 0 * FIRST])
    save_picture(mask_path(tmp_path, "3.png"), np.uint8([(0, 0), (255, 0)])[FIRST * 1])
    with pytest.raises(InputError, match=r"3\.png is wholly transparent"):
        classes_of(tmp_path)


def test_masks_in_which_zero_is_white(tmp_path):
    tifffile.imwrite(mask_path(tmp_path, "1.tif"), FIRST)
    tifffile.imwrite(mask_path(tmp_path, "2.tif"), FIRST & False)
    tifffile.imwrite(mask_path(tmp_path, "3.tif"), FIRST | True)
    tifffile.imwrite(mask_path(tmp_path, "4.tif"), 255 - WHITE, photometric="miniswhite")
    tifffile.imwrite(mask_path(tmp_path, "5.tif"), WHITE, photometric="miniswhite")
    tifffile.imwrite(mask_path(tmp_path, "6.tif"), ~FIRST, photometric="miniswhite")
    save_indices(mask_path(tmp_path, "7.png"), WHITE, np.arange(255, -1, -1).repeat(3))
    expected = [FIRST, 0 * FIRST, FIRST | True, *[FIRST] * 4]
    np.testing.assert_array_equal(classes_of(tmp_path), expected)
    # Labels that were written for the greys that a viewer shows keep their meaning.
    case = Case("A", "1", tmp_path / "A/images/1.png", tmp_path / "A/masks/1.tif")
    as_shown = LabelScheme(TWO, {255: 0, 0: 1}).read(case, read_scan(case.image))
    np.testing.assert_array_equal(as_shown, FIRST)


def photographs(root, orientation, drawn_on_stored):
    for name, turn in (("1", 6), ("2", orientation)):
        stored = np.ascontiguousarray(STORED[turn](WHITE))
        save_picture(root / f"A/images/{name}.jpg", stored, exif=exif(turn))
        save_picture(root / f"A/masks/{name}_mask.png", stored if drawn_on_stored else WHITE)
    return root


@pytest.mark.parametrize("orientation", [2, 3, 4])
@pytest.mark.parametrize("drawn_on_stored", [False, True])
def test_a_mask_whose_size_cannot_tell_follows_its_folder(tmp_path, orientation, drawn_on_stored):
    data = photographs(tmp_path / "data", orientation, drawn_on_stored)
    np.testing.assert_array_equal(classes_of(data), [FIRST, FIRST])
    for name in "12":
        save_picture(tmp_path / f"out/{name}.png", WHITE)
    assert [row.scores["dice"] for row in score_folder(tmp_path / "out", data).rows] == [1, 1]


def test_a_mask_that_nothing_settles_is_named(tmp_path):
    photographs(tmp_path, 3, drawn_on_stored=True)
    for path in tmp_path.glob("A/*/1*"):
        path.unlink()
    said = "".join(check_cases(load_cases(tmp_path)).warnings)
    assert "EXIF orientation 3" in said
    assert "2_mask.png" in said


@pytest.mark.parametrize(
    "options", [dict(imagej=True, truncate=True), dict(truncate=True), dict(ome=True)]
)
def test_a_stack_is_refused_however_it_is_stored(tmp_path, options):
    tifffile.imwrite(tmp_path / "a.tif", noise((6, *SHAPE), np.uint16), **options)
    with pytest.raises(InputError, match=r"a\.tif is a stack"):
        read_scan(tmp_path / "a.tif")
    tifffile.imwrite(tmp_path / "b.tif", WHITE, **options)
    np.testing.assert_array_equal(read_scan(tmp_path / "b.tif").array, WHITE)


def test_a_stack_with_a_thumbnail_after_each_slice_is_refused(tmp_path):
    pages = [Image.fromarray(page) for page in (WHITE[::4, ::4], WHITE)]
    save_picture(tmp_path / "a.tif", WHITE, save_all=True, append_images=pages)
    with pytest.raises(InputError, match="is a stack"):
        read_scan(tmp_path / "a.tif")


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.float32])
@pytest.mark.parametrize(("count", "colours"), [(4, 3), (2, 1), (4, 1), (5, 1)])
def test_a_tiffs_further_samples_are_channels(tmp_path, dtype, count, colours):
    array, kind = noise((*SHAPE, count), dtype, 250), "rgb" if colours == 3 else "minisblack"
    extra = dict(extrasamples=["unspecified"] * (count - colours), planarconfig="contig")
    tifffile.imwrite(tmp_path / "a.tif", array, photometric=kind, **extra)
    scan = read_scan(tmp_path / "a.tif")
    np.testing.assert_array_equal(np.dstack([scan.array, *scan.others]), array)


def test_a_named_channel_is_not_dropped_as_alpha(tmp_path):
    save_picture(tmp_path / "imagesTr/a_0000.png", noise((*SHAPE, 4), np.uint8, 256))
    save_picture(tmp_path / "labelsTr/a.png", WHITE // 255)

    def load(fourth):
        channels = dict(enumerate(("R", "G", "B", fourth)))
        stated = dict(channel_names=channels, labels=dict(background=0, x=1), file_ending=".png")
        (tmp_path / "dataset.json").write_text(json.dumps(stated))
        return load_cases(tmp_path)

    assert check_cases(load("A")).errors == ()
    with pytest.raises(InputError, match="channel infrared cannot be read"):
        load("infrared")


def ellipses(seed, count):
    generator, (rows, columns) = np.random.default_rng([seed, count + 1]), np.indices((96, 96))
    classes = np.zeros((96, 96), np.uint8)
    for index in range(1, count + 1):
        (y, x), (height, width) = (
            generator.uniform(15, 81, 2),
            generator.uniform(7, 26 - 4 * index, 2),
        )
        classes[np.hypot((rows - y) / height, (columns - x) / width) < 1] = index
    return classes


@pytest.mark.parametrize(
    "colours",
    [
        [RED, GREEN, (0, 0, 255)],
        [(31, 119, 180), (255, 127, 14)],
        [(g,) * 3 for g in (85, 170, 255)],
    ],
)
@pytest.mark.parametrize("seed", range(5))
def test_a_coarse_jpeg_neither_gains_nor_loses_a_class(tmp_path, colours, seed):
    truth = ellipses(seed, len(colours))
    path = save_picture(tmp_path / "1.jpg", np.uint8([BLACK, *colours])[truth], quality=50)
    mask = read_mask(path, read_scan(path))
    assert len(np.unique(mask)) == len(np.unique(truth))
    assert min(best_dice(mask, truth == index) for index in np.unique(truth)) > 0.9


@pytest.mark.parametrize("beside", [0 * WHITE, WHITE])
def test_a_thin_grey_line_in_a_jpeg_is_a_class(tmp_path, beside):
    line = np.eye(*SHAPE, -24, bool) | np.eye(*SHAPE, 40, bool)
    save_picture(mask_path(tmp_path, "1.jpg"), beside + line * np.uint8(128), quality=90)
    (classes,) = classes_of(tmp_path)
    np.testing.assert_array_equal(classes, line + 2 * (beside > 0))


@pytest.mark.parametrize(("dtype", "top"), [(np.uint8, 2), (np.uint16, 2), (np.uint16, 65535)])
def test_labels_in_a_deeper_tiff_in_which_zero_is_white(tmp_path, dtype, top):
    labels = np.roll(BOTH if top == 2 else FIRST, -13, axis=0)  # over the border
    stored, options = (
        labels.astype(dtype) * (top // int(labels.max())),
        {"photometric": "miniswhite"},
    )
    tifffile.imwrite(mask_path(tmp_path, "1.tif"), stored, **options)
    tifffile.imwrite(mask_path(tmp_path, "2.tif"), 0 * stored, **options)
    tifffile.imwrite(mask_path(tmp_path, "3.tif"), ~stored, **options)
    np.testing.assert_array_equal(classes_of(tmp_path), [labels, 0 * labels, labels])


@pytest.mark.parametrize(
    ("colours", "suffix"),
    [
        ([255, 0], "png"),
        ([255, 0], "jpg"),
        ([1, 2], "png"),
        ([1, 2, 3], "png"),
        ([(68, 1, 84), (253, 231, 36)], "png"),
        ([(255, 255, 255), GREEN, RED], "png"),
    ],
)
def test_the_value_in_the_corners_is_guessed_to_be_the_background(tmp_path, colours, suffix):
    masks = [BOTH % len(colours), 0 * BOTH]
    for number, mask in enumerate(masks):
        save_picture(mask_path(tmp_path, f"{number}.{suffix}"), np.uint8(colours)[mask])
    np.testing.assert_array_equal(classes_of(tmp_path), masks)


def test_tiles_of_tissue_and_an_unlabelled_margin_keep_their_values(tmp_path):
    tiles = [1 + FIRST * np.uint8(1), 2 - FIRST * np.uint8(1)]
    for number, tile in enumerate(tiles):
        save_picture(mask_path(tmp_path / "tiles", f"{number}.png"), tile)
    np.testing.assert_array_equal(classes_of(tmp_path / "tiles"), tiles)
    margin = np.pad(FIRST[1:-1, 1:-1] * np.uint8(1), 1, constant_values=2)
    save_picture(mask_path(tmp_path / "margin", "1.png"), np.uint8([0, 1, 255])[margin])
    np.testing.assert_array_equal(classes_of(tmp_path / "margin"), [margin])


def test_caches_follow_the_neighbours_that_place_a_mask(tmp_path):
    data = photographs(tmp_path / "data", 3, drawn_on_stored=True)
    for path in data.glob("A/*/1*"):
        path.rename(tmp_path / path.name)

    def read():
        table = load_cases(data)
        prepared = prepare_cases(table.cases[-1:], Preprocessing(size=SHAPE), LabelScheme(TWO))
        return prepared.mask(0), "taken as upright" in "".join(check_cases(table).warnings)

    np.testing.assert_equal(read(), (FIRST[::-1, ::-1], True))
    (tmp_path / "1.jpg").rename(data / "A/images/1.jpg")
    (tmp_path / "1_mask.png").rename(data / "A/masks/1_mask.png")
    np.testing.assert_equal(read(), (FIRST, False))


def test_a_colour_in_jpeg_slices_is_one_class_across_cases(tmp_path):
    for quality in (60, 75, 95):
        save_volume(tmp_path / f"A/images/{quality}.nii", noise((2, *SHAPE), seed=quality))
        for z in range(2):
            rgb = np.uint8([BLACK, (31, 119, 180), (200, 127, 14)])[BOTH]
            save_picture(tmp_path / f"A/masks/{quality}/{z}.jpg", rgb, quality=quality)
    for classes in classes_of(tmp_path):
        assert np.unique(classes).tolist() == [0, 1, 2]
        assert min(best_dice(classes[0], FIRST), best_dice(classes[0], SECOND)) > 0.95


@pytest.mark.parametrize("seed", range(5))
def test_resampling_loses_no_small_grey_class_in_silence(tmp_path, seed):
    drawn = Image.fromarray(np.uint8([0, 85, 170, 255])[ellipses(seed, 3)])
    drawn.resize((67, 67), Image.LANCZOS).save(path := tmp_path / "1.png")
    try:
        outcome = np.unique(read_mask(path, read_scan(path))).tolist()
    except InputError as error:
        outcome = "smoothing has blurred" in str(error)
    assert outcome in ([0, 85, 170, 255], True)
