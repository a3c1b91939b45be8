import os
import pickle
import shutil
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from dfq_mm.cli.main import main
from dfq_mm.data import prepared
from dfq_mm.data.cases import Case
from dfq_mm.data.errors import InputError
from dfq_mm.data.labels import LabelScheme
from dfq_mm.data.prepared import prepare_cases
from dfq_mm.data.preprocessing import Preprocessing
from dfq_mm.data.scans import read_scan
from tests.data.scan_files import noise, save_picture, save_series, save_volume

LABELS = LabelScheme(("background", "organ"), {0: 0, 1: 1, 2: "ignore"})
SETTINGS = Preprocessing((7, 5), slices=3)
MASK = np.array([0, 1, 2], np.uint8)[:, None, None] * np.ones((3, 8, 9), np.uint8)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("DFQ_MM_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def reads(monkeypatch):
    names = []
    read = prepared.read_case
    monkeypatch.setattr(
        prepared, "read_case", lambda case: names.append(case.image.name) or read(case)
    )
    return names


@pytest.fixture
def cases(tmp_path):
    data = tmp_path / "data"
    mask = save_volume(data / "mask.nii.gz", MASK)
    photograph = save_picture(data / "b.bmp", noise((8, 9, 3), np.uint8, 256))
    return [
        Case("A", "a", save_volume(data / "a.mhd", noise((3, 8, 9))), mask),
        Case("B", "b", photograph, save_picture(data / "mask.png", MASK[1])),
        Case("C", "c", save_series(data / "c", noise((3, 8, 9), seed=1)), mask),
    ]


def pixels(items):
    return np.stack([items.image(index) for index in range(len(items))])


def expected_pixels(cases):
    return np.concatenate([SETTINGS.images(read_scan(case.image)) for case in cases])


def test_items_are_exactly_what_prediction_would_feed_the_network(cases):
    items = prepare_cases(cases, SETTINGS, LABELS)
    np.testing.assert_array_equal(pixels(items), expected_pixels(cases))
    assert items.case_index.tolist() == [0, 0, 0, 1, 2, 2, 2]
    assert items.slice_index.tolist() == [0, 1, 2, 0, 0, 1, 2]
    assert [int(items.mask(index)[6, 4]) for index in range(7)] == [0, 1, 255, 1, 0, 1, 255]
    assert items.foreground.tolist() == [False, True, False, True, False, True, False]
    assert len(prepare_cases([], SETTINGS, LABELS)) == 0


def test_a_case_is_decoded_once_whichever_site_is_the_target(cases, reads):
    pixels(prepare_cases(cases[:2], SETTINGS, LABELS))
    assert reads == ["a.mhd", "b.bmp"]
    pixels(prepare_cases(cases[:0:-1], SETTINGS, LABELS))
    assert reads == ["a.mhd", "b.bmp", "c"]


@pytest.mark.parametrize(
    ("changed", "rebuilt"), [("a.raw", "a.mhd"), ("b.bmp", "b.bmp"), ("c/i1.dcm", "c")]
)
def test_a_changed_file_is_read_again_though_its_size_and_date_stay(cases, reads, changed, rebuilt):
    before = pixels(prepare_cases(cases, SETTINGS, LABELS))
    path = cases[0].image.parent / changed
    status = path.stat()
    while path.stat().st_ctime_ns == status.st_ctime_ns:  # The file system's clock is coarse.
        path.write_bytes(path.read_bytes()[:-8] + bytes(8))
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    after = pixels(prepare_cases(cases, SETTINGS, LABELS))
    assert reads[3:] == [rebuilt]
    assert (before != after).any()


def test_changed_settings_labels_and_masks_take_effect(cases):
    prepare_cases(cases, SETTINGS, LABELS)
    assert prepare_cases(cases, replace(SETTINGS, size=4), LABELS).image(0).shape == (3, 4, 4)
    merged = replace(LABELS, site_label_maps={"C": "binary"})
    assert prepare_cases(cases, SETTINGS, merged).foreground[[2, 6]].tolist() == [False, True]
    save_picture(cases[1].mask, MASK[0])
    assert not prepare_cases(cases, SETTINGS, LABELS).foreground[3]


def test_a_damaged_or_deleted_cache_is_rebuilt(cases, cache):
    prepare_cases(cases, SETTINGS, LABELS)
    for file, kept in zip(cache.rglob("*.npy"), (0, 40, -10), strict=True):
        file.write_bytes(file.read_bytes()[:kept])
    items = prepare_cases(cases, SETTINGS, LABELS)
    shutil.rmtree(cache)
    np.testing.assert_array_equal(pixels(items), expected_pixels(cases))


def test_builders_can_race(cases, cache):
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: prepare_cases(cases[:1], SETTINGS, LABELS), range(4)))
    for items in results:
        np.testing.assert_array_equal(pixels(items), expected_pixels(cases[:1]))
    assert len([file for file in cache.rglob("*") if file.is_file()]) == 1


