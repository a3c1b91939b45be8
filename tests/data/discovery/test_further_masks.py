import numpy as np
import pytest

from dfq_mm.data.checks import check_cases
from dfq_mm.data.errors import InputError
from dfq_mm.data.layouts import load_cases
from dfq_mm.data.prepared import prepare_cases
from dfq_mm.data.preprocessing import Preprocessing
from tests.data.site_files import noise, save, square, touch

LEFT, RIGHT = square(0, 255, shift=-4), square(0, 255, shift=4)


@pytest.mark.parametrize(("images", "masks"), [("A", "A"), ("A/images", "A/masks")])
def test_a_second_lesion_joins_the_first(tmp_path, images, masks):
    for name in ("lesion (1)", "lesion (2)"):
        save(tmp_path / images / f"{name}.png", noise(name))
        save(tmp_path / masks / f"{name}_mask.png", LEFT)
    seen = set()
    for second in (RIGHT, np.roll(RIGHT, 3, axis=0)):
        save(tmp_path / masks / "lesion (2)_mask_1.png", second)
        table = load_cases(tmp_path)
        report = check_cases(table)
        assert report.errors == ()
        prepared = prepare_cases(table.cases, Preprocessing((16, 16)), report.labels)
        found = [prepared.mask(item) for item in range(len(prepared))]
        np.testing.assert_array_equal(found, [LEFT > 0, (LEFT | second) > 0])
        seen.add(table.fingerprint())
    assert len(seen) == 2


def test_a_second_raters_mask_is_not_merged(tmp_path):
    save(tmp_path / "A/x.png", noise(0))
    save(tmp_path / "A/x_mask.png", square())
    save(tmp_path / "A/x_mask2.png", square(shift=1))
    assert "Merge them" in check_cases(load_cases(tmp_path)).errors[0]


@pytest.mark.parametrize(
    "files",
    [
        ("x.png", "x_mask_0.png", "x_mask_1.png"),
        ("x.png", "x_mask.png", "x_mask_tumour.png"),
        ("images/x.png", "masks/x.png", "masks/x_2.png"),
    ],
)
def test_other_further_masks_are_refused_for_the_true_reason(tmp_path, files):
    with pytest.raises(InputError, match=f"{files[-1]}: merge them"):
        load_cases(touch(tmp_path / "A", *files).parent)


def test_a_numbered_case_is_no_further_mask(tmp_path):
    names = ("x", "x_1", "x_mask_1")
    touch(tmp_path, *(f"A/{role}/{name}.png" for role in ("images", "masks") for name in names))
    assert [case.mask.stem for case in load_cases(tmp_path).cases] == [*names]
