import struct
import zlib

import imagecodecs
import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from dfq_mm.data.errors import InputError
from dfq_mm.data.labels import FUNDUS, LabelScheme
from dfq_mm.data.readers.mask_values import COLOUR_BASE
from dfq_mm.data.scans import mask_suffix, read_mask, read_scan, write_mask
from tests.data.scan_files import noise, save_picture

SHAPE = (12, 17)
# For each EXIF orientation, how the camera stored an upright picture (EXIF 2.3, figure 11).
STORED = {
    1: lambda a: a,
    2: np.fliplr,
    3: lambda a: np.rot90(a, 2),
    4: np.flipud,
    5: lambda a: a.swapaxes(0, 1),
    6: np.rot90,
    7: lambda a: np.rot90(a, 2).swapaxes(0, 1),
    8: lambda a: np.rot90(a, -1),
}


@pytest.fixture
def like(tmp_path):
    return read_scan(save_picture(tmp_path / "image.png", noise((*SHAPE, 3), np.uint8, 256)))


def exif(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags


def save_as(path, grey, mode):
    if mode == "16-bit":
        save_picture(path, grey.astype(np.uint16) * 257)
    elif mode == "16-bit RGB":
        deep = np.dstack([grey.astype(np.uint16) * 257] * 3)
        imagecodecs.imwrite(path, deep, codec="png" if path.suffix == ".png" else "tiff")
    elif mode == "optimised palette":
        Image.fromarray(grey).convert("RGB").quantize(4).save(path)
    else:
        Image.fromarray(grey).convert(mode).save(path)
    return path


MASK_FORMS = [
    *((mode, ".bmp") for mode in ("1", "L", "RGB", "RGBA", "P", "optimised palette")),
    *(
        (mode, suffix)
        for mode in (
            "1",
            "L",
            "LA",
            "RGB",
            "RGBA",
            "P",
            "optimised palette",
            "16-bit",
            "16-bit RGB",
        )
        for suffix in (".png", ".TIF")
    ),
]


@pytest.mark.parametrize(("mode", "suffix"), MASK_FORMS)
def test_a_mask_gives_the_same_labels_however_it_was_saved(tmp_path, like, mode, suffix):
    classes = noise(SHAPE, np.uint8, 2)
    path = save_as(tmp_path / f"mask{suffix}", classes * 255, mode)
    labels = LabelScheme(("background", "lesion"))
    np.testing.assert_array_equal(labels.decode(read_mask(path, like), path), classes)

    if mode != "1":
        classes = np.pad(noise((10, 15), np.uint8, 3), 1)
        save_as(path, np.array([255, 128, 0], np.uint8)[classes], mode)
        np.testing.assert_array_equal(FUNDUS.decode(read_mask(path, like), path), classes)


def test_a_labelling_tools_palette_gives_its_indices(tmp_path, like):
    indices = noise(SHAPE, np.uint8, 3)
    image = Image.fromarray(indices)
    image.putpalette([0, 0, 0, 128, 0, 0, 0, 128, 0])
    image.save(tmp_path / "mask.png")
    np.testing.assert_array_equal(read_mask(tmp_path / "mask.png", like), indices)


def test_black_is_background_wherever_it_stands_in_a_palette(tmp_path, like):
    indices = noise(SHAPE, np.uint8, 2)
    image = Image.fromarray(indices)
    image.putpalette([255, 0, 0, 0, 0, 0])
    image.save(tmp_path / "mask.png")
    np.testing.assert_array_equal(read_mask(tmp_path / "mask.png", like) == 0, indices == 1)


def test_colours_stay_apart_from_greys_and_are_written_back(tmp_path, like):
    chosen = noise(SHAPE, high=4)
    rgb = np.array([[0, 0, 0], [255, 255, 255], [0, 0, 255], [255, 0, 0]], np.uint8)[chosen]
    values = read_mask(save_picture(tmp_path / "mask.png", rgb), like)
    expected = np.array([0, 255, COLOUR_BASE + 0x0000FF, COLOUR_BASE + 0xFF0000])[chosen]
    np.testing.assert_array_equal(values, expected)
    write_mask(tmp_path / "back.png", values, like)
    np.testing.assert_array_equal(Image.open(tmp_path / "back.png"), rgb)


def test_a_mask_drawn_in_the_alpha_channel_is_not_empty(tmp_path, like):
    rgba = np.zeros((*SHAPE, 4), np.uint8)
    rgba[3:6, 4:9, 3] = 255
    values = read_mask(save_picture(tmp_path / "mask.png", rgba), like)
    np.testing.assert_array_equal(values, rgba[..., 3])


@given(
    height=st.integers(1, 9),
    width=st.integers(1, 9),
    channels=st.sampled_from([1, 2, 3, 4]),
    dtype=st.sampled_from([np.uint8, np.uint16]),
    suffix=st.sampled_from([".png", ".tiff"]),
)
def test_pixels_keep_their_full_range_and_lose_only_alpha(
    tmp_path_factory, height, width, channels, dtype, suffix
):
    array = noise((height, width, channels), dtype, np.iinfo(dtype).max + 1)
    path = tmp_path_factory.mktemp("Hôpital 病院") / f"œil gauche{suffix}"
    if suffix == ".png":
        path.write_bytes(imagecodecs.png_encode(array))
    else:
        tifffile.imwrite(
            path,
            array[..., 0] if channels == 1 else array,
            photometric="rgb" if channels > 2 else "minisblack",
            planarconfig="contig" if channels > 1 else None,
            extrasamples=["unassalpha"] if channels % 2 == 0 else None,
        )
    scan = read_scan(path)
    assert (scan.array.dtype, scan.shape, scan.is_volume) == (dtype, (height, width), False)
    np.testing.assert_array_equal(scan.array, array[..., :3] if channels > 2 else array[..., 0])


@pytest.mark.parametrize("dtype", ["<i2", ">u2", "<u4", "<f4", "<f8"])
def test_tiffs_of_scientific_types(tmp_path, dtype):
    array = (noise(SHAPE, high=30000) - (500 if "u" not in dtype else 0)).astype(dtype)
    tifffile.imwrite(tmp_path / "a.tif", array, compression="lzw")
    np.testing.assert_array_equal(read_scan(tmp_path / "a.tif").array, array)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_a_tiff_with_a_plane_for_each_colour(tmp_path, dtype):
    planes = noise((3, *SHAPE), dtype, np.iinfo(dtype).max)
    tifffile.imwrite(tmp_path / "a.tif", planes, photometric="rgb", planarconfig="separate")
    np.testing.assert_array_equal(read_scan(tmp_path / "a.tif").array, np.dstack(list(planes)))


def test_a_tiff_stack_is_refused_but_a_thumbnail_is_passed_over(tmp_path):
    page = noise(SHAPE, np.uint8, 256)
    for name, second in (("stack.tif", page), ("thumbnail.tif", page[::2, ::2])):
        save_picture(tmp_path / name, page, save_all=True, append_images=[Image.fromarray(second)])
    np.testing.assert_array_equal(read_scan(tmp_path / "thumbnail.tif").array, page)
    with pytest.raises(InputError, match=r"stack\.tif is a stack"):
        read_scan(tmp_path / "stack.tif")


@pytest.mark.parametrize(("mode", "name"), [("CMYK", "a.JPG"), ("P", "a.bmp"), ("RGB", "a.png")])
def test_other_colour_modes_and_a_wrong_suffix_give_rgb(tmp_path, mode, name):
    image = Image.new("RGB", (8, 8), (204, 102, 51)).convert(mode)
    image.save(tmp_path / name, format="BMP" if mode == "P" else "JPEG")
    np.testing.assert_allclose(read_scan(tmp_path / name).array[4, 4], (204, 102, 51), atol=3)


@pytest.mark.parametrize("orientation", STORED)
@pytest.mark.parametrize("form", ["png", "jpg", "tif", "16-bit tif"])
def test_exif_turns_an_image_upright_and_its_mask_stays_aligned(tmp_path, orientation, form):
    upright = np.kron(noise((2, 3), np.uint8, 256), np.ones((8, 8), np.uint8))
    stored = np.ascontiguousarray(STORED[orientation](upright))
    path = tmp_path / f"image.{form[-3:]}"
    depth = np.uint16 if form == "16-bit tif" else np.uint8
    scan = read_scan(save_picture(path, stored.astype(depth), exif=exif(orientation)))
    np.testing.assert_allclose(scan.array.astype(int), upright, atol=2 if form == "jpg" else 0)

    masks = [
        save_picture(tmp_path / "as_shown.png", upright),
        save_picture(tmp_path / "tagged.png", stored, exif=exif(orientation)),
    ]
    if stored.shape != upright.shape:
        masks.append(save_picture(tmp_path / "as_stored.png", stored))
    for mask in masks:
        np.testing.assert_array_equal(read_mask(mask, scan), upright)


def test_a_mask_of_another_size_is_refused_naming_both(tmp_path, like):
    mask = save_picture(tmp_path / "mask.png", np.zeros(SHAPE[::-1], np.uint8))
    with pytest.raises(InputError, match=r"mask\.png \(12 × 17.*image\.png \(17 × 12"):
        read_mask(mask, like)


@pytest.mark.parametrize("name", ["a.png", "a.jpg", "a.bmp", "a.tif", "deep.png", "deep.tif"])
@pytest.mark.parametrize("kept", [0, 0.02, 0.5, 0.9])
def test_a_truncated_picture_is_named(tmp_path, name, kept):
    path = tmp_path / name
    if name.startswith("deep"):
        imagecodecs.imwrite(path, noise((40, 40, 3), np.uint16, 65536))
    else:
        save_picture(path, noise((40, 40, 3), np.uint8, 256))
    content = path.read_bytes()
    path.write_bytes(content[: int(len(content) * kept)])
    with pytest.raises(InputError, match=f"{name} cannot be read"):
        read_scan(path)


@pytest.mark.parametrize("side", [12_500, 100_000])
@pytest.mark.parametrize("depth", [8, 16])
def test_a_huge_picture_is_refused_from_its_header(tmp_path, side, depth):
    content = bytearray(save_picture(tmp_path / "a.png", noise((2, 2, 3), np.uint8)).read_bytes())
    content[16:25] = struct.pack(">IIB", side, side, depth)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    (tmp_path / "a.png").write_bytes(content)
    with pytest.raises(InputError, match="too large: a picture may have 150,000,000 pixels"):
        read_scan(tmp_path / "a.png")


@pytest.mark.parametrize(
    ("name", "suffix"),
    [("a.JPG", ".png"), ("a.png", ".png"), ("a.bmp", ".bmp"), ("a.TIFF", ".tiff")],
)
def test_masks_are_written_losslessly_in_the_inputs_kind(tmp_path, name, suffix):
    scan = read_scan(save_picture(tmp_path / name, noise(SHAPE, np.uint8, 256)))
    assert mask_suffix(scan) == suffix
    values = noise(SHAPE, np.int64, 256)
    write_mask(tmp_path / f"out{suffix}", values, scan)
    np.testing.assert_array_equal(Image.open(tmp_path / f"out{suffix}"), values)
    with pytest.raises(InputError, match="cannot hold"):
        write_mask(tmp_path / "out.jpg", values, scan)
