"""Holding an exported file against the model that it was made from."""

import json
import subprocess
import sys

import numpy as np
import pytest

from dfq_mm.data.scans import read_scan
from dfq_mm.data.storage.tables import read_own_csv
from dfq_mm.inference.predict import predict
from dfq_mm.inference.predictor import Predictor

_WITHOUT_TORCH = """
import json, sys

class Refusing:
    def find_spec(self, name, path=None, target=None):
        if name in {refused}:
            raise ModuleNotFoundError(f"No module named {{name!r}}", name=name)

sys.meta_path.insert(0, Refusing())
from dfq_mm.cli.main import main

print(json.dumps([main(words) for words in json.loads(sys.argv[1])]))
"""
_REFUSED = ("torch", "onnx", "mmengine", "mmcv", "mmseg", "mmpretrain", "nnunetv2", "nnunet_plugin")


def without_torch(*commands):
    """Each command's status, and their errors, in a process that cannot import torch or a host."""
    code, words = _WITHOUT_TORCH.format(refused=_REFUSED), json.dumps(commands, default=str)
    done = subprocess.run([sys.executable, "-c", code, words], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1]), done.stderr


def assert_same_results(model, exported, scans, **options):
    """Of ``Predictor``. Returns all the flags."""
    scans, flags = list(map(read_scan, scans)), []
    streams = (Predictor.load(path, **options).each(scans) for path in (model, exported))
    for (_, expected), (_, found) in zip(*streams, strict=True):
        np.testing.assert_array_equal(found.mask, expected.mask)
        np.testing.assert_allclose(found.features, expected.features, atol=1e-4, rtol=1e-4)
        # nnU-Net adds its logits up in half precision.
        np.testing.assert_allclose(found.probabilities, expected.probabilities, atol=2e-3)
        assert found.confidence == pytest.approx(expected.confidence, abs=1e-3)
        for name in ("label", "findings", "flags", "volumes"):
            assert getattr(found, name) == getattr(expected, name)
        flags += found.flags
    return flags


def assert_same_review_without_torch(model, exported, inputs, folder):
    """Of ``dfq-mm predict``, with its masks."""
    expected = predict(model, inputs, folder / "by_torch")
    statuses, errors = without_torch(["predict", exported, inputs, "--out", folder / "by_onnx"])
    assert statuses == [0], errors
    tables = (read_own_csv(folder / name / "review.csv") for name in ("by_torch", "by_onnx"))
    for first, second in zip(*(sorted(t, key=lambda r: r["input"]) for t in tables), strict=True):
        for name in ("input", "flags", "mask", "class"):
            assert first.get(name) == second.get(name)
        assert float(first["confidence"]) == pytest.approx(float(second["confidence"]), abs=1e-3)
    for mask in (row.mask for row in expected.done if row.mask):
        assert (folder / "by_onnx" / mask.name).read_bytes() == mask.read_bytes()