def test_all_bad_cases_are_named_in_one_message(cases):
    cases[0].image.unlink()
    save_picture(cases[1].mask, MASK[1] * 7)
    with pytest.raises(InputError, match=r"a\.mhd does not exist.*\n.*mask\.png holds the value 7"):
        prepare_cases(cases, SETTINGS, LABELS)


def test_a_cache_that_cannot_be_written_names_the_remedy(cases, cache):
    cache.write_text("a file in the way")
    with pytest.raises(InputError, match="Set DFQ_MM_CACHE"):
        prepare_cases(cases, SETTINGS, LABELS)


@pytest.mark.skipif(not os.path.isdir("/dev/fd"), reason="counts file descriptors")
def test_many_tiles_hold_little_memory_and_few_files(tmp_path):
    tile = noise((4, 4, 3), np.uint8, 256)
    cases = [Case("A", str(n), save_picture(tmp_path / f"{n}.bmp", tile)) for n in range(100)]
    open_before = len(os.listdir("/dev/fd"))
    tracemalloc.start()
    items = prepare_cases(cases, Preprocessing(128), None)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100 * 3 * 128 * 128 / 4

    everything = pixels(items)
    assert len(os.listdir("/dev/fd")) - open_before < 50
    sent = pickle.dumps(items)
    assert len(sent) < 3 * 128 * 128
    np.testing.assert_array_equal(pickle.loads(sent).image(99), everything[99])


def test_the_cache_drops_the_least_recently_used_to_stay_within_its_limit(
    cases, cache, reads, monkeypatch
):
    def use(size):
        reads.clear()
        prepare_cases(cases[:1], replace(SETTINGS, size=size), LABELS)
        return len(reads)

    def held():
        return sum(file.stat().st_size for file in cache.rglob("*.npy"))

    assert [use(32), use(31), use(32)] == [1, 1, 0]
    monkeypatch.setenv("DFQ_MM_CACHE_LIMIT", f"{(limit := held())}B")
    assert [use(30), use(32), use(31)] == [1, 0, 1]
    assert 0 < held() <= limit


def test_cases_in_use_stay_even_beyond_the_limit(cases, cache, monkeypatch):
    training = prepare_cases(cases[:2], SETTINGS, LABELS)
    monkeypatch.setenv("DFQ_MM_CACHE_LIMIT", "1B")
    with pytest.warns(UserWarning, match="Raise DFQ_MM_CACHE_LIMIT"):
        validation = prepare_cases(cases[2:], SETTINGS, LABELS)
    assert len(list(cache.rglob("*.npy"))) == len(training.cases + validation.cases) == 3
    monkeypatch.setenv("DFQ_MM_CACHE_LIMIT", "plenty")
    with pytest.raises(InputError, match="such as 500MB"):
        prepare_cases(cases, SETTINGS, LABELS)


def test_the_command_shows_and_clears_the_cache_and_nothing_else(cases, cache, capsys):
    prepare_cases(cases, SETTINGS, LABELS)
    (cache / "notes").mkdir()
    (cache / "notes/mine.json").write_text("{}")
    assert main(["cache"]) == 0
    printed = capsys.readouterr().out
    assert all(part in printed for part in (str(cache), "prepared cases: 3", "Limit: 20.0 GB"))
    assert main(["cache", "--clear"]) == 0
    assert [file.name for file in cache.rglob("*") if file.is_file()] == ["mine.json"]
