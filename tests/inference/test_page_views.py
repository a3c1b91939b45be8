"""What the review page holds of each case, within its size."""

import base64
import io
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scipy import special

from dfq_mm.data.scans import scan_from_array
from dfq_mm.inference.confidence import sampled_probabilities
from dfq_mm.inference.page import document
from dfq_mm.inference.page.views import JPEG, View, shrunk, with_scan
from dfq_mm.inference.predict import predict
from dfq_mm.inference.uncertainty import uncertainty_of
from tests.data.scan_files import save_picture
from tests.inference.page_contents import listed_on
from tests.inference.stand_in import Brightness, spot


@pytest.fixture(autouse=True)
def _inside(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def mask_of(view):
    voxels = zlib.decompress(base64.b64decode(view.mask))
    return np.frombuffer(voxels, np.uint8).reshape(view.shape)


def test_uncertainty_rises_as_the_likeliest_class_falls_to_a_half():
    chances = np.array([[0.001, 0.5, 0.999, 6 / 7]])
    for logits, regions in (
        (np.log([1 - chances, chances]), False),
        (special.logit([chances]), True),
    ):
        assert uncertainty_of(sampled_probabilities(logits, regions), in_volume=False).tolist() == [
            [0, 255, 0, 72]
        ]


@pytest.mark.parametrize("seed", range(12))
def test_a_view_of_any_scan_fits_its_size_and_keeps_a_lesion_of_one_voxel(seed):
    rng = np.random.default_rng(seed)
    shape = rng.choice([1, 9, 40, 150], 3 if seed % 2 else 2)
    values = rng.integers(0, 256, (*shape, rng.integers(2, 4)), np.uint8)
    scan = scan_from_array(values, rng.choice([0.5, 1, 6], len(shape)))
    mask, lesion = np.full(shape, seed % 3 * 3, np.uint8), rng.integers(shape)
    mask[tuple(lesion)] = 2
    view = with_scan(View(input="", name=""), scan, mask, 40 * mask, 8000)
    for each, size in ((view, 8000), (shrunk(view, 3000), 3000)):
        assert each.size <= size
        shown = np.moveaxis(mask_of(each), 0, each.axis) if scan.is_volume else mask_of(each)[0]
        (place,) = np.argwhere(shown == 2)
        assert np.abs(place + 0.5 - (lesion + 0.5) * shown.shape / shape).max() <= 2


def test_batches_share_the_size_of_the_page(monkeypatch):
    monkeypatch.setattr(document, "PAGE_SIZE", 40_000)
    rng = np.random.default_rng(0)
    for batch, count in enumerate((1, 2, 9)):
        for number in range(count):
            save_picture(Path(f"{batch}/{number}.png"), rng.integers(0, 256, (200, 300), np.uint8))
        cases = listed_on(predict(Brightness(), str(batch), "out").review)
        sizes = [View(**case).size for case in cases]
        assert 15_000 < sum(sizes) <= 40_000
        assert min(sizes) > 0
    assert len(cases) == 12


def test_of_many_cases_the_least_confident_keep_most_detail(monkeypatch):
    monkeypatch.setattr(document, "PAGE_SIZE", 60_000)
    monkeypatch.setattr(document, "_DETAILED", 1)
    noise = np.random.default_rng(0).integers(0, 100, (150, 200), np.uint8)
    for number in range(10):
        save_picture(Path(f"in/{number}.png"), noise + 150 - 7 * number)
    cases = listed_on(predict(Brightness(), "in", "out").review)
    first, *others = (View(**case).size for case in cases)
    assert cases[0]["name"] == "9"
    assert first > 2 * np.median(others)
    assert first + sum(others) <= 60_000


def test_the_pictures_of_a_page_without_a_viewer_are_kept():
    predict(Brightness(), save_picture(Path("in/a.png"), spot()), "out")
    Image.new("RGB", (30, 10)).save(jpeg := io.BytesIO(), "JPEG")
    address = JPEG + base64.b64encode(jpeg.getvalue()).decode()
    article = f'<article><img alt="a" src="{address}"><p class="aside">in/a.png</p></article>'
    Path("out/review.html").write_text(article)
    page = predict(Brightness(), save_picture(Path("in/b.png"), spot(4)), "out").review
    earlier = next(case for case in listed_on(page) if case["name"] == "a")
    assert (earlier["image"], earlier["shape"]) == (address, [1, 10, 30])
