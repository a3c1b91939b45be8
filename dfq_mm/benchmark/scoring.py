"""Timing the scoring of a made-up whole-body CT."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import nibabel
import numpy as np

from dfq_mm.data.cases import Case, CaseTable
from dfq_mm.data.labels import LabelScheme
from dfq_mm.metrics.protocols import clean_classes, get_protocol, score_structures
from dfq_mm.metrics.results import summarize
from dfq_mm.metrics.scoring import score_folder

SHAPE = (300, 512, 512)
EXTENT_MM = np.array([450.0, 410.0, 410.0])
# How many organs there are of each kind, and their half-axes in millimetres: lobes and the liver;
# muscles and bowel; glands and vertebrae; ribs; vessels.
_KINDS = (
    (6, (70, 65, 55)),
    (18, (70, 28, 28)),
    (44, (16, 24, 24)),
    (24, (9, 85, 12)),
    (12, (110, 9, 9)),
)
ORGANS = sum(count for count, _ in _KINDS)
_STRAYS_PER_ORGAN = 3


def phantom(shape: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
    """A prediction and its truth. Each organ is off by millimetres, and has far stray pieces."""
    rng, spacing = np.random.default_rng(0), EXTENT_MM / shape
    prediction, truth = np.zeros((2, *shape), np.uint8)

    def draw_ellipsoid(
        volume: np.ndarray, centre: np.ndarray, radii: np.ndarray, organ: int
    ) -> None:
        low, high = (((centre + by) / spacing).clip(0, shape).astype(int) for by in (-radii, radii))
        box = tuple(map(slice, low, high))
        axes = zip(np.ogrid[box], spacing, centre, radii, strict=True)
        squared = sum((((at * s - c) / r) ** 2).astype(np.float32) for at, s, c, r in axes)
        volume[box][squared < 1] = organ

    sizes = [np.array(radii, float) for count, radii in _KINDS for _ in range(count)]
    for organ, radii in enumerate(sizes, start=1):
        centre = rng.uniform(radii + 20, EXTENT_MM - radii - 20)
        draw_ellipsoid(truth, centre, radii, organ)
        draw_ellipsoid(
            prediction, centre + rng.normal(0, 1.5, 3), radii * rng.normal(1, 0.04, 3), organ
        )
        for _ in range(_STRAYS_PER_ORGAN):
            draw_ellipsoid(prediction, rng.uniform(0, EXTENT_MM), np.full(3, 3.0), organ)
    return prediction, truth


def time_scoring(shape: Sequence[int] = SHAPE) -> dict[str, Any]:
    """The time that scoring takes from arrays and from ``.nii.gz`` files, and that of cleaning."""
    prediction, truth = phantom(shape)
    spacing = tuple(EXTENT_MM / shape)
    labels = LabelScheme(("background", *(f"organ{n}" for n in range(1, ORGANS + 1))))
    strict, cleaning = get_protocol(), get_protocol(largest_component=True)
    times = {}

    def timed(name: str, work: Callable[[], Any]) -> Any:
        wall, cpu = time.perf_counter(), time.process_time()
        result = work()
        wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
        times[name] = {"seconds": wall, "cpu_seconds": cpu}
        return result

    timed(
        "scoring", lambda: score_structures(prediction, truth, labels.structures, strict, spacing)
    )
    timed("largest components", lambda: clean_classes(prediction, labels.structures, cleaning))
    with TemporaryDirectory() as folder:
        image = np.random.default_rng(0).integers(-20, 20, shape, np.int16) + truth
        arrays = {"image": image, "truth": truth, "prediction": prediction}
        paths = {name: Path(folder, f"{name}.nii.gz") for name in arrays}
        for name, array in arrays.items():
            nibabel.save(nibabel.Nifti1Image(array.T, np.diag([*spacing[::-1], 1])), paths[name])
        case = Case("site", "case", paths["image"], paths["truth"])
        table, files = CaseTable(Path(folder), "cases.csv", (case,)), {case: paths["prediction"]}
        scored = timed(
            "reading and scoring", lambda: score_folder(folder, table, labels=labels, files=files)
        )
    return {
        "shape": list(shape),
        "organs": ORGANS,
        "foreground_share": np.count_nonzero(truth) / truth.size,
        "mean": summarize(scored.rows, "segmentation")["mean"],
        "times": times,
    }
