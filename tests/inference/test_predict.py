"""Prediction around a stand-in network, whose right answer is known."""

import json
import os
import sys
from pathlib import Path

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from PIL import Image
from scipy import special

from dfq_mm.cli.main import main
from dfq_mm.data.errors import InputError
from dfq_mm.data.labels import FUNDUS
from dfq_mm.data.storage.tables import read_own_csv
from dfq_mm.inference import predict as module
from dfq_mm.inference.predict import predict
from dfq_mm.metrics.protocols import get_protocol
from tests.data.scan_files import assert_same_grid, noise, save_picture, save_series, save_volume
from tests.inference.stand_in import Brightness, spot


@pytest.fixture(autouse=True)
def _inside(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_pictures_get_lossless_masks_of_their_own_size_and_share_batches():
    large = {column: np.kron(spot(column), np.ones((8, 16), np.uint8)) for column in range(1, 6)}
    for column, array in large.items():
        save_picture(Path(f"in/{column}.jpg"), array, quality=95)
    model, steps = Brightness(), []
    result = predict(
        model, "in", "out", batch_size=3, flips=True, progress=lambda *s: steps.append(s)
    )
    assert model.calls == [(3, True), (2, True)]
    assert steps == sorted(steps)
    assert (steps[0], steps[-1]) == ((0, 5), (5, 5))
    for row, (column, array) in zip(result.done, large.items(), strict=True):
        assert row.mask == Path(f"out/{column}.png")
        mask = np.asarray(Image.open(row.mask))
        assert set(np.unique(mask)) == {0, 255}
        assert (mask != array).mean() < 0.03  # Resizing rounds the corners.


@pytest.mark.parametrize(
    ("name", "orientation"), [("a.nii.gz", "RAI"), ("a.nrrd", "PIL"), ("a.mhd", "SRA")]
)
def test_the_prediction_in_the_patient_does_not_depend_on_storage(name, orientation):
    array = noise((4, 6, 8), high=2) * 900
    # The stand-in looks at the slice below, and treats the top row apart: it is not symmetric.
    expected = array[[0, 0, 1, 2]] > 0
    expected[:, 0] = False
    path = save_volume(Path("in", name), array, orientation, degrees=(15, 0, -10))
    (row,) = predict(
        Brightness(), path, "out", batch_size=3, probabilities=True, overlays=True
    ).done

    assert row.mask == Path("out", name)
    mask = sitk.ReadImage(row.mask)
    assert_same_grid(mask, sitk.ReadImage(path))
    np.testing.assert_array_equal(sitk.GetArrayFromImage(sitk.DICOMOrient(mask, "LPS")), expected)
    assert_same_grid(sitk.ReadImage(row.probability_map)[:, :, :, 1], mask)
    maps = nibabel.load(row.probability_map).get_fdata().T
    np.testing.assert_allclose(
        maps[1], special.expit(10.0 * sitk.GetArrayFromImage(mask) - 5), 1e-5
    )
    np.testing.assert_allclose(maps.sum(axis=0), 1, atol=1e-6)
    assert Image.open(row.overlay).width == 3 * round(
        384 * 4 / 4.5
    )  # Three slices, 4 by 4.5 mm each.


def test_a_dicom_series_gets_a_nifti_mask():
    save_series(Path("in/series"), np.stack([spot()] * 3).astype(np.int16), [2, 0, 1])
    (row,) = predict(Brightness(), "in/series", "out").done
    assert row.mask == Path("out/series.nii.gz")
    np.testing.assert_array_equal(sitk.GetArrayFromImage(sitk.ReadImage(row.mask))[1], spot() > 0)


def test_regions_are_stored_in_the_data_sets_convention():
    array = spot(1) // 2 + spot(4)
    model = Brightness(labels=FUNDUS, regions=True)
    (row,) = predict(model, save_picture(Path("in/a.png"), array), "out", probabilities=True).done
    np.testing.assert_array_equal(Image.open(row.mask), 255 - array)
    np.testing.assert_allclose(np.load(row.probability_map)[:, 3, 4], special.expit([7, 3]), 1e-5)
    record = json.loads(Path("out/predictions.json").read_text())
    assert record["probability_maps"] == ["disc", "cup"]
    assert record["mask_values"]["picture"] == [255, 128, 0]
    assert (record["finished"], record["outputs"][0]["mask"]) == (True, "a.png")


def test_cleaning_follows_the_model_unless_overruled():
    array = spot()
    array[3, 7] = 255
    path = save_picture(Path("in/a.png"), array)
    model = Brightness(protocol=get_protocol(largest_component=True))
    np.testing.assert_array_equal(Image.open(predict(model, path, "out").done[0].mask), spot())
    kept = predict(model, path, "out", largest_component=False).done[0].mask
    np.testing.assert_array_equal(Image.open(kept), array)


def test_two_inputs_with_one_name_both_get_their_mask():
    names = ["x/a.png", "y/a.png", "y/a.jpg", "z/overlays/b.png", "z/b.png"]
    for column, name in enumerate(names):
        save_picture(Path(name), spot(column), quality=100)
    done = predict(Brightness(), [*names[:3], "z"], "out", overlays=True).done
    assert len(done) == 5
    for row in done:
        np.testing.assert_array_equal(Image.open(row.mask), spot(names.index(row.input.as_posix())))


@pytest.mark.parametrize("out", ["in", "link", "in/masks", "in/new"])
def test_no_input_and_no_true_mask_is_ever_replaced(out):
    for name in ("a.png", "a_mask.png", "b.jpg", "b.png", "images/c.png"):
        save_picture(Path("in", name), spot())
    save_volume(Path("in/v.mhd"), noise((2, 6, 8)))
    Path("link").symlink_to("in")
    before = contents("in")
    first = predict(Brightness(), "in", out, overlays=True)
    assert len(first.done) == 5
    assert before.items() <= contents("in").items()
    if out == "in":
        assert first.done[0].mask == Path("in/a_pred.png")
    assert predict(Brightness(), "in", out, overlays=True).done == first.done


def test_an_earlier_prediction_that_is_named_as_an_input_is_kept():
    inputs = [save_picture(Path(name), spot() // 2 + 100) for name in ("a.png", "a_pred.png")]
    Path("predictions.json").touch()
    before = {path: path.read_bytes() for path in inputs}
    assert len({row.mask for row in predict(Brightness(), inputs, ".").done} - set(inputs)) == 2
    assert before.items() <= contents(".").items()


def test_a_folder_of_true_masks_is_not_taken_as_the_output():
    save_picture(Path("images/a.jpg"), spot())
    save_picture(Path("masks/a.png"), spot(5))
    before = contents("masks")
    with pytest.raises(InputError, match=r"a\.png could be replaced"):
        predict(Brightness(), "images", "masks")
    assert contents("masks") == before


def test_a_bad_file_loses_nothing_else_and_sets_the_exit_status(monkeypatch, capsys):
    monkeypatch.setattr(module, "load_model", lambda *_: Brightness())
    for name in ("a.png", "c.png"):
        save_picture(Path("in", name), spot())
    assert main(["predict", "model.pth", "in", "--out", "clean"]) == 0
    Path("in/b [red].png").write_text("not a picture")
    assert main(["predict", "model.pth", "in", "missing.nii", "--out", "out"]) == 2

    assert sorted(os.listdir("out")) == [
        ".audit",
        ".written.jsonl",
        "a.png",
        "c.png",
        "predictions.json",
        "review.csv",
        "review.html",
    ]
    printed = capsys.readouterr()
    assert "b [red].png cannot be read" in printed.err
    assert "missing.nii does not exist" in printed.err
    assert "Predicted 2 of 4" in printed.out
    assert len(json.loads(Path("out/predictions.json").read_text())["failed"]) == 2


def test_mistakes_are_refused_before_anything_is_written():
    path = save_picture(Path("a.png"), spot())
    with pytest.raises(InputError, match="nothing does not exist"):
        predict("model.pth", "nothing", "out")
    with pytest.raises(InputError, match="batch size"):
        predict(Brightness(), path, "out", batch_size=0)
    with pytest.raises(InputError, match="--overlays"):
        predict(Brightness("classification"), path, "out", overlays=True)
    with pytest.raises(InputError, match="Choose another --out"):
        predict(Brightness(), path, path)
    assert os.listdir() == ["a.png"]


def test_a_diverged_network_is_not_passed_off_as_an_empty_mask():
    model = Brightness()
    model.logits = lambda images, *_: np.full((len(images), 2, 6, 8), np.nan)
    result = predict(model, save_picture(Path("a.png"), spot()), "out")
    assert "not finite" in result.failed[Path("a.png")]


def test_classification_writes_one_table():
    odd = os.fsdecode(b"caf\xe9.png") if sys.platform == "linux" else "cafe.png"
    inputs = [
        save_picture(Path(n), np.full((9, 9), v, np.uint8)) for n, v in (("=1.png", 204), (odd, 0))
    ]
    result = predict(Brightness("classification"), inputs, "out")
    rows = read_own_csv(result.table)
    assert (
        [row["class"] for row in rows] == [row.label for row in result.done] == ["bright", "dark"]
    )
    assert float(rows[0]["p_bright"]) == pytest.approx(special.expit(3), abs=1e-5)
    assert result.table.read_text().splitlines()[1].startswith("'=1.png,")


def test_an_interrupted_classification_keeps_the_rows_so_far():
    def interrupt(done, total):
        if done == 2:
            raise KeyboardInterrupt

    for number in range(4):
        save_picture(Path(f"in/{number}.png"), spot())
    with pytest.raises(KeyboardInterrupt):
        predict(Brightness("classification"), "in", "out", batch_size=1, progress=interrupt)
    assert len(read_own_csv("out/predictions.csv")) == 2
    assert not json.loads(Path("out/predictions.json").read_text())["finished"]


def test_the_table_keeps_probabilities_near_0_and_1_apart():
    class Certain(Brightness):
        def logits(self, images, batch_size, flips):
            return 3.2 * super().logits(images, batch_size, flips)

    for value in (0, 2, 4, 245, 255):
        save_picture(Path(f"in/{value}.png"), np.full((6, 8), value, np.uint8))
    result = predict(Certain("classification"), "in", "out")
    written = [float(row["p_bright"]) for row in read_own_csv(result.table)]
    assert written == [row.probabilities["bright"] for row in result.done]
    assert len(set(written)) == 5
