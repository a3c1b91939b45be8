"""The commands that are timed. Each runs in an empty folder, with an empty cache."""

from collections.abc import Callable
from functools import partial

from dfq_mm.benchmark.commands.inputs import LAST_DOMAIN, LAST_SITE, Inputs, command, training

#: From the inputs to Python's arguments.
Row = Callable[[Inputs], list[object]]
#: Where a row writes.
OUT = "out"

_API = """
import sys, pathlib, numpy, PIL.Image, dfq_mm
predictor = dfq_mm.Predictor.load(sys.argv[1])
for path in pathlib.Path(sys.argv[2]).glob("*/ROIs/image/*.png"):
    predictor(numpy.asarray(PIL.Image.open(path)))
"""
_NNUNET_PREDICT = """
from nnunetv2.inference.predict_from_raw_data import predict_entry_point_modelfolder as predict
predict()
"""


def _predict(model: object, scans: object) -> list[object]:
    return command("predict", model, scans, "--out", OUT)


def _nnunet_predict(made: Inputs) -> list[object]:
    """``nnUNetv2_predict_from_modelfolder``, with the fewest workers, since each costs time."""
    paths = ("-m", made.liver_nnunet(), "-i", made.wide_livers(), "-o", OUT)
    return ["-c", _NNUNET_PREDICT, *paths, "-f", 0, "-device", "cpu", "-npp", 1, "-nps", 1]


_SCALED: dict[str, Callable[[Inputs, int], list[object]]] = {
    "check": lambda made, scale: command("check", made.pictures(scale)),
    "plan": lambda made, scale: command(
        "plan", made.pictures(scale), "--pretrained", "none", "--out", "config.py"
    ),
    "score": lambda made, scale: command(
        "score", made.picture_masks(scale), made.pictures(scale), "--split", "all"
    ),
    "report": lambda made, scale: command("report", made.picture_run(scale), "--out", OUT),
    "finetune": lambda made, scale: command(
        *("finetune", made.picture_run(1) / "best.pth", "--work-dir", OUT),
        *("--data-root", made.labelled_pictures(6 * scale), "--max-iters", made.sizes.steps),
    ),
    "audit": lambda made, scale: command(
        "audit", made.picture_masks(scale), "--data-root", made.pictures(scale)
    ),
    "api": lambda made, scale: [
        *("-c", _API, made.picture_run(1) / "best.pth", made.pictures(scale) / LAST_DOMAIN)
    ],
}

ROWS: dict[str, Row] = {
    "predict-small": lambda made: _predict(made.liver_checkpoint(), made.liver_scan()),
    "predict-onnx": lambda made: _predict(made.liver_onnx(), made.liver_scan()),
    "predict-large": lambda made: _predict(made.body_checkpoint(), made.body_scan()),
    "predict-nnunet": lambda made: _predict(made.liver_nnunet(), made.wide_livers()),
    "train-auto": lambda made: training("auto", made.pictures(10), LAST_DOMAIN, 2, OUT),
    "train-masf": lambda made: training("masf_resnet18_histology", made.tiles(), LAST_SITE, 4, OUT),
} | {
    name + suffix: partial(row, scale=scale)  # type: ignore[call-arg]
    for name, row in _SCALED.items()
    for suffix, scale in (("", 1), ("-x10", 10))
}
#: For some rows, another tool that does the same work.
PEERS: dict[str, Row] = {"predict-nnunet": _nnunet_predict}
