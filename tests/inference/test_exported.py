"""ONNX files that are built by hand, whose right answer is known, and the model card."""

import json
from dataclasses import replace

import numpy as np
import onnx
import pytest
from PIL import Image

import dfq_mm
from dfq_mm.data.errors import InputError
from dfq_mm.data.labels import LabelScheme
from dfq_mm.data.preprocessing import Preprocessing
from dfq_mm.inference.model_card import Provenance, model_card
from dfq_mm.inference.onnx_file import METADATA_KEY, ExportedSettings, OnnxFile
from dfq_mm.inference.reference import Reference
from dfq_mm.metrics.protocols import get_protocol
from dfq_mm.metrics.results import CaseScore, write_results
from tests.exported import without_torch
from tests.inference.stand_in import Brightness, spot

BRIGHT_PIXELS = """
<ir_version: 8, opset_import: ["": 17]>
bright (float[N, 1, 6, 8] images) => (float[N, 2, 6, 8] logits, float[N, 1] features) {
    half = Constant<value_float = 0.5>()
    dark = Sub(half, images)
    light = Neg(dark)
    logits = Concat<axis = 1>(dark, light)
    features = ReduceMean<axes = [2, 3], keepdims = 0>(images)
}
"""
SETTINGS = ExportedSettings(
    task="segmentation",
    labels=LabelScheme(("dark", "bright")),
    protocol=get_protocol(),
    regions=False,
    reference=Reference(feature_mean=[0.125], feature_deviation=[0.01], feature_distance=1.0),
    cleaned=(),
    host=None,
    preprocessing=Preprocessing((6, 8), channels=1, zoom=1).to_dict(),
    flip_axes=(),
)


def write_file(path, text=None, **changes):
    graph = onnx.parser.parse_model(BRIGHT_PIXELS)
    if text != "":
        record = json.loads(SETTINGS.to_json()) | changes
        graph.metadata_props.add(key=METADATA_KEY, value=text or json.dumps(record))
    path.write_bytes(graph.SerializeToString())
    return path


@pytest.mark.parametrize("shape", [(6, 8), (13, 21), (9, 6, 8), (9, 8, 11)])
def test_each_tile_is_predicted_rightly_and_run_once(tmp_path, monkeypatch, shape):
    predictor, runs = dfq_mm.Predictor.load(write_file(tmp_path / "Model.ONNX")), []
    monkeypatch.setattr(
        OnnxFile, "run", lambda file, x, run=OnnxFile.run: runs.extend(x) or run(file, x)
    )
    bright = np.random.default_rng(0).random(shape) < 0.5
    result = predictor(255 * bright.astype(np.uint8))
    np.testing.assert_array_equal(result.mask, bright)
    assert len({patch.tobytes() for patch in runs}) == len(runs)
    assert any("features" in flag for flag in result.flags)
    assert not predictor(spot()).flags


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"text": ""}, "An earlier dfq-mm or another tool.*dfq-mm export"),
        ({"text": "{"}, "damaged"),
        ({"text": "[1]"}, "damaged"),
        ({"text": "{}"}, r"damaged \(no 'labels'"),
        ({"format_version": 2}, "newer dfq-mm"),
        ({"task": "detection"}, r"damaged \(task"),
        ({"labels": {"classes": ["a", "b", "c"]}}, "3 labels for 2 outputs"),
        ({"preprocessing": {"size": 8, "channels": 1}}, "for a network that takes"),
        ({"preprocessing": {"size": "wide"}}, "damaged.*size"),
        ({"reference": {"feature_distance": 1}}, "other features"),
        ({"reference": {"temperature": "warm"}}, "damaged record.*temperature"),
        ({"host": "os"}, "a loader that this installation lacks"),
    ],
)
def test_a_file_without_sound_settings_is_refused(tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        dfq_mm.Predictor.load(write_file(tmp_path / "model.onnx", **changes))


def test_a_missing_or_cut_file_and_an_option_that_cannot_be_followed_are_named(tmp_path):
    with pytest.raises(InputError, match="does not exist"):
        dfq_mm.Predictor.load(path := tmp_path / "model.onnx")
    for options, message in (({"flips": True}, "export --flips"), ({"device": "mps"}, "device")):
        with pytest.raises(InputError, match=message):
            dfq_mm.Predictor.load(write_file(path), **options)
    with pytest.raises(InputError, match="export --no-flips"):
        dfq_mm.Predictor.load(write_file(path, flip_axes=[-1]), flips=False)
    with pytest.raises(InputError, match="finds no GPU"):
        dfq_mm.Predictor.load(path, device="cuda")
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(InputError, match="cannot open"):
        dfq_mm.Predictor.load(path)


def test_without_torch_it_checks_and_says_what_else_needs_the_checkpoint(tmp_path):
    model, scans, out = write_file(tmp_path / "model.onnx"), tmp_path / "scans", tmp_path / "out"
    scans.mkdir()
    Image.fromarray(spot()).save(scans / "spot.png")
    statuses, errors = without_torch(
        ["check", scans, "--checkpoint", model, "--no-sheet"],
        ["predict", model, scans, "--out", out, "--adapt"],
        ["finetune", model, "--data-root", scans, "--work-dir", out],
        ["export", model, "--out", out / "again.onnx"],
    )
    assert statuses == [0, 2, 2, 2]
    assert errors.count("give the checkpoint or the nnU-Net folder") == 3
    assert not out.exists()


@pytest.mark.parametrize(
    "facts", [{}, {"target_was_seen": True}, {"intra_site": True}, {"selection": "oracle"}]
)
def test_the_card_calls_only_an_unseen_site_unseen_and_names_none(facts):
    name = "a|b <i>"
    rows = [CaseScore("Porto", f"Smith{n}", name, {"dice": d}) for n, d in enumerate((0.5, 0.75))]
    summary = write_results(None, rows, task="segmentation", protocol="strict", run=facts)
    model = replace(Brightness(), labels=LabelScheme(("dark", name)))
    card = model_card(model, Provenance(network="a threshold", summary=summary))
    data = "Test cases of a seen site" if facts else "Unseen site"
    assert rf"| {data} | a\|b \<i\> | 2 | 62.50 |" in card
    assert ("No score at an unseen site" in card) == bool(facts)
    assert not [word for word in ("Porto", "Smith") if word in card]
