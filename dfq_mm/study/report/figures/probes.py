"""One view of a trained run's predictions and features, whichever host trained it."""

import warnings
from typing import Protocol

import numpy as np

from dfq_mm.data.cases import Case, CaseTable
from dfq_mm.data.errors import InputError
from dfq_mm.data.labels import IGNORE, LabelScheme
from dfq_mm.data.preprocessing import nearest
from dfq_mm.data.scans import Scan, read_case
from dfq_mm.data.tiles import cut, origins
from dfq_mm.inference.predictor import Predictor
from dfq_mm.study.report.collect import Run

# The backbone's stages [C, *spatial]; the classifier's input [D, *spatial], or [D] for a whole
# picture; and the true class of each of its positions.
Features = tuple[list[np.ndarray], np.ndarray, np.ndarray]


class Probe(Protocol):
    @property
    def labels(self) -> LabelScheme: ...

    def predict(self, case: Case, scan: Scan) -> np.ndarray:
        """Class indices on the scan's own grid."""

    def features(self, case: Case) -> Features:
        """Of a picture, or of one telling slice or patch of a volume."""


def open_probe(run: Run, table: CaseTable) -> Probe:
    if run.summary.get("host") == "nnunet":
        from nnunet_plugin.runs.inspection import load_run

        return load_run(run.folder, table)
    return _CheckpointProbe(run)


def true_classes(case: Case, scan: Scan, labels: LabelScheme) -> np.ndarray:
    if case.mask is None:
        return np.full(scan.shape, IGNORE, dtype=np.uint8)
    return labels.read(case, scan)


class _CheckpointProbe:
    def __init__(self, run: Run) -> None:
        if not run.summary.get("checkpoint"):
            raise InputError("its summary names no checkpoint.")
        path = run.folder / run.summary["checkpoint"]
        if not path.is_file():
            raise InputError(f"its checkpoint {path.name} is gone.")
        from dfq_mm.engine.predicting.trained import load_trained

        with warnings.catch_warnings():
            # mmsegmentation 1.2.2 warns about its own calls whenever it builds a head.
            warnings.filterwarnings("ignore", module="mmseg")
            self._model = load_trained(path)
        self._predictor, self.labels = Predictor(self._model, review=False), self._model.labels

    def predict(self, case: Case, scan: Scan) -> np.ndarray:
        return np.asarray(self._predictor(scan).mask)

    def features(self, case: Case) -> Features:
        scan = read_case(case)
        preprocessing = self._model.preprocessing
        images = preprocessing.images(scan)
        if self._model.task == "classification":
            index = len(images) // 2
            known = case.label in self.labels.classes
            truth = np.array(self.labels.classes.index(str(case.label)) if known else IGNORE)
        else:
            masks = preprocessing.masks(true_classes(case, scan, self.labels), scan)
            size = preprocessing.size
            places = origins(masks.shape[1:], size)
            masks = np.stack([cut(mask, at, size, IGNORE) for mask in masks for at in places])
            index = int(((masks > 0) & (masks != IGNORE)).sum(axis=(1, 2)).argmax())
            truth = masks[index]
        stages, embedding = self._model.features(images[index : index + 1])
        truth = nearest(truth, embedding.shape[2:]) if truth.ndim else truth
        return [stage[0] for stage in stages], embedding[0], truth
