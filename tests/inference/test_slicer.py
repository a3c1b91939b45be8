"""``.seg.nrrd`` for 3D Slicer, read without ITK and by our own reader."""

import gzip
import re
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk

import dfq_mm
from dfq_mm.data.cases import Case
from dfq_mm.data.labels import FUNDUS, LabelScheme
from dfq_mm.data.scans import read_scan, scan_from_array
from dfq_mm.data.slicer import write_seg_nrrd
from dfq_mm.inference.predict import predict
from dfq_mm.inference.tuning.corrections import new_cases
from tests.data.scan_files import save_picture
from tests.inference.stand_in import Brightness, spot

ORGANS = ("background", "liver", "Läsion: 1=2", "spleen")
SCHEMES = {
    "plain": LabelScheme(ORGANS),
    "label map": LabelScheme(ORGANS, {6: 1, 1: 3, 9: 2, "other": 0}),
    "fundus": FUNDUS,
    "fundus by class": LabelScheme(FUNDUS.classes, "fundus"),
    "nested": LabelScheme(ORGANS, structures={"whole": (1, 2, 3), "core": (2, 3), "hot": (3,)}),
    "overlapping": LabelScheme(ORGANS, structures={"left": (1, 2), "right": (2, 3)}),
    "a class's name": LabelScheme(ORGANS, structures={"liver": (1, 2)}),
}


@pytest.fixture(autouse=True)
def _inside(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read_plainly(path):
    """The header, and each segment's voxels ``[k, j, i]`` by its name."""
    text, _, packed = path.read_bytes().partition(b"\n\n")
    header = dict(re.findall(r"^(\w[\w ]*):[= ](.*)", text.decode(), re.M))
    sizes = list(map(int, header["sizes"].split()))
    layers = np.frombuffer(gzip.decompress(packed), np.uint8).reshape(*sizes[:-4:-1], -1)
    segments = (key.removesuffix("_Name") for key in header if key.endswith("_Name"))
    return header, {
        header[f"{s}_Name"]: layers[..., int(header[f"{s}_Layer"])]
        == int(header[f"{s}_LabelValue"])
        for s in segments
    }


def turned_volume():
    image = sitk.GetImageFromArray(np.arange(120, dtype=np.int16).reshape(4, 5, 6))
    image.SetSpacing((0.5, 0.7, 3.0))
    image.SetOrigin((10.0, -20.0, 30.0))
    image.SetDirection((0, 0, 1, -1, 0, 0, 0, 1, 0))
    sitk.WriteImage(image, "scan.nii.gz")
    return read_scan("scan.nii.gz")


@pytest.mark.parametrize("volume", [False, True])
@pytest.mark.parametrize("name", SCHEMES)
def test_a_segmentation_reads_back_as_the_same_mask(name, volume):
    labels, rng = SCHEMES[name], np.random.default_rng(0)
    scan = turned_volume() if volume else scan_from_array(np.zeros((5, 6)))
    every = range(len(labels.classes))
    for present in (every, [0], [0, 1], [0, every[-1]], every[1:]):
        classes = rng.choice(present, scan.shape).astype(np.uint8)
        write_seg_nrrd(path := Path("mask.seg.nrrd"), classes, scan, labels)
        np.testing.assert_array_equal(labels.read(Case("A", "a", scan.path, path), scan), classes)


def test_nested_structures_have_their_names_colours_and_the_scans_geometry():
    scan = turned_volume()
    write_seg_nrrd(path := Path("mask.seg.nrrd"), (scan.array % 3).astype(np.uint8), scan, FUNDUS)
    header, segments = read_plainly(path)
    assert header["kinds"] == "list domain domain domain"
    stored = np.arange(120).reshape(4, 5, 6) % 3
    np.testing.assert_equal(segments, {"disc": stored > 0, "cup": stored == 2})
    colours = [np.array(header[f"Segment{n}_Color"].split(), float) for n in (0, 1)]
    np.testing.assert_allclose(
        np.multiply(colours, 255), [[86, 180, 233], [240, 228, 66]], atol=0.1
    )
    numbers = re.findall(r"-?[\d.]+", header["space directions"] + header["space origin"])
    expected = [0, -0.5, 0, 0, 0, 0.7, 3, 0, 0, 10, -20, 30]
    np.testing.assert_allclose(np.array(numbers, float), expected, atol=1e-5)


class Another(Brightness):
    identity = "another"


@pytest.mark.parametrize("then", [None, Brightness, Another])
def test_a_segmentation_that_was_saved_over_is_a_correction(then):
    for name, column in (("a", 2), ("b", 4)):
        save_picture(Path(f"site/images/{name}.png"), spot(column))
        save_picture(Path(f"site/masks/{name}.png"), spot(column))
    model = Brightness()
    first, _ = predict(model, "site/images", "out", seg_nrrd=True).done
    assert first.seg_nrrd == Path("out/slicer/a.seg.nrrd")
    np.testing.assert_equal(read_plainly(first.seg_nrrd)[1], {"bright": spot()[None] > 0})
    scores = dfq_mm.score("out", "site").summary
    assert (scores["mean"]["dice"], scores["warnings"]) == (1, [])

    scan = read_scan(first.input)
    write_seg_nrrd(first.seg_nrrd, spot(3) // 255, scan, model.labels)
    if then:
        predict(then(), "site/images", "out", seg_nrrd=True)
    (case,) = new_cases(Path("out")).cases
    np.testing.assert_array_equal(model.labels.read(case, scan), spot(3) // 255)
