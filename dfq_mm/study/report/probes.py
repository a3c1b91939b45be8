"""One view of a trained run's predictions and features, whichever host trained it."""

import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

import numpy as np

from dfq_mm.data.cases import Case, CaseTable
from dfq_mm.data.errors import InputError
from dfq_mm.data.labels import IGNORE, LabelScheme
from dfq_mm.data.layouts import load_cases
from dfq_mm.data.preprocessing import nearest
from dfq_mm.data.scans import Scan, read_case
from dfq_mm.data.tiles import cut, origins
from dfq_mm.inference.models import Model, load_model
from dfq_mm.inference.predictor import Predictor
from dfq_mm.study.report.collect import Run

if TYPE_CHECKING:
    from dfq_mm.engine.predicting.trained import TrainedModel

# The backbone's stages [C, *spatial]; the classifier's input [D, *spatial], or [D] for a whole
# picture; and the true class of each of its positions.
Features = tuple[list[np.ndarray], np.ndarray, np.ndarray]


class Probe(Protocol):
    @property
    def labels(self) -> LabelScheme: ...

    @property
    def training_cases(self) -> Sequence[Case]: ...

    def predict(self, case: Case, scan: Scan) -> np.ndarray:
        """Class indices on the scan's own grid."""

    def features(self, case: Case) -> Features:
        """Of a picture, or of one telling slice or patch of a volume."""


class UnavailableError(InputError):
    """Why a run cannot be looked into, in words that name no path or case, and so suit the page."""


def data_of(run: Run, data_root: Path | None, tables: dict[Path, CaseTable]) -> CaseTable:
    """The data that a run was scored on. ``tables`` keeps those that have been read."""
    root = data_root or Path(run.summary.get("data_root") or "")
    if data_root is None and not (run.summary.get("data_root") and root.exists()):
        raise UnavailableError("its data are not where they were. Name them with --data-root.")
    if root not in tables:
        tables[root] = load_cases(root)
    trained_on = run.summary.get("data_fingerprint")
    if trained_on and trained_on != tables[root].fingerprint():
        raise UnavailableError("the data's folder no longer holds the data that it was scored on.")
    return tables[root]


def reason_of(error: Exception, log: Callable[[str], None]) -> str:
    """For the end of a sentence on the page. Whatever may name a path or a case goes to ``log``."""
    known = isinstance(error, UnavailableError)
    if cause := error.__cause__ if known else error:
        log(f"{type(cause).__name__}: {cause}")
    return str(error) if known else "its data or its model could not be used. The command says why."


def open_model(run: Run) -> Model:
    """The model that was scored."""
    if run.summary.get("host") == "nnunet":
        return load_model(_checkpoint(run).parent)
    return _load_trained(run)


def _checkpoint(run: Run) -> Path:
    if not run.summary.get("checkpoint"):
        raise UnavailableError("its summary names no checkpoint.")
    path = run.folder / run.summary["checkpoint"]
    if not path.is_file():
        raise UnavailableError(f"its checkpoint {path.name} is gone.")
    return path


def _load_trained(run: Run) -> "TrainedModel":
    path = _checkpoint(run)
    from dfq_mm.engine.predicting.trained import load_trained

    with warnings.catch_warnings():
        # mmsegmentation 1.2.2 warns about its own calls whenever it builds a head.
        warnings.filterwarnings("ignore", module="mmseg")
        try:
            return load_trained(path)
        except InputError as error:
            raise UnavailableError(f"its checkpoint {path.name} is refused or damaged.") from error


def open_probe(run: Run, table: CaseTable) -> Probe:
    if run.summary.get("host") == "nnunet":
        from nnunet_plugin.runs.inspection import load_run

        return load_run(run.folder, table)
    return _CheckpointProbe(run, table)


def true_classes(case: Case, scan: Scan, labels: LabelScheme) -> np.ndarray:
    if case.mask is None:
        return np.full(scan.shape, IGNORE, dtype=np.uint8)
    return labels.read(case, scan)


class _CheckpointProbe:
    def __init__(self, run: Run, table: CaseTable) -> None:
        self._model, self._table = _load_trained(run), table
        self._predictor, self.labels = Predictor(self._model, review=False), self._model.labels

    @property
    def training_cases(self) -> Sequence[Case]:
        from dfq_mm.engine.datasets.multi_site import SplitSettings

        data = {**self._model.data, "data_root": self._table.root}
        return SplitSettings.among(data).apply(self._table).train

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
